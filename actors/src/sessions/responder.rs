//! The caller's handle on a submitted session, and the engine's, which sets the outcome exactly once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_transports::memory::cuda;

use super::accounting::Accounting;
use crate::ledger::{Record, StoreStats, Traffic};
use crate::peers::Hint;
use crate::pool::Lease;
use crate::promise::Promise;
use crate::trace::{Event, Sequel, TraceContext, TraceLevel, TraceRecord};
use crate::{Cause, Error, Outcome, Quarantine, Role, limits};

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

/// Where a caller learns that a session has ended.
#[derive(Debug, Clone)]
pub struct Completion {
    pub(crate) id: u64,
    accounting: Arc<Accounting>,
    /// A delivery's own span, if it is being recorded.
    traced: Option<TraceContext>,
    /// Where the outcome will be.
    pub outcome: Arc<Promise<Outcome>>,
    /// It is set once the session holds none of the caller's slots, quarantined ones included.
    pub released: Arc<Promise<()>>,
}

impl Completion {
    /// Takes the outcome, if it is there.
    pub fn take(&self) -> Option<Outcome> {
        let outcome = self.outcome.take()?;
        self.accounting.sequel(
            self.traced.as_ref(),
            Sequel::Observed,
            outcome.started + outcome.duration,
        );
        Some(outcome)
    }
}

/// Dropping it answers too, so every session ends (S8), even one that panics. Whatever holds a
/// responder declares it after its leases, so that those are given back first.
pub(crate) struct Responder {
    pub(crate) completion: Completion,
    /// It moves into the outcome.
    pub(crate) request_id: String,
    pub(crate) priority: i8,
    pub(crate) stored: bool,
    pub(crate) after: Option<cuda::Event>,
    /// What the store has done for the session.
    pub(super) store: Option<Box<StoreStats>>,
    /// What peers have done for a session that also used the store.
    pub(super) remote: Option<Traffic>,
    pub(super) timeout: Duration,
    pub(super) deadline: Instant,
    pub(super) record: Record,
    pub(crate) requested_blocks: u32,
    quarantine: Option<Quarantine>,
    /// The span that a delivery's sources join.
    pub(super) context: Option<TraceContext>,
    /// It is present if the session is traced.
    trace_record: Option<Box<TraceRecord>>,
    role: Role,
    /// Whether the session counts against `max_sessions`.
    counted: bool,
    /// When the session gave its outcome.
    answered: Option<Instant>,
}

/// Dropping it lifts a quarantine, so whatever holds it declares it after the slots' lease.
pub(super) struct QuarantineGuard(Arc<Accounting>, Quarantine, (Instant, u64));

impl Responder {
    /// Begins a session, unless the engine has `max_sessions` already.
    pub(crate) fn admit(
        accounting: &Arc<Accounting>,
        role: Role,
        options: RequestOptions,
        started: Instant,
    ) -> Result<Self, Error> {
        accounting.admission().open_session(started)?;
        Ok(Self::new(accounting, role, options, started, true))
    }

    /// As [`admit`](Self::admit), for a session that uses up its request's hint.
    pub(crate) fn admit_hinted(
        accounting: &Arc<Accounting>,
        (role, needs_hint): (Role, bool),
        options: RequestOptions,
        started: Instant,
    ) -> Result<(Self, Option<Arc<Hint>>), Error> {
        let hint =
            accounting.admission().open_hinted_session(&options.request_id, needs_hint, started)?;
        let mut responder = Self::new(accounting, role, options, started, true);
        if let Some(hint) = &hint {
            responder.trace(|record| record.events.push((hint.submitted, Event::HintSubmitted)));
        }
        Ok((responder, hint))
    }

    /// Begins the record of a request that is refused at once.
    pub(super) fn uncounted(
        accounting: &Arc<Accounting>,
        role: Role,
        options: RequestOptions,
        started: Instant,
    ) -> Self {
        Self::new(accounting, role, options, started, false)
    }

    fn new(
        accounting: &Arc<Accounting>,
        role: Role,
        options: RequestOptions,
        started: Instant,
        counted: bool,
    ) -> Self {
        let (settings, parent) = (&accounting.settings, options.trace);
        let timeout = options.timeout.unwrap_or(settings.timeout).min(limits::TIMEOUT);
        let observer = settings.observer.as_ref().filter(|_| role != Role::Source);
        let (context, span) = observer.map_or_else(
            || (parent.clone(), None),
            |it| it.delivery_began(role, parent.clone(), started),
        );
        let completion = Completion {
            id: accounting.next_id(),
            accounting: Arc::clone(accounting),
            traced: context.clone().filter(|_| span.is_some()),
            outcome: Arc::default(),
            released: Arc::default(),
        };
        let level = settings.trace_level;
        let traced = span.is_some() || (role == Role::Source && level > TraceLevel::Off);
        let record = || Box::new(TraceRecord { span, level, parent, ..TraceRecord::default() });
        Self {
            completion,
            request_id: options.request_id,
            priority: options.priority,
            stored: options.stored,
            after: options.after,
            store: None,
            remote: None,
            timeout,
            deadline: started + timeout,
            record: Record::new(started),
            requested_blocks: 0,
            quarantine: None,
            context,
            trace_record: traced.then(record),
            role,
            counted,
            answered: None,
        }
    }

    pub(crate) fn id(&self) -> u64 {
        self.completion.id
    }

    /// An id for a further attempt of this session (S5).
    pub(super) fn next_id(&self) -> u64 {
        self.completion.accounting.next_id()
    }

    /// Does nothing, and so builds nothing, unless the session is traced.
    pub(super) fn trace(&mut self, add: impl FnOnce(&mut TraceRecord)) {
        if let Some(record) = &mut self.trace_record {
            add(record);
        }
    }

    pub(crate) fn note(&mut self, event: impl FnOnce() -> Event) {
        self.trace(|record| record.note(event()));
    }

    /// Reports the slots of `lease` as quarantined, in the outcome and the totals.
    pub(super) fn quarantine(&mut self, lease: &Lease) -> QuarantineGuard {
        let Completion { accounting, released, .. } = &self.completion;
        let quarantine =
            Quarantine { slots: lease.named_slots().into(), lifted: Arc::clone(released) };
        accounting.ledger.stats().quarantined_slots += quarantine.len();
        let began = (Instant::now(), self.completion.id);
        accounting.ledger.quarantines().insert(began);
        QuarantineGuard(Arc::clone(accounting), self.quarantine.insert(quarantine).clone(), began)
    }

    /// Records how a traced delivery's quarantine ended.
    pub(super) fn end_quarantine(&self, how: fn(usize) -> Sequel) {
        if let Some((since, quarantine)) = self.answered.zip(self.quarantine.as_ref()) {
            self.completion.accounting.sequel(
                self.completion.traced.as_ref(),
                how(quarantine.len()),
                since,
            );
        }
    }

    /// Records the outcome and hands it over. `fill` adds the amounts.
    pub(super) fn answer(
        &mut self,
        blocks: u32,
        cause: Option<Cause>,
        fill: impl FnOnce(&mut Outcome),
    ) {
        if self.answered.is_some() {
            return;
        }
        let mut outcome =
            self.record.conclude(std::mem::take(&mut self.request_id), self.role, blocks, cause);
        outcome.requested_blocks = self.requested_blocks;
        // A fetch's slots are the store's, so the caller has none to wait for.
        outcome.quarantine = self.quarantine.clone().filter(|_| self.role != Role::Fetch);
        outcome.store = self.store.take();
        fill(&mut outcome);
        self.answered = Some(outcome.started + outcome.duration);
        let Completion { accounting, outcome: promise, released, .. } = &self.completion;
        accounting.ledger.close_session(&outcome, self.remote);
        if self.counted {
            accounting.admission().close_session();
        }
        let mut record = self.trace_record.take();
        record.iter_mut().for_each(|record| record.formatter = self.record.formatter());
        if let Some(observer) = &accounting.settings.observer {
            // The caller must get its outcome whatever an observer does.
            let _ = catch_unwind(AssertUnwindSafe(|| observer.session_ended(&outcome, record)));
        }
        if outcome.quarantine.is_none() {
            released.set(());
        }
        promise.set(outcome);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.answered.is_none() {
            let panicked = || Cause::Internal("the session panicked".into());
            let is_stopping = self.completion.accounting.is_stopping();
            self.answer(0, Some(if is_stopping { Cause::Shutdown } else { panicked() }), |_| {});
        }
    }
}

impl Drop for QuarantineGuard {
    fn drop(&mut self) {
        self.0.ledger.stats().quarantined_slots -= self.1.len();
        self.0.ledger.quarantines().remove(&self.2);
        self.1.lifted.set(());
    }
}
