//! Asks the configured collector whether it takes telemetry, by exporting nothing to it.

use std::thread;
use std::time::Duration;

use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::SpanExporter;

use super::exporters::ExportRuntime;
use super::signal::{Signal, Unreachable};
use crate::Error;
use crate::telemetry::options::Options;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// The endpoints that answered, or else the first that did not and the exporter's error.
type Answer = Result<Vec<String>, (Unreachable, String)>;

/// Contacts only the endpoints to which an engine with the default `Config` would export.
pub(crate) fn probe_collector() -> Result<Answer, Error> {
    let mut fault = None;
    let plan = Options::default().plan(0, &mut |error| fault = Some(error))?;
    let Some(plan) = fault.map_or(Ok(plan), Err)? else { return Ok(Ok(Vec::new())) };
    // The caller may be inside a runtime, where another cannot be driven.
    let prober = thread::Builder::new().spawn(move || probe(plan.otlp)).map_err(Error::System)?;
    prober.join().map_err(|_| Error::Shutdown)?
}

fn probe(wanted: [bool; 2]) -> Result<Answer, Error> {
    let (export_runtime, mut answered) = (ExportRuntime::new(PROBE_TIMEOUT)?, Vec::new());
    let signals = [Signal::Traces, Signal::Metrics].into_iter();
    for signal in signals.filter(|&signal| wanted[signal as usize]) {
        let sent = match signal {
            Signal::Traces => {
                export_runtime.send(signal, export_runtime.span_exporter()?.export(Vec::new()))
            }
            Signal::Metrics => export_runtime.send(
                signal,
                export_runtime.metric_exporter()?.export(&ResourceMetrics::default()),
            ),
        };
        if let Err(loss) = sent {
            return Ok(Err((signal.unreachable(), loss.detail)));
        }
        answered.push(signal.endpoint());
    }
    answered.dedup();
    Ok(Ok(answered))
}
