//! A reader of a store's events.

use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::Store;
use super::index::{StoreChange, StoreEvent};
use super::state::State;
use crate::Error;

/// Reads the changes to what a store holds. Each reader has its own place among them.
///
/// The store keeps its latest 65,536 events, and never waits for a reader. The first read, and any
/// that has fallen further behind than that, gets a snapshot.
#[derive(Debug)]
pub struct StoreEvents {
    store: Arc<Store>,
    seen: Option<u64>,
}

/// What one read found.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventBatch {
    /// In order. Applying every batch to an empty set gives what the store holds.
    pub events: Vec<StoreEvent>,
    /// Whether the events are a [`StoreChange::Cleared`], and then all that the store holds, with
    /// each block after the one before it in its chain.
    pub is_snapshot: bool,
}

impl StoreEvents {
    pub(crate) fn new(store: &Arc<Store>) -> Self {
        store.lock().index.events.add_reader();
        Self { store: Arc::clone(store), seen: None }
    }

    /// Blocks until there are events or `timeout` passes, which may be zero.
    ///
    /// # Errors
    /// [`Error::Shutdown`] once the engine has stopped and its last events have been read.
    pub fn wait(&mut self, timeout: Duration) -> Result<EventBatch, Error> {
        let (mut state, seen) = (self.store.lock(), self.seen);
        let is_quiet = |state: &mut State| {
            state.media.is_some() && seen == Some(state.index.events.sequence())
        };
        state.waiting_readers += 1;
        let waited = self.store.changed.wait_timeout_while(state, timeout, is_quiet);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        state.waiting_readers -= 1;
        let sequence = *self.seen.insert(state.index.events.sequence());
        match seen.and_then(|seen| state.index.events.after(seen)) {
            Some(events) if events.is_empty() && state.media.is_none() => Err(Error::Shutdown),
            Some(events) => Ok(EventBatch { events, is_snapshot: false }),
            None => {
                let held = state.index.snapshot();
                drop(state);
                let changes = [StoreChange::Cleared].into_iter().chain(held);
                let events = changes.map(|change| StoreEvent { sequence, change }).collect();
                Ok(EventBatch { events, is_snapshot: true })
            }
        }
    }

    /// Makes the next read a snapshot, for a consumer that has lost what it was told.
    pub fn rewind(&mut self) {
        self.seen = None;
    }
}

impl Drop for StoreEvents {
    fn drop(&mut self) {
        self.store.run(|store| store.lock().index.events.remove_reader());
    }
}
