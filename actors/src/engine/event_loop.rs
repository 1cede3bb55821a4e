//! The engine thread's main loop, and the state that its actors share.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use actix::System;
use kvferry_transports::background::EngineThread;
use kvferry_transports::memory::cuda;
use kvferry_transports::ucx::Context;
use kvferry_transports::{Network, ProcessIdentity, TransportError};
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{spawn_local, yield_now};
use tokio::time::timeout;

use super::command::Command;
use super::handle::Shared;
use super::watchdog::{Heartbeat, Watchdog};
use crate::lanes::gpus::Gpus;
use crate::lanes::sender::Scratch;
use crate::peers::connections::Connections;
use crate::peers::routing;
use crate::peers::routing::KnownRoutes;
use crate::peers::warnings::PeerWarnings;
use crate::promise::Wakeups;
use crate::sessions::delivery::{GRACE, TargetSession};
use crate::sessions::deposit;
use crate::sessions::matching::Matching;
use crate::sessions::scheduling::Turns;
use crate::sessions::source::{SourceInput, SourceSession};
use crate::sessions::table::{Mailbox, SessionTable};
use crate::settings::Settings;
use crate::wire::Message;
use crate::{Cause, Error, Transport};

/// How long to keep polling after work. It bridges a round trip, or the gap between two chunks.
const SPIN: Duration = Duration::from_micros(500);
/// The same while a GPU is copying, which wakes nobody when it has finished.
const GPU_SPIN: Duration = Duration::from_millis(5);
/// Bounds on a sleep, which grows with the time since the last work.
const SLEEP: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(250));
/// Passes in which a message may still be on its way from one actor to the next.
const ACTOR_HOPS: u64 = 2;
/// How often a busy loop pays the system call that fires timers and reads sockets.
const REACTOR_INTERVAL: Duration = Duration::from_micros(200);
/// Commands taken before the network and the actors get their turn.
const COMMAND_BATCH: usize = 256;
/// A death matters only until the sessions that waited for it have next run.
const REMEMBERED_DEATHS: usize = 4096;
/// How long peers get to take our last messages at shutdown.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// UCX's context, or why the engine runs without one.
type Ucx = Result<Arc<Context>, Option<Error>>;

pub(crate) struct Core {
    pub(crate) shared: Arc<Shared>,
    pub(crate) network: Network,
    pub(crate) has_ucx: bool,
    pub(crate) process: Option<ProcessIdentity>,
    pub(crate) connections: Connections,
    pub(crate) warnings: PeerWarnings,
    pub(crate) matching: Matching,
    pub(crate) turns: Turns,
    pub(crate) gpus: Gpus,
    pub(crate) scratch: RefCell<Scratch>,
    /// Deliveries started, which rotates the choice of replica.
    pub(crate) deliveries: Cell<u32>,
    /// Set once shutdown has stopped waiting for sessions.
    pub(crate) closing: Cell<bool>,
    pub(crate) sessions: SessionTable,
    pub(crate) known_routes: KnownRoutes,
    finished_sources: RefCell<Vec<Mailbox<SourceSession>>>,
    commands: RefCell<UnboundedReceiver<Command>>,
    /// Incarnations whose death the caller has confirmed, the latest first.
    dead: RefCell<VecDeque<u64>>,
    drain: Cell<Option<Duration>>,
    /// Fires when a session or a connection comes or goes, on a confirmed death, and at shutdown.
    pub(crate) changed: Notify,
}

pub(crate) fn run(
    shared: Arc<Shared>,
    listener: TcpListener,
    commands: UnboundedReceiver<Command>,
    report: &mpsc::Sender<Result<Ucx, Error>>,
) {
    if let Err(error) = shared.settings.pin_this_thread() {
        return drop(report.send(Err(error)));
    }
    let _engine_thread = EngineThread::enter();
    let heartbeat = Arc::<Heartbeat>::default();
    let runtime = match build_runtime(&heartbeat) {
        Ok(runtime) => runtime,
        Err(error) => return drop(report.send(Err(Error::System(error)))),
    };
    System::with_tokio_rt(|| runtime).block_on(async {
        let _forbidden = crate::blocking::Blocking::forbid();
        let start = || {
            let listener = tokio::net::TcpListener::from_std(listener).map_err(Error::System)?;
            let (network, engine) = (start_network(&shared)?, Arc::clone(&shared));
            let count_stall = move || engine.ledger.stats().stalls += 1;
            let watchdog = Watchdog::start(Arc::clone(&heartbeat), count_stall);
            Ok((listener, network, watchdog.map_err(Error::System)?))
        };
        let (listener, (network, ucx), _watchdog) = match start() {
            Ok(started) => started,
            Err(error) => return drop(report.send(Err(error))),
        };
        let core = Core::new(shared, network, ucx.is_ok(), commands);
        let _ = report.send(Ok(ucx));
        let accepting = spawn_local(Connections::accept(Rc::clone(&core), listener));
        let mut stopping = spawn_local(Rc::clone(&core).shut_down(accepting.abort_handle()));
        // As a task among the actors, it can let them run without a trip through the runtime.
        let mut driving = spawn_local(Rc::clone(&core).drive(heartbeat));
        tokio::select! {
            () = core.sessions.enforce_deadlines() => {}
            _ = &mut driving => {}
            _ = &mut stopping => driving.abort(),
        }
        core.forget_everything();
    });
}

fn build_runtime(heartbeat: &Arc<Heartbeat>) -> std::io::Result<tokio::runtime::Runtime> {
    let [parking, waking] = [heartbeat; 2].map(Arc::clone);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_park(move || parking.set_asleep(true))
        .on_thread_unpark(move || waking.set_asleep(false))
        .build()
}

/// Goes to the back of the thread's queue of tasks.
async fn let_actors_run() {
    let mut queued = false;
    poll_fn(|context| {
        if std::mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

fn start_network(shared: &Shared) -> Result<(Network, Ucx), Error> {
    let explain = crate::errors::ucx;
    let with_ucx = || {
        let context = Context::new(shared.address.ip(), shared.settings.net_devices.clone())?;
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
            scratch: RefCell::new(Scratch::new(shared.settings.copy_threads)),
            shared,
            network,
            has_ucx,
            process: ProcessIdentity::own(),
            connections: Connections::new(),
            warnings: PeerWarnings::default(),
            matching: Matching::default(),
            turns: Turns::default(),
            gpus: Gpus::default(),
            deliveries: Cell::new(0),
            closing: Cell::new(false),
            sessions: SessionTable::default(),
            known_routes: KnownRoutes::default(),
            finished_sources: RefCell::default(),
            commands: RefCell::new(commands),
            dead: RefCell::default(),
            drain: Cell::new(None),
            changed: Notify::new(),
        })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub(crate) fn is_confirmed_dead(&self, incarnation: u64) -> bool {
        self.dead.borrow().contains(&incarnation)
    }

    pub(crate) fn remove_session(&self, id: u64) {
        self.sessions.remove(id);
        if self.shared.is_stopping() {
            self.changed.notify_waiters();
        }
    }

    /// Lets a source end once its last `write_done` has left its batch. Its caller may exit as soon
    /// as it has the outcome.
    pub(crate) fn postprocess_soon(&self, source: Mailbox<SourceSession>) {
        self.finished_sources.borrow_mut().push(source);
        self.network.activity().note();
    }

    /// Returns whether there were any.
    pub(crate) fn take_commands(self: &Rc<Self>, most: usize) -> bool {
        let next = || self.commands.borrow_mut().try_recv().ok();
        std::iter::from_fn(next).take(most).map(|command| self.obey(command)).count() > 0
    }

    async fn drive(self: Rc<Self>, heartbeat: Arc<Heartbeat>) {
        let (mut last_work, mut last_reactor, mut idle_passes) =
            (Instant::now(), Instant::now(), 0);
        let (mut wakeups, mut now) = (Wakeups::gather(), Instant::now());
        loop {
            heartbeat.beat();
            self.network.send_batches();
            let woke = wakeups.send();
            if woke && !self.sessions.is_empty() {
                // With other transfers to keep us busy, the caller would wait out our time slice.
                thread::yield_now();
            }
            let worked = woke
                | self.release_sources()
                | self.take_commands(COMMAND_BATCH)
                | self.network.progress(now)
                | self.gpus.poll()
                | self.turns.grant();
            now = Instant::now();
            let idle = now - last_work;
            idle_passes = if worked { 0 } else { idle_passes + 1 };
            if worked {
                last_work = now;
            } else if idle < SPIN
                || (idle < GPU_SPIN && self.gpus.is_copying())
                || idle_passes <= ACTOR_HOPS
            {
                if idle_passes > ACTOR_HOPS {
                    // A caller or a peer may be waiting for this very core.
                    thread::yield_now();
                }
            } else {
                // A timer or a socket may end a session meanwhile.
                drop(wakeups);
                let obeyed = self.sleep(idle).await;
                now = Instant::now();
                if obeyed {
                    last_work = now;
                }
                wakeups = Wakeups::gather();
                continue;
            }
            if self.network.needs_the_reactor() || now - last_reactor > REACTOR_INTERVAL {
                last_reactor = now;
                yield_now().await;
            } else {
                let_actors_run().await;
            }
        }
    }

    /// Returns whether a command ended it.
    async fn sleep(self: &Rc<Self>, idle: Duration) -> bool {
        let polls_gpu = self.gpus.is_copying() || self.gpus.awaits_events();
        let longest = if polls_gpu { SLEEP.0 } else { (idle / 2).clamp(SLEEP.0, SLEEP.1) };
        let command = tokio::select! {
            biased;
            command = poll_fn(|context| self.commands.borrow_mut().poll_recv(context)) => command,
            () = self.network.sleep(longest) => None,
            () = tokio::time::sleep(longest), if polls_gpu => None,
        };
        command.map(|command| self.obey(command)).is_some()
    }

    /// Returns whether there were any.
    fn release_sources(&self) -> bool {
        let mut finished = self.finished_sources.borrow_mut();
        finished.drain(..).map(|source| source.do_send(SourceInput::Postprocess)).count() > 0
    }

    fn obey(self: &Rc<Self>, command: Command) {
        match command {
            Command::Deliver(_) | Command::Offer(_) | Command::Stock(..) if self.closing.get() => {
                deposit::discard(command)
            }
            Command::Deliver(delivery) => TargetSession::launch(self, *delivery),
            Command::Offer(offer) => self.matching.offer(self, *offer),
            Command::Stock(session, pending) => deposit::launch(self, *session, pending),
            Command::Connect(sources) => {
                self.shared.queued_hints.fetch_sub(1, Relaxed);
                routing::prepare(self, sources);
            }
            Command::Attach(device, kits) => self.gpus.attach(device, kits),
            Command::ConfirmDead(incarnation) => {
                let mut dead = self.dead.borrow_mut();
                dead.truncate(REMEMBERED_DEATHS - 1);
                dead.push_front(incarnation);
                let theirs = self
                    .connections
                    .all()
                    .into_iter()
                    .filter(|c| c.peer.incarnation == incarnation);
                theirs.for_each(|connection| connection.link.close(TransportError::Closed));
                self.changed.notify_waiters();
            }
            Command::Grow(id, update) => self.sessions.tell_source(id, SourceInput::Grow(update)),
            Command::Cancel(id) => self.sessions.abort(id, Cause::Cancelled),
            Command::InstallProvider(provider) => self.matching.install_provider(provider),
            Command::AnswerPin(query, answer) => self.matching.answer_pin(self, query, answer),
            Command::AddPool => self.known_routes.forget(),
            Command::RetirePool(id) => {
                self.known_routes.forget();
                self.connections.all().iter().for_each(|connection| connection.retire_pool(id));
            }
            Command::Shutdown(drain) => {
                self.drain.set(Some(drain));
                self.changed.notify_waiters();
            }
        }
    }

    /// Resolves once a caller's `event` has happened, and at once without one.
    pub(crate) fn after(
        &self,
        event: Option<cuda::Event>,
    ) -> impl Future<Output = Result<(), Cause>> + use<> {
        event.iter().for_each(|_| self.network.activity().note());
        self.gpus.after(event)
    }

    pub(crate) async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.changed.notified().await;
        }
    }

    async fn shut_down(self: Rc<Self>, accepting: tokio::task::AbortHandle) {
        self.until(|| self.drain.get().is_some()).await;
        let idle = || self.sessions.is_empty();
        let _ = timeout(self.drain.get().unwrap_or_default(), self.until(idle)).await;
        accepting.abort();
        self.closing.set(true);
        self.matching.fail_waiting(&self, |_| Some(Cause::Shutdown));
        self.sessions.abort_all(&Cause::Shutdown);
        // Only quarantined deliveries outlast this, and sources end as soon as they next run.
        let _ = timeout(3 * GRACE, self.until(idle)).await;
        // Peers take a goodbye as proof that nothing more can land (S3).
        if timeout(SHUTDOWN_FLUSH_TIMEOUT, self.gpus.writes_finished()).await.is_err() {
            return;
        }
        self.connections.all().iter().for_each(|connection| connection.send(&Message::Goodbye));
        let _ = timeout(SHUTDOWN_FLUSH_TIMEOUT, self.until(|| self.connections.is_empty())).await;
    }

    /// Breaks the reference cycles, so that dropping the runtime frees the rest.
    fn forget_everything(&self) {
        self.connections.all().iter().for_each(|c| c.link.close(TransportError::Closed));
        self.known_routes.forget();
        self.network.drain();
        let mut commands = self.commands.borrow_mut();
        commands.close();
        std::iter::from_fn(|| commands.try_recv().ok()).for_each(deposit::discard);
    }
}
