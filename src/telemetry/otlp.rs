//! The thread that talks to the collector.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{SdkMeterProvider, Temporality};
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use tokio::runtime::Runtime;

use super::backlog::Backlog;
use super::options::{number, otlp_setting};
use super::pipeline::scope;
use crate::Error;

/// How long a shutdown waits for the collector.
const FAREWELL: Duration = Duration::from_secs(2);

pub(super) struct Collector {
    /// False if only metrics are sent.
    pub(super) takes_spans: bool,
    /// The thread goes on until this is dropped.
    batches: mpsc::Sender<Vec<SpanData>>,
    /// Closes when the thread has sent all it will.
    finished: mpsc::Receiver<Result<Option<Meter>, Error>>,
    unsent: Arc<AtomicUsize>,
    max_unsent: usize,
    backlog: Arc<Backlog>,
}

/// The exporters need a runtime, and the stack's own may not exist or may be busy.
struct Courier {
    runtime: Runtime,
    timeout: Duration,
    backlog: Arc<Backlog>,
}

impl Collector {
    pub(super) fn start(
        [traces, metrics]: [bool; 2],
        resource: &Resource,
        backlog: &Arc<Backlog>,
    ) -> Result<(Self, Option<Meter>), Error> {
        let signals = [("TRACES", traces), ("METRICS", metrics)].into_iter();
        signals.filter(|signal| signal.1).try_for_each(|signal| check_settings(signal.0))?;
        let ((batches, queue), (report, finished)) =
            (mpsc::channel::<Vec<SpanData>>(), mpsc::channel());
        let unsent = Arc::new(AtomicUsize::new(0));
        let (resource, counted, left) =
            (resource.clone(), Arc::clone(backlog), Arc::clone(&unsent));
        let serve = move || {
            super::errand::give_way();
            let (courier, exporter, meters) =
                match Courier::start([traces, metrics], resource, counted) {
                    Ok(started) => started,
                    Err(error) => return drop(report.send(Err(error))),
                };
            let _ = report.send(Ok(meters.as_ref().map(|meters| meters.meter_with_scope(scope()))));
            for batch in queue {
                let Some(exporter) = &exporter else { continue };
                let spans = batch.len();
                let sent = courier.send(exporter.export(batch));
                // A shutdown that gave up waiting has already counted these as dropped.
                if left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(spans)).is_err() {
                    break;
                }
                courier.backlog.count_dropped(if sent.is_ok() { 0 } else { spans });
            }
            drop(meters.map(|meters| meters.shutdown()));
        };
        thread::Builder::new().name("kvferry-otlp".into()).spawn(serve).map_err(Error::System)?;
        let meter = finished.recv().map_err(|_| Error::Shutdown)??;
        let backlog = Arc::clone(backlog);
        let max_unsent = number("OTEL_BSP_MAX_QUEUE_SIZE", 32_768);
        Ok((Self { takes_spans: traces, batches, finished, unsent, max_unsent, backlog }, meter))
    }

    pub(super) fn send(&self, batch: Vec<SpanData>) {
        if self.unsent.load(Relaxed) >= self.max_unsent {
            return self.backlog.count_dropped(batch.len());
        }
        self.unsent.fetch_add(batch.len(), Relaxed);
        let _ = self.batches.send(batch);
    }

    pub(super) fn stop(self) {
        drop(self.batches);
        let _ = self.finished.recv_timeout(FAREWELL);
        self.backlog.count_dropped(self.unsent.swap(0, Relaxed));
    }
}

type Started = (Arc<Courier>, Option<SpanExporter>, Option<SdkMeterProvider>);

impl Courier {
    fn start(
        [traces, metrics]: [bool; 2],
        resource: Resource,
        backlog: Arc<Backlog>,
    ) -> Result<Started, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let timeout = Duration::from_millis(number("OTEL_BSP_EXPORT_TIMEOUT", 30_000) as u64);
        let courier = Arc::new(Self { runtime: runtime.map_err(Error::System)?, timeout, backlog });
        let unusable =
            |error| Error::Config(format!("{error}; check the OTEL_EXPORTER_OTLP_* variables"));
        let inside = courier.runtime.enter();
        let mut spans =
            traces.then(|| SpanExporter::builder().build()).transpose().map_err(unusable)?;
        let points =
            metrics.then(|| MetricExporter::builder().build()).transpose().map_err(unusable)?;
        drop(inside);
        spans.iter_mut().for_each(|spans| spans.set_resource(&resource));
        let meters = points.map(|points| {
            let exporter = Carried(points, Arc::clone(&courier));
            SdkMeterProvider::builder()
                .with_resource(resource)
                .with_periodic_exporter(exporter)
                .build()
        });
        Ok((courier, spans, meters))
    }

    fn send(&self, export: impl Future<Output = OTelSdkResult>) -> OTelSdkResult {
        let sent =
            self.runtime.block_on(async { tokio::time::timeout(self.timeout, export).await });
        let sent = sent.unwrap_or(Err(OTelSdkError::Timeout(self.timeout)));
        sent.inspect_err(
            |error| tracing::warn!(%error, "the collector did not take some telemetry"),
        )
    }
}

struct Carried(MetricExporter, Arc<Courier>);

impl PushMetricExporter for Carried {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.1.send(self.0.export(metrics)).inspect_err(|_| self.1.backlog.count_dropped(1))
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.0.temporality()
    }
}

/// The exporters would take these in silence, and then send nothing that a collector can read.
fn check_settings(signal: &str) -> Result<(), Error> {
    let protocol = otlp_setting(signal, "PROTOCOL").map(|name| name.to_ascii_lowercase());
    let reason = match protocol.as_deref() {
        Some("grpc") if !cfg!(feature = "grpc") => {
            "OTLP over gRPC needs kvferry's `grpc` feature".into()
        }
        Some(other) if !["grpc", "http/protobuf"].contains(&other) => {
            format!("the OTLP protocol is `{other}`; use http/protobuf or grpc")
        }
        _ => match otlp_setting(signal, "ENDPOINT") {
            Some(endpoint) if !endpoint.to_ascii_lowercase().starts_with("http://") => format!(
                "the OTLP endpoint `{endpoint}` must start with http://; for TLS, send through a \
                 local collector, or give `Config` your own providers"
            ),
            _ => return Ok(()),
        },
    };
    Err(Error::Config(reason))
}
