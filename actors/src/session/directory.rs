//! The engine's connections: one a peer, however many sessions run and whoever dialed.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use kvferry_transports::TransportError;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::driver::Core;
use super::handshake;
use crate::{Cause, limits};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait for the connection that ours duplicated, or after the system refuses to accept one.
const RETRY: Duration = Duration::from_millis(100);

type Dialed = Option<Result<Rc<Connection>, Cause>>;

#[derive(Default)]
pub(super) struct Directory {
    /// By incarnation. An engine that dials itself also has the accepting end, under `true`.
    connections: RefCell<HashMap<(u64, bool), Rc<Connection>>>,
    addresses: RefCell<HashMap<SocketAddr, u64>>,
    dialing: RefCell<HashMap<SocketAddr, watch::Receiver<Dialed>>>,
    reserved: RefCell<HashSet<u64>>,
    handshakes: Cell<usize>,
}

/// Marks a peer's connection as the one to keep, until its handshake ends.
pub(super) struct Reservation<'a>(&'a Directory, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.reserved.borrow_mut().remove(&self.1);
    }
}

impl Directory {
    pub(super) async fn accept(core: Rc<Core>, listener: TcpListener) {
        loop {
            let Ok((socket, address)) = listener.accept().await else {
                sleep(RETRY).await;
                continue;
            };
            if core.directory.handshakes.get() >= limits::HANDSHAKES {
                continue;
            }
            core.directory.handshakes.update(|count| count + 1);
            let core = Rc::clone(&core);
            spawn_local(async move {
                let met = timeout(HANDSHAKE_TIMEOUT, handshake::meet(&core, socket, false)).await;
                if let Ok(Err(cause)) = met {
                    tracing::warn!(%address, %cause, "a peer was not admitted");
                }
                core.directory.handshakes.update(|count| count - 1);
            });
        }
    }

    /// Starts connecting at once, so that several calls overlap however they are awaited.
    pub(super) fn connect(
        core: &Rc<Core>,
        address: SocketAddr,
    ) -> impl Future<Output = Result<Rc<Connection>, Cause>> + use<> {
        let directory = &core.directory;
        let known =
            directory.addresses.borrow().get(&address).and_then(|&peer| directory.get(peer));
        let known = known.ok_or_else(|| {
            let mut dialing = directory.dialing.borrow_mut();
            dialing.entry(address).or_insert_with(|| Self::start_dialing(core, address)).clone()
        });
        async move {
            let mut dialing = match known {
                Ok(connection) => return Ok(connection),
                Err(dialing) => dialing,
            };
            let dialed = dialing.wait_for(Option::is_some).await;
            dialed.ok().and_then(|dialed| dialed.clone()).unwrap_or(Err(Cause::Shutdown))
        }
    }

    fn start_dialing(core: &Rc<Core>, address: SocketAddr) -> watch::Receiver<Dialed> {
        let ((result, dialing), core) = (watch::channel(None), Rc::clone(core));
        spawn_local(async move {
            let silent = || Cause::PeerLost(format!("{address} did not answer within ten seconds"));
            let dialed = timeout(HANDSHAKE_TIMEOUT, Self::dial(&core, address)).await;
            core.directory.dialing.borrow_mut().remove(&address);
            result.send_replace(Some(dialed.unwrap_or_else(|_| Err(silent()))));
        });
        dialing
    }

    async fn dial(core: &Rc<Core>, address: SocketAddr) -> Result<Rc<Connection>, Cause> {
        loop {
            let socket = TcpStream::connect(address).await.map_err(|error| {
                Cause::PeerLost(format!("cannot connect to {address}: {error}; is it running?"))
            })?;
            let peer = handshake::meet(core, socket, true).await?;
            let _ = timeout(RETRY, core.until(|| core.directory.get(peer).is_some())).await;
            if let Some(connection) = core.directory.get(peer) {
                core.directory.addresses.borrow_mut().insert(address, peer);
                return Ok(connection);
            }
        }
    }

    /// `None` if the peer already has a connection, or is about to.
    pub(super) fn reserve(&self, peer: u64) -> Option<Reservation<'_>> {
        let free = self.get(peer).is_none() && self.reserved.borrow_mut().insert(peer);
        free.then(|| Reservation(self, peer))
    }

    pub(super) fn insert(&self, core: &Core, connection: Rc<Connection>, dialed: bool) {
        let peer = connection.peer.incarnation;
        let key = (peer, peer == core.shared.incarnation && !dialed);
        // Closing the old link stops its writes before the new one can answer a probe (S3).
        if let Some(old) = self.connections.borrow_mut().insert(key, connection) {
            old.link.close(TransportError::Closed);
        }
        self.announce_change(core);
    }

    pub(super) fn remove(&self, core: &Core, connection: &Rc<Connection>) {
        self.connections.borrow_mut().retain(|_, known| !Rc::ptr_eq(known, connection));
        self.addresses.borrow_mut().retain(|_, &mut peer| self.get(peer).is_some());
        self.announce_change(core);
    }

    pub(super) fn all(&self) -> Vec<Rc<Connection>> {
        self.connections.borrow().values().cloned().collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.connections.borrow().is_empty()
    }

    fn get(&self, peer: u64) -> Option<Rc<Connection>> {
        self.connections.borrow().get(&(peer, false)).filter(|known| known.link.is_open()).cloned()
    }

    fn announce_change(&self, core: &Core) {
        core.shared.ledger.stats().peers = self.connections.borrow().len();
        core.changed.notify_waiters();
    }
}
