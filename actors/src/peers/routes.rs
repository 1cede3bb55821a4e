//! Hints, and the connections, shares and lanes that they have led to.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::connection::Connection;
use crate::formatter::Share;
use crate::{Address, Lane};

/// With more groups than this, all are forgotten (S8).
const KNOWN_GROUPS: usize = 1024;

/// Where a request's keys live.
#[derive(Debug)]
pub(crate) struct Hint {
    pub(crate) addresses: Arc<[Address]>,
    pub(crate) submitted: Instant,
    /// The incarnations of the counterparts, as the hint found them.
    pub(super) met: OnceLock<Arc<[u64]>>,
    /// It is set while a task connects for the hint. Dropping it ends that task.
    pub(super) connecting: OnceLock<oneshot::Sender<()>>,
}

impl Hint {
    pub(crate) fn new(addresses: Arc<[Address]>, submitted: Instant) -> Self {
        let (met, connecting) = Default::default();
        Self { addresses, submitted, met, connecting }
    }
}

pub(crate) struct Routes {
    /// It picks among replicas.
    pub(crate) turn: u32,
    pub(crate) sources: Rc<[Source]>,
}

#[derive(Clone)]
pub(crate) struct Source {
    /// The address as the hint gave it, or that its name has led to.
    pub(crate) address: SocketAddr,
    pub(crate) connection: Rc<Connection>,
    pub(crate) share: Rc<Share>,
    pub(crate) lane: Lane,
}

impl Source {
    /// The lane that was agreed, unless reading has failed since.
    pub(crate) fn lane_now(&self) -> Lane {
        let is_lost = self.lane == Lane::Read && !self.connection.reads.reads_memory();
        if is_lost { Lane::Packed } else { self.lane }
    }
}

type PoolAndTurn = (u64, u32);

/// The ranks of a source group that this one deals with.
pub(super) struct Group {
    pub(super) peers: Vec<(SocketAddr, Rc<Connection>)>,
    pub(super) incarnations: Arc<[u64]>,
    pub(super) turns: u32,
    pub(super) sources: RefCell<HashMap<PoolAndTurn, Rc<[Source]>>>,
}

impl Group {
    fn is_connected(&self) -> bool {
        self.peers.iter().all(|(_, connection)| connection.link.is_open())
    }

    /// A rank that is not the incarnation that the hint found (S5).
    pub(super) fn restarted_since(&self, hint: &Hint) -> Option<SocketAddr> {
        let mut hinted = self.peers.iter().zip(hint.met.get()?.iter());
        let restarted = hinted.find(|((_, now), then)| now.peer.incarnation != **then);
        restarted.map(|((address, _), _)| *address)
    }
}

/// What earlier hints have led to, by their addresses, until a connection or a pool comes or goes.
#[derive(Default)]
pub(crate) struct KnownRoutes(RefCell<HashMap<Vec<Address>, Rc<Group>>>);

impl KnownRoutes {
    pub(crate) fn forget(&self) {
        self.0.take();
    }

    pub(super) fn get(&self, addresses: &[Address]) -> Option<Rc<Group>> {
        self.0.borrow().get(addresses).filter(|group| group.is_connected()).cloned()
    }

    pub(super) fn insert(&self, addresses: &[Address], group: &Rc<Group>) {
        let mut known = self.0.borrow_mut();
        if known.len() == KNOWN_GROUPS {
            known.clear();
        }
        known.extend(group.is_connected().then(|| (addresses.to_vec(), Rc::clone(group))));
    }
}
