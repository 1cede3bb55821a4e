//! Spans and metrics through the stack's own providers.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use kvferry::{Cause, Config, Request, Status};
use opentelemetry::KeyValue;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};

use crate::rank::{BLOCK_BYTES, Rank, Setup, Way, until};

const PHASES: [&str; 5] =
    ["request_info", "preparation", "preprocess", "transmission", "postprocess"];
const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

/// In a rank's process.
static STACK: OnceLock<Stack> = OnceLock::new();

struct Stack {
    spans: InMemorySpanExporter,
    points: InMemoryMetricExporter,
    meters: SdkMeterProvider,
}

fn traced() -> Rank {
    let mut rank = Setup::new(Way::Mapped).start();
    rank.address = rank.with(Setup::new(Way::Mapped), |local, setup| {
        local.start(&setup, observed(setup.config()).time_output(folder()))
    });
    rank
}

/// Sends an engine's spans and metrics to this process's stack.
pub(crate) fn observed(config: Config) -> Config {
    let (spans, points) = (InMemorySpanExporter::default(), InMemoryMetricExporter::default());
    let tracers = SdkTracerProvider::builder().with_simple_exporter(spans.clone()).build();
    let meters = SdkMeterProvider::builder().with_periodic_exporter(points.clone()).build();
    let stack = STACK.get_or_init(|| Stack { spans, points, meters });
    let config = config.tracer_provider(&tracers).meter_provider(&stack.meters);
    std::mem::forget(tracers);
    config
}

fn folder() -> &'static Path {
    static FOLDER: OnceLock<tempfile::TempDir> = OnceLock::new();
    FOLDER.get_or_init(|| tempfile::tempdir().unwrap()).path()
}

/// Waits for them, since spans are made on a thread of the engine's.
pub(crate) fn spans(name: &str, count: usize) -> Vec<SpanData> {
    let find = || {
        let mut all = STACK.get().unwrap().spans.get_finished_spans().unwrap();
        all.retain(|span| span.name == format!("kvferry.{name}"));
        all
    };
    until(|| find().len() >= count);
    find()
}

pub(crate) fn text(attributes: &[KeyValue], key: &str) -> Option<String> {
    attributes.iter().find(|it| it.key.as_str() == key).map(|it| it.value.to_string())
}

fn length(span: &SpanData) -> Duration {
    span.end_time.duration_since(span.start_time).unwrap()
}

/// The sum of a metric's points that have this label.
pub(crate) fn measured(name: &str, label: KeyValue) -> f64 {
    let stack = STACK.get().unwrap();
    stack.meters.force_flush().unwrap();
    let latest = stack.points.get_finished_metrics().unwrap().pop().unwrap();
    let metric =
        latest.scope_metrics().flat_map(|scope| scope.metrics()).find(|it| it.name() == name);
    match metric.unwrap().data() {
        AggregatedMetrics::U64(MetricData::Sum(sum)) => sum
            .data_points()
            .filter(|it| it.attributes().any(|it| *it == label))
            .map(|it| it.value() as f64)
            .sum(),
        AggregatedMetrics::U64(MetricData::Gauge(gauge)) => gauge
            .data_points()
            .filter(|it| it.attributes().any(|it| *it == label))
            .map(|it| it.value() as f64)
            .sum(),
        AggregatedMetrics::F64(MetricData::Histogram(all)) => all
            .data_points()
            .filter(|it| it.attributes().any(|it| *it == label))
            .map(|it| it.sum())
            .sum(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_csv_the_spans_the_metrics_and_the_outcome_agree() {
    let (mut source, mut target) = (traced(), traced());
    source.offer("r", 0..5);
    target.with(source.address, |local, source| {
        let request = Request::new("r").traceparent(&format!("00-{TRACE}-b7ad6b7169203331-01"));
        local.deliver("r", request.tracestate("vendor=a,other=b"), &[source], 0..7);
    });
    for (rank, names) in [
        (&mut source, ["serve", "source_write", "send"]),
        (&mut target, ["deliver", "remote_deliver", "recv"]),
    ] {
        rank.with(names.map(String::from), |local, [session, scope, file]| {
            let (outcome, span) = (local.outcome("r").clone(), spans(&session, 1).remove(0));
            assert_eq!(
                (span.span_context.trace_id().to_string(), length(&span)),
                (TRACE.into(), outcome.duration)
            );
            assert_eq!(
                text(&span.attributes, "kvferry.bytes"),
                Some((5 * BLOCK_BYTES).to_string())
            );
            assert_eq!(span.span_context.trace_state().header(), "vendor=a,other=b");
            assert_eq!(outcome.bytes, 5 * BLOCK_BYTES);
            let scope = KeyValue::new("kvferry.scope", scope);
            assert_eq!(measured("kvferry.transfer.size", scope.clone()), outcome.bytes as f64);
            assert_eq!(measured("kvferry.transfer.blocks", scope), 5.0);
            let partial = KeyValue::new("kvferry.status", "partial");
            assert_eq!(
                measured("kvferry.session.duration", partial),
                outcome.duration.as_secs_f64()
            );
            assert_eq!(length(&spans("peer", 1)[0]), outcome.transmissions[0].duration);

            let stats = local.engine.take().unwrap().shutdown(Duration::ZERO);
            let tally = if file == "send" { stats.source_write } else { stats.remote_deliver };
            let csv = std::fs::read_to_string(folder().join(format!("rank_0_{file}.csv"))).unwrap();
            std::fs::remove_dir_all(folder()).unwrap();
            let cells: Vec<f64> = csv
                .lines()
                .nth(1)
                .unwrap()
                .split(',')
                .skip(1)
                .map(|it| it.parse().unwrap())
                .collect();
            assert!((cells[6] * cells[7] * 1e6 / 8.0 / outcome.bytes as f64 - 1.0).abs() < 2e-5);
            for (index, time) in
                outcome.phases.intervals().map(Option::unwrap).into_iter().enumerate()
            {
                assert_eq!(length(&spans(PHASES[index], 1)[0]), time);
                assert_eq!(tally.times(Status::Partial).intervals[index], time);
                let phase = KeyValue::new("kvferry.phase", PHASES[index]);
                assert_eq!(measured("kvferry.phase.duration", phase), time.as_secs_f64());
                assert!((cells[index] - time.as_secs_f64() * 1e3).abs() <= cells[index] * 1e-5);
            }
        });
    }
}

#[test]
fn a_quarantine_its_end_and_an_unresolved_shutdown_keep_their_causes() {
    let (mut source, mut target) = (Setup::new(Way::Mapped).start(), traced());
    for (id, blocks) in [("lifted", 0..2), ("unresolved", 2..5)] {
        target.deliver(id, &[source.address], blocks);
        source.run(|local| local.until(|stats| stats.waiting_requests == 1));
        source.freeze();
        target.with(id.to_owned(), |local, id| local.transfers[&id].cancel());
        target.outcome(id).assert("failed", 0, Some(Cause::Cancelled));
        if id == "lifted" {
            source.thaw();
            target.assert_settles();
        }
    }
    target.run(|local| {
        local.engine = None;
        std::fs::remove_dir_all(folder()).unwrap();
        let story = |span: &SpanData| {
            let told = span
                .events
                .iter()
                .map(|it| (it.name.to_string(), text(&it.attributes, "kvferry.cause")));
            told.map(|(name, cause)| format!("{name}({})", cause.unwrap_or_default()))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let stopped =
            "stopped(cancelled) join.complete() quarantined(cancelled) completion.queued()";
        assert_eq!(spans("deliver", 2).iter().map(story).collect::<Vec<_>>(), [stopped; 2]);
        let ends = spans("quarantine", 2)
            .into_iter()
            .map(|it| (story(&it), text(&it.attributes, "kvferry.slots").unwrap()));
        assert_eq!(
            ends.collect::<Vec<_>>(),
            [
                ("quiesced()".into(), "2".into()),
                ("shutdown.unresolved(shutdown)".into(), "3".into())
            ]
        );
        // The source never answered, so what it wrote is unknown, not zero.
        assert_eq!(text(&spans("peer", 2)[1].attributes, "kvferry.bytes"), None);
    });
}
