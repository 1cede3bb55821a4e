//! What the configuration and the environment ask of telemetry.

use std::path::PathBuf;
use std::sync::Arc;

use opentelemetry::global::BoxedTracer;
use opentelemetry::metrics::Meter;

use crate::environment::{path_in, variable};
use crate::{Clock, Error, TraceLevel};

#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    /// Records nothing, whatever the environment asks.
    pub(crate) disabled: bool,
    pub(crate) level: Option<TraceLevel>,
    pub(crate) time_output: Option<PathBuf>,
    pub(crate) capture: Option<PathBuf>,
    pub(crate) tracer: Option<Arc<BoxedTracer>>,
    pub(crate) meter: Option<Meter>,
    /// The meter whose instruments are served over HTTP, at any trace level.
    pub(crate) scraped: Option<Meter>,
    pub(crate) membership: Option<Membership>,
}

/// What telemetry takes from a group.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Membership {
    pub(crate) job: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) clock: Clock,
}

pub(super) struct Plan {
    pub(super) level: TraceLevel,
    pub(super) rank: u32,
    /// Whether to send traces, and metrics, to the collector that `OTEL_*` names.
    pub(super) otlp: [bool; 2],
    /// The folder of the capture that a variable asks for.
    pub(super) default_capture: Option<PathBuf>,
    pub(super) options: Options,
}

impl Options {
    /// No variable may stop an engine, so `report` hears of those that cannot be followed.
    pub(super) fn plan(
        self,
        rank: u32,
        report: &mut dyn FnMut(Error),
    ) -> Result<Option<Plan>, Error> {
        if self.capture.is_some() && self.tracer.is_some() {
            let reason = "a capture needs kvferry's own tracer; drop it, or the tracer provider";
            return Err(Error::Config(reason.into()));
        }
        let level = self.level.or_else(|| level_in_environment().map_err(&mut *report).ok()?);
        let is_on = level != Some(TraceLevel::Off);
        if is_on && self.meter.is_none() && self.scraped.is_none() {
            unserved_metrics().into_iter().for_each(&mut *report);
        }
        let default_capture = path_in("KVFERRY_CAPTURE_PATH").filter(|_| self.tracer.is_none());
        let elsewhere = self.capture.is_some()
            || default_capture.is_some()
            || self.tracer.is_some()
            || self.meter.is_some();
        // If a level is set and no destination is, telemetry goes to the collector's standard port.
        let by_default = level.is_some() && !elsewhere;
        let otlp = [
            is_on && self.tracer.is_none() && wants_otlp("TRACES", by_default, report),
            is_on && self.meter.is_none() && wants_otlp("METRICS", by_default, report),
        ];
        if is_on && (elsewhere || otlp.contains(&true)) {
            let level = level.unwrap_or(TraceLevel::Low);
            return Ok(Some(Plan { level, rank, otlp, default_capture, options: self }));
        }
        let options = Self { capture: None, tracer: None, meter: None, ..self };
        let plan = Plan { level: TraceLevel::Off, rank, otlp, default_capture: None, options };
        Ok(Some(plan).filter(|plan| plan.options.scraped.is_some()))
    }
}

pub(super) fn time_folder() -> Option<PathBuf> {
    ["KVFERRY_TIME_OUTPUT_PATH", "TRTLLM_KVCACHE_TIME_OUTPUT_PATH"].into_iter().find_map(path_in)
}

/// Warns that what a variable asks for cannot be done.
pub(super) fn ignored(error: Error) {
    let reason = if let Error::Config(reason) = error { reason } else { error.to_string() };
    tracing::warn!(%reason, "a telemetry setting is ignored");
}

/// The port that the standard names for Prometheus belongs to the program's own SDK, which might
/// fail to start if an engine had taken it.
fn unserved_metrics() -> Option<Error> {
    let reason = match variable("KVFERRY_HTTP") {
        Some(_) if cfg!(feature = "http") => return None,
        Some(_) => "KVFERRY_HTTP needs kvferry's `http` feature; turn it on",
        None if exporters("METRICS")?.iter().any(|name| name == "prometheus") => {
            "OTEL_METRICS_EXPORTER is `prometheus`, but kvferry has no port for it; set \
             KVFERRY_HTTP to one of its own, as in 0.0.0.0:9470"
        }
        None => return None,
    };
    Some(Error::Config(reason.into()))
}

/// OpenTelemetry ignores a value that is not valid.
pub(super) fn number(name: &str, default: usize) -> usize {
    variable(name)
        .and_then(|value| value.parse().ok())
        .filter(|&value| value > 0)
        .unwrap_or(default)
}

fn level_in_environment() -> Result<Option<TraceLevel>, Error> {
    let level = |text: String| match &*text.to_ascii_lowercase() {
        "off" => Ok(TraceLevel::Off),
        "low" => Ok(TraceLevel::Low),
        "medium" => Ok(TraceLevel::Medium),
        _ => Err(Error::Config(format!("KVFERRY_TRACE_LEVEL is `{text}`; use off, low or medium"))),
    };
    variable("KVFERRY_TRACE_LEVEL").map(level).transpose()
}

fn wants_otlp(signal: &str, by_default: bool, report: &mut dyn FnMut(Error)) -> bool {
    let Some(names) = exporters(signal) else {
        return by_default || otlp_setting(signal, "ENDPOINT").is_some();
    };
    let wanted = names.iter().any(|name| name == "otlp");
    let is_unknown = |name: &&String| !["none", "prometheus"].contains(&&***name);
    if let Some(name) = names.iter().find(is_unknown).filter(|_| !wanted) {
        report(Error::Config(format!(
            "kvferry has no `{name}` exporter; add `otlp` to OTEL_{signal}_EXPORTER"
        )));
    }
    wanted
}

fn exporters(signal: &str) -> Option<Vec<String>> {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Some(Vec::new());
    }
    let names = variable(&format!("OTEL_{signal}_EXPORTER"))?;
    Some(names.split(',').map(|name| name.trim().to_ascii_lowercase()).collect())
}

/// A signal's own setting, or else the one for all signals.
pub(super) fn otlp_setting(signal: &str, name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}
