//! The two halves of a submitted session: the caller's, and the engine's duty to answer it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_transports::memory::cuda;

use crate::engine::command::Command;
use crate::engine::handle::Shared;
use crate::ledger::{Record, StoreStats, Traffic};
use crate::promise::Promise;
use crate::trace::{Event, Sequel, TraceContext, TraceLevel, TraceRecord};
use crate::{Cause, Outcome, Quarantine, Role};

/// What a caller says about a request, apart from its blocks.
#[derive(Debug, Clone, Default)]
pub struct RequestOptions {
    /// The id by which an offer and a delivery find each other.
    pub request_id: String,
    /// `None` for the engine's default.
    pub timeout: Option<Duration>,
    /// Higher goes first.
    pub priority: i8,
    /// The caller's span.
    pub trace: Option<TraceContext>,
    /// Whether sources should serve it from their stores, and not wait for an offer.
    pub stored: bool,
    /// The slots may be touched only after this.
    pub after: Option<cuda::Event>,
}

/// The caller's half.
#[derive(Debug, Clone)]
pub struct Submitted {
    pub(crate) id: u64,
    pub(crate) engine: Arc<Shared>,
    /// A delivery's own span, if it is being recorded.
    pub(crate) traced: Option<TraceContext>,
    /// Where the outcome will be.
    pub outcome: Arc<Promise<Outcome>>,
}

impl Submitted {
    /// Takes the outcome, if it is there.
    pub fn take(&self) -> Option<Outcome> {
        let outcome = self.outcome.take()?;
        self.engine.sequel(self.traced, Sequel::Observed, outcome.started + outcome.duration);
        Some(outcome)
    }

    /// Asks the session to end. It may already have.
    pub fn cancel(&self) {
        self.engine.send(Command::Cancel(self.id));
    }
}

/// The engine's half. Dropping it answers too, so every session ends (S8), even one that panics.
/// Whatever holds a responder declares it after its leases, so that those are given back first.
pub(crate) struct Responder {
    pub(crate) id: u64,
    pub(crate) request_id: String,
    pub(crate) priority: i8,
    pub(crate) stored: bool,
    pub(crate) after: Option<cuda::Event>,
    /// What the store has done for the session, and then what peers have.
    pub(crate) store: Option<Box<StoreStats>>,
    pub(crate) remote: Option<Traffic>,
    pub(crate) deadline: Instant,
    pub(crate) record: Record,
    pub(crate) requested_blocks: u32,
    pub(crate) quarantine: Option<Quarantine>,
    /// What a delivery tells its sources to join.
    pub(crate) context: Option<TraceContext>,
    /// Present if the session is traced.
    trace_record: Option<Box<TraceRecord>>,
    /// A traced delivery's span and when it ended, for what comes after.
    ended: Option<(TraceContext, Instant)>,
    role: Role,
    answer: Option<Submitted>,
}

impl Responder {
    pub(crate) fn new(
        submitted: &mut Submitted,
        role: Role,
        options: RequestOptions,
        started: Instant,
    ) -> Self {
        let settings = &submitted.engine.settings;
        let timeout = options.timeout.unwrap_or(settings.timeout);
        let observer = settings.observer.as_ref().filter(|_| role != Role::Source);
        let (context, span) = observer
            .map_or((options.trace, None), |it| it.delivery_began(role, options.trace, started));
        submitted.traced = context.filter(|_| span.is_some());
        let level = settings.trace_level;
        let traced = span.is_some() || (role == Role::Source && level > TraceLevel::Off);
        let trace_record = traced.then(|| {
            Box::new(TraceRecord { span, level, parent: options.trace, ..TraceRecord::default() })
        });
        Self {
            id: submitted.id,
            request_id: options.request_id,
            priority: options.priority,
            stored: options.stored,
            after: options.after,
            store: None,
            remote: None,
            deadline: started + timeout.min(crate::limits::TIMEOUT),
            record: Record::new(started),
            requested_blocks: 0,
            quarantine: None,
            context,
            trace_record,
            ended: None,
            role,
            answer: Some(submitted.clone()),
        }
    }

    /// Does nothing, and so builds nothing, unless the session is traced.
    pub(crate) fn trace(&mut self, add: impl FnOnce(&mut TraceRecord)) {
        if let Some(trace_record) = &mut self.trace_record {
            add(trace_record);
        }
    }

    pub(crate) fn note(&mut self, event: impl FnOnce() -> Event) {
        self.trace(|trace_record| trace_record.note(event()));
    }

    /// Says how the quarantine ended, if there was one.
    pub(crate) fn end_quarantine(&mut self, engine: &Shared, how: fn(usize) -> Sequel) {
        if let Some(((context, since), quarantine)) =
            self.ended.take().zip(self.quarantine.as_ref())
        {
            engine.sequel(Some(context), how(quarantine.len()), since);
        }
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Records the outcome and hands it over. `fill` adds the amounts.
    pub(crate) fn answer(
        &mut self,
        blocks: u32,
        cause: Option<Cause>,
        fill: impl FnOnce(&mut Outcome),
    ) {
        let mut outcome = self.record.conclude(self.request_id.clone(), self.role, blocks, cause);
        (outcome.requested_blocks, outcome.quarantine) =
            (self.requested_blocks, self.quarantine.clone());
        outcome.store = self.store.take();
        fill(&mut outcome);
        let Some(Submitted { engine, outcome: promise, traced, .. }) = self.answer.take() else {
            return;
        };
        engine.ledger.close_session(&outcome, self.remote);
        self.ended = traced.map(|context| (context, outcome.started + outcome.duration));
        let mut trace_record = self.trace_record.take();
        trace_record
            .iter_mut()
            .for_each(|trace_record| trace_record.formatter = self.record.formatter());
        if let Some(observer) = &engine.settings.observer {
            // The caller must get its outcome whatever an observer does.
            let _ =
                catch_unwind(AssertUnwindSafe(|| observer.session_ended(&outcome, trace_record)));
        }
        promise.set(outcome);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let Some(answer) = &self.answer else { return };
        let cause = if answer.engine.is_stopping() {
            Cause::Shutdown
        } else {
            Cause::Internal("the session panicked".into())
        };
        self.answer(0, Some(cause), |_| {});
    }
}
