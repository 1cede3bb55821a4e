//! Turns the ledger's records into CSV rows, spans and metrics, away from the engine's loop.
//!
//! The engine only queues a record. One thread makes spans of it and writes the capture, and
//! another talks to the collector, so that neither a slow disk nor a slow collector is waited for.

mod background_thread;
mod backlog;
mod capture;
mod context;
mod instruments;
mod metrics;
mod options;
mod otlp;
mod pipeline;
mod spans;
mod tier_metrics;
mod timing;

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvferry_actors::engine::Handle;
use kvferry_actors::trace::{Observer, Sequel, TraceContext, TraceRecord};

use crate::{Error, Outcome};
use backlog::{Backlog, Entry};
pub use context::RequestSpan;
pub(crate) use context::{parse_traceparent, parse_tracestate};
pub(crate) use instruments::{Ledger, scope};
pub(crate) use options::{Membership, Options};
use options::{Plan, ignored};
pub(crate) use otlp::probe_collector;
use pipeline::Pipeline;
use timing::TimingWriter;

pub(crate) struct Telemetry {
    backlog: Arc<Backlog>,
    timing: Option<TimingWriter>,
    plan: Option<Plan>,
    pipeline: OnceLock<Pipeline>,
}

impl Telemetry {
    /// `None` if there is nothing to record.
    pub(crate) fn new(options: Options, rank: u32) -> Result<Option<Arc<Self>>, Error> {
        if options.disabled {
            return Ok(None);
        }
        let rank = options.membership.as_ref().map_or(rank, |membership| membership.rank);
        let backlog = Arc::<Backlog>::default();
        let start = |folder| TimingWriter::start(folder, rank, Arc::clone(&backlog));
        let timing = match options.time_output.clone() {
            Some(folder) => Some(start(folder)?),
            None => options::time_folder().and_then(|folder| start(folder).map_err(ignored).ok()),
        };
        let plan = options.plan(rank, &mut ignored)?;
        let wanted = timing.is_some() || plan.is_some();
        Ok(wanted.then(|| Arc::new(Self { backlog, timing, plan, pipeline: OnceLock::new() })))
    }

    pub(crate) fn level(&self) -> crate::TraceLevel {
        self.plan.as_ref().map(|plan| plan.level).unwrap_or_default()
    }

    /// Starts exporting, once the engine has an identity.
    pub(crate) fn attach(&self, engine: &Handle, ledger: Ledger) -> Result<(), Error> {
        let Some(plan) = &self.plan else { return Ok(()) };
        let pipeline = Pipeline::start(plan, engine, ledger, Arc::clone(&self.backlog))?;
        self.pipeline.get_or_init(|| pipeline);
        Ok(())
    }

    pub(crate) fn begin_request(
        &self,
        request_id: &str,
        parent: Option<TraceContext>,
    ) -> Option<RequestSpan> {
        self.pipeline
            .get()
            .filter(|_| self.level() > crate::TraceLevel::Off)
            .map(|pipeline| pipeline.begin_request(request_id, parent))
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.backlog.dropped()
    }

    /// Writes and sends what is queued, waiting at most two seconds for a collector.
    pub(crate) fn stop(&self) {
        self.timing.iter().for_each(TimingWriter::stop);
        self.pipeline.get().inspect(|pipeline| pipeline.stop());
    }
}

impl std::fmt::Debug for Telemetry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Telemetry").field("level", &self.level()).finish_non_exhaustive()
    }
}

impl Observer for Telemetry {
    fn delivery_began(
        &self,
        role: crate::Role,
        parent: Option<TraceContext>,
        at: Instant,
    ) -> (Option<TraceContext>, Option<Box<dyn Any + Send>>) {
        self.pipeline
            .get()
            .filter(|pipeline| pipeline.spans.level > crate::TraceLevel::Off)
            .map_or((parent.clone(), None), |pipeline| {
                pipeline.spans.begin_delivery(role, parent, at)
            })
    }

    fn session_ended(&self, outcome: &Outcome, trace_record: Option<Box<TraceRecord>>) {
        let is_transfer = outcome.role != crate::Role::Deposit;
        self.timing.iter().filter(|_| is_transfer).for_each(|timing| timing.add(outcome));
        if let Some(pipeline) = self.pipeline.get() {
            pipeline.backlog.push(Entry::Session(Box::new(outcome.clone()), trace_record));
        }
    }

    fn loop_delayed(&self, delay: Duration) {
        let measured = self.pipeline.get().filter(|pipeline| pipeline.has_metrics);
        measured.inspect(|pipeline| pipeline.backlog.offer(Entry::LoopDelay(delay)));
    }

    fn sequel(&self, delivery: TraceContext, sequel: Sequel, during: Range<Instant>) {
        self.pipeline.get().inspect(|it| it.backlog.push(Entry::Sequel(delivery, sequel, during)));
    }
}
