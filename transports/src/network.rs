//! The engine thread's view of both transports: opening links, polling and sleeping.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::sync::{OnceCell, watch};

use crate::link::PendingBatches;
use crate::ucx::{Context, Invitation, LocalEnd, PendingLink, Worker};
use crate::{Activity, Link, TransportError, tcp};

/// Polling a worker can take a system call. With more than this many, those that have been idle for
/// `QUIET_AFTER` are polled only once in `QUIET_INTERVAL`, so that they do not slow the busy ones.
const ALWAYS_POLLED: usize = 4;
const QUIET_AFTER: Duration = Duration::from_millis(2);
const QUIET_INTERVAL: Duration = Duration::from_micros(200);

/// The transports of one engine. It lives on the engine thread, inside a tokio `LocalSet`.
pub struct Network {
    context: Option<Arc<Context>>,
    /// The workers that have an endpoint. UCX has no port open until a peer has been admitted.
    workers: RefCell<Vec<Rc<Worker>>>,
    /// The worker that all RDMA peers share. It is never destroyed early, since UCX could not make
    /// another while any of its devices is down.
    shared: OnceCell<Rc<Worker>>,
    /// One channel for each RDMA worker that is being destroyed. It closes when that has finished.
    being_destroyed: RefCell<Vec<watch::Receiver<()>>>,
    /// When every worker was last polled.
    all_polled: Cell<Instant>,
    activity: Rc<Activity>,
    batches: Rc<PendingBatches>,
    /// Links over the built-in TCP, of which some may have closed.
    on_sockets: RefCell<Vec<Weak<Link>>>,
}

impl Network {
    /// Checks that UCX can make workers, if there is a context. Built-in TCP is always available.
    pub fn new(context: Option<Arc<Context>>) -> Result<Self, TransportError> {
        context.clone().map(Worker::check).transpose()?;
        let (workers, shared, being_destroyed, activity, batches, on_sockets) = Default::default();
        let all_polled = Cell::new(Instant::now());
        Ok(Self {
            context,
            workers,
            shared,
            being_destroyed,
            all_polled,
            activity,
            batches,
            on_sockets,
        })
    }

    /// The flag that keeps [`sleep`](Self::sleep) from missing work.
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Whether UCX has an RDMA device.
    pub fn has_rdma(&self) -> bool {
        self.context.as_deref().is_some_and(Context::has_rdma)
    }

    /// Begins a UCX link, on the `shared` worker or on one of its own.
    ///
    /// Only RDMA is safe to share. All senders to a worker through shared memory write to one
    /// queue, and a sender that stops in mid-message blocks it. Over TCP, a dead peer's sockets and
    /// buffers are freed safely only with the worker.
    pub async fn local_end(&self, shared: bool) -> Result<LocalEnd, TransportError> {
        let context = self.context.as_ref().ok_or(TransportError::OutOfReach)?;
        let create = || Worker::create(Arc::clone(context), shared);
        LocalEnd::new(match shared {
            true => Rc::clone(self.shared.get_or_try_init(create).await?),
            false => create().await?,
        })
    }

    /// Makes the link's endpoint, without waiting for the peer.
    ///
    /// A worker of the link's own is polled only from here on. One that had already accepted the
    /// peer's TCP connection would reuse it now, and UCX 1.13 aborts if the peer has died by then.
    pub fn connect(
        &self,
        local_end: LocalEnd,
        peer: Invitation,
    ) -> Result<PendingLink, TransportError> {
        let (worker, mut workers) = (Rc::clone(&local_end.worker), self.workers.borrow_mut());
        let pending = local_end.connect(peer)?;
        if !workers.iter().any(|known| Rc::ptr_eq(known, &worker)) {
            workers.push(worker);
        }
        self.activity.note();
        Ok(pending)
    }

    /// Sets the options that a new socket needs for a handshake and a link.
    pub fn prepare(socket: &TcpStream) -> Result<(), TransportError> {
        set_options(socket).map_err(TransportError::system("set up the socket"))
    }

    /// Turns a socket whose handshake is over into a link: over UCX, with the socket left open to
    /// show that the peer lives, or else over the socket itself.
    pub fn open(&self, socket: TcpStream, ucx: Option<PendingLink>) -> Rc<Link> {
        let link = Link::new(Rc::clone(&self.activity), Rc::clone(&self.batches));
        match ucx {
            Some(pending) => pending.open(&link, socket),
            None => {
                tcp::open(&link, socket);
                let mut on_sockets = self.on_sockets.borrow_mut();
                on_sockets.retain(is_open);
                on_sockets.push(Rc::downgrade(&link));
            }
        }
        link
    }

    /// Sends every frame that is waiting in a batch.
    pub fn send_batches(&self) {
        let next = || self.batches.borrow_mut().pop();
        std::iter::from_fn(next)
            .filter_map(|link| link.upgrade())
            .for_each(|link| link.send_batch());
    }

    /// Whether a link's bytes arrive through the runtime's own sockets.
    pub fn needs_the_reactor(&self) -> bool {
        self.on_sockets.borrow().iter().rev().any(is_open)
    }

    /// Polls UCX once. True if it or anything else has been active since the last call.
    pub fn progress(&self, now: Instant) -> bool {
        let (mut workers, mut progressed) = (self.workers.borrow_mut(), false);
        let all = workers.len() <= ALWAYS_POLLED || now >= self.all_polled.get() + QUIET_INTERVAL;
        if all {
            self.all_polled.set(now);
        }
        workers.retain(|worker| {
            if now < worker.last_active(now) + QUIET_AFTER || all {
                progressed |= worker.progress();
            }
            let in_use = Rc::strong_count(worker) > 1 || worker.is_closing();
            if !in_use && let Some(lifetime) = worker.rdma_lifetime() {
                let mut lifetimes = self.being_destroyed.borrow_mut();
                lifetimes.retain(|lifetime| lifetime.has_changed().is_ok());
                lifetimes.push(lifetime);
            }
            in_use && !worker.is_stopped()
        });
        self.activity.noted.take() | progressed
    }

    /// Receives the frames that have already arrived over UCX, before a link to a dead peer is
    /// closed.
    pub fn drain(&self) {
        self.workers.borrow().iter().for_each(|worker| worker.drain());
    }

    /// Resolves once UCX reports that it has closed the endpoint of every closed link. This is the
    /// last signal that UCX gives that their puts have ended (S3).
    pub async fn closes_finished(&self) {
        let closing: Vec<_> =
            self.workers.borrow().iter().map(|one| one.closes_finished()).collect();
        for closes in closing {
            closes.await;
        }
        let lifetimes = self.being_destroyed.borrow().clone();
        for mut lifetime in lifetimes {
            let _ = lifetime.changed().await;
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

fn is_open(link: &Weak<Link>) -> bool {
    link.upgrade().is_some_and(|link| link.is_open())
}

fn set_options(socket: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    // A host that vanishes does not close its sockets. Keepalive probes detect that in about ten
    // seconds.
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1))?;
    // Probes are not sent while data waits to be acknowledged.
    sockopt::set_tcp_user_timeout(socket, 10_000)
}
