//! From a hint's addresses to the connections, shares and lanes of one delivery.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::connection::Connection;
use super::connections::Connections;
use crate::engine::Hint;
use crate::engine::event_loop::Core;
use crate::formatter::{Share, counterparts, covers_exactly, turns};
use crate::pool::PoolCore;
use crate::{Cause, Lane};

/// More groups than this, and all are forgotten (S8).
const KNOWN_GROUPS: usize = 1024;

pub(crate) struct Routes {
    pub(crate) turn: u32,
    pub(crate) sources: Rc<[Source]>,
}

#[derive(Clone)]
pub(crate) struct Source {
    /// As the hint gave it.
    pub(crate) address: SocketAddr,
    pub(crate) connection: Rc<Connection>,
    pub(crate) share: Rc<Share>,
    pub(crate) lane: Lane,
}

pub(crate) enum Routing {
    Known(Routes),
    Pending(Pin<Box<dyn Future<Output = Result<Routes, Cause>>>>),
}

/// What earlier hints have led to, by their addresses, until a connection or a pool comes or goes.
#[derive(Default)]
pub(crate) struct KnownRoutes(RefCell<HashMap<Vec<SocketAddr>, Rc<Group>>>);

/// The ranks of a source group that this one deals with.
struct Group {
    peers: Vec<(SocketAddr, Rc<Connection>)>,
    incarnations: Arc<[u64]>,
    turns: u32,
    sources: RefCell<HashMap<PoolAndTurn, Rc<[Source]>>>,
}

type PoolAndTurn = (u64, u32);

impl KnownRoutes {
    pub(crate) fn forget(&self) {
        self.0.take();
    }

    fn get(&self, addresses: &[SocketAddr]) -> Option<Rc<Group>> {
        self.0.borrow().get(addresses).filter(|group| group.is_connected()).cloned()
    }
}

pub(crate) fn route(core: &Rc<Core>, hint: Option<&Arc<Hint>>, pool: &Arc<PoolCore>) -> Routing {
    let Some(hint) = hint else {
        return Routing::Known(Routes { turn: 0, sources: Rc::default() });
    };
    let delivery = core.deliveries.replace(core.deliveries.get().wrapping_add(1));
    let delivery = delivery.wrapping_add(core.settings().shard.dp_group());
    let known = core
        .known_routes
        .get(&hint.addresses)
        .filter(|group| group.restarted_since(hint).is_none());
    let routes = known.and_then(|group| {
        let turn = delivery % group.turns;
        Some(Routes { turn, sources: Rc::clone(group.sources.borrow().get(&(pool.id, turn))?) })
    });
    let find = || find_routes(Rc::clone(core), Arc::clone(hint), Arc::clone(pool), delivery);
    routes.map_or_else(|| Routing::Pending(Box::pin(find())), Routing::Known)
}

async fn find_routes(
    core: Rc<Core>,
    hint: Arc<Hint>,
    pool: Arc<PoolCore>,
    delivery: u32,
) -> Result<Routes, Cause> {
    let (model, own) = (&core.settings().model, &core.settings().shard);
    let group = Group::meet(&core, &hint.addresses).await?;
    if let Some(address) = group.restarted_since(&hint) {
        return Err(Cause::StaleRoute(address));
    }
    let (turn, mut sources) = (delivery % group.turns, Vec::with_capacity(group.peers.len()));
    let lanes: Vec<_> =
        group.peers.iter().map(|(_, peer)| peer.lane_for(&pool, core.settings().lane)).collect();
    for ((address, connection), lane) in group.peers.iter().cloned().zip(lanes) {
        let share = connection
            .shares_in
            .get_or(turn, || Share::new(model, &connection.peer.shard, own, turn));
        sources.push(Source { address, connection, share, lane: lane.await? });
    }
    let shares: Vec<_> = sources.iter().map(|source| &*source.share).collect();
    if !covers_exactly(model, own, &shares) {
        return Err(Cause::Internal("the sources' shares do not tile this rank's cache".into()));
    }
    let sources: Rc<[_]> = sources.into();
    group.sources.borrow_mut().insert((pool.id, turn), Rc::clone(&sources));
    Ok(Routes { turn, sources })
}

/// Does what can be done ahead of a delivery. A failure shows when that tries again.
pub(crate) fn prepare(core: &Rc<Core>, hint: Arc<Hint>) {
    if let Some(group) = core.known_routes.get(&hint.addresses) {
        hint.met.get_or_init(|| Arc::clone(&group.incarnations));
        return;
    }
    let (connecting, dropped) = oneshot::channel();
    hint.connecting.get_or_init(|| connecting);
    let (core, addresses, hint) = (Rc::clone(core), hint.addresses.clone(), Arc::downgrade(&hint));
    // The task ends with its hint, so there are no more tasks than hints (S8).
    tokio::task::spawn_local(async move {
        let meeting = timeout(core.settings().timeout, Group::meet(&core, &addresses));
        let met = tokio::select! {
            biased;
            met = meeting => met,
            _ = dropped => return,
        };
        if let (Ok(Ok(group)), Some(hint)) = (met, hint.upgrade()) {
            hint.met.get_or_init(|| Arc::clone(&group.incarnations));
        }
    });
}

impl Group {
    /// Connects to its ranks, and tells them of our pools.
    async fn meet(core: &Rc<Core>, addresses: &[SocketAddr]) -> Result<Rc<Self>, Cause> {
        let peers = connect_counterparts(core, addresses).await?;
        if let Some(known) = core.known_routes.get(addresses) {
            return Ok(known);
        }
        let pools: Vec<_> = core.shared.pools().iter().filter_map(Weak::upgrade).collect();
        for (_, peer) in &peers {
            pools.iter().for_each(|pool| drop(peer.lane_for(pool, core.settings().lane)));
        }
        let own = &core.settings().shard;
        let group = Rc::new(Self {
            incarnations: peers.iter().map(|(_, now)| now.peer.incarnation).collect(),
            turns: peers.first().map_or(1, |(_, first)| turns(own, first.peer.shard.parallelism())),
            peers,
            sources: RefCell::default(),
        });
        let mut known = core.known_routes.0.borrow_mut();
        if known.len() == KNOWN_GROUPS {
            known.clear();
        }
        known.extend(group.is_connected().then(|| (addresses.to_vec(), Rc::clone(&group))));
        Ok(group)
    }

    fn is_connected(&self) -> bool {
        self.peers.iter().all(|(_, connection)| connection.link.is_open())
    }

    /// A rank that is not the incarnation that the hint found (S5).
    fn restarted_since(&self, hint: &Hint) -> Option<SocketAddr> {
        let mut hinted = self.peers.iter().zip(hint.met.get()?.iter());
        hinted
            .find(|((_, now), then)| now.peer.incarnation != **then)
            .map(|((address, _), _)| *address)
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
    let first = Connections::connect(core, *first).await?;
    let group = first.peer.shard.parallelism();
    if group.group_size() != addresses.len() {
        let (given, size) = (addresses.len(), group.group_size());
        return Err(misordered(format!("the hint has {given} addresses for a group of {size}")));
    }
    let positions = counterparts(own, group);
    let dialing: Vec<_> =
        positions.iter().map(|&at| Connections::connect(core, addresses[at])).collect();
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
