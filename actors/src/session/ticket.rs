//! The two halves of a submitted session: the caller's, and the engine's duty to answer it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Promise;
use super::command::Command;
use super::handle::Shared;
use crate::ledger::Record;
use crate::{Cause, Outcome, Quarantine, Role};

/// What a caller says about a request, apart from its blocks.
#[derive(Debug, Clone, Default)]
pub struct Label {
    /// The id by which an offer and a delivery find each other.
    pub request_id: String,
    /// `None` for the engine's default.
    pub timeout: Option<Duration>,
    /// Higher goes first.
    pub priority: i8,
}

/// The caller's half.
#[derive(Debug, Clone)]
pub struct Submitted {
    pub(super) id: u64,
    pub(super) engine: Arc<Shared>,
    /// Where the outcome will be.
    pub outcome: Arc<Promise<Outcome>>,
}

impl Submitted {
    /// Asks the session to end. It may already have.
    pub fn cancel(&self) {
        self.engine.send(Command::Cancel(self.id));
    }
}

/// The engine's half. Dropping it answers too, so every session ends (S8), even one that panics.
/// Whatever holds a ticket declares it after its leases, so that those are given back first.
pub(super) struct Ticket {
    pub(super) id: u64,
    pub(super) request_id: String,
    pub(super) priority: i8,
    pub(super) deadline: Instant,
    pub(super) record: Record,
    pub(super) requested_blocks: u32,
    pub(super) quarantine: Option<Quarantine>,
    role: Role,
    answer: Option<Submitted>,
}

impl Ticket {
    pub(super) fn new(submitted: Submitted, role: Role, label: Label, started: Instant) -> Self {
        let timeout = label.timeout.unwrap_or(submitted.engine.settings.timeout);
        Self {
            id: submitted.id,
            request_id: label.request_id,
            priority: label.priority,
            deadline: started + timeout.min(crate::limits::TIMEOUT),
            record: Record::new(started),
            requested_blocks: 0,
            quarantine: None,
            role,
            answer: Some(submitted),
        }
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Records the outcome and hands it over. `fill` adds the amounts.
    pub(super) fn answer(
        &mut self,
        blocks: u32,
        cause: Option<Cause>,
        fill: impl FnOnce(&mut Outcome),
    ) {
        let mut outcome = self.record.conclude(self.request_id.clone(), self.role, blocks, cause);
        (outcome.requested_blocks, outcome.quarantine) =
            (self.requested_blocks, self.quarantine.clone());
        fill(&mut outcome);
        let Some(Submitted { engine, outcome: promise, .. }) = self.answer.take() else { return };
        engine.ledger.close_session(&outcome);
        if let Some(observer) = &engine.settings.observer {
            // The caller must get its outcome whatever an observer does.
            let _ = catch_unwind(AssertUnwindSafe(|| observer(&outcome)));
        }
        promise.keep(outcome);
    }
}

impl Drop for Ticket {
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
