//! The engine's connections: one a peer, however many sessions run and whoever dialed.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use kvferry_transports::TransportError;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::connection::Connection;
use super::driver::Core;
use super::handshake;
use crate::{Cause, limits};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait for the connection that ours duplicated, or after the system refuses to accept one.
const RETRY: Duration = Duration::from_millis(100);

/// The pause between attempts at one address doubles, within these bounds.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
/// After this long without an attempt, the pause is forgotten.
const BACKOFF_MEMORY: Duration = Duration::from_secs(3);

type Dialed = Option<Result<Rc<Connection>, Cause>>;

#[derive(Default)]
pub(super) struct Directory {
    /// By incarnation. An engine that dials itself also has the accepting end, under `true`.
    connections: RefCell<HashMap<(u64, bool), Rc<Connection>>>,
    addresses: RefCell<HashMap<SocketAddr, u64>>,
    dialing: RefCell<HashMap<SocketAddr, watch::Receiver<Dialed>>>,
    reserved: RefCell<HashSet<u64>>,
    /// When the last attempt at an address ended, and how long the next must wait after that.
    backoff: RefCell<HashMap<SocketAddr, (Instant, Duration)>>,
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
        let mut pending = Vec::new();
        loop {
            let Ok((socket, address)) = listener.accept().await else {
                sleep(RETRY).await;
                continue;
            };
            // Clients that say nothing must not keep real peers out, so the oldest goes.
            pending.retain(|handshake: &JoinHandle<()>| !handshake.is_finished());
            if pending.len() == limits::HANDSHAKES {
                pending.remove(0).abort();
            }
            let core = Rc::clone(&core);
            pending.push(spawn_local(async move {
                let met = timeout(HANDSHAKE_TIMEOUT, handshake::meet(&core, socket, false)).await;
                if let Ok(Err(cause)) = met {
                    tracing::warn!(%address, %cause, "a peer was not admitted");
                }
            }));
            // A flood of connections must not starve the transfers.
            yield_now().await;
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
            let pause = core.directory.back_off(address).await;
            let dialed = timeout(HANDSHAKE_TIMEOUT, Self::dial(&core, address)).await;
            core.directory.backoff.borrow_mut().insert(address, (Instant::now(), pause));
            core.directory.dialing.borrow_mut().remove(&address);
            result.send_replace(Some(dialed.unwrap_or_else(|_| Err(silent()))));
        });
        dialing
    }

    /// Waits out the pause, and returns the next. Even a connection that was made counts as an
    /// attempt, so that one which keeps breaking is not remade in a tight loop.
    async fn back_off(&self, address: SocketAddr) -> Duration {
        self.backoff.borrow_mut().retain(|_, (ended, _)| ended.elapsed() < BACKOFF_MEMORY);
        let last = self.backoff.borrow().get(&address).copied();
        let Some((ended, pause)) = last else { return BACKOFF.0 };
        sleep_until(ended + pause).await;
        BACKOFF.1.min(2 * pause)
    }

    async fn dial(core: &Rc<Core>, address: SocketAddr) -> Result<Rc<Connection>, Cause> {
        let mut retries = 0..2;
        loop {
            let socket = TcpStream::connect(address).await.map_err(|error| {
                Cause::PeerLost(format!("cannot connect to {address}: {error}; is it running?"))
            })?;
            let peer = match handshake::meet(core, socket, true).await {
                // A link that has just come back, or a crowded listener, can cut a handshake short.
                Err(Cause::PeerLost(_)) if retries.next().is_some() => continue,
                met => met?,
            };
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
        core.known_routes.forget();
        core.changed.notify_waiters();
    }
}
