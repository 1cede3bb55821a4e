//! A thread that a shutdown waits for, up to a timeout.

use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use super::backlog::Backlog;
use crate::Error;

/// A hung disk, or the stack's own exporter, must not hold up a shutdown (S8).
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// The channel closes when the thread ends.
pub(super) struct BackgroundThread(Mutex<mpsc::Receiver<()>>);

impl BackgroundThread {
    pub(super) fn start(name: &str, run: impl FnOnce() + Send + 'static) -> Result<Self, Error> {
        let (running, ended) = mpsc::channel();
        let run = move || {
            lower_priority();
            run();
            drop(running);
        };
        thread::Builder::new().name(name.into()).spawn(run).map_err(Error::System)?;
        Ok(Self(ended.into()))
    }

    /// Waits for the thread to end. If that times out, its unfinished work counts as one dropped
    /// item.
    pub(super) fn wait(&self, losses: &Backlog) {
        let waited = self.0.lock().map(|ended| ended.recv_timeout(SHUTDOWN_TIMEOUT));
        if waited.is_ok_and(|waited| waited == Err(mpsc::RecvTimeoutError::Timeout)) {
            losses.count_dropped(1);
        }
    }
}

/// Lowers this thread's priority, so that on a busy host transfers go first.
pub(super) fn lower_priority() {
    let _ = rustix::process::nice(10);
}
