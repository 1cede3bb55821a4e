//! The engine thread's view of both transports: opening links, polling and sleeping.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::sync::Notify;

use crate::ucx::{self, Context, Worker};
use crate::{Link, TransportError, tcp};

/// Tells the engine thread's loop that something happened outside its own polling.
#[derive(Debug, Default)]
pub struct Activity {
    noted: Cell<bool>,
    sleeping: Cell<bool>,
    wake: Notify,
}

impl Activity {
    /// Keeps the loop awake, or wakes it.
    pub fn note(&self) {
        self.noted.set(true);
        if self.sleeping.take() {
            self.wake.notify_one();
        }
    }
}

/// What a peer needs to open a UCX link to this engine.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Invitation(ucx::Invitation);

/// Our half of a UCX link that is being set up. It keeps frames that arrive early.
pub struct Doorway(ucx::Doorway);

impl Doorway {
    /// What to send to the peer.
    pub fn invitation(&self) -> Invitation {
        Invitation(self.0.invitation())
    }
}

/// The transports of one engine. It lives on the engine thread, inside a tokio `LocalSet`.
pub struct Network {
    worker: Option<Rc<Worker>>,
    activity: Rc<Activity>,
}

impl Network {
    /// Starts a UCX worker if there is a context. Built-in TCP is always available.
    pub fn new(context: Option<Arc<Context>>) -> Result<Self, TransportError> {
        Ok(Self { worker: context.map(Worker::new).transpose()?, activity: Rc::default() })
    }

    /// The flag that keeps [`sleep`](Self::sleep) from missing work.
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Begins a UCX link, unless this engine has no UCX.
    pub fn doorway(&self) -> Result<Option<Doorway>, TransportError> {
        self.worker.as_ref().map(|worker| ucx::Doorway::new(worker).map(Doorway)).transpose()
    }

    /// Turns a socket whose handshake is over into a link: over UCX, if both ends invited it, with
    /// the socket left open to show that the peer lives; otherwise over the socket itself.
    pub fn open(
        &self,
        socket: TcpStream,
        ucx: Option<(Doorway, Invitation)>,
    ) -> Result<Rc<Link>, TransportError> {
        keep_alive(&socket).map_err(TransportError::system("set up the socket"))?;
        let link = Link::new(Rc::clone(&self.activity));
        match ucx {
            Some((Doorway(doorway), Invitation(peer))) => doorway.open(&link, &peer, socket)?,
            None => tcp::open(&link, socket, Rc::clone(&self.activity)),
        }
        Ok(link)
    }

    /// Polls UCX once. True if it or anything else has been active since the last call.
    pub fn progress(&self) -> bool {
        let progressed = self.worker.as_ref().is_some_and(|worker| worker.progress());
        self.activity.noted.take() | progressed
    }

    /// Takes in what has already arrived over UCX, before a link to a dead peer is closed.
    pub fn drain(&self) {
        self.worker.iter().for_each(|worker| worker.drain());
    }

    /// Waits for activity, or for `longest`: some UCX transports raise no events.
    /// Call it only right after [`progress`](Self::progress) has found nothing.
    pub async fn sleep(&self, longest: Duration) {
        if self.activity.noted.get() {
            return;
        }
        self.activity.sleeping.set(true);
        let noted = self.activity.wake.notified();
        match &self.worker {
            Some(worker) => tokio::select! {
                biased;
                () = worker.wait_for_event() => {}
                () = noted => {}
                () = tokio::time::sleep(longest) => {}
            },
            None => noted.await,
        }
        self.activity.sleeping.set(false);
    }
}

/// A host that vanishes closes no socket. Probes find that out in about ten seconds.
fn keep_alive(socket: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1))?;
    sockopt::set_tcp_keepcnt(socket, 5)
}
