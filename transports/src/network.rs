//! The engine thread's view of both transports: opening links, polling and sleeping.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Poll;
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
    /// Links with a batch to send.
    batches: RefCell<Vec<Weak<Link>>>,
}

impl Activity {
    pub(crate) fn note_batch(&self, link: Weak<Link>) {
        self.batches.borrow_mut().push(link);
        self.note();
    }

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
    context: Option<Arc<Context>>,
    /// Each is made for a link, so UCX has no port open until a peer has been admitted.
    workers: RefCell<Vec<Rc<Worker>>>,
    /// The one that all peers on other hosts share. It stays, since UCX could not make another
    /// while any of its devices is down.
    common: RefCell<Option<Rc<Worker>>>,
    activity: Rc<Activity>,
    has_sockets: Cell<bool>,
}

impl Network {
    /// Checks that UCX can make workers, if there is a context. Built-in TCP is always available.
    pub fn new(context: Option<Arc<Context>>) -> Result<Self, TransportError> {
        context.clone().map(Worker::new).transpose()?;
        let (workers, common, activity, has_sockets) = Default::default();
        Ok(Self { context, workers, common, activity, has_sockets })
    }

    /// The flag that keeps [`sleep`](Self::sleep) from missing work.
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Begins a UCX link, unless this engine has no UCX.
    ///
    /// A `neighbour`, which may be on this host, gets a worker of its own. All who send to a worker
    /// through shared memory write one queue, and one that stops or dies in the middle of a
    /// message blocks that queue for the others.
    pub fn doorway(&self, neighbour: bool) -> Result<Option<Doorway>, TransportError> {
        let Some(context) = &self.context else { return Ok(None) };
        let common = self.common.borrow().clone().filter(|_| !neighbour);
        let worker = common.map_or_else(|| self.add_worker(context), Ok)?;
        if !neighbour {
            self.common.replace(Some(Rc::clone(&worker)));
        }
        ucx::Doorway::new(&worker).map(|doorway| Some(Doorway(doorway)))
    }

    fn add_worker(&self, context: &Arc<Context>) -> Result<Rc<Worker>, TransportError> {
        let worker = Worker::new(Arc::clone(context))?;
        self.workers.borrow_mut().push(Rc::clone(&worker));
        self.activity.note();
        Ok(worker)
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
        self.has_sockets.update(|has| has || ucx.is_none());
        match ucx {
            Some((Doorway(doorway), Invitation(peer))) => doorway.open(&link, &peer, socket)?,
            None => tcp::open(&link, socket, Rc::clone(&self.activity)),
        }
        Ok(link)
    }

    /// Sends every frame that is waiting in a batch.
    pub fn send_batches(&self) {
        let next = || self.activity.batches.borrow_mut().pop();
        std::iter::from_fn(next)
            .filter_map(|link| link.upgrade())
            .for_each(|link| link.send_batch());
    }

    /// Whether a link's bytes arrive through the runtime's own sockets.
    pub fn needs_the_reactor(&self) -> bool {
        self.has_sockets.get()
    }

    /// Polls UCX once. True if it or anything else has been active since the last call.
    pub fn progress(&self) -> bool {
        let mut progressed = false;
        self.workers.borrow_mut().retain(|worker| {
            progressed |= worker.progress();
            Rc::strong_count(worker) > 1 || worker.is_closing()
        });
        self.activity.noted.take() | progressed
    }

    /// Takes in what has already arrived over UCX, before a link to a dead peer is closed.
    pub fn drain(&self) {
        self.workers.borrow().iter().for_each(|worker| worker.drain());
    }

    /// Resolves once UCX reports that it has closed the endpoint of every closed link. It gives no
    /// later signal than this that their puts are over (S3).
    pub async fn closes_finished(&self) {
        let closing: Vec<_> =
            self.workers.borrow().iter().map(|one| one.closes_finished()).collect();
        for closes in closing {
            closes.await;
        }
    }

    /// Waits for activity, or for `longest`: some UCX transports raise no events.
    /// Call it only right after [`progress`](Self::progress) has found nothing.
    pub async fn sleep(&self, longest: Duration) {
        if self.activity.noted.get() {
            return;
        }
        self.activity.sleeping.set(true);
        let noted = self.activity.wake.notified();
        let workers = self.workers.borrow().clone();
        let mut events: Vec<_> = workers.iter().map(|one| Box::pin(one.wait_for_event())).collect();
        let any_event = poll_fn(|context| {
            let fired = events.iter_mut().any(|event| event.as_mut().poll(context).is_ready());
            if fired { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::select! {
            biased;
            () = any_event => {}
            () = noted => {}
            () = tokio::time::sleep(longest), if !workers.is_empty() => {}
        }
        self.activity.sleeping.set(false);
    }
}

/// A host that vanishes closes no socket. Probes find that out in about ten seconds.
fn keep_alive(socket: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1))?;
    // Probes are not sent while data waits to be acknowledged.
    sockopt::set_tcp_user_timeout(socket, 10_000)
}
