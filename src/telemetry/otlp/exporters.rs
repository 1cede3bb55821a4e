//! The exporters, and the runtime that drives them.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry_otlp::{
    ExporterBuildError, MetricExporter, SpanExporter, WithExportConfig, WithHttpConfig,
};
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use tokio::runtime::Runtime;

use super::client::{Client, LatestAnswer};
use super::signal::{Protocol, Signal};
use crate::Error;

/// A runtime for the exporters, since the serving stack's own may not exist or may be busy.
pub(super) struct ExportRuntime {
    runtime: Runtime,
    timeout: Duration,
    answers: [Arc<LatestAnswer>; 2],
}

/// What a collector did not take of one export.
pub(super) struct Loss {
    /// `None` if it took nothing.
    pub(super) rejected: Option<usize>,
    pub(super) detail: String,
}

impl ExportRuntime {
    pub(super) fn new(timeout: Duration) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self { runtime: runtime.map_err(Error::System)?, timeout, answers: Default::default() })
    }

    pub(super) fn span_exporter(&self) -> Result<SpanExporter, Error> {
        self.configure(Signal::Traces, SpanExporter::builder().with_http())?
            .build()
            .map_err(invalid)
    }

    pub(super) fn metric_exporter(&self) -> Result<MetricExporter, Error> {
        let builder = MetricExporter::builder().with_http();
        self.configure(Signal::Metrics, builder)?.build().map_err(invalid)
    }

    pub(super) fn send(
        &self,
        signal: Signal,
        export: impl Future<Output = OTelSdkResult>,
    ) -> Result<(), Loss> {
        let sent =
            self.runtime.block_on(async { tokio::time::timeout(self.timeout, export).await });
        let sent = sent.unwrap_or(Err(OTelSdkError::Timeout(self.timeout)));
        match (sent, self.answers[signal as usize].take()) {
            (Ok(()), (0, _)) => Ok(()),
            (Ok(()), (rejected, detail)) => Err(Loss { rejected: Some(rejected), detail }),
            (Err(error), (_, reason)) => {
                let detail = if reason.is_empty() { error.to_string() } else { reason };
                Err(Loss { rejected: None, detail })
            }
        }
    }

    fn configure<B: WithExportConfig + WithHttpConfig>(
        &self,
        signal: Signal,
        builder: B,
    ) -> Result<B, Error> {
        let (protocol, url) = signal.destination()?;
        let encoding = match protocol {
            Protocol::Json => opentelemetry_otlp::Protocol::HttpJson,
            Protocol::Grpc | Protocol::Protobuf => opentelemetry_otlp::Protocol::HttpBinary,
        };
        let client = Client::new(signal, (protocol, &url), &self.answers[signal as usize])?;
        Ok(builder.with_protocol(encoding).with_endpoint(url.to_string()).with_http_client(client))
    }
}

fn invalid(error: ExporterBuildError) -> Error {
    Error::Config(format!("{error}; check the OTEL_EXPORTER_OTLP_* variables"))
}
