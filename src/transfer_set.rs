//! Many transfers, polled in batches from a synchronous loop.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};
use std::time::Duration;

use crate::{Outcome, Transfer};

/// Transfers with a tag each, for a scheduler that asks once a step which have ended.
///
/// Asking costs nothing for those still running. Dropping the set cancels them.
#[derive(Debug)]
pub struct TransferSet<T> {
    running: HashMap<u64, (T, Transfer)>,
    next_key: u64,
    ended: Arc<Ended>,
}

#[derive(Debug, Default)]
struct Ended {
    keys: Mutex<Vec<u64>>,
    grew: Condvar,
}

struct Bell(Arc<Ended>, u64);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let mut keys = self.0.keys();
        keys.push(self.1);
        let first = keys.len() == 1;
        drop(keys);
        if first {
            self.0.grew.notify_one();
        }
    }
}

impl Ended {
    fn keys(&self) -> MutexGuard<'_, Vec<u64>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Default for TransferSet<T> {
    fn default() -> Self {
        Self { running: HashMap::new(), next_key: 0, ended: Arc::default() }
    }
}

impl<T> TransferSet<T> {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a transfer. `tag` comes back with its outcome.
    pub fn insert(&mut self, tag: T, transfer: Transfer) {
        self.next_key += 1;
        let bell = Waker::from(Arc::new(Bell(Arc::clone(&self.ended), self.next_key)));
        transfer.submitted().outcome.wake_when_set(bell);
        self.running.insert(self.next_key, (tag, transfer));
    }

    /// Removes and returns the transfers that have ended, in the order in which they did.
    pub fn poll(&mut self) -> Vec<(T, Outcome)> {
        let keys = std::mem::take(&mut *self.ended.keys());
        let ended = keys.into_iter().filter_map(|key| self.running.remove(&key));
        ended.filter_map(|(tag, mut transfer)| Some((tag, transfer.take()?))).collect()
    }

    /// As [`poll`](Self::poll), but first blocks until one has ended or `timeout` passes. An empty
    /// set returns at once.
    pub fn wait(&mut self, timeout: Duration) -> Vec<(T, Outcome)> {
        if !self.is_empty() {
            drop(
                self.ended
                    .grew
                    .wait_timeout_while(self.ended.keys(), timeout, |keys| keys.is_empty()),
            );
        }
        self.poll()
    }

    /// Cancels the transfers whose tags `unwanted` picks. Their outcomes still come.
    pub fn cancel(&self, mut unwanted: impl FnMut(&T) -> bool) {
        let picked = self.running.values().filter(|(tag, _)| unwanted(tag));
        picked.for_each(|(_, transfer)| transfer.cancel());
    }

    /// Transfers whose outcomes have not been returned yet.
    pub fn len(&self) -> usize {
        self.running.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }
}
