//! From a hint's addresses to the connections, shares and lanes of one delivery.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use super::Hint;
use super::connection::Connection;
use super::directory::Directory;
use super::driver::Core;
use crate::formatter::{Share, counterparts, covers_exactly, turns};
use crate::pool::PoolCore;
use crate::{Cause, Lane};

pub(super) struct Routes {
    pub(super) turn: u32,
    pub(super) sources: Vec<Source>,
}

pub(super) struct Source {
    /// As the hint gave it.
    pub(super) address: SocketAddr,
    pub(super) connection: Rc<Connection>,
    pub(super) share: Rc<Share>,
    pub(super) lane: Lane,
}

pub(super) async fn route(
    core: Rc<Core>,
    hint: Option<Arc<Hint>>,
    pool: Arc<PoolCore>,
) -> Result<Routes, Cause> {
    let Some(hint) = hint else { return Ok(Routes { turn: 0, sources: Vec::new() }) };
    let (model, own) = (&core.settings().model, &core.settings().shard);
    let delivery = core.deliveries.replace(core.deliveries.get().wrapping_add(1));
    let peers = connect_counterparts(&core, &hint.addresses).await?;
    let mut hinted = peers.iter().zip(hint.met.get().into_iter().flatten());
    if let Some(((address, _), _)) = hinted.find(|((_, now), then)| now.peer.incarnation != **then)
    {
        return Err(Cause::StaleRoute(*address));
    }
    let turns = peers.first().map_or(1, |(_, first)| turns(own, first.peer.shard.parallelism()));
    let turn = delivery.wrapping_add(own.dp_group()) % turns;
    let lanes: Vec<_> =
        peers.iter().map(|(_, peer)| peer.lane_for(&pool, core.settings().lane)).collect();
    let mut sources = Vec::with_capacity(peers.len());
    for ((address, connection), lane) in peers.into_iter().zip(lanes) {
        let share = connection
            .shares_in
            .get_or(turn, || Share::new(model, &connection.peer.shard, own, turn));
        sources.push(Source { address, connection, share, lane: lane.await? });
    }
    let shares: Vec<_> = sources.iter().map(|source| &*source.share).collect();
    if !covers_exactly(model, own, &shares) {
        return Err(Cause::Internal("the sources' shares do not tile this rank's cache".into()));
    }
    Ok(Routes { turn, sources })
}

/// Does what can be done ahead of a delivery. A failure shows when that tries again.
pub(super) async fn prepare(core: Rc<Core>, hint: Arc<Hint>) {
    let Ok(peers) = connect_counterparts(&core, &hint.addresses).await else { return };
    hint.met.get_or_init(|| peers.iter().map(|(_, now)| now.peer.incarnation).collect());
    let pools: Vec<_> = core.shared.pools().iter().filter_map(Weak::upgrade).collect();
    for (_, peer) in peers {
        pools.iter().for_each(|pool| drop(peer.lane_for(pool, core.settings().lane)));
    }
}

/// Connects to the ranks that this one deals with. The first of them tells how its group is split.
async fn connect_counterparts(
    core: &Rc<Core>,
    addresses: &[SocketAddr],
) -> Result<Vec<(SocketAddr, Rc<Connection>)>, Cause> {
    let own = &core.settings().shard;
    let misordered = |found: String| {
        let remedy = "hint at every rank of one attention-DP group, in rank order";
        Cause::Refused(format!("{found}; {remedy}"))
    };
    let likely = own.position() * addresses.len() / own.parallelism().group_size();
    let first = addresses.get(likely).ok_or_else(|| misordered("the hint is empty".into()))?;
    let first = Directory::connect(core, *first).await?;
    let group = first.peer.shard.parallelism();
    if group.group_size() != addresses.len() {
        let (given, size) = (addresses.len(), group.group_size());
        return Err(misordered(format!("the hint has {given} addresses for a group of {size}")));
    }
    let positions = counterparts(own, group);
    let dialing: Vec<_> =
        positions.iter().map(|&at| Directory::connect(core, addresses[at])).collect();
    let mut peers = Vec::with_capacity(positions.len());
    for (position, dialing) in positions.into_iter().zip(dialing) {
        let (address, connection) = (addresses[position], dialing.await?);
        let shard = &connection.peer.shard;
        let same_group =
            shard.parallelism() == group && shard.dp_group() == first.peer.shard.dp_group();
        if !same_group || shard.position() != position {
            let rank = shard.rank();
            return Err(misordered(format!(
                "{address} is rank {rank}, and out of place at index {position}"
            )));
        }
        peers.push((address, connection));
    }
    Ok(peers)
}
