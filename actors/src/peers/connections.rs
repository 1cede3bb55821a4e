//! The engine's connections: one for each peer, however many sessions run and whoever dialed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use kvferry_transports::TransportError;
use tokio::sync::Notify;

use super::connection::Connection;
use super::routes::KnownRoutes;
use crate::Address;
use crate::ledger::Ledger;
use crate::wire::Message;

/// How many confirmed-dead sources to remember. An entry is needed only until its quarantined
/// sessions are next polled.
const REMEMBERED_DEATHS: usize = 4096;

#[derive(Default)]
pub(crate) struct Connections {
    /// The key is the peer's incarnation. An engine that dials itself also keeps the accepting end,
    /// under `true`.
    open: RefCell<HashMap<(u64, bool), Rc<Connection>>>,
    /// Where each address has led, and the incarnation that answered there.
    addresses: RefCell<HashMap<Address, (SocketAddr, u64)>>,
    /// Whether this engine is draining, which each peer is told.
    is_draining: Cell<bool>,
    reserved: RefCell<HashSet<u64>>,
    /// Incarnations whose death the caller has confirmed, the latest first.
    dead: RefCell<VecDeque<u64>>,
    pub(crate) routes: KnownRoutes,
    /// It fires when a connection comes or goes, and on a confirmed death.
    changed: Notify,
    pub(super) ledger: Arc<Ledger>,
}

/// Marks a peer's connection as the one to keep, until its handshake ends.
pub(super) struct Reservation<'a>(&'a Connections, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.reserved.borrow_mut().remove(&self.1);
    }
}

impl Connections {
    pub(crate) fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, ..Self::default() }
    }

    pub(crate) fn all(&self) -> Vec<Rc<Connection>> {
        self.open.borrow().values().cloned().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }

    pub(crate) fn retire_pool(&self, id: u64) {
        self.routes.forget();
        self.all().iter().for_each(|connection| connection.retire_pool(id));
    }

    pub(crate) fn confirm_dead(&self, incarnation: u64) {
        self.dead.borrow_mut().truncate(REMEMBERED_DEATHS - 1);
        self.dead.borrow_mut().push_front(incarnation);
        let theirs = self.all().into_iter().filter(|it| it.peer.incarnation == incarnation);
        theirs.for_each(|connection| connection.link.close(TransportError::Closed));
        self.changed.notify_waiters();
    }

    pub(crate) fn announce_draining(&self) {
        if !self.is_draining.replace(true) {
            self.all().iter().for_each(|connection| connection.send(&Message::Draining));
        }
    }

    /// Gives the ledger the hinted addresses whose engines are draining.
    pub(super) fn list_draining(&self) {
        let addresses = self.addresses.borrow();
        let draining = addresses.keys().filter(|address| self.is_draining_at(address));
        *self.ledger.draining() = draining.cloned().collect();
    }

    pub(crate) fn is_draining_at(&self, address: &Address) -> bool {
        self.at(address).is_some_and(|(_, connection)| connection.is_draining.get())
    }

    /// Resolves once a condition on the connections holds.
    pub(crate) async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.changed.notified().await;
        }
    }

    pub(super) fn is_confirmed_dead(&self, incarnation: u64) -> bool {
        self.dead.borrow().contains(&incarnation)
    }

    pub(super) fn get(&self, peer: u64) -> Option<Rc<Connection>> {
        self.open.borrow().get(&(peer, false)).filter(|known| known.link.is_open()).cloned()
    }

    pub(super) fn at(&self, address: &Address) -> Option<(SocketAddr, Rc<Connection>)> {
        let (at, peer) = *self.addresses.borrow().get(address)?;
        Some((at, self.get(peer)?))
    }

    pub(super) fn set_address(&self, address: Address, answer: (SocketAddr, u64)) {
        self.addresses.borrow_mut().insert(address, answer);
        self.list_draining();
    }

    /// `None` if the peer already has a connection, or is about to.
    pub(super) fn reserve(&self, peer: u64) -> Option<Reservation<'_>> {
        let free = self.get(peer).is_none() && self.reserved.borrow_mut().insert(peer);
        free.then(|| Reservation(self, peer))
    }

    /// `from_itself` marks the accepting end of an engine's connection to itself.
    pub(super) fn insert(&self, connection: Rc<Connection>, from_itself: bool) {
        let key = (connection.peer.incarnation, from_itself);
        if self.is_draining.get() {
            connection.send(&Message::Draining);
        }
        // Closing the old link stops its writes before the new one can answer a probe (S3).
        if let Some(old) = self.open.borrow_mut().insert(key, connection) {
            old.link.close(TransportError::Closed);
        }
        self.announce_change();
    }

    pub(super) fn remove(&self, connection: &Rc<Connection>) {
        self.open.borrow_mut().retain(|_, known| known != connection);
        self.addresses.borrow_mut().retain(|_, &mut (_, peer)| self.get(peer).is_some());
        self.announce_change();
    }

    /// A connection that ends while this engine stops is no fault of the peer's.
    pub(super) fn count_parting(&self, was_announced: bool) {
        self.ledger.stats().lost_peers += u64::from(!was_announced && !self.is_draining.get());
    }

    fn announce_change(&self) {
        self.ledger.stats().peers = self.open.borrow().len();
        self.routes.forget();
        self.list_draining();
        self.changed.notify_waiters();
    }
}
