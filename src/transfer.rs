//! A running offer or delivery.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use kvferry_actors::engine::Submitted;

use crate::{Outcome, SlotRelease};

/// An offer or a delivery that has been submitted. Await it on any runtime, [`wait`](Self::wait)
/// for it, or poll many at once in a [`TransferSet`](crate::TransferSet).
///
/// # Cancellation
/// Dropping it cancels the transfer. The slots stay in use until the engine has made sure that
/// nothing touches them, and meanwhile the pool refuses them. To learn when that is, take a
/// [`release`](Self::release) first.
#[derive(Debug)]
#[must_use = "dropping a transfer cancels it; see `Transfer::detach`"]
pub struct Transfer {
    submitted: Submitted,
    cancel_on_drop: bool,
}

impl Transfer {
    pub(crate) fn new(submitted: Submitted) -> Self {
        Self { submitted, cancel_on_drop: true }
    }

    /// Blocks until the transfer ends, which its timeout ensures. This thread may do the engine's
    /// work meanwhile, as [`Progress`](crate::Progress) says, but runs no waker.
    ///
    /// # Panics
    /// If the outcome has already been taken by awaiting the transfer.
    pub fn wait(mut self) -> Outcome {
        assert!(self.cancel_on_drop, "the transfer has already given its outcome");
        loop {
            self.submitted.wait(Duration::MAX);
            if let Some(outcome) = self.take() {
                return outcome;
            }
        }
    }

    /// Blocks for at most `timeout`, which may be zero, and returns whether the transfer has ended.
    /// If so, [`wait`](Self::wait) returns at once.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        !self.cancel_on_drop || self.submitted.wait(timeout)
    }

    /// Asks both ends to stop this attempt, after which a retry may use the same request id. The
    /// outcome keeps the prefix that was already confirmed.
    pub fn cancel(&self) {
        self.submitted.cancel();
    }

    /// Tells when the engine has given back all of the transfer's slots, even if the transfer is
    /// cancelled, dropped or detached.
    pub fn release(&self) -> SlotRelease {
        SlotRelease(Arc::clone(&self.submitted.completion.released))
    }

    /// Lets the transfer run to its end unwatched.
    pub fn detach(mut self) {
        self.cancel_on_drop = false;
    }

    pub(crate) fn submitted(&self) -> &Submitted {
        &self.submitted
    }

    pub(crate) fn take(&mut self) -> Option<Outcome> {
        self.submitted.completion.take().inspect(|_| self.cancel_on_drop = false)
    }
}

impl Future for Transfer {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        std::task::ready!(self.submitted.completion.outcome.poll_set(context));
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.cancel_on_drop && !self.submitted.completion.outcome.is_set() {
            self.cancel();
        }
    }
}
