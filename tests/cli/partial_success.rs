//! A collector that answers with success, and rejects a part of each export.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use serde_json::json;

use crate::command::{finish, kvferry};

/// It rejects two items of each export.
fn answer(protocol: &str, path: &str) -> Vec<u8> {
    let partial = ExportTracePartialSuccess { rejected_spans: 2, error_message: "too old".into() };
    let message = ExportTraceServiceResponse { partial_success: Some(partial) }.encode_to_vec();
    match protocol {
        "http/protobuf" => message,
        "grpc" => [&[0, 0, 0, 0, message.len() as u8][..], &message].concat(),
        _ if path.ends_with("traces") => br#"{"partialSuccess":{"rejectedSpans":"2"}}"#.into(),
        _ => br#"{"partialSuccess":{"rejectedDataPoints":2}}"#.into(),
    }
}

#[test]
fn what_a_collector_rejects_is_counted_as_dropped() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for protocol in ["http/protobuf", "http/json", "grpc"] {
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, exports) = (listener.local_addr().unwrap(), Arc::<AtomicU64>::default());
        let counted = Arc::clone(&exports);
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            counted.fetch_add(1, SeqCst);
            let body = Full::new(Bytes::from(answer(protocol, request.uri().path())));
            let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            async move {
                let has_metrics = request.uri().path().ends_with("metrics");
                let sent = request.collect().await.unwrap().to_bytes();
                if protocol == "http/json" && has_metrics {
                    let sent: serde_json::Value = serde_json::from_slice(&sent).unwrap();
                    assert!(sent.to_string().contains(r#""asInt":"14336""#), "{sent}");
                }
                Ok::<_, Infallible>(Response::new(body.with_trailers(async { Some(Ok(status)) })))
            }
        });
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (socket, service) = (TokioIo::new(socket), service.clone());
                match protocol {
                    "grpc" => tokio::spawn(
                        http2::Builder::new(TokioExecutor::new()).serve_connection(socket, service),
                    ),
                    _ => tokio::spawn(http1::Builder::new().serve_connection(socket, service)),
                };
            }
        });
        let mut run = kvferry("run --json --model tiny");
        run.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{address}"));
        // With this delay each rank sends its spans in one batch, as it stops.
        run.envs([
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_BSP_SCHEDULE_DELAY", "900000"),
        ]);
        let finished = finish(&mut run);
        finished.assert_json(0, &json!({ "verified": true, "dropped_telemetry": 8 }));
        assert_eq!(exports.load(SeqCst), 4);
    }
}
