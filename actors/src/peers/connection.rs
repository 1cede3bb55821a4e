//! One peer's link, and what each side knows of the other's pools and sessions.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use kvferry_transports::background::Queue;
use kvferry_transports::memory::Region;
use kvferry_transports::{ExitWatch, Link, TransportError};
use tokio::sync::watch;

use crate::lanes::packed::PackedReceiver;
use crate::lanes::remote_pool::{RemotePool, allowed_lanes, unavailable};
use crate::sessions::delivery::TargetSession;
use crate::sessions::source::SourceSession;
use crate::sessions::table::Mailbox;

use crate::formatter::{Plan, Share};
use crate::pool::PoolCore;
use crate::wire::{Message, SessionId};
use crate::{Cause, Lane, Shard, Transmission, Transport};

/// An encoding buffer larger than this is not kept between messages.
const KEPT_BUFFER_BYTES: usize = 64 << 10;

type LaneAnswer = Option<Result<Lane, Cause>>;

pub(crate) struct PeerInfo {
    pub(crate) incarnation: u64,
    pub(crate) address: SocketAddr,
    pub(crate) shard: Shard,
    pub(crate) transport: Transport,
    /// Whether either end asked for checksums.
    pub(crate) checksums: bool,
    pub(crate) on_this_host: bool,
    /// Present if the peer is in this PID namespace, and linked by UCX.
    pub(crate) pid: Option<i32>,
    /// Present if the peer is provably a process on this host.
    pub(crate) exit: Option<Rc<ExitWatch>>,
    /// For calls that may wait for the peer's process or its GPU.
    pub(crate) queue: Rc<Queue>,
}

pub(crate) struct Connection {
    pub(crate) link: Rc<Link>,
    pub(crate) peer: PeerInfo,
    pub(crate) said_goodbye: Cell<bool>,
    /// Our deliveries that this peer feeds.
    pub(crate) deliveries: RefCell<HashMap<SessionId, Route>>,
    /// The peer's requests to us.
    pub(crate) claims: RefCell<HashMap<SessionId, Serving>>,
    /// Our pools that the peer has been told of, with its answer once it has come.
    pub(crate) announced: RefCell<HashMap<u64, watch::Sender<LaneAnswer>>>,
    /// Device memory that the peer may have mapped. CUDA forbids freeing it until that has ended.
    pub(crate) lent: RefCell<HashMap<u64, Arc<Region>>>,
    pub(crate) remote_pools: RefCell<HashMap<u64, Rc<RemotePool>>>,
    /// Shares by turn, from the peer and to it.
    pub(crate) shares_in: Cache<u32, Share>,
    pub(crate) shares_out: Cache<u32, Share>,
    /// By our pool and turn.
    pub(crate) unpacking: Cache<(u64, u32), Plan<1>>,
    buffer: RefCell<Vec<u8>>,
}

pub(crate) struct Route {
    pub(crate) session: Mailbox<TargetSession>,
    pub(crate) leg: usize,
    /// Chunks are placed only while this is here (S3).
    pub(crate) landing: Option<PackedReceiver>,
}

pub(crate) enum Serving {
    /// At the matching, under this request id.
    Waiting(String),
    Leg {
        source: Mailbox<SourceSession>,
        leg: usize,
        ended: bool,
    },
}

pub(crate) struct Cache<K, V>(RefCell<HashMap<K, Rc<V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + std::hash::Hash, V> Cache<K, V> {
    pub(crate) fn get_or(&self, key: K, make: impl FnOnce() -> V) -> Rc<V> {
        Rc::clone(self.0.borrow_mut().entry(key).or_insert_with(|| Rc::new(make())))
    }
}

impl<V> Cache<(u64, u32), V> {
    fn forget_pool(&self, id: u64) {
        self.0.borrow_mut().retain(|&(pool, _), _| pool != id);
    }
}

impl Connection {
    pub(crate) fn new(link: Rc<Link>, peer: PeerInfo) -> Rc<Self> {
        Rc::new(Self {
            link,
            peer,
            said_goodbye: Cell::new(false),
            deliveries: RefCell::default(),
            claims: RefCell::default(),
            announced: RefCell::default(),
            lent: RefCell::default(),
            remote_pools: RefCell::default(),
            shares_in: Cache::default(),
            shares_out: Cache::default(),
            unpacking: Cache::default(),
            buffer: RefCell::default(),
        })
    }

    pub(crate) fn send(&self, message: &Message) {
        let mut buffer = self.buffer.take();
        message.encode(1, &mut buffer);
        self.link.send_message(&buffer);
        if buffer.capacity() <= KEPT_BUFFER_BYTES {
            self.buffer.replace(buffer);
        }
    }

    /// Returns whether every put so far has landed. If not, none ever can be shown to have, so the
    /// link is closed.
    pub(crate) fn flush(&self) -> impl Future<Output = bool> + use<> {
        let (link, flushing) = (Rc::clone(&self.link), self.link.flush());
        async move {
            let landed = flushing.await;
            if !landed {
                link.close(TransportError::Ucx { action: "flush", reason: "a put failed".into() });
            }
            landed
        }
    }

    pub(crate) fn can_send(&self) -> bool {
        self.link.is_drained() && self.link.has_credit()
    }

    /// Tells the peer of `pool` the first time, and resolves to the lane that it will use.
    pub(crate) fn lane_for(
        self: &Rc<Self>,
        pool: &PoolCore,
        forced: Option<Lane>,
    ) -> impl Future<Output = Result<Lane, Cause>> + use<> {
        let announce = || {
            let lanes = allowed_lanes(forced, self.peer.exit.is_some());
            let exports = if lanes == [Lane::Packed] { Vec::new() } else { pool.region.exports() };
            let ipc = if lanes.contains(&Lane::Mapped) { pool.region.ipc_exports() } else { &[] };
            if !ipc.is_empty() {
                self.lent.borrow_mut().insert(pool.id, Arc::clone(&pool.region));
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

    pub(crate) fn retire_pool(&self, id: u64) {
        if self.announced.borrow_mut().remove(&id).is_some() {
            self.send(&Message::PoolRetired { id });
        }
        self.unpacking.forget_pool(id);
        for pool in self.remote_pools.borrow().values() {
            pool.direct.forget_pool(id);
            pool.packing.forget_pool(id);
        }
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
