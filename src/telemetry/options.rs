//! What the configuration and the environment ask of telemetry.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use opentelemetry::global::BoxedTracer;
use opentelemetry::metrics::Meter;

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
    pub(super) options: Options,
}

impl Options {
    pub(super) fn time_folder(&self) -> Option<PathBuf> {
        let variables = ["KVFERRY_TIME_OUTPUT_PATH", "TRTLLM_KVCACHE_TIME_OUTPUT_PATH"];
        self.time_output.clone().or_else(|| variables.into_iter().find_map(path_in))
    }

    pub(super) fn plan(mut self, rank: u32) -> Result<Option<Plan>, Error> {
        let level = self.level.map_or_else(level_in_environment, |level| Ok(Some(level)))?;
        if self.capture.is_some() && self.tracer.is_some() {
            let reason = "a capture needs kvferry's own tracer; drop it, or the tracer provider";
            return Err(Error::Config(reason.into()));
        }
        self.capture = self
            .capture
            .or_else(|| path_in("KVFERRY_CAPTURE_PATH").filter(|_| self.tracer.is_none()));
        let elsewhere = self.capture.is_some() || self.tracer.is_some() || self.meter.is_some();
        // If a level is set and no destination is, telemetry goes to the collector's standard port.
        let by_default = level.is_some() && !elsewhere;
        let otlp = [
            self.tracer.is_none() && wants_otlp("TRACES", by_default),
            self.meter.is_none() && wants_otlp("METRICS", by_default),
        ];
        let level = level.unwrap_or(TraceLevel::Low);
        let wanted = level > TraceLevel::Off && (elsewhere || otlp.contains(&true));
        Ok(wanted.then_some(Plan { level, rank, otlp, options: self }))
    }
}

pub(super) fn variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?.trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

/// OpenTelemetry ignores a value that is not valid.
pub(super) fn number(name: &str, default: usize) -> usize {
    variable(name)
        .and_then(|value| value.parse().ok())
        .filter(|&value| value > 0)
        .unwrap_or(default)
}

fn path_in(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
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

fn wants_otlp(signal: &str, by_default: bool) -> bool {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return false;
    }
    match variable(&format!("OTEL_{signal}_EXPORTER")) {
        Some(exporters) => {
            exporters.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp"))
        }
        None => by_default || otlp_setting(signal, "ENDPOINT").is_some(),
    }
}

/// A signal's own setting, or else the one for all signals.
pub(super) fn otlp_setting(signal: &str, name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}
