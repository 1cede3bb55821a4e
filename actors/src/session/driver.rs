//! The engine thread's main loop, and the state that its actors share.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use actix::{Addr, System};
use foldhash::HashMap;
use kvferry_transports::memory::cuda;
use kvferry_transports::ucx::Context;
use kvferry_transports::{Network, TransportError};
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::task::{spawn_local, yield_now};
use tokio::time::timeout;

use super::command::Command;
use super::connection::Connection;
use super::desk::Desk;
use super::directory::Directory;
use super::gpus::Gpus;
use super::handle::{Settings, Shared};
use super::mover::Workbench;
use super::source::{SourceInput, SourceSession};
use super::target::{GRACE, TargetInput, TargetSession};
use super::turns::Turns;
use super::{routing, stocking};
use crate::protocol::{Message, SessionId};
use crate::{Cause, Error, Transport};

/// How long to keep polling after work. It bridges a round trip, or the gap between two chunks.
const SPIN: Duration = Duration::from_micros(200);
/// The same while a GPU is copying, which wakes nobody when it has finished.
const GPU_SPIN: Duration = Duration::from_millis(5);
/// Bounds on a sleep, which grows with the time since the last work.
const SLEEP: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(250));
/// Commands taken before the network and the actors get their turn.
const COMMAND_BATCH: usize = 256;
/// A death matters only until the sessions that waited for it have next run.
const REMEMBERED_DEATHS: usize = 4096;
/// How long peers get to take our last messages at shutdown.
const FAREWELL: Duration = Duration::from_secs(1);

/// UCX's context, or why the engine runs without one.
type Ucx = Result<Arc<Context>, Option<Error>>;

pub(super) enum Session {
    Source(Addr<SourceSession>),
    Target(Addr<TargetSession>),
    /// One that waits for the store takes only the cause to stop for.
    Store(UnboundedSender<Cause>),
}

pub(super) struct Core {
    pub(super) shared: Arc<Shared>,
    pub(super) network: Network,
    pub(super) has_ucx: bool,
    pub(super) directory: Directory,
    pub(super) desk: Desk,
    pub(super) turns: Turns,
    pub(super) gpus: Gpus,
    pub(super) workbench: RefCell<Workbench>,
    /// Deliveries started, which rotates the choice of replica.
    pub(super) deliveries: Cell<u32>,
    /// Set once shutdown has stopped waiting for sessions.
    pub(super) closing: Cell<bool>,
    sessions: RefCell<HashMap<u64, Session>>,
    receipts: RefCell<Vec<(Rc<Connection>, SessionId)>>,
    commands: RefCell<UnboundedReceiver<Command>>,
    /// Incarnations whose death the caller has confirmed, the latest first.
    dead: RefCell<VecDeque<u64>>,
    drain: Cell<Option<Duration>>,
    /// Fires when a session or a connection comes or goes, on a confirmed death, and at shutdown.
    pub(super) changed: Notify,
}

pub(super) fn run(
    shared: Arc<Shared>,
    listener: TcpListener,
    commands: UnboundedReceiver<Command>,
    report: &mpsc::Sender<Result<Ucx, Error>>,
) {
    cuda::spare_this_thread();
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return drop(report.send(Err(Error::System(error)))),
    };
    System::with_tokio_rt(|| runtime).block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener).map_err(Error::System);
        let (listener, (network, ucx)) =
            match listener.and_then(|l| Ok((l, start_network(&shared)?))) {
                Ok(started) => started,
                Err(error) => return drop(report.send(Err(error))),
            };
        let core = Core::new(shared, network, ucx.is_ok(), commands);
        let _ = report.send(Ok(ucx));
        let accepting = spawn_local(Directory::accept(Rc::clone(&core), listener));
        let mut stopping = spawn_local(Rc::clone(&core).shut_down(accepting.abort_handle()));
        tokio::select! {
            biased;
            () = core.drive() => {}
            _ = &mut stopping => {}
        }
        core.forget_everything();
    });
}

fn start_network(shared: &Shared) -> Result<(Network, Ucx), Error> {
    let explain = |error: TransportError| match error {
        TransportError::Load { .. } => Error::UcxMissing(error.to_string()),
        _ => Error::Ucx(error.to_string()),
    };
    let with_ucx = || {
        let context = Context::new(shared.address.ip())?;
        Ok((Network::new(Some(Arc::clone(&context)))?, Ok(context)))
    };
    let without = |reason| Ok((Network::new(None).map_err(explain)?, Err(reason)));
    match shared.settings.transport {
        Some(Transport::Tcp) => without(None),
        Some(Transport::Ucx) => with_ucx().map_err(explain),
        None => with_ucx().map_err(explain).or_else(|reason| {
            tracing::warn!(%reason, "falling back to the built-in TCP transport");
            without(Some(reason))
        }),
    }
}

impl Core {
    fn new(
        shared: Arc<Shared>,
        network: Network,
        has_ucx: bool,
        commands: UnboundedReceiver<Command>,
    ) -> Rc<Self> {
        Rc::new(Self {
            workbench: RefCell::new(Workbench::new(shared.settings.copy_threads)),
            shared,
            network,
            has_ucx,
            directory: Directory::default(),
            desk: Desk::default(),
            turns: Turns::default(),
            gpus: Gpus::default(),
            deliveries: Cell::new(0),
            closing: Cell::new(false),
            sessions: RefCell::default(),
            receipts: RefCell::default(),
            commands: RefCell::new(commands),
            dead: RefCell::default(),
            drain: Cell::new(None),
            changed: Notify::new(),
        })
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub(super) fn is_confirmed_dead(&self, incarnation: u64) -> bool {
        self.dead.borrow().contains(&incarnation)
    }

    pub(super) fn add_session(&self, id: u64, session: Session) {
        self.sessions.borrow_mut().insert(id, session);
    }

    pub(super) fn remove_session(&self, id: u64) {
        self.sessions.borrow_mut().remove(&id);
        if self.shared.is_stopping() {
            self.changed.notify_waiters();
        }
    }

    /// Acknowledges a burst on the loop's next pass, by when its outcome is with the caller.
    pub(super) fn send_receipt(&self, connection: &Rc<Connection>, session: SessionId) {
        self.receipts.borrow_mut().push((Rc::clone(connection), session));
        self.network.activity().note();
    }

    /// Returns whether there were any.
    pub(super) fn take_commands(self: &Rc<Self>, most: usize) -> bool {
        let next = || self.commands.borrow_mut().try_recv().ok();
        std::iter::from_fn(next).take(most).map(|command| self.obey(command)).count() > 0
    }

    async fn drive(self: &Rc<Self>) {
        let mut last_work = Instant::now();
        loop {
            let worked = self.flush_receipts()
                | self.take_commands(COMMAND_BATCH)
                | self.network.progress()
                | self.gpus.poll()
                | self.turns.grant_next();
            let idle = last_work.elapsed();
            if worked {
                last_work += idle;
            } else if idle < SPIN || (idle < GPU_SPIN && self.gpus.is_copying()) {
                // A caller or a peer may be waiting for this very core.
                thread::yield_now();
            } else {
                let polls_gpu = self.gpus.is_copying() || self.gpus.awaits_events();
                let longest = if polls_gpu { SLEEP.0 } else { (idle / 2).clamp(SLEEP.0, SLEEP.1) };
                tokio::select! {
                    biased;
                    Some(command) = poll_fn(|context| self.commands.borrow_mut().poll_recv(context)) => {
                        self.obey(command);
                        last_work = Instant::now();
                    }
                    () = self.network.sleep(longest) => continue,
                    () = tokio::time::sleep(longest), if polls_gpu => continue,
                }
            }
            yield_now().await;
        }
    }

    fn flush_receipts(&self) -> bool {
        let mut receipts = self.receipts.borrow_mut();
        let sent = receipts.drain(..).map(|(to, session)| to.send(&Message::Received { session }));
        sent.count() > 0
    }

    fn obey(self: &Rc<Self>, command: Command) {
        match command {
            Command::Deliver(_) | Command::Offer(_) | Command::Stock(..) if self.closing.get() => {}
            Command::Deliver(delivery) => TargetSession::launch(self, *delivery),
            Command::Offer(offer) => self.desk.offer(self, *offer),
            Command::Stock(stocking, pending) => stocking::launch(self, *stocking, pending),
            Command::Connect(sources) => {
                spawn_local(routing::prepare(Rc::clone(self), sources));
            }
            Command::Attach(device, kits) => self.gpus.attach(device, kits),
            Command::ConfirmDead(incarnation) => {
                let mut dead = self.dead.borrow_mut();
                dead.truncate(REMEMBERED_DEATHS - 1);
                dead.push_front(incarnation);
                let theirs =
                    self.directory.all().into_iter().filter(|c| c.peer.incarnation == incarnation);
                theirs.for_each(|connection| connection.link.close(TransportError::Closed));
                self.changed.notify_waiters();
            }
            Command::Grow(id, growth) => {
                if let Some(Session::Source(session)) = self.sessions.borrow().get(&id) {
                    session.do_send(SourceInput::Grow(growth));
                }
            }
            Command::Cancel(id) => {
                self.sessions.borrow().get(&id).inspect(|session| session.abort(Cause::Cancelled));
            }
            Command::InstallProvider(provider) => self.desk.install_provider(provider),
            Command::AnswerPin(query, answer) => self.desk.answer_pin(self, query, answer),
            Command::RetirePool(id) => self.directory.all().iter().for_each(|c| c.retire_pool(id)),
            Command::Shutdown(drain) => {
                self.drain.set(Some(drain));
                self.changed.notify_waiters();
            }
        }
    }

    /// Resolves once a caller's `event` has happened, and at once without one.
    pub(super) fn after(
        &self,
        event: Option<cuda::Event>,
    ) -> impl Future<Output = Result<(), Cause>> + use<> {
        event.iter().for_each(|_| self.network.activity().note());
        self.gpus.after(event)
    }

    pub(super) async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.changed.notified().await;
        }
    }

    async fn shut_down(self: Rc<Self>, accepting: tokio::task::AbortHandle) {
        self.until(|| self.drain.get().is_some()).await;
        let idle = || self.sessions.borrow().is_empty();
        let _ = timeout(self.drain.get().unwrap_or_default(), self.until(idle)).await;
        accepting.abort();
        self.closing.set(true);
        self.desk.turn_away(&self, |_| Some(Cause::Shutdown));
        self.sessions.borrow().values().for_each(|session| session.abort(Cause::Shutdown));
        // Only quarantined deliveries outlast this, and sources end as soon as they next run.
        let _ = timeout(2 * GRACE, self.until(idle)).await;
        self.flush_receipts();
        // Peers take a goodbye as proof that nothing more can land (S3).
        if timeout(FAREWELL, self.gpus.writes_finished()).await.is_err() {
            return;
        }
        self.directory.all().iter().for_each(|connection| connection.send(&Message::Goodbye));
        let _ = timeout(FAREWELL, self.until(|| self.directory.is_empty())).await;
    }

    /// Breaks the reference cycles, so that dropping the runtime frees the rest.
    fn forget_everything(&self) {
        self.directory.all().iter().for_each(|c| c.link.close(TransportError::Closed));
        self.network.drain();
        let mut commands = self.commands.borrow_mut();
        commands.close();
        while commands.try_recv().is_ok() {}
    }
}

impl Session {
    fn abort(&self, cause: Cause) {
        match self {
            Self::Source(session) => session.do_send(SourceInput::Abort(cause)),
            Self::Target(session) => session.do_send(TargetInput::Abort(cause)),
            Self::Store(session) => drop(session.send(cause)),
        }
    }
}
