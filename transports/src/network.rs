//! The engine's view of both transports: opening links, polling and sleeping.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::sync::{OnceCell, watch};

use crate::link::PendingBatches;
use crate::tcp::Socket;
use crate::tls::MaybeTls;
use crate::ucx::{Context, Invitation, LocalEnd, PendingLink, Worker};
use crate::{Activity, Link, TransportError};

/// Polling a worker or a socket takes a system call. With more than this many, those that have been idle for
/// `QUIET_AFTER` are polled only once in `QUIET_INTERVAL`, so that they do not slow the busy ones.
const ALWAYS_POLLED: usize = 4;
const QUIET_AFTER: Duration = Duration::from_millis(2);
const QUIET_INTERVAL: Duration = Duration::from_micros(200);

/// The transports of one engine. It lives in the engine's loop.
pub struct Network {
    context: Option<Arc<Context>>,
    /// It serves peers on this host, if the other context has RDMA.
    without_rdma: Option<Arc<Context>>,
    /// The workers that have an endpoint. UCX has no port open until a peer has been admitted.
    workers: RefCell<Vec<Rc<Worker>>>,
    /// The worker that all RDMA peers share. It is never destroyed early, since UCX could not make
    /// another while any of its devices is down.
    shared: OnceCell<Rc<Worker>>,
    /// One channel for each RDMA worker that is being destroyed. It closes when that has finished.
    being_destroyed: RefCell<Vec<watch::Receiver<()>>>,
    /// When every worker and socket is next to be polled.
    all_due: Cell<Instant>,
    activity: Rc<Activity>,
    batches: Rc<PendingBatches>,
    /// Those of the built-in TCP transport, of which some may have closed.
    sockets: RefCell<Vec<Weak<Socket>>>,
}

impl Network {
    /// Checks that UCX can make workers, if there is a context. Built-in TCP is always available.
    pub fn new(context: Option<Arc<Context>>) -> Result<Self, TransportError> {
        context.clone().map(Worker::check).transpose()?;
        let (workers, shared, being_destroyed, activity, batches, sockets) = Default::default();
        let all_due = Cell::new(Instant::now());
        let without_rdma = context.as_deref().and_then(Context::without_rdma);
        Ok(Self {
            context,
            without_rdma,
            workers,
            shared,
            being_destroyed,
            all_due,
            activity,
            batches,
            sockets,
        })
    }

    /// The flag that keeps the loop from sleeping on work.
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Whether UCX has an RDMA device.
    pub fn has_rdma(&self) -> bool {
        self.context.as_deref().is_some_and(Context::has_rdma)
    }

    /// Whether UCX may use shared memory.
    pub fn has_shared_memory(&self) -> bool {
        self.context.as_ref().is_some_and(|context| context.inventory().has_shared_memory())
    }

    /// Whether UCX has any device but loopback and memory.
    pub fn reaches_other_hosts(&self) -> bool {
        let has_interface = |context: &Arc<Context>| {
            context.inventory().devices_of(&["tcp"]).iter().any(|&device| device != "lo")
        };
        self.has_rdma() || self.context.as_ref().is_some_and(has_interface)
    }

    /// Whether every transport in use can wake a sleeping loop.
    pub fn raises_events(&self) -> bool {
        self.workers.borrow().iter().all(|worker| worker.raises_events.get())
    }

    /// Begins a UCX link, on the `shared` worker or on one of its own. Unless it `needs_rdma`, that
    /// opens no adapter.
    ///
    /// Only RDMA is safe to share. All senders to a worker through shared memory write to one
    /// queue, and a sender that stops in mid-message blocks it. Over TCP, a dead peer's sockets and
    /// buffers are freed safely only with the worker.
    pub async fn local_end(
        &self,
        shared: bool,
        needs_rdma: bool,
    ) -> Result<LocalEnd, TransportError> {
        let context = self.without_rdma.as_ref().filter(|_| !shared && !needs_rdma);
        let context = context.or(self.context.as_ref()).ok_or(TransportError::OutOfReach)?;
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
    pub fn open(&self, socket: MaybeTls, ucx: Option<PendingLink>) -> Rc<Link> {
        let link = Link::new(Rc::clone(&self.activity), Rc::clone(&self.batches));
        match ucx {
            Some(pending) => pending.open(&link, socket),
            None => self.sockets.borrow_mut().push(Socket::open(&link, socket)),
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

    /// Polls the transports once. True if they or anything else have been active since the last call.
    pub fn progress(&self, now: Instant) -> bool {
        let (mut workers, mut sockets) = (self.workers.borrow_mut(), self.sockets.borrow_mut());
        let all = workers.len() + sockets.len() <= ALWAYS_POLLED || now >= self.all_due.get();
        if all {
            self.all_due.set(now + QUIET_INTERVAL);
        }
        let (is_due, mut progressed) =
            (|last_active| all || now < last_active + QUIET_AFTER, false);
        sockets.retain(|socket| {
            let Some(socket) = socket.upgrade() else { return false };
            progressed |= is_due(socket.last_active(now)) && socket.progress();
            true
        });
        workers.retain(|worker| {
            progressed |= is_due(worker.last_active(now)) && worker.progress();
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

    /// Receives the frames that have already arrived, before a link to a dead peer is closed.
    pub fn drain(&self) {
        self.workers.borrow().iter().for_each(|worker| worker.drain());
        self.sockets.borrow().iter().filter_map(Weak::upgrade).for_each(|socket| socket.drain());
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

    /// Has the next event of any transport wake `task`. Returns true if there is work already.
    pub fn arm(&self, task: &mut task::Context<'_>) -> bool {
        // The event does not say whose it is, so the next pass polls them all.
        self.all_due.set(Instant::now());
        let (workers, sockets) = (self.workers.borrow(), self.sockets.borrow());
        let has_work = workers.iter().any(|worker| worker.arm(task))
            || sockets.iter().filter_map(Weak::upgrade).any(|socket| socket.arm(task));
        self.activity.noted.update(|noted| noted || has_work);
        self.activity.noted.get()
    }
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
