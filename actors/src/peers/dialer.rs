//! Connects to peers on demand: one attempt at a time for each address, with a growing pause.

use std::cell::RefCell;
use std::future::pending;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use kvferry_transports::tasks;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::connection::Connection;
use super::establish::{establish, own_hello};
use super::handshake::{Failure, Hello, lost};
use super::peer::PeerContext;
use super::reach::Resolver;
use crate::{Address, Cause, limits};

/// The wait for the connection that ours duplicated, before we dial again.
const DUPLICATE_WAIT: Duration = Duration::from_millis(500);
/// The pause between attempts at one address doubles, within these bounds.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
/// After this long without an attempt, the pause is forgotten.
const BACKOFF_MEMORY: Duration = Duration::from_secs(3);

/// A connection, and the address at which it was made.
pub(super) type Reached = (SocketAddr, Rc<Connection>);

enum Dial {
    /// It holds what has gone wrong so far.
    Trying(Option<Cause>),
    Ended(Result<Reached, Cause>),
}

pub(crate) struct Dialer {
    local: Rc<PeerContext>,
    hello: Hello,
    /// Whoever waits for a dial holds one of its receivers.
    dialing: RefCell<HashMap<Address, watch::Sender<Dial>>>,
    /// It limits the attempts that nobody waits for any more.
    unwanted_dials: Semaphore,
    /// When the last attempt at an address ended, and how long the next must wait after that.
    backoff: RefCell<HashMap<Address, (Instant, Duration)>>,
    resolver: Resolver,
}

impl Dialer {
    pub(crate) fn new(local: Rc<PeerContext>, incarnation: u64, port: u16, has_ucx: bool) -> Self {
        let hello = own_hello(&local.settings, incarnation, port, has_ucx);
        let (dialing, backoff) = Default::default();
        Self {
            local,
            hello,
            dialing,
            unwanted_dials: Semaphore::new(limits::UNWANTED_DIALS),
            backoff,
            resolver: Resolver::default(),
        }
    }

    /// Starts connecting at once, so that several calls overlap however they are awaited. A peer
    /// that is slow, or cuts the handshake short, is tried again for as long as anyone waits.
    pub(super) fn connect(
        self: &Rc<Self>,
        address: &Address,
    ) -> impl Future<Output = Result<Reached, Cause>> + use<> {
        let known = self.local.connections.at(address).ok_or_else(|| {
            let mut dialing = self.dialing.borrow_mut();
            dialing
                .entry(address.clone())
                .or_insert_with(|| self.start_dialing(address.clone()))
                .subscribe()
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

    pub(super) fn has_tls(&self) -> bool {
        self.local.settings.credentials.get().tls.is_some()
    }

    /// Runs the handshake of a socket that was `dialed`, or else accepted. What holds it up is noted
    /// for any dial to the same peer.
    pub(super) async fn establish(
        &self,
        socket: TcpStream,
        dialed: Option<&Address>,
    ) -> Result<u64, Failure> {
        let report_delay = |listening: SocketAddr, cause| {
            if let Some(dial) = self.dialing.borrow().get(dialed.unwrap_or(&listening.into())) {
                dial.send_replace(Dial::Trying(Some(cause)));
            }
        };
        let established =
            establish(&self.local, &self.hello, socket, dialed.is_some(), report_delay);
        let ledger = &self.local.connections.ledger;
        established
            .await
            .inspect_err(|it| ledger.stats().refused_handshakes[it.refusal as usize] += 1)
    }

    /// What is holding up a dial to one of `addresses`.
    pub(super) fn delay_at(&self, addresses: &[Address]) -> Option<Cause> {
        let dialing = self.dialing.borrow();
        addresses.iter().find_map(|address| match &*dialing.get(address)?.borrow() {
            Dial::Trying(cause) => cause.clone(),
            Dial::Ended(_) => None,
        })
    }

    fn start_dialing(self: &Rc<Self>, address: Address) -> watch::Sender<Dial> {
        let (dial, dialer) = (watch::Sender::new(Dial::Trying(None)), Rc::clone(self));
        let listed = dial.clone();
        tasks::spawn(async move {
            let result = loop {
                let attempted = tokio::select! {
                    biased;
                    () = dialer.is_one_too_many(&dial) => break Err(Cause::Cancelled),
                    attempted = dialer.attempt(&address) => attempted,
                };
                match attempted {
                    Err(Failure { cause, is_transient: true, .. }) if !dial.is_closed() => {
                        dial.send_replace(Dial::Trying(Some(cause)));
                    }
                    ended => break ended.map_err(|failure| failure.cause),
                }
            };
            dialer.dialing.borrow_mut().remove(&address);
            dial.send_replace(Dial::Ended(result));
        });
        listed
    }

    /// An attempt outlives those who waited for it, or requests with short deadlines might never
    /// see one end. This resolves if too many attempts have (S8).
    async fn is_one_too_many(&self, dial: &watch::Sender<Dial>) {
        dial.closed().await;
        if let Ok(_place) = self.unwanted_dials.try_acquire() {
            pending::<()>().await;
        }
    }

    /// Even a connection that was made counts as an attempt, so that one which keeps breaking is
    /// not remade in a tight loop.
    async fn attempt(&self, address: &Address) -> Result<Reached, Failure> {
        let is_recent = |(ended, _): &(Instant, Duration)| ended.elapsed() < BACKOFF_MEMORY;
        let last = self.backoff.borrow().get(address).copied().filter(is_recent);
        if let Some((ended, pause)) = last {
            sleep_until(ended + pause).await;
        }
        let dialed = self.dial(address).await;
        let mut backoff = self.backoff.borrow_mut();
        if backoff.len() == backoff.capacity() {
            backoff.retain(|_, last| is_recent(last));
        }
        let pause = last.map_or(BACKOFF.0, |(_, pause)| BACKOFF.1.min(2 * pause));
        backoff.insert(address.clone(), (Instant::now(), pause));
        dialed
    }

    async fn dial(&self, address: &Address) -> Result<Reached, Failure> {
        let (connecting, connections) = (self.resolver.connect(address), &self.local.connections);
        let socket =
            connecting.await.inspect_err(|_| connections.ledger.stats().failed_dials += 1)?;
        let at = match address {
            Address::Ip(address) => *address,
            Address::Name(..) => socket.peer_addr().map_err(lost)?,
        };
        let peer = self.establish(socket, Some(address)).await?;
        let _ =
            timeout(DUPLICATE_WAIT, connections.until(|| connections.get(peer).is_some())).await;
        let Some(connection) = connections.get(peer) else {
            let busy = || Cause::PeerLost(format!("{address} has yet to finish another handshake"));
            return Err(self.delay_at(std::slice::from_ref(address)).unwrap_or_else(busy).into());
        };
        connections.set_address(address.clone(), (at, peer));
        Ok((at, connection))
    }
}
