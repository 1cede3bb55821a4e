//! Turns a hint's addresses into the connections, shares and lanes of one delivery.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use kvferry_transports::memory::Region;
use kvferry_transports::tasks;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::connection::Connection;
use super::dialer::{Dialer, Reached};
use super::peer::PeerContext;
use super::routes::{Group, Hint, Routes, Source};
use crate::formatter::{Share, counterparts, covers_exactly, turns};
use crate::ledger::Fallback;
use crate::pool::PoolCore;
use crate::wire::Message;
use crate::{Address, Cause, Lane, limits};

const READ_REMEDY: &str = "take the pool's memory from `Engine::allocate_shared`, or allow \
                           `process_vm_readv`: run both as one user, with kernel.yama.ptrace_scope=0 \
                           or CAP_SYS_PTRACE";

const NO_RING: &str = "they need the staged lane, for which this engine has no ring; turn checksums on \
                       here too";

const NO_PUTS: &str = "UCX has no RDMA writes to it; for EFA or `dc`, install UCX 1.20 or later and \
                       leave UCX_RNDV_THRESH unset";

pub(crate) enum Routing {
    Known(Routes),
    Pending(Pin<Box<dyn Future<Output = Result<Routes, Cause>>>>),
}

/// The engine's pools. A hint announces them to its sources, so that a delivery finds them mapped.
#[derive(Default)]
pub(crate) struct Pools(Mutex<Vec<Weak<PoolCore>>>);

impl Pools {
    pub(crate) fn add(&self, pool: &Arc<PoolCore>) {
        let mut pools = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(pool));
    }

    fn all(&self) -> Vec<Arc<PoolCore>> {
        let pools = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pools.iter().filter_map(Weak::upgrade).collect()
    }
}

pub(crate) struct Router {
    local: Rc<PeerContext>,
    dialer: Rc<Dialer>,
    pools: Arc<Pools>,
    /// The count of deliveries started, which rotates the choice of replica.
    deliveries: Cell<u32>,
    unsent_notices: Arc<Semaphore>,
}

impl Router {
    pub(crate) fn new(local: Rc<PeerContext>, dialer: Rc<Dialer>, pools: Arc<Pools>) -> Self {
        let unsent_notices = Arc::new(Semaphore::new(limits::UNSENT_NOTICES));
        Self { local, dialer, pools, deliveries: Cell::new(0), unsent_notices }
    }

    pub(crate) fn route(
        self: &Rc<Self>,
        hint: Option<&Arc<Hint>>,
        pool: &Arc<PoolCore>,
    ) -> Routing {
        let Some(hint) = hint else {
            return Routing::Known(Routes { turn: 0, sources: Rc::default() });
        };
        let delivery = self.deliveries.replace(self.deliveries.get().wrapping_add(1));
        let delivery = delivery.wrapping_add(self.local.settings.shard.dp_group());
        let known =
            self.known(&hint.addresses).filter(|group| group.restarted_since(hint).is_none());
        let routes = known.and_then(|group| {
            let turn = delivery % group.turns;
            Some(Routes { turn, sources: Rc::clone(group.sources.borrow().get(&(pool.id, turn))?) })
        });
        let find = || Rc::clone(self).find_routes(Arc::clone(hint), Arc::clone(pool), delivery);
        routes.map_or_else(|| Routing::Pending(Box::pin(find())), Routing::Known)
    }

    /// Says once why a large delivery takes a slower lane than it should, if it does.
    pub(crate) fn explain_slow_lane(&self, (source, lane): (&Source, Lane), pool: &Region) {
        let (Connection { peer, reads, .. }, warnings) =
            (&*source.connection, &self.local.warnings);
        let link = source.connection.link.one_sided();
        let lacks_puts =
            || link.as_ref().is_some_and(|link| !link.is_over_tcp() && !link.has_rdma());
        match (lane, pool.device(), reads.refusal()) {
            _ if self.local.settings.lane.is_some() => {}
            (Lane::Packed, None, Some(reason)) => {
                warnings.warn_once(peer, Fallback::Read, &format!("{reason}; {READ_REMEDY}"));
            }
            (Lane::Staged, Some(_), _) if peer.exit.is_some() && pool.ipc_exports().is_empty() => {
                warnings.warn_once(peer, Fallback::Allocator, crate::errors::NO_IPC);
            }
            (Lane::Packed, Some(_), _)
                if peer.exit.is_some() && peer.checksums && !self.local.settings.checksums =>
            {
                warnings.warn_once(peer, Fallback::Checksums, NO_RING);
            }
            (Lane::Packed, ..) if !peer.on_this_host && lacks_puts() => {
                warnings.warn_once(peer, Fallback::Puts, NO_PUTS);
            }
            _ => {}
        }
    }

    /// Whether the engine at one of these addresses has said that it is draining.
    pub(crate) fn is_any_draining(&self, addresses: &[SocketAddr]) -> bool {
        addresses.iter().any(|&address| self.local.connections.is_draining_at(&address.into()))
    }

    /// What is holding up the connections to a hint's sources.
    pub(crate) fn delay_at(&self, hint: &Hint) -> Option<Cause> {
        self.dialer.delay_at(&hint.addresses)
    }

    /// Connects ahead of a delivery. A failure shows when the delivery tries again.
    pub(crate) fn prepare(self: &Rc<Self>, hint: &Arc<Hint>) {
        if let Some(group) = self.known(&hint.addresses) {
            hint.met.get_or_init(|| Arc::clone(&group.incarnations));
            return;
        }
        let (connecting, dropped) = oneshot::channel();
        hint.connecting.get_or_init(|| connecting);
        let (router, addresses) = (Rc::clone(self), Arc::clone(&hint.addresses));
        let hint = Arc::downgrade(hint);
        // The task ends with its hint, so there are no more tasks than hints (S8).
        tasks::spawn(async move {
            let meeting = timeout(router.local.settings.timeout, router.meet(&addresses));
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

    /// Sends an `Abort` or a `Renew` to those of a group's ranks that this one deals with. Any rank
    /// can say which those are, and each is dialed apart, so one that is down holds up no other.
    pub(crate) fn notify(self: &Rc<Self>, addresses: &Arc<[Address]>, message: Message) {
        if let Some((_, any)) =
            addresses.iter().find_map(|address| self.local.connections.at(address))
        {
            return self.notify_counterparts(addresses, &any, &message);
        }
        let (router, addresses) = (Rc::clone(self), Arc::clone(addresses));
        self.spawn_notice(async move {
            for address in &*addresses {
                if let Ok((_, any)) = router.dialer.connect(address).await {
                    return router.notify_counterparts(&addresses, &any, &message);
                }
            }
        });
    }

    /// Resolves once no abort or renewal waits for a connection.
    pub(crate) async fn notices_sent(&self) {
        drop(self.unsent_notices.acquire_many(limits::UNSENT_NOTICES as u32).await);
    }

    fn notify_counterparts(
        self: &Rc<Self>,
        addresses: &[Address],
        any: &Connection,
        message: &Message,
    ) {
        let positions = counterparts(&self.local.settings.shard, any.peer.shard.parallelism());
        for address in positions.into_iter().filter_map(|at| addresses.get(at)) {
            if let Some((_, connection)) = self.local.connections.at(address) {
                self.send_notice(&connection, message);
                continue;
            }
            let (router, address, message) = (Rc::clone(self), address.clone(), message.clone());
            self.spawn_notice(async move {
                if let Ok((_, connection)) = router.dialer.connect(&address).await {
                    router.send_notice(&connection, &message);
                }
            });
        }
    }

    fn spawn_notice(&self, send: impl Future<Output = ()> + 'static) {
        if let Ok(permit) = Arc::clone(&self.unsent_notices).try_acquire_owned() {
            let sending = timeout(self.local.settings.timeout, send);
            tasks::spawn(async move { (sending.await, permit) });
        }
    }

    fn send_notice(&self, connection: &Connection, message: &Message) {
        if !connection.peer.has_version_2() {
            let reason = "it speaks only wire version 1; upgrade it";
            self.local.warnings.warn_once(&connection.peer, Fallback::Version, reason);
        }
        connection.send(message);
    }

    fn known(&self, addresses: &[Address]) -> Option<Rc<Group>> {
        self.local.connections.routes.get(addresses)
    }

    async fn find_routes(
        self: Rc<Self>,
        hint: Arc<Hint>,
        pool: Arc<PoolCore>,
        delivery: u32,
    ) -> Result<Routes, Cause> {
        let settings = &self.local.settings;
        let (model, own) = (&settings.model, &settings.shard);
        let group = self.meet(&hint.addresses).await?;
        if let Some(address) = group.restarted_since(&hint) {
            return Err(Cause::StaleRoute(address));
        }
        let (turn, mut sources) = (delivery % group.turns, Vec::with_capacity(group.peers.len()));
        let lanes: Vec<_> =
            group.peers.iter().map(|(_, peer)| peer.lane_for(&pool, settings.lane)).collect();
        for ((address, connection), lane) in group.peers.iter().cloned().zip(lanes) {
            let make = || Share::new(model, &connection.peer.shard, own, turn);
            let share = connection.shares.get_or(turn, make);
            sources.push(Source { address, connection, share, lane: lane.await? });
        }
        let shares: Vec<_> = sources.iter().map(|source| &*source.share).collect();
        if !covers_exactly(model, own, &shares) {
            return Err(Cause::Internal(
                "the sources' shares do not tile this rank's cache".into(),
            ));
        }
        // A delivery numbers its legs in this order, and its outcome lists those that send.
        sources.sort_by_key(|source| source.share.is_silent());
        let sources: Rc<[_]> = sources.into();
        group.sources.borrow_mut().insert((pool.id, turn), Rc::clone(&sources));
        Ok(Routes { turn, sources })
    }

    /// Connects to a group's ranks, and tells them of our pools.
    async fn meet(&self, addresses: &[Address]) -> Result<Rc<Group>, Cause> {
        let (settings, peers) = (&self.local.settings, self.connect_counterparts(addresses).await?);
        if let Some(known) = self.known(addresses) {
            return Ok(known);
        }
        let pools = self.pools.all();
        for (_, peer) in &peers {
            pools.iter().for_each(|pool| drop(peer.lane_for(pool, settings.lane)));
        }
        let theirs = peers.first().map(|(_, first)| first.peer.shard.parallelism());
        let group = Rc::new(Group {
            incarnations: peers.iter().map(|(_, now)| now.peer.incarnation).collect(),
            turns: theirs.map_or(1, |theirs| turns(&settings.shard, theirs)),
            peers,
            sources: RefCell::default(),
        });
        self.local.connections.routes.insert(addresses, &group);
        Ok(group)
    }

    async fn connect_counterparts(&self, addresses: &[Address]) -> Result<Vec<Reached>, Cause> {
        let (first, mut peers) = (self.connect_first(addresses).await?, Vec::new());
        let positions = counterparts(&self.local.settings.shard, first.peer.shard.parallelism());
        let dials: Vec<_> =
            positions.iter().map(|&at| self.dialer.connect(&addresses[at])).collect();
        for (position, dialing) in positions.into_iter().zip(dials) {
            let (address, connection) = dialing.await?;
            let (shard, first) = (&connection.peer.shard, &first.peer.shard);
            let same_group =
                shard.parallelism() == first.parallelism() && shard.dp_group() == first.dp_group();
            if !same_group || shard.position() != position {
                let rank = shard.rank();
                return Err(misordered(&format!(
                    "{address} is rank {rank}, and out of place at index {position}"
                )));
            }
            peers.push((address, connection));
        }
        Ok(peers)
    }

    /// Connects to a likely counterpart, whose handshake says how its group is split.
    async fn connect_first(&self, addresses: &[Address]) -> Result<Rc<Connection>, Cause> {
        let own = &self.local.settings.shard;
        let likely = own.position() * addresses.len() / own.parallelism().group_size();
        let first = addresses.get(likely).ok_or_else(|| misordered("the hint is empty"))?;
        let (_, first) = self.dialer.connect(first).await?;
        let (given, size) = (addresses.len(), first.peer.shard.parallelism().group_size());
        if given != size {
            return Err(misordered(&format!(
                "the hint has {given} addresses for a group of {size}"
            )));
        }
        Ok(first)
    }
}

fn misordered(found: &str) -> Cause {
    Cause::Refused(format!("{found}; hint at every rank of one attention-DP group, in rank order"))
}
