//! A caller's handle on a session.

use std::sync::Arc;
use std::time::Duration;

use super::command::Command;
use super::driver::Driver;
use crate::sessions::{Completion, OfferUpdate};

/// A caller's handle on a session.
#[derive(Debug, Clone)]
pub struct Submitted {
    /// The loop that runs it.
    pub engine: Arc<Driver>,
    /// Where its end shows.
    pub completion: Completion,
}

impl Submitted {
    /// Asks the session to end. It may already have.
    pub fn cancel(&self) {
        self.engine.shared.send(Command::Cancel(self.completion.id));
    }

    /// Adds to a streamed offer.
    pub fn update(&self, update: OfferUpdate) {
        self.engine.shared.send(Command::Update(self.completion.id, update));
    }

    /// Runs the engine's loop or blocks, until the outcome is there or `timeout` passes. Returns
    /// whether it is.
    pub fn wait(&self, timeout: Duration) -> bool {
        let outcome = &self.completion.outcome;
        outcome.wait(Some(self.engine.help(timeout, || outcome.is_set())))
    }
}
