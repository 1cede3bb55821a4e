//! What an engine needs of a directory.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::Cause;
use crate::formatter::BlockTable;
use crate::protocol::Candidate;

/// Finds the groups that hold a request's keys. The engine's loop calls it, so it must not block.
pub trait Locator: Send + Sync {
    /// Dropping `reply` means that none was found.
    fn locate(&self, table: Arc<BlockTable>, reply: oneshot::Sender<Vec<Candidate>>);

    /// A group has failed to send what it was said to hold, and not for lack of it.
    fn note_failure(&self, candidate: Candidate, cause: Cause);

    /// How long the directory, or a holder, may take without any progress.
    fn patience(&self) -> Duration;
}
