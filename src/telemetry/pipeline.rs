//! The thread that makes spans and passes them on, and the providers that it uses.

use std::sync::{Arc, Mutex, PoisonError};

use std::time::{Duration, Instant, SystemTime};

use kvferry_actors::engine::Handle;
use kvferry_actors::trace::TraceContext;
use opentelemetry::global::BoxedTracer;
use opentelemetry::trace::noop::NoopTracer;
use opentelemetry::trace::{Span, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider, SpanData, SpanProcessor};

use super::RequestSpan;
use super::background_thread::BackgroundThread;
use super::backlog::{Backlog, Entry};
use super::capture::{Capture, FORMAT_VERSION};
use super::instruments::{Ledger, scope};
use super::metrics::Metrics;
use super::options::{Plan, ignored, number};
use super::otlp::Collector;
use super::spans::{Spans, count};
use crate::environment::variable;
use crate::{Clock, Error};

pub(super) struct Pipeline {
    pub(super) backlog: Arc<Backlog>,
    pub(super) spans: Arc<Spans>,
    pub(super) has_metrics: bool,
    thread: BackgroundThread,
}

struct Worker {
    backlog: Arc<Backlog>,
    spans: Arc<Spans>,
    metrics: Vec<Metrics>,
    ended: Ended,
    capture: Option<Capture>,
    collector: Option<Collector>,
    ledger: Ledger,
    /// Spans in the capture so far.
    captured: u64,
}

/// Keeps the spans of our own provider for the worker. The SDK's batch processor would not say how
/// many it dropped.
#[derive(Debug, Clone, Default)]
struct Ended(Arc<Mutex<Vec<SpanData>>>);

impl Pipeline {
    pub(super) fn start(
        plan: &Plan,
        engine: &Handle,
        ledger: Ledger,
        backlog: Arc<Backlog>,
    ) -> Result<Self, Error> {
        let (options, incarnation) = (&plan.options, engine.incarnation());
        let ended = Ended::default();
        let job = options.membership.map_or(incarnation, |membership| membership.job);
        let resource = describe(plan, incarnation, job);
        let create = |folder| Capture::create(folder, (plan.rank, incarnation), &resource);
        let capture = match &options.capture {
            Some(folder) => Some(create(folder)?),
            None => plan.default_capture.as_ref().and_then(|it| create(it).map_err(ignored).ok()),
        };
        let collector =
            plan.otlp.contains(&true).then(|| Collector::start(plan.otlp, &resource, &backlog));
        let (collector, own_meter) = collector.and_then(|it| it.map_err(ignored).ok()).unzip();

        let tracer = options.tracer.clone().unwrap_or_else(|| {
            Arc::new(BoxedTracer::new(
                match capture.is_some() || collector.as_ref().is_some_and(|it| it.takes_spans) {
                    true => Box::new(ended.provider(None).tracer_with_scope(scope())),
                    // The no-op tracer passes the caller's context on, so traced sources still join
                    // that trace.
                    false => Box::new(NoopTracer::new()),
                },
            ))
        });
        let rank = count("kvferry.rank", engine.settings().shard.rank());
        let spans = Arc::new(Spans {
            tracer,
            clock: options.membership.map_or_else(Clock::local, |membership| membership.clock),
            level: plan.level,
            engine: [KeyValue::new("kvferry.engine", format!("{incarnation:016x}")), rank.clone()],
        });
        let meters = options
            .meter
            .clone()
            .or(own_meter.flatten())
            .into_iter()
            .chain(options.scraped.clone());
        let metrics = |meter| Metrics::new(&meter, (&ledger, engine.health_reader()), rank.clone());
        let metrics = meters.map(metrics).collect();
        let (shared, made) = (Arc::clone(&backlog), Arc::clone(&spans));
        let worker = Worker {
            backlog: shared,
            spans: made,
            metrics,
            ended,
            capture,
            collector,
            ledger,
            captured: 0,
        };
        Ok(Self {
            backlog,
            spans,
            has_metrics: !worker.metrics.is_empty(),
            thread: BackgroundThread::start("kvferry-trace", || worker.run())?,
        })
    }

    pub(super) fn begin_request(
        &self,
        request_id: &str,
        parent: Option<TraceContext>,
    ) -> RequestSpan {
        let span = Some(self.spans.begin_request(request_id, parent));
        RequestSpan { span, backlog: Arc::clone(&self.backlog), clock: self.spans.clock }
    }

    pub(super) fn stop(&self) {
        self.backlog.close();
        self.thread.wait(&self.backlog);
    }
}

fn describe(plan: &Plan, incarnation: u64, job: u64) -> Resource {
    let mut resource = Resource::builder().with_attributes([
        KeyValue::new("service.instance.id", format!("{incarnation:016x}")),
        KeyValue::new("kvferry.job", format!("{job:016x}")),
        count("kvferry.world.rank", plan.rank),
        count("kvferry.format", FORMAT_VERSION),
    ]);
    if let Some(membership) = plan.options.membership {
        let uncertainty = membership.clock.uncertainty().as_nanos() as u64;
        let group = [
            count("kvferry.world.size", membership.size),
            count("kvferry.clock.uncertainty_ns", uncertainty),
        ];
        resource = resource.with_attributes(group);
    }
    let listed =
        variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
    let named = listed || variable("OTEL_SERVICE_NAME").is_some();
    if named { resource } else { resource.with_service_name("kvferry") }.build()
}

impl Worker {
    fn run(mut self) {
        let started = self.spans.clock.at(Instant::now());
        let linger = Duration::from_millis(number("OTEL_BSP_SCHEDULE_DELAY", 500) as u64);
        let batch = number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512);
        while let Some(entries) = self.backlog.take(linger) {
            for entry in entries {
                self.record(entry);
                if self.ended.lock().len() >= batch {
                    self.pass_on();
                }
            }
            self.pass_on();
        }
        let collector = self.collector.take();
        self.write_summary_span(started);
        if let Some(collector) = collector {
            collector.stop();
        }
    }

    fn record(&self, entry: Entry) {
        match entry {
            Entry::Session(outcome, trace_record) => {
                self.metrics.iter().for_each(|metrics| metrics.record(&outcome));
                if let Some(trace_record) = trace_record {
                    self.spans.session(&outcome, *trace_record);
                }
            }
            Entry::Sequel(delivery, sequel, during) => self.spans.sequel(delivery, &sequel, during),
            Entry::LoopDelay(delay) => {
                self.metrics.iter().for_each(|it| it.record_loop_delay(delay))
            }
            Entry::Request(mut span, at) => span.end_with_timestamp(at),
        }
    }

    fn pass_on(&mut self) {
        let mut batch = std::mem::take(&mut *self.ended.lock());
        let collector = self.collector.as_ref().filter(|collector| collector.takes_spans);
        if let Some(capture) = self.capture.as_mut().filter(|_| !batch.is_empty()) {
            let spans = batch.len();
            self.captured += spans as u64;
            let copy = if collector.is_some() { batch.clone() } else { std::mem::take(&mut batch) };
            if let Err(error) = capture.write(copy) {
                tracing::warn!(%error, "some spans are missing from the capture");
                self.backlog.count_dropped(spans);
            }
        }
        collector.filter(|_| !batch.is_empty()).inspect(|collector| collector.send(batch));
    }

    /// A last span, with the totals, shows a reader that the capture is whole.
    fn write_summary_span(&mut self, started: SystemTime) {
        let Some(stats) = (self.ledger)().filter(|_| self.capture.is_some()) else { return };
        let provider = self.ended.provider(Some(Sampler::AlwaysOn));
        let tracer = provider.tracer_with_scope(scope());
        let totals = [
            count("kvferry.spans", self.captured),
            count("kvferry.bytes.written", stats.source_write.bytes),
            count("kvferry.bytes.delivered", stats.remote_deliver.bytes),
            count("kvferry.slots.quarantined", stats.quarantined_slots as u64),
            count("kvferry.records.dropped", self.backlog.refused()),
        ];
        let span =
            tracer.span_builder("kvferry.engine").with_start_time(started).with_attributes(totals);
        span.start_with_context(&tracer, &Context::new())
            .end_with_timestamp(self.spans.clock.at(Instant::now()));
        self.pass_on();
    }
}

impl Ended {
    /// Without a `sampler`, the provider follows `OTEL_TRACES_SAMPLER`.
    fn provider(&self, sampler: Option<Sampler>) -> SdkTracerProvider {
        let provider = SdkTracerProvider::builder().with_span_processor(self.clone());
        match sampler {
            Some(sampler) => provider.with_sampler(sampler).build(),
            None => provider.build(),
        }
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, Vec<SpanData>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SpanProcessor for Ended {
    fn on_start(&self, _: &mut opentelemetry_sdk::trace::Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        self.lock().push(span);
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}
