//! The life of the engine's thread: it puts the parts together, runs them, and shuts them down.

use std::cell::{Cell, RefCell};
use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use kvferry_transports::background::EngineThread;
use kvferry_transports::tasks::{self, AbortHandle, Tasks};
use kvferry_transports::ucx::Context;
use kvferry_transports::{Confined, Network};
use tokio::sync::watch;
use tokio::time::{timeout, timeout_at};

use super::dispatch::Dispatch;
use super::driver::Driver;
use super::event_loop::EventLoop;
use super::shared::Shared;
use super::watchdog::Watchdog;
use crate::actor::{Actors, Spawner};
use crate::lanes::{Gpus, Rings, Scratch};
use crate::ledger::Fallback;
use crate::peers::{Connections, Dialer, PeerContext, PeerWarnings, Router, WriteProof, accept};
use crate::protocol::Matcher;
use crate::sessions::{GRACE, Matching, Scheduling, SessionTable, SourceContext, TargetContext};
use crate::wire::Message;
use crate::{Error, Transport};

/// How long peers get to take the last messages at shutdown.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// UCX's context, or why the engine runs without one.
type Ucx = Result<Arc<Context>, Option<Error>>;

pub(super) fn run(
    shared: Arc<Shared>,
    listener: TcpListener,
    report: &mpsc::Sender<Result<(Arc<Driver>, Ucx), Error>>,
) {
    let (settings, ledger) = (&shared.accounting.settings, Arc::clone(&shared.accounting.ledger));
    if let Err(error) = settings.pin_this_thread() {
        return drop(report.send(Err(error)));
    }
    let _engine_thread = EngineThread::enter();
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return drop(report.send(Err(Error::System(error)))),
    };
    shared.alarm.thread.get_or_init(std::thread::current);
    let event_loop = Confined::new(runtime.handle().clone(), settings.confine_permit);
    let driver = Arc::new(Driver::new(Arc::clone(&shared), event_loop));
    let started = driver.event_loop.with(|event_loop| {
        let listener = tokio::net::TcpListener::from_std(listener).map_err(Error::System)?;
        let (network, ucx) = start_network(&shared)?;
        let condition = Arc::clone(&shared.condition);
        let note_stall = move |is_stalled| {
            condition.is_stalled.store(is_stalled, Relaxed);
            ledger.stats().stalls += u64::from(is_stalled);
        };
        let watchdog =
            Watchdog::start(Arc::clone(&driver.heartbeat), note_stall).map_err(Error::System)?;
        *event_loop = Some(start(shared, listener, &Rc::new(network), ucx.is_ok()));
        Ok((ucx, watchdog))
    });
    let has_panicked = match started {
        Ok((ucx, _watchdog)) => {
            let _ = report.send(Ok((Arc::clone(&driver), ucx)));
            // The sessions must end even if the thread panics outside a pass (S8).
            catch_unwind(AssertUnwindSafe(|| runtime.block_on(driver.run()))).is_err()
        }
        Err(error) => {
            let _ = report.send(Err(error));
            false
        }
    };
    let condition = &driver.shared.condition;
    condition.has_failed.store(has_panicked || !condition.is_asked_to_stop.load(Relaxed), Relaxed);
    condition.is_stalled.store(false, Relaxed);
    driver.close();
}

/// Starts the tasks that last as long as the engine.
fn start(
    shared: Arc<Shared>,
    listener: tokio::net::TcpListener,
    network: &Rc<Network>,
    has_ucx: bool,
) -> EventLoop {
    let event_loop = assemble(shared, network, has_ucx);
    let (dispatch, ended) =
        (Rc::clone(&event_loop.dispatch), SetOnDrop(Rc::clone(&event_loop.ended)));
    let accepting = tasks::spawn(accept(Rc::clone(&dispatch.targets.proof.dialer), listener));
    tasks::spawn(async move {
        let _ended = ended;
        tokio::select! {
            () = dispatch.enforce_deadlines() => {}
            () = shut_down(&dispatch, accepting) => {}
        }
    });
    event_loop
}

/// Ends the loop even if the task that enforces deadlines panics (S8).
struct SetOnDrop(Rc<Cell<bool>>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.set(true);
    }
}

/// Makes each part, and gives it the others that it uses.
fn assemble(shared: Arc<Shared>, network: &Rc<Network>, has_ucx: bool) -> EventLoop {
    let (actors, tasks) = (Rc::<Actors>::default(), Tasks::new(Arc::clone(&shared.alarm).into()));
    let (accounting, incarnation) = (Arc::clone(&shared.accounting), shared.incarnation);
    let (settings, ledger) = (&accounting.settings, &accounting.ledger);
    let gpus = Rc::<Gpus>::default();
    let connections = Rc::new(Connections::new(ledger.clone()));
    let sessions = Rc::new(SessionTable::new(settings.timeout));
    let scheduling = Rc::new(Scheduling::new(network.clone()));
    let dispatch = Rc::new_cyclic(|dispatch: &Weak<Dispatch>| {
        let local = Rc::new(PeerContext {
            settings: settings.clone(),
            actors: actors.clone(),
            network: network.clone(),
            gpus: gpus.clone(),
            rings: Rc::new(Rings::new(shared.rings.clone(), settings.copy_threads)),
            connections: connections.clone(),
            warnings: PeerWarnings::new(ledger.clone()),
            awaited_streams: Default::default(),
            dispatcher: dispatch.clone(),
        });
        let dialer =
            Rc::new(Dialer::new(local.clone(), incarnation, shared.advertised.port(), has_ucx));
        let router = Rc::new(Router::new(local.clone(), dialer.clone(), shared.pools.clone()));
        let proof = WriteProof { local, dialer };
        let sources = SourceContext {
            settings: settings.clone(),
            spawner: Spawner::new(&actors),
            ledger: ledger.clone(),
            sessions: sessions.clone(),
            matcher: RefCell::new(Matcher::new(settings.max_sessions, settings.timeout)),
            scheduling: scheduling.clone(),
            gpus: gpus.clone(),
            spares: RefCell::default(),
            scratch: RefCell::new(Scratch::new(settings.copy_threads)),
        };
        let matching =
            Matching::new(sources, accounting.clone(), proof.clone(), shared.store.clone());
        let (settings, sessions, gpus) = (settings.clone(), sessions.clone(), gpus.clone());
        Dispatch {
            shared,
            commands: RefCell::default(),
            matching: Rc::new(matching),
            targets: Rc::new(TargetContext {
                settings,
                boxes: RefCell::default(),
                spawner: Spawner::new(&actors),
                actors: actors.clone(),
                incarnation,
                sessions,
                router,
                proof,
                gpus,
            }),
            connections,
            shutdown: watch::Sender::new(None),
            commands_run: Cell::new(0),
            closed: Cell::new(false),
        }
    });
    let (network, ended, last_work) = (network.clone(), Rc::default(), Instant::now());
    EventLoop {
        dispatch,
        actors,
        tasks,
        network,
        gpus,
        scheduling,
        sessions,
        ended,
        last_work,
        last_data: last_work,
    }
}

async fn shut_down(dispatch: &Dispatch, accepting: AbortHandle) {
    let (TargetContext { sessions, router, gpus, .. }, connections) =
        (&*dispatch.targets, &dispatch.connections);
    let drained = async {
        sessions.until_empty().await;
        timeout(SHUTDOWN_FLUSH_TIMEOUT, router.notices_sent()).await
    };
    let mut deadline = dispatch.shutdown.subscribe();
    let _ = deadline.wait_for(Option::is_some).await;
    tokio::select! {
        biased;
        _ = drained => {}
        () = until_passed(deadline) => {}
    }
    accepting.abort();
    dispatch.close();
    // Only quarantined deliveries outlast this, and sources end as soon as they next run.
    let _ = timeout(3 * GRACE, sessions.until_empty()).await;
    // Peers take a goodbye as proof that nothing more can land (S3).
    if timeout(SHUTDOWN_FLUSH_TIMEOUT, gpus.writes_finished()).await.is_err() {
        return;
    }
    connections.all().iter().for_each(|connection| connection.send(&Message::Goodbye));
    let _ = timeout(SHUTDOWN_FLUSH_TIMEOUT, connections.until(|| connections.is_empty())).await;
}

/// A later call may bring the deadline forward.
async fn until_passed(mut deadline: watch::Receiver<Option<Instant>>) {
    while let Some(at) = { *deadline.borrow_and_update() } {
        if !matches!(timeout_at(at.into(), deadline.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}

fn start_network(shared: &Shared) -> Result<(Network, Ucx), Error> {
    let (explain, settings) = (crate::errors::ucx, &shared.accounting.settings);
    let with_ucx = || {
        let context = Context::new(shared.address.ip(), settings.net_options.clone())?;
        Ok((Network::new(Some(Arc::clone(&context)))?, Ok(context)))
    };
    let without = |reason| Ok((Network::new(None).map_err(explain)?, Err(reason)));
    match settings.transport {
        Some(Transport::Tcp) => without(None),
        Some(Transport::Ucx) => with_ucx().map_err(explain),
        None => with_ucx().map_err(explain).or_else(|reason| {
            tracing::warn!(%reason, "falling back to the built-in TCP transport");
            shared.accounting.ledger.stats().fallbacks[Fallback::Transport as usize] += 1;
            without(Some(reason))
        }),
    }
}
