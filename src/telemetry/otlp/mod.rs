//! The thread that talks to the collector.

mod client;
mod exporters;
mod grpc;
mod probe;
mod signal;
#[cfg(feature = "tls")]
mod tls;

use std::fmt::Display;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, mpsc};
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

use super::backlog::Backlog;
use super::instruments::scope;
use super::options::{ignored, number};
use crate::Error;
use exporters::{ExportRuntime, Loss};
pub(crate) use probe::probe_collector;
use signal::Signal;

/// How long a shutdown waits for the collector.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Collector {
    /// False if only metrics are sent.
    pub(super) takes_spans: bool,
    /// The thread goes on until this is dropped.
    batches: mpsc::Sender<Vec<SpanData>>,
    /// Closes when the thread has sent all it will.
    finished: mpsc::Receiver<Result<(bool, Option<Meter>), Error>>,
    unsent: Arc<AtomicUsize>,
    max_unsent: usize,
    losses: Arc<Losses>,
}

/// Counts what the collector did not take, and warns of the first loss at each endpoint.
struct Losses {
    backlog: Arc<Backlog>,
    warned: [Once; 2],
}

impl Collector {
    pub(super) fn start(
        [traces, metrics]: [bool; 2],
        resource: &Resource,
        backlog: &Arc<Backlog>,
    ) -> Result<(Self, Option<Meter>), Error> {
        let warned = [Once::new(), Once::new()];
        let losses = Arc::new(Losses { backlog: Arc::clone(backlog), warned });
        let ((batches, queue), (report, finished)) =
            (mpsc::channel::<Vec<SpanData>>(), mpsc::channel());
        let unsent = Arc::new(AtomicUsize::new(0));
        let (resource, counted, left) =
            (resource.clone(), Arc::clone(&losses), Arc::clone(&unsent));
        let serve = move || {
            super::background_thread::lower_priority();
            let (export_runtime, exporter, meters) =
                match start_exporters([traces, metrics], resource, &counted) {
                    Ok(started) => started,
                    Err(error) => return drop(report.send(Err(error))),
                };
            let _ = report.send(Ok((
                exporter.is_some(),
                meters.as_ref().map(|it| it.meter_with_scope(scope())),
            )));
            for batch in queue {
                let Some(exporter) = &exporter else { continue };
                let spans = batch.len();
                let sent = export_runtime.send(Signal::Traces, exporter.export(batch));
                // A shutdown that gave up waiting has already counted these as dropped.
                if left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(spans)).is_err() {
                    break;
                }
                if let Err(Loss { rejected, detail }) = sent {
                    counted.add(Signal::Traces, rejected.unwrap_or(spans).min(spans), &detail);
                }
            }
            drop(meters.map(|meters| meters.shutdown()));
        };
        thread::Builder::new().name("kvferry-otlp".into()).spawn(serve).map_err(Error::System)?;
        let (takes_spans, meter) = finished.recv().map_err(|_| Error::Shutdown)??;
        let max_unsent = number("OTEL_BSP_MAX_QUEUE_SIZE", 32_768);
        Ok((Self { takes_spans, batches, finished, unsent, max_unsent, losses }, meter))
    }

    pub(super) fn send(&self, batch: Vec<SpanData>) {
        if self.unsent.load(Relaxed) >= self.max_unsent {
            return self.losses.add(Signal::Traces, batch.len(), &"the queue is full");
        }
        self.unsent.fetch_add(batch.len(), Relaxed);
        let _ = self.batches.send(batch);
    }

    pub(super) fn stop(self) {
        drop(self.batches);
        let _ = self.finished.recv_timeout(SHUTDOWN_FLUSH_TIMEOUT);
        if let unsent @ 1.. = self.unsent.swap(0, Relaxed) {
            self.losses.add(Signal::Traces, unsent, &OTelSdkError::Timeout(SHUTDOWN_FLUSH_TIMEOUT));
        }
    }
}

type Started = (Arc<ExportRuntime>, Option<SpanExporter>, Option<SdkMeterProvider>);

/// A signal whose settings cannot work is left out. Both often have the same fault, which is said once.
fn start_exporters(
    [traces, metrics]: [bool; 2],
    resource: Resource,
    losses: &Arc<Losses>,
) -> Result<Started, Error> {
    let timeout = Duration::from_millis(number("OTEL_BSP_EXPORT_TIMEOUT", 30_000) as u64);
    let (export_runtime, mut faults) = (Arc::new(ExportRuntime::new(timeout)?), Vec::new());
    let spans = traces.then(|| export_runtime.span_exporter().map_err(|it| faults.push(it)).ok());
    let points =
        metrics.then(|| export_runtime.metric_exporter().map_err(|it| faults.push(it)).ok());
    faults.dedup_by_key(|fault| fault.to_string());
    faults.into_iter().for_each(ignored);
    let mut spans = spans.flatten();
    spans.iter_mut().for_each(|spans| spans.set_resource(&resource));
    let meters = points.flatten().map(|points| {
        let exporter =
            BlockingMetricExporter(points, Arc::clone(&export_runtime), Arc::clone(losses));
        SdkMeterProvider::builder().with_resource(resource).with_periodic_exporter(exporter).build()
    });
    Ok((export_runtime, spans, meters))
}

impl Losses {
    fn add(&self, signal: Signal, items: usize, detail: &dyn Display) {
        self.backlog.count_dropped(items);
        let is_shared = Signal::Traces.endpoint() == Signal::Metrics.endpoint();
        self.warned[if is_shared { 0 } else { signal as usize }].call_once(|| {
            tracing::warn!(reason = %signal.unreachable(), %detail, "telemetry is being dropped");
        });
    }
}

struct BlockingMetricExporter(MetricExporter, Arc<ExportRuntime>, Arc<Losses>);

impl PushMetricExporter for BlockingMetricExporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        if let Err(Loss { rejected, detail }) = self.1.send(Signal::Metrics, self.0.export(metrics))
        {
            self.2.add(Signal::Metrics, rejected.unwrap_or(1), &detail);
        }
        Ok(())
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
