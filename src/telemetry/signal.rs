//! Where the environment sends traces and metrics, and what to say when that cannot work.

use super::options::otlp_setting;
use crate::Error;

#[derive(Debug, Clone, Copy)]
pub(super) enum Signal {
    Traces,
    Metrics,
}

/// A collector that is down, too slow, or speaks another protocol.
#[derive(Debug, thiserror::Error)]
#[error(
    "the collector at {0} does not take telemetry; check the collector and \
     OTEL_EXPORTER_OTLP_PROTOCOL, or correct or unset OTEL_EXPORTER_OTLP_ENDPOINT"
)]
pub(crate) struct Unreachable(String);

impl Signal {
    pub(super) fn endpoint(self) -> String {
        let port = if self.protocol().as_deref() == Some("grpc") { 4317 } else { 4318 };
        self.setting("ENDPOINT").unwrap_or_else(|| format!("http://localhost:{port}"))
    }

    pub(super) fn unreachable(self) -> Unreachable {
        Unreachable(self.endpoint())
    }

    /// Refuses settings that the exporters would silently accept, and then send nothing that a
    /// collector can read.
    pub(super) fn check_settings(self) -> Result<(), Error> {
        let endpoint = self.endpoint();
        let reason = match self.protocol().as_deref() {
            Some("grpc") if !cfg!(feature = "grpc") => {
                "OTLP over gRPC needs kvferry's `grpc` feature; turn it on, or use http/protobuf"
                    .into()
            }
            Some(other) if !["grpc", "http/protobuf"].contains(&other) => {
                format!("the OTLP protocol is `{other}`; use http/protobuf or grpc")
            }
            _ if !endpoint.to_ascii_lowercase().starts_with("http://") => format!(
                "the OTLP endpoint `{endpoint}` must start with http://; for TLS, send through a \
                 local collector, or give `Config` your own providers"
            ),
            _ => return Ok(()),
        };
        Err(Error::Config(reason))
    }

    fn protocol(self) -> Option<String> {
        self.setting("PROTOCOL").map(|name| name.to_ascii_lowercase())
    }

    fn setting(self, name: &str) -> Option<String> {
        otlp_setting(if let Self::Traces = self { "TRACES" } else { "METRICS" }, name)
    }
}
