//! The moment at which a transfer's slots are the caller's again.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use kvferry_actors::engine::Promise;

/// Resolves, on any runtime, once a transfer has ended and any [`Quarantine`](crate::Quarantine) of
/// its slots has been lifted. Dropping it changes nothing.
///
/// Like that quarantine, it never resolves if the engine shuts down without proof that the source
/// has stopped.
#[derive(Debug, Clone)]
pub struct SlotRelease(pub(crate) Arc<Promise<()>>);

impl SlotRelease {
    /// Whether the slots may be reused.
    pub fn is_done(&self) -> bool {
        self.0.is_set()
    }

    /// Blocks until the slots may be reused, or `timeout` passes. Returns whether they may.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.0.wait(Some(timeout))
    }
}

impl Future for SlotRelease {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.poll_set(context)
    }
}
