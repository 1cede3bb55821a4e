//! One peer's link, and what each side knows of the other's pools and sessions.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use kvferry_transports::background::Queue;
use kvferry_transports::memory::Region;
use kvferry_transports::{ExitWatch, Link, TransportError};
use tokio::sync::watch;

use super::events::FromSource;
use crate::formatter::{Plan, Share, Slice};
use crate::lanes::{Cache, ReadChannel, RemotePool, RingInbox, RingOutbox, Rings, unavailable};
use crate::pool::PoolCore;
use crate::wire::{Message, Readable, SessionId};
use crate::{Cause, Lane, Shard, Transmission, Transport};

/// An encoding buffer larger than this is not kept between messages.
const KEPT_BUFFER_BYTES: usize = 64 << 10;

type LaneAnswer = Option<Result<Lane, Cause>>;

pub(crate) struct PeerInfo {
    pub(crate) incarnation: u64,
    pub(crate) address: SocketAddr,
    pub(crate) shard: Rc<Shard>,
    /// The newest wire version that both ends know.
    pub(super) version: u16,
    pub(crate) transport: Transport,
    /// Whether either end asked for checksums.
    pub(crate) checksums: bool,
    pub(crate) on_this_host: bool,
    /// Present if the peer is in this PID namespace, and linked by UCX.
    pub(crate) pid: Option<i32>,
    /// Present if the peer is provably a process on this host.
    pub(crate) exit: Option<Rc<ExitWatch>>,
    /// It runs the calls that may wait for the peer's process or its GPU.
    pub(crate) queue: Rc<Queue>,
    /// Why the link does not use UCX, and whether it should.
    pub(super) without_ucx: Option<(String, bool)>,
}

impl PeerInfo {
    /// Whether the peer confirms matches, grants puts, and takes aborts and renewals.
    pub(crate) fn has_version_2(&self) -> bool {
        self.version >= 2
    }
}

pub(crate) struct Connection {
    /// No other connection in this process has had it.
    pub(crate) id: u64,
    pub(crate) link: Rc<Link>,
    pub(crate) peer: PeerInfo,
    pub(crate) reads: Rc<ReadChannel>,
    pub(crate) inbox: Rc<RingInbox>,
    pub(crate) outbox: Rc<RingOutbox>,
    pub(super) said_goodbye: Cell<bool>,
    pub(super) is_draining: Cell<bool>,
    /// Our deliveries that have asked this peer.
    pub(crate) deliveries: RefCell<HashMap<SessionId, Route>>,
    /// Our pools that the peer has been told of, with its answer once it has come.
    pub(super) announced: RefCell<HashMap<u64, watch::Sender<LaneAnswer>>>,
    /// Device memory that the peer may have mapped. CUDA forbids freeing it until that has ended.
    pub(super) exported: RefCell<HashMap<u64, Arc<Region>>>,
    pub(super) remote_pools: RefCell<HashMap<u64, Rc<RemotePool>>>,
    /// What the peer sends to this rank, for each turn.
    pub(super) shares: Cache<u32, Share>,
    pub(crate) unpacking: Cache<(u64, u32), Plan<1>>,
    buffer: RefCell<Vec<u8>>,
}

/// A delivery, as its sources' connections see it. A number is that of a leg.
///
/// Chunks skip its mailbox: a packed one lasts only as long as the transport's call, and those of a
/// link's streams must be taken in order. One that comes too late is ignored (S3).
pub(crate) trait DeliveryInbox {
    fn tell(&self, leg: usize, event: FromSource);
    fn place(
        &self,
        from: (usize, &Connection),
        slice: Slice,
        body: &[u8],
    ) -> Result<(), TransportError>;
    fn read(&self, from: (usize, &Connection), chunk: Readable) -> Result<(), TransportError>;
}

/// The way from a source's messages to one leg of a delivery.
#[derive(Clone)]
pub(crate) struct Route {
    pub(super) session: Rc<dyn DeliveryInbox>,
    pub(super) leg: usize,
    /// The source waits for a `Confirm`, which must follow any probe that the session has yet to send.
    pub(crate) owes_confirmation: bool,
}

impl Route {
    pub(crate) fn new(session: Rc<dyn DeliveryInbox>, leg: usize) -> Self {
        Self { session, leg, owes_confirmation: false }
    }

    pub(super) fn tell(&self, event: FromSource) {
        self.session.tell(self.leg, event);
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Connection {
    pub(super) fn new(
        link: Rc<Link>,
        peer: PeerInfo,
        reads: ReadChannel,
        rings: &Rc<Rings>,
    ) -> Rc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Rc::new(Self {
            id,
            inbox: Rc::new(RingInbox::new(
                Rc::clone(rings),
                Rc::clone(&link),
                id,
                peer.exit.clone(),
            )),
            outbox: Rc::new(RingOutbox::new(Rc::clone(rings), Rc::clone(&link), id)),
            link,
            peer,
            reads: Rc::new(reads),
            said_goodbye: Cell::new(false),
            is_draining: Cell::new(false),
            deliveries: RefCell::default(),
            announced: RefCell::default(),
            exported: RefCell::default(),
            remote_pools: RefCell::default(),
            shares: Cache::default(),
            unpacking: Cache::default(),
            buffer: RefCell::default(),
        })
    }

    /// A message that the peer's wire version lacks is left out.
    pub(crate) fn send(&self, message: &Message) {
        let mut buffer = self.buffer.take();
        if message.encode(self.peer.version, &mut buffer) {
            self.link.send_message(&buffer);
        }
        if buffer.capacity() <= KEPT_BUFFER_BYTES {
            self.buffer.replace(buffer);
        }
    }

    /// Tells the peer of `pool` the first time, and resolves to the lane that it will use.
    pub(crate) fn lane_for(
        self: &Rc<Self>,
        pool: &PoolCore,
        forced: Option<Lane>,
    ) -> impl Future<Output = Result<Lane, Cause>> + use<> {
        let announce = || {
            let lanes = self.allowed_lanes(&pool.region, forced);
            // A source that is told of no lane works out why it cannot map the pool.
            if lanes.is_empty() && (forced != Some(Lane::Mapped) || self.peer.exit.is_some()) {
                return watch::Sender::new(Some(Err(unavailable(forced))));
            }
            let is_written = lanes.iter().any(|lane| matches!(lane, Lane::Mapped | Lane::Put));
            let exports =
                if is_written || lanes.is_empty() { pool.region.exports() } else { Vec::new() };
            let may_map = self.peer.exit.is_some() && is_written;
            let ipc = if may_map { pool.region.ipc_exports() } else { &[] };
            if !ipc.is_empty() {
                self.exported.borrow_mut().insert(pool.id, Arc::clone(&pool.region));
            }
            self.send(&Message::Pool {
                id: pool.id,
                layout: Arc::clone(&pool.layout),
                on_device: pool.region.device().map(|_| ipc.to_vec()),
                lanes,
                exports,
            });
            watch::Sender::new(None)
        };
        let mut announced = self.announced.borrow_mut();
        let answer = self
            .link
            .is_open()
            .then(|| announced.entry(pool.id).or_insert_with(announce).subscribe());
        let (connection, region) = (Rc::clone(self), Arc::clone(&pool.region));
        async move {
            let mut answer = answer.ok_or_else(|| connection.closed())?;
            let answer = answer.wait_for(Option::is_some).await.ok().and_then(|lane| lane.clone());
            let fenced =
                || connection.link.one_sided().is_some_and(|link| link.closing_stops_puts());
            let lane = match answer.ok_or_else(|| connection.closed())?? {
                _ if !connection.link.is_open() => return Err(connection.closed()),
                Lane::Put if !fenced() && connection.peer.has_version_2() => Lane::Staged,
                Lane::Put if !fenced() => Lane::Packed,
                lane => lane,
            };
            if forced.is_some_and(|forced| forced != lane) {
                return Err(unavailable(forced));
            }
            if lane == Lane::Put {
                connection.link.expose(&region);
            }
            Ok(lane)
        }
    }

    /// The lanes that this target allows for a pool, best first. It announces any ring that they need.
    fn allowed_lanes(&self, pool: &Region, forced: Option<Lane>) -> Vec<Lane> {
        let (peer, on_device) = (&self.peer, pool.device().is_some());
        // Only a kernel that scatters can sum a GPU's bytes.
        let takes_writes = !(peer.checksums && on_device);
        let works = |&lane: &Lane| match lane {
            _ if forced.is_some_and(|forced| forced != lane) => false,
            // Without a way to see the source exit, a quarantine might never end (S3).
            Lane::Mapped => takes_writes && peer.exit.is_some(),
            Lane::Put => takes_writes,
            Lane::Staged => peer.has_version_2() && self.inbox.offer(pool, forced.is_some()),
            Lane::Read => self.reads.reads_memory() && !on_device,
            Lane::Packed => true,
        };
        [Lane::Mapped, Lane::Put, Lane::Staged, Lane::Read, Lane::Packed]
            .into_iter()
            .filter(works)
            .collect()
    }

    /// The route of a delivery that is still running.
    pub(super) fn route(&self, session: SessionId) -> Option<Route> {
        self.deliveries.borrow().get(&session).cloned()
    }

    pub(crate) fn retire_pool(&self, id: u64) {
        if self.announced.borrow_mut().remove(&id).is_some() || self.inbox.has_announced(id) {
            self.send(&Message::PoolRetired { id });
        }
        self.unpacking.forget_pool(id);
        self.remote_pools.borrow().values().for_each(|pool| pool.forget_pool(id));
    }

    pub(crate) fn closed(&self) -> Cause {
        Cause::PeerLost(format!("the connection to {} closed", self.peer.address))
    }

    /// A transmission to or from this peer that has not started.
    pub(crate) fn transmission(&self, lane: Lane) -> Transmission {
        Transmission {
            peer: self.peer.address,
            peer_rank: self.peer.shard.rank(),
            transport: self.peer.transport,
            route: self.link.route().to_owned(),
            lane,
            blocks: 0,
            bytes: 0,
            delay: Duration::ZERO,
            duration: Duration::ZERO,
        }
    }
}
