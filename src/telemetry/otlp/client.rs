//! Carries an exporter's requests, by HTTP or gRPC, and reads what the collector has rejected.
//!
//! The exporters' own clients keep a partial success to themselves.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::legacy::{self, ResponseFuture};
use hyper_util::rt::TokioExecutor;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;

use super::grpc;
use super::signal::{Protocol, Signal};
use crate::Error;

const MAX_RESPONSE_BYTES: usize = 4 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

type Sender = Box<dyn Fn(Request<Full<Bytes>>) -> ResponseFuture + Send + Sync>;

pub(super) struct Client {
    send: Sender,
    protocol: Protocol,
    timeout: Duration,
    answer: Arc<LatestAnswer>,
}

/// What the latest call came to, beyond what an exporter reports.
#[derive(Debug, Default)]
pub(super) struct LatestAnswer(Mutex<(usize, String)>);

impl LatestAnswer {
    /// The items that were rejected, and the collector's or the network's reason for any failure.
    pub(super) fn take(&self) -> (usize, String) {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn set(&self, rejected: usize, reason: String) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = (rejected, reason);
    }
}

impl Client {
    pub(super) fn new(
        signal: Signal,
        (protocol, url): (Protocol, &Uri),
        answer: &Arc<LatestAnswer>,
    ) -> Result<Self, Error> {
        let send = match url.scheme_str() {
            #[cfg(feature = "tls")]
            Some("https") => sender(super::tls::connector(signal, protocol)?, protocol),
            #[cfg(not(feature = "tls"))]
            Some("https") => {
                let reason =
                    "OTLP over TLS needs kvferry's `tls` feature; turn it on, or use http://";
                return Err(Error::Config(reason.into()));
            }
            _ => sender(HttpConnector::new(), protocol),
        };
        let timeout = signal.setting("TIMEOUT").and_then(|milliseconds| milliseconds.parse().ok());
        let timeout = timeout.filter(|&it| it > 0).map_or(DEFAULT_TIMEOUT, Duration::from_millis);
        Ok(Self { send, protocol, timeout, answer: Arc::clone(answer) })
    }

    async fn call(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let is_grpc = self.protocol == Protocol::Grpc;
        let request = if is_grpc { grpc::request(request) } else { request };
        let (head, body) = (self.send)(request.map(Full::new)).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await?;
        let trailers = body.trailers().cloned();
        let response = Response::from_parts(head, body.to_bytes());
        Ok(if is_grpc { grpc::response(response, trailers) } else { response })
    }

    /// The responses of both signals have the same fields, under different names.
    fn rejected(&self, body: &[u8]) -> Option<(usize, String)> {
        if self.protocol != Protocol::Json {
            let partial = ExportTraceServiceResponse::decode(body).ok()?.partial_success?;
            return Some((partial.rejected_spans.try_into().ok()?, partial.error_message));
        }
        let partial = &serde_json::from_slice::<serde_json::Value>(body).ok()?["partialSuccess"];
        let count = partial.get("rejectedSpans").or(partial.get("rejectedDataPoints"))?;
        // OTLP's JSON may give a 64-bit number as text.
        let count = count.to_string().trim_matches('"').parse().ok()?;
        Some((count, partial["errorMessage"].as_str().unwrap_or_default().into()))
    }
}

fn sender(connector: impl Connect + Clone + Send + Sync + 'static, protocol: Protocol) -> Sender {
    let builder = &mut legacy::Client::builder(TokioExecutor::new());
    let client = match protocol {
        #[cfg(feature = "grpc")]
        Protocol::Grpc => builder.http2_only(true).build(connector),
        _ => builder.build(connector),
    };
    Box::new(move |request| client.request(request))
}

#[async_trait::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let called = tokio::time::timeout(self.timeout, self.call(request)).await;
        let called = called.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let (rejected, reason) = match &called {
            Ok(response) if response.status().is_success() => {
                self.rejected(response.body()).unwrap_or_default()
            }
            Ok(response) => {
                let failure = response.extensions().get::<grpc::Failure>();
                (0, failure.map(|it| it.0.clone()).unwrap_or_default())
            }
            Err(error) => {
                let causes = std::iter::successors(error.source(), |&cause| cause.source());
                (0, causes.last().map_or(error.to_string(), ToString::to_string))
            }
        };
        self.answer.set(rejected, reason);
        called
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.protocol.fmt(f)
    }
}
