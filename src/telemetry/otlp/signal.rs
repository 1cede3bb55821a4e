//! Where the environment sends traces and metrics, and what to say when that cannot work.

use hyper::Uri;

use crate::Error;
use crate::environment::variable;
use crate::telemetry::options::otlp_setting;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Signal {
    Traces,
    Metrics,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Grpc,
    Protobuf,
    Json,
}

const TLS_REMEDY: &str = ". Name a private authority in OTEL_EXPORTER_OTLP_CERTIFICATE, and begin \
                          the endpoint with http:// if the collector has no TLS";

/// A collector that is down, too slow, or speaks another protocol.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "the collector at {0} does not take telemetry; check the collector and \
     OTEL_EXPORTER_OTLP_PROTOCOL, or correct or unset OTEL_EXPORTER_OTLP_ENDPOINT{tls}",
    tls = if .0.starts_with("https:") { TLS_REMEDY } else { "" }
)]
pub(crate) struct Unreachable(String);

impl Signal {
    pub(super) fn endpoint(self) -> String {
        let port = if self.setting_is("PROTOCOL", "grpc") { 4317 } else { 4318 };
        self.setting("ENDPOINT").unwrap_or_else(|| format!("http://localhost:{port}"))
    }

    pub(super) fn unreachable(self) -> Unreachable {
        Unreachable(self.endpoint())
    }

    /// The protocol, and the URL of its export call.
    pub(super) fn destination(self) -> Result<(Protocol, Uri), Error> {
        let (protocol, endpoint) = (self.protocol()?, self.endpoint());
        let scheme = if self.setting_is("INSECURE", "true") { "http" } else { "https" };
        let (scheme, rest) = endpoint.split_once("://").unwrap_or((scheme, &endpoint));
        let (scheme, name) = (scheme.to_ascii_lowercase(), self.name().to_ascii_lowercase());
        let is_whole = variable(&format!("OTEL_EXPORTER_OTLP_{}_ENDPOINT", self.name())).is_some();
        let url = match (protocol, self) {
            (Protocol::Grpc, _) => {
                let host = rest.split('/').next().unwrap_or_default();
                let service = match self {
                    Self::Traces => "trace.v1.TraceService",
                    Self::Metrics => "metrics.v1.MetricsService",
                };
                format!("{scheme}://{host}/opentelemetry.proto.collector.{service}/Export")
            }
            _ if is_whole => format!("{scheme}://{rest}"),
            _ => format!("{scheme}://{}/v1/{name}", rest.trim_end_matches('/')),
        };
        match url.parse() {
            Ok(url) if ["http", "https"].contains(&&*scheme) => Ok((protocol, url)),
            _ => Err(Error::Config(format!(
                "the OTLP endpoint is `{endpoint}`; write it as in https://collector:4318"
            ))),
        }
    }

    pub(super) fn setting(self, name: &str) -> Option<String> {
        otlp_setting(self.name(), name)
    }

    fn protocol(self) -> Result<Protocol, Error> {
        // Only gRPC's endpoints may lack a scheme, so one that does was most likely meant for it.
        let endpoint = self.endpoint();
        let is_bare = !endpoint.contains("://") && !endpoint.contains(":4318");
        let default = if is_bare { "grpc" } else { "http/protobuf" };
        let name = self.setting("PROTOCOL").map_or(default.into(), |it| it.to_ascii_lowercase());
        match &*name {
            "http/protobuf" => Ok(Protocol::Protobuf),
            "http/json" => Ok(Protocol::Json),
            "grpc" if cfg!(feature = "grpc") => Ok(Protocol::Grpc),
            "grpc" => Err(Error::Config(
                "OTLP over gRPC needs kvferry's `grpc` feature; turn it on, or use http/protobuf"
                    .into(),
            )),
            _ => Err(Error::Config(format!(
                "the OTLP protocol is `{name}`; use http/protobuf, http/json or grpc"
            ))),
        }
    }

    fn setting_is(self, name: &str, value: &str) -> bool {
        self.setting(name).is_some_and(|it| it.eq_ignore_ascii_case(value))
    }

    fn name(self) -> &'static str {
        if self == Self::Traces { "TRACES" } else { "METRICS" }
    }
}
