//! The engine's connections: one a peer, however many sessions run and whoever dialed.

use std::cell::RefCell;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use kvferry_transports::machine::RAISE_DESCRIPTORS;
use kvferry_transports::{TransportError, background};
use rustix::io::Errno;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::connection::Connection;
use super::establish::{self, Failure, GREETING_TIMEOUT};
use crate::engine::event_loop::Core;
use crate::{Cause, limits};

/// The wait after the system refuses to accept a connection.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// The wait for the connection that ours duplicated, before we dial again.
const DUPLICATE_WAIT: Duration = Duration::from_millis(500);

/// The pause between attempts at one address doubles, within these bounds.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
/// After this long without an attempt, the pause is forgotten.
const BACKOFF_MEMORY: Duration = Duration::from_secs(3);

enum Dial {
    /// With what has gone wrong so far.
    Trying(Option<Cause>),
    Ended(Result<Rc<Connection>, Cause>),
}

pub(crate) struct Connections {
    /// By incarnation. An engine that dials itself also has the accepting end, under `true`.
    connections: RefCell<HashMap<(u64, bool), Rc<Connection>>>,
    addresses: RefCell<HashMap<SocketAddr, u64>>,
    /// Whoever waits for a dial holds one of its receivers.
    dialing: RefCell<HashMap<SocketAddr, watch::Sender<Dial>>>,
    /// For attempts that nobody waits for any more.
    unwanted_dials: Semaphore,
    reserved: RefCell<HashSet<u64>>,
    /// When the last attempt at an address ended, and how long the next must wait after that.
    backoff: RefCell<HashMap<SocketAddr, (Instant, Duration)>>,
}

/// Marks a peer's connection as the one to keep, until its handshake ends.
pub(crate) struct Reservation<'a>(&'a Connections, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.reserved.borrow_mut().remove(&self.1);
    }
}

impl Connections {
    pub(crate) fn new() -> Self {
        let (connections, addresses, dialing, reserved, backoff) = Default::default();
        let unwanted_dials = Semaphore::new(limits::UNWANTED_DIALS);
        Self { connections, addresses, dialing, unwanted_dials, reserved, backoff }
    }

    pub(crate) async fn accept(core: Rc<Core>, listener: TcpListener) {
        let mut pending = Vec::new();
        loop {
            let Ok((socket, address)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            // Clients that say nothing must not keep real peers out, so the oldest goes.
            pending.retain(|handshake: &JoinHandle<()>| !handshake.is_finished());
            if pending.len() == limits::HANDSHAKES {
                pending.remove(0).abort();
            }
            let core = Rc::clone(&core);
            pending.push(spawn_local(async move {
                if let Err(Failure { cause, .. }) = establish::meet(&core, socket, false).await {
                    background::log(
                        move || tracing::warn!(%address, %cause, "a peer was not admitted"),
                    );
                }
            }));
            // A flood of connections must not starve the transfers.
            yield_now().await;
        }
    }

    /// Starts connecting at once, so that several calls overlap however they are awaited. A peer
    /// that is slow, or cuts the handshake short, is tried again for as long as anyone waits.
    pub(crate) fn connect(
        core: &Rc<Core>,
        address: SocketAddr,
    ) -> impl Future<Output = Result<Rc<Connection>, Cause>> + use<> {
        let connections = &core.connections;
        let known =
            connections.addresses.borrow().get(&address).and_then(|&peer| connections.get(peer));
        let known = known.ok_or_else(|| {
            let mut dialing = connections.dialing.borrow_mut();
            dialing.entry(address).or_insert_with(|| Self::start_dialing(core, address)).subscribe()
        });
        async move {
            let mut dialing = match known {
                Ok(connection) => return Ok(connection),
                Err(dialing) => dialing,
            };
            match dialing.wait_for(|dial| matches!(dial, Dial::Ended(_))).await.as_deref() {
                Ok(Dial::Ended(result)) => result.clone(),
                _ => Err(Cause::Shutdown),
            }
        }
    }

    /// Notes what is holding up the dial to `address`, if there is one.
    pub(crate) fn report_delay(&self, address: SocketAddr, cause: Cause) {
        if let Some(dial) = self.dialing.borrow().get(&address) {
            dial.send_replace(Dial::Trying(Some(cause)));
        }
    }

    /// What is holding up a dial to one of `addresses`.
    pub(crate) fn delay_at(&self, addresses: &[SocketAddr]) -> Option<Cause> {
        let dialing = self.dialing.borrow();
        addresses.iter().find_map(|address| match &*dialing.get(address)?.borrow() {
            Dial::Trying(cause) => cause.clone(),
            Dial::Ended(_) => None,
        })
    }

    fn start_dialing(core: &Rc<Core>, address: SocketAddr) -> watch::Sender<Dial> {
        let (dial, core) = (watch::Sender::new(Dial::Trying(None)), Rc::clone(core));
        let listed = dial.clone();
        spawn_local(async move {
            let connections = &core.connections;
            let result = loop {
                let attempted = tokio::select! {
                    biased;
                    () = connections.is_one_too_many(&dial) => break Err(Cause::Cancelled),
                    attempted = Self::attempt(&core, address) => attempted,
                };
                match attempted {
                    Err(Failure { cause, is_transient: true }) if !dial.is_closed() => {
                        dial.send_replace(Dial::Trying(Some(cause)));
                    }
                    ended => break ended.map_err(|failure| failure.cause),
                }
            };
            connections.dialing.borrow_mut().remove(&address);
            dial.send_replace(Dial::Ended(result));
        });
        listed
    }

    /// An attempt outlives those who waited for it, or requests with short deadlines might never
    /// see one end. This resolves if too many have (S8).
    async fn is_one_too_many(&self, dial: &watch::Sender<Dial>) {
        dial.closed().await;
        if let Ok(_place) = self.unwanted_dials.try_acquire() {
            pending::<()>().await;
        }
    }

    /// Even a connection that was made counts as an attempt, so that one which keeps breaking is
    /// not remade in a tight loop.
    async fn attempt(core: &Rc<Core>, address: SocketAddr) -> Result<Rc<Connection>, Failure> {
        let is_recent = |(ended, _): &(Instant, Duration)| ended.elapsed() < BACKOFF_MEMORY;
        let last = core.connections.backoff.borrow().get(&address).copied().filter(is_recent);
        if let Some((ended, pause)) = last {
            sleep_until(ended + pause).await;
        }
        let dialed = Self::dial(core, address).await;
        let mut backoff = core.connections.backoff.borrow_mut();
        if backoff.len() == backoff.capacity() {
            backoff.retain(|_, last| is_recent(last));
        }
        let pause = last.map_or(BACKOFF.0, |(_, pause)| BACKOFF.1.min(2 * pause));
        backoff.insert(address, (Instant::now(), pause));
        dialed
    }

    async fn dial(core: &Rc<Core>, address: SocketAddr) -> Result<Rc<Connection>, Failure> {
        let connecting = timeout(GREETING_TIMEOUT, TcpStream::connect(address));
        let socket = connecting.await.map_err(|_| establish::unanswered(address))?;
        let socket = socket.map_err(|error| cannot_connect(address, &error))?;
        let (peer, connections) = (establish::meet(core, socket, true).await?, &core.connections);
        let _ = timeout(DUPLICATE_WAIT, core.until(|| connections.get(peer).is_some())).await;
        let Some(connection) = connections.get(peer) else {
            let busy = || Cause::PeerLost(format!("{address} has yet to finish another handshake"));
            return Err(connections.delay_at(&[address]).unwrap_or_else(busy).into());
        };
        connections.addresses.borrow_mut().insert(address, peer);
        Ok(connection)
    }

    /// `None` if the peer already has a connection, or is about to.
    pub(crate) fn reserve(&self, peer: u64) -> Option<Reservation<'_>> {
        let free = self.get(peer).is_none() && self.reserved.borrow_mut().insert(peer);
        free.then(|| Reservation(self, peer))
    }

    pub(crate) fn insert(&self, core: &Core, connection: Rc<Connection>, dialed: bool) {
        let peer = connection.peer.incarnation;
        let key = (peer, peer == core.shared.incarnation && !dialed);
        // Closing the old link stops its writes before the new one can answer a probe (S3).
        if let Some(old) = self.connections.borrow_mut().insert(key, connection) {
            old.link.close(TransportError::Closed);
        }
        self.announce_change(core);
    }

    pub(crate) fn remove(&self, core: &Core, connection: &Rc<Connection>) {
        self.connections.borrow_mut().retain(|_, known| !Rc::ptr_eq(known, connection));
        self.addresses.borrow_mut().retain(|_, &mut peer| self.get(peer).is_some());
        self.announce_change(core);
    }

    pub(crate) fn all(&self) -> Vec<Rc<Connection>> {
        self.connections.borrow().values().cloned().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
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

fn cannot_connect(address: SocketAddr, error: &io::Error) -> Failure {
    let is_ours = Errno::from_io_error(error) == Some(Errno::MFILE);
    let remedy = if is_ours { RAISE_DESCRIPTORS } else { "is it running?" };
    let cause = Cause::PeerLost(format!("cannot connect to {address}: {error}; {remedy}"));
    Failure { cause, is_transient: false }
}
