//! Export to a real collector, which forwards what it decoded to the test.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{Metric, number_data_point};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use rustix::process::{Pid, Signal};
use serde_json::json;

use crate::certificates::Certificates;
use crate::command::{finish, kvferry};

const PATIENCE: Duration = Duration::from_secs(60);

struct Collector {
    agent: Child,
    /// Of the collector's own, so that its standard ports are free.
    host: String,
    forwarded: mpsc::Receiver<(String, Vec<u8>)>,
    spans: Vec<Span>,
    metrics: Vec<Metric>,
}

impl Collector {
    fn start() -> Self {
        let agent =
            std::env::var_os("KVFERRY_TEST_COLLECTOR").expect("run this through scripts/test");
        let (sink, (forward, forwarded)) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let host =
            format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let flags = format!(
            "start --otlp-grpc-endpoint {host}:14317 --otlp-http-endpoint {host}:14318 --batch-timeout 20ms \
             --otlp-exporter-protocol http --otlp-exporter-endpoint http://{}",
            sink.local_addr().unwrap()
        );
        let agent = Command::new(agent)
            .args(flags.split_whitespace())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        std::thread::spawn(move || {
            for socket in sink.incoming().flatten() {
                let forward = forward.clone();
                std::thread::spawn(move || answer(&socket, &forward));
            }
        });
        let started = Instant::now();
        while [14317, 14318].iter().any(|&port| TcpStream::connect((&*host, port)).is_err()) {
            assert!(started.elapsed() < PATIENCE, "the collector does not listen");
            std::thread::sleep(Duration::from_millis(5));
        }
        Self { agent, host, forwarded, spans: Vec::new(), metrics: Vec::new() }
    }

    fn receive_until(&mut self, spans: usize, ranks: usize) {
        let reported = |all: &[Metric]| {
            all.iter().filter(|metric| metric.name == "kvferry.transfer.size").count()
        };
        while self.spans.len() < spans || reported(&self.metrics) < ranks {
            let (path, body) =
                self.forwarded.recv_timeout(PATIENCE).expect("some telemetry never came");
            if path.contains("traces") {
                let resources = ExportTraceServiceRequest::decode(&*body).unwrap().resource_spans;
                self.spans.extend(
                    resources.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans),
                );
            } else {
                let resources =
                    ExportMetricsServiceRequest::decode(&*body).unwrap().resource_metrics;
                self.metrics.extend(
                    resources.into_iter().flat_map(|it| it.scope_metrics).flat_map(|it| it.metrics),
                );
            }
        }
    }

    fn named(&self, name: &str) -> Vec<&Span> {
        self.spans.iter().filter(|span| span.name == name).collect()
    }

    fn bytes_in_metrics(&self, scope: &str) -> i64 {
        let sizes = self
            .metrics
            .iter()
            .filter(|metric| metric.name == "kvferry.transfer.size" && metric.unit == "By");
        let points = sizes.flat_map(|metric| {
            if let Some(Data::Sum(sum)) = &metric.data { &sum.data_points[..] } else { &[] }
        });
        let points = points.filter(|point| value(&point.attributes, "kvferry.scope") == scope);
        points
            .map(|point| {
                if let Some(number_data_point::Value::AsInt(bytes)) = point.value {
                    bytes
                } else {
                    0
                }
            })
            .sum()
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        let _ = self.agent.kill();
        let _ = self.agent.wait();
    }
}

/// Just enough HTTP/1.1 to take the collector's posts.
fn answer(mut socket: &TcpStream, forward: &mpsc::Sender<(String, Vec<u8>)>) -> Option<()> {
    let mut reader = BufReader::new(socket);
    loop {
        let head: Vec<_> = reader
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head
            .iter()
            .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok())?;
        let mut body = vec![0; length];
        reader.read_exact(&mut body).ok()?;
        let mut plain = Vec::new();
        flate2::read::GzDecoder::new(&body[..]).read_to_end(&mut plain).unwrap();
        forward.send((head[0].clone(), plain)).ok()?;
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: application/x-protobuf\r\ncontent-length: 0\r\n\r\n").ok()?;
    }
}

fn value(attributes: &[KeyValue], key: &str) -> String {
    match attributes.iter().find(|it| it.key == key).and_then(|it| it.value.clone()?.value) {
        Some(any_value::Value::StringValue(text)) => text,
        Some(any_value::Value::IntValue(number)) => number.to_string(),
        other => panic!("`{key}` is {other:?}"),
    }
}

/// `settings` are the variables after `OTEL_EXPORTER_OTLP_`.
fn a_transfer_is_one_connected_trace(
    mut collector: Collector,
    endpoint: &str,
    settings: &[(&str, &str)],
) {
    const BYTES: i64 = 51_380_224;
    let settings = [settings, &[("ENDPOINT", endpoint)]].concat();
    let variables = settings.iter().map(|(name, it)| (format!("OTEL_EXPORTER_OTLP_{name}"), it));
    let found = finish(kvferry("doctor --json").envs(variables.clone())).assert_json(0, &json!({}));
    assert_eq!(found["checks"]["collector"]["found"], format!("answers at {endpoint}"));

    let mut run =
        kvferry("run --json --transport ucx --prefill tp=2 --decode tp=4 --request-id ид-1");
    finish(run.envs(variables)).assert_json(0, &json!({ "dropped_telemetry": 0 }));
    // A root; at each target a session, a hint, five phases, a peer and a completion; at each
    // source a session, five phases and two peers.
    collector.receive_until(1 + 4 * 9 + 2 * 8, 6);

    let by_id: HashMap<_, _> = collector.spans.iter().map(|span| (&span.span_id, span)).collect();
    let parent = |span: &Span| by_id.get(&span.parent_span_id).map(|parent| &*parent.name);
    let roots: Vec<_> = collector
        .spans
        .iter()
        .filter(|span| parent(span).is_none())
        .map(|span| &span.name)
        .collect();
    assert_eq!(roots, ["kvferry.request"]);
    assert_eq!(collector.spans.iter().map(|span| &span.trace_id).collect::<HashSet<_>>().len(), 1);
    for (name, above, ranks, scope) in [
        ("kvferry.deliver", "kvferry.request", 4, "remote_deliver"),
        ("kvferry.serve", "kvferry.deliver", 2, "source_write"),
    ] {
        let sessions = collector.named(name);
        let distinct: HashSet<_> =
            sessions.iter().map(|span| value(&span.attributes, "kvferry.rank")).collect();
        assert_eq!((sessions.len(), distinct.len()), (ranks, ranks));
        for span in sessions {
            assert_eq!(
                (parent(span), &*value(&span.attributes, "kvferry.request.id")),
                (Some(above), "ид-1")
            );
            assert_eq!(
                value(&span.attributes, "kvferry.bytes"),
                (BYTES / ranks as i64).to_string()
            );
        }
        // This collector loses an integer that JSON gives as text, as OTLP says to give it. The test
        // of partial successes reads that one.
        if !settings.contains(&("PROTOCOL", "http/json")) {
            assert_eq!(collector.bytes_in_metrics(scope), BYTES);
        }
    }
}

fn without_tls(scheme: &str, port: u16, settings: &[(&str, &str)]) {
    let collector = Collector::start();
    let endpoint = format!("{scheme}{}:{port}", collector.host);
    a_transfer_is_one_connected_trace(collector, &endpoint, settings);
}

#[test]
fn over_http() {
    without_tls("http://", 14318, &[]);
    without_tls("http://", 14318, &[("PROTOCOL", "http/json")]);
}

#[test]
fn over_grpc() {
    without_tls("http://", 14317, &[("PROTOCOL", "grpc")]);
    without_tls("", 14317, &[("INSECURE", "true"), ("COMPRESSION", "gzip")]);
}

/// OpenSSL ends TLS in front of the collector, and requires a certificate.
#[test]
fn over_tls() {
    let files = Certificates::new();
    let [certificate, key, authority] = files.paths("old", "old-authority");
    for (scheme, port) in [("https://", 14318), ("", 14317)] {
        let collector = Collector::start();
        let listen = format!(
            "OPENSSL-LISTEN:0,bind=127.0.0.1,fork,cert={certificate},key={key},cafile={authority}"
        );
        let mut socat = Command::new("timeout");
        socat.args([
            "200",
            "socat",
            "-d",
            "-d",
            &listen,
            &format!("TCP:{}:{port}", collector.host),
        ]);
        let mut socat = socat.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(socat.stderr.take().unwrap()).lines().map(Result::unwrap);
        let listening = log.find(|line| line.contains("listening on")).unwrap();
        let endpoint = format!("{scheme}{}", listening.rsplit(' ').next().unwrap());
        std::thread::spawn(|| log.count());

        let settings = [
            ("CERTIFICATE", &*authority),
            ("CLIENT_CERTIFICATE", &certificate),
            ("CLIENT_KEY", &key),
        ];
        a_transfer_is_one_connected_trace(collector, &endpoint, &settings);
        let mut doctor = kvferry("doctor --json");
        doctor.env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
        doctor.env("OTEL_EXPORTER_OTLP_CERTIFICATE", &files.paths("new", "new-authority")[2]);
        let found = finish(&mut doctor).assert_json(1, &json!({}));
        assert!(
            found["checks"]["collector"]["found"].as_str().unwrap().contains("UnknownIssuer"),
            "{found}"
        );
        rustix::process::kill_process(Pid::from_child(&socat), Signal::TERM).unwrap();
        socat.wait().unwrap();
    }
}

/// The exporter's own timeouts are far past the test's, so only kvferry's can end the run.
#[test]
fn with_the_collector_down_or_mute_telemetry_is_dropped_and_counted() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = mute.local_addr().unwrap().port();
    for (host, protocol) in
        [("127.0.0.1", "http/protobuf"), ("127.0.0.1", "grpc"), ("127.0.0.2", "http/protobuf")]
    {
        let mut run = kvferry("run --json --model tiny --requests 50");
        run.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{host}:{port}"))
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let finished = finish(run.envs(
            ["OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_BSP_EXPORT_TIMEOUT"].map(|name| (name, "900000")),
        ));
        let found = finished.assert_json(0, &json!({ "status": "success", "verified": true }));
        assert!(found["dropped_telemetry"].as_u64().unwrap() >= 50 * 17, "{found}");
        assert!(finished.stderr.contains("check the collector"));
    }
}

#[test]
fn no_variable_stops_a_run_and_each_that_cannot_work_is_named_once() {
    let (endpoint, protocol) = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_PROTOCOL");
    let down = (endpoint, "http://127.0.0.1:1");
    for (variables, words) in [
        (&[(endpoint, "https://127.0.0.1:1")][..], "the collector at https://127.0.0.1:1"),
        (&[(endpoint, "127.0.0.1:1")], "the collector at 127.0.0.1:1"),
        (&[(endpoint, "http://no such host")], "write it as in"),
        (&[down, (protocol, "carrier-pigeon")], "use http/protobuf, http/json or grpc"),
        (
            &[(endpoint, "https://127.0.0.1:1"), ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/")],
            "regular file",
        ),
        (&[("OTEL_METRICS_EXPORTER", "prometheus")], "set KVFERRY_HTTP"),
        (&[("OTEL_TRACES_EXPORTER", "zipkin")], "no `zipkin` exporter"),
        (&[("KVFERRY_TRACE_LEVEL", "loud")], "use off, low or medium"),
        (&[("KVFERRY_CAPTURE_PATH", "/dev/null/folder")], "name a writable folder"),
        (&[("TRTLLM_KVCACHE_TIME_OUTPUT_PATH", "/dev/null/folder")], "name a writable folder"),
    ] {
        let finished = finish(kvferry("run --json --model tiny").envs(variables.iter().copied()));
        finished.assert_json(0, &json!({ "verified": true }));
        let notes = Vec::from_iter(finished.stderr.lines().filter(|line| line.starts_with("note")));
        assert!(notes.len() == 1 && notes[0].contains(words), "{variables:?}: {notes:?}");
    }
}
