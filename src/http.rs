//! Serves `/metrics`, `/livez` and `/readyz`, on a thread that a stalled engine does not hold up.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use kvferry_actors::errors;
use kvferry_transports::addresses::listen;
use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry_sdk::metrics::SdkMeterProvider;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use crate::environment::http_address;
use crate::{EngineHealth, Error, telemetry};

/// Clients that say nothing must not keep a probe out, so the oldest connection makes room.
const CONNECTIONS: usize = 64;
/// The ranks of one host share its variables, so each takes the first free one of this many ports.
const PORTS_OF_A_HOST: u16 = 16;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A server that has been asked for, and has its metrics, but does not listen yet.
pub(crate) struct Planned {
    address: SocketAddr,
    is_from_variable: bool,
    registry: Registry,
    meters: SdkMeterProvider,
}

/// Dropping it closes its port.
#[derive(Debug)]
pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

struct Pages {
    planned: Planned,
    health: Box<dyn Fn() -> EngineHealth + Send + Sync>,
}

impl Planned {
    /// The address that is `given`, or else that of `KVFERRY_HTTP`.
    pub(crate) fn new(given: Option<SocketAddr>) -> Option<Self> {
        let address =
            given.or_else(|| http_address().inspect_err(|reason| warn(reason)).ok()?)?;
        let registry = Registry::new();
        let exporter = opentelemetry_prometheus::exporter().with_registry(registry.clone());
        let exporter = exporter.without_target_info().scope_info_enabled(false).build();
        let exporter = exporter.expect("a new registry takes any collector");
        let meters = SdkMeterProvider::builder().with_reader(exporter).build();
        Some(Self { address, is_from_variable: given.is_none(), registry, meters })
    }

    pub(crate) fn meter(&self) -> Meter {
        self.meters.meter_with_scope(telemetry::scope())
    }

    /// A variable never stops an engine, so then a failure is only a warning.
    pub(crate) fn serve(
        self,
        ports: Option<&RangeInclusive<u16>>,
        health: impl Fn() -> EngineHealth + Send + Sync + 'static,
    ) -> Result<Option<Server>, Error> {
        let (address, is_from_variable) = (self.address, self.is_from_variable);
        let listening = match address.port() {
            first @ 1.. if is_from_variable => {
                let ports = first..=first.saturating_add(PORTS_OF_A_HOST - 1);
                listen((address.ip(), 0).into(), Some(&ports))
            }
            _ => listen(address, ports),
        };
        let pages = Pages { planned: self, health: Box::new(health) };
        let listening = listening.map_err(|source| errors::listen(address, source));
        match listening.and_then(|it| Server::start(it, pages).map_err(Error::System)) {
            Err(error) if is_from_variable => {
                warn(&error.to_string());
                Ok(None)
            }
            started => started.map(Some),
        }
    }
}

fn warn(reason: &str) {
    tracing::warn!(%reason, "metrics and health checks are not served");
}

impl Server {
    fn start(listener: TcpListener, pages: Pages) -> std::io::Result<Self> {
        let (address, (running, stopped)) = (listener.local_addr()?, oneshot::channel());
        listener.set_nonblocking(true)?;
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().max_blocking_threads(1).thread_name("kvferry-scrape");
        let (report, started) = std::sync::mpsc::channel();
        let serve = move || {
            let runtime = match runtime.build() {
                Ok(runtime) => runtime,
                Err(error) => return drop(report.send(error)),
            };
            runtime.block_on(async {
                let listener = match tokio::net::TcpListener::from_std(listener) {
                    Ok(listener) => listener,
                    Err(error) => return drop(report.send(error)),
                };
                drop(report);
                tokio::select! {
                    _ = stopped => {}
                    () = accept(listener, Arc::new(pages)) => {}
                }
            });
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name("kvferry-http".into()).spawn(serve)?;
        started.recv().map_or(Ok(Self { address, running: Some((running, thread)) }), Err)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.running.take() {
            drop(running);
            let _ = thread.join();
        }
    }
}

async fn accept(listener: tokio::net::TcpListener, pages: Arc<Pages>) {
    let mut open = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == CONNECTIONS {
            open.pop_front().inspect(AbortHandle::abort);
        }
        let pages = Arc::clone(&pages);
        let service = hyper::service::service_fn(move |it| answer(Arc::clone(&pages), it));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .serve_connection(TokioIo::new(socket), service);
        open.push_back(tokio::spawn(connection).abort_handle());
    }
}

async fn answer(
    pages: Arc<Pages>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let health = (pages.health)();
    let check = |holds| {
        let status = if holds { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, format!("{}\n", health.state))
    };
    let (status, body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        "/livez" => check(health.live),
        "/readyz" => check(health.ready),
        "/metrics" => {
            // Reading the ledger takes locks, for which a health check must not wait.
            let encode = move || TextEncoder.encode_to_string(&pages.planned.registry.gather());
            match tokio::task::spawn_blocking(encode).await {
                Ok(Ok(text)) => (StatusCode::OK, text),
                _ => (StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be read\n".into()),
            }
        }
        _ => (StatusCode::NOT_FOUND, "there are /metrics, /livez and /readyz\n".into()),
    };
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    Ok(response)
}
