//! The life of the engine's thread: it puts the parts together, runs them, and shuts them down.

use std::cell::{Cell, RefCell};
use std::net::TcpListener;
use std::rc::{Rc, Weak};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use actix::System;
use kvferry_transports::background::EngineThread;
use kvferry_transports::ucx::Context;
use kvferry_transports::{Network, TransportError};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::timeout;

use super::command::Command;
use super::dispatch::Dispatch;
use super::event_loop::EventLoop;
use super::shared::Shared;
use super::watchdog::{Heartbeat, Watchdog};
use crate::blocking::Blocking;
use crate::lanes::{Gpus, Scratch};
use crate::peers::{Connections, Dialer, PeerContext, Router, WriteProof, accept};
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
    commands: UnboundedReceiver<Command>,
    report: &mpsc::Sender<Result<Ucx, Error>>,
) {
    if let Err(error) = shared.accounting.settings.pin_this_thread() {
        return drop(report.send(Err(error)));
    }
    let _engine_thread = EngineThread::enter();
    let heartbeat = Arc::<Heartbeat>::default();
    let runtime = match build_runtime(&heartbeat) {
        Ok(runtime) => runtime,
        Err(error) => return drop(report.send(Err(Error::System(error)))),
    };
    System::with_tokio_rt(|| runtime).block_on(async {
        let _forbidden = Blocking::forbid();
        let start = || {
            let listener = tokio::net::TcpListener::from_std(listener).map_err(Error::System)?;
            let (network, ledger) =
                (start_network(&shared)?, Arc::clone(&shared.accounting.ledger));
            let watchdog =
                Watchdog::start(Arc::clone(&heartbeat), move || ledger.stats().stalls += 1);
            Ok((listener, network, watchdog.map_err(Error::System)?))
        };
        let (listener, (network, ucx), _watchdog) = match start() {
            Ok(started) => started,
            Err(error) => return drop(report.send(Err(error))),
        };
        let (network, (shutdown, drain)) = (Rc::new(network), oneshot::channel());
        let event_loop = assemble(shared, &network, ucx.is_ok(), commands, shutdown);
        let dispatch = Rc::clone(&event_loop.dispatch);
        let _ = report.send(Ok(ucx));
        let accepting = spawn_local(accept(Rc::clone(&dispatch.targets.proof.dialer), listener));
        let mut stopping =
            spawn_local(shut_down(Rc::clone(&dispatch), drain, accepting.abort_handle()));
        // As a task among the actors, the loop can let them run without a trip through the runtime.
        let mut running = spawn_local(event_loop.run(heartbeat));
        tokio::select! {
            () = dispatch.enforce_deadlines() => {}
            _ = &mut running => {}
            _ = &mut stopping => running.abort(),
        }
        // This breaks the reference cycles, so that dropping the runtime frees the rest.
        dispatch.connections.all().iter().for_each(|it| it.link.close(TransportError::Closed));
        dispatch.connections.routes.forget();
        network.drain();
        dispatch.discard_commands();
    });
}

/// Makes each part, and gives it the others that it uses.
fn assemble(
    shared: Arc<Shared>,
    network: &Rc<Network>,
    has_ucx: bool,
    commands: UnboundedReceiver<Command>,
    shutdown: oneshot::Sender<Duration>,
) -> EventLoop {
    let (accounting, incarnation) = (Arc::clone(&shared.accounting), shared.incarnation);
    let (settings, ledger) = (&accounting.settings, &accounting.ledger);
    let gpus = Rc::<Gpus>::default();
    let connections = Rc::new(Connections::new(ledger.clone()));
    let sessions = Rc::new(SessionTable::new(settings.timeout));
    let scheduling = Rc::new(Scheduling::new(network.clone()));
    let dispatch = Rc::new_cyclic(|dispatch: &Weak<Dispatch>| {
        let local = Rc::new(PeerContext {
            settings: settings.clone(),
            network: network.clone(),
            gpus: gpus.clone(),
            connections: connections.clone(),
            warnings: Default::default(),
            dispatcher: dispatch.clone(),
        });
        let dialer =
            Rc::new(Dialer::new(local.clone(), incarnation, shared.address.port(), has_ucx));
        let router = Rc::new(Router::new(local.clone(), dialer.clone(), shared.pools.clone()));
        let proof = WriteProof { local, dialer };
        let sources = SourceContext {
            settings: settings.clone(),
            ledger: ledger.clone(),
            sessions: sessions.clone(),
            matcher: RefCell::new(Matcher::new(settings.max_sessions, settings.timeout)),
            scheduling: scheduling.clone(),
            gpus: gpus.clone(),
            scratch: RefCell::new(Scratch::new(settings.copy_threads)),
        };
        let matching =
            Matching::new(sources, accounting.clone(), proof.clone(), shared.store.clone());
        let (settings, sessions, gpus) = (settings.clone(), sessions.clone(), gpus.clone());
        Dispatch {
            shared,
            commands: RefCell::new(commands),
            matching: Rc::new(matching),
            targets: Rc::new(TargetContext {
                settings,
                incarnation,
                sessions,
                router,
                proof,
                gpus,
            }),
            connections,
            shutdown: Cell::new(Some(shutdown)),
            commands_run: Cell::new(0),
            closed: Cell::new(false),
        }
    });
    EventLoop { dispatch, network: network.clone(), gpus, scheduling, sessions }
}

async fn shut_down(
    dispatch: Rc<Dispatch>,
    drain: oneshot::Receiver<Duration>,
    accepting: AbortHandle,
) {
    let (TargetContext { sessions, router, gpus, .. }, connections) =
        (&*dispatch.targets, &dispatch.connections);
    let drained = async {
        sessions.until_empty().await;
        timeout(SHUTDOWN_FLUSH_TIMEOUT, router.notices_sent()).await
    };
    let _ = timeout(drain.await.unwrap_or_default(), drained).await;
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

fn build_runtime(heartbeat: &Arc<Heartbeat>) -> std::io::Result<tokio::runtime::Runtime> {
    let [parking, waking] = [heartbeat; 2].map(Arc::clone);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_park(move || parking.set_asleep(true))
        .on_thread_unpark(move || waking.set_asleep(false))
        .build()
}

fn start_network(shared: &Shared) -> Result<(Network, Ucx), Error> {
    let (explain, settings) = (crate::errors::ucx, &shared.accounting.settings);
    let with_ucx = || {
        let context = Context::new(shared.address.ip(), settings.net_devices.clone())?;
        Ok((Network::new(Some(Arc::clone(&context)))?, Ok(context)))
    };
    let without = |reason| Ok((Network::new(None).map_err(explain)?, Err(reason)));
    match settings.transport {
        Some(Transport::Tcp) => without(None),
        Some(Transport::Ucx) => with_ucx().map_err(explain),
        None => with_ucx().map_err(explain).or_else(|reason| {
            tracing::warn!(%reason, "falling back to the built-in TCP transport");
            without(Some(reason))
        }),
    }
}
