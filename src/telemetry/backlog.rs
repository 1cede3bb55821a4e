//! Records on their way from the engine to the thread that makes spans of them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use kvferry_actors::trace::{Sequel, TraceContext, TraceRecord};
use opentelemetry::global::BoxedSpan;

use crate::Outcome;

/// Entries beyond this many are dropped and counted, so the engine never waits (S8).
const MAX_ENTRIES: usize = 32_768;
/// A batch of this many entries is taken without waiting for more.
const FULL_BATCH: usize = 2048;

pub(super) enum Entry {
    Session(Box<Outcome>, Option<Box<TraceRecord>>),
    Sequel(TraceContext, Sequel, Range<Instant>),
    Request(BoxedSpan, SystemTime),
    LoopDelay(Duration),
}

#[derive(Default)]
pub(super) struct Backlog {
    state: Mutex<State>,
    changed: Condvar,
    /// Dropped items, of every kind of telemetry.
    dropped: AtomicU64,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    closed: bool,
    refused: u64,
}

impl Backlog {
    /// Queues an entry. This makes a system call only twice a batch.
    pub(super) fn push(&self, entry: Entry) {
        let mut state = self.lock();
        if state.closed || state.entries.len() == MAX_ENTRIES {
            state.refused += 1;
            return self.count_dropped(1);
        }
        state.entries.push(entry);
        let wake = matches!(state.entries.len(), 1 | FULL_BATCH);
        drop(state);
        if wake {
            self.changed.notify_one();
        }
    }

    /// Queues an entry that is only a sample, so that losing it does not count.
    pub(super) fn offer(&self, entry: Entry) {
        let has_room = |state: &State| !state.closed && state.entries.len() < FULL_BATCH;
        if has_room(&self.lock()) {
            self.push(entry);
        }
    }

    /// Sleeps until there is an entry, then waits up to `linger` for more. `None` once closed and
    /// empty.
    pub(super) fn take(&self, linger: Duration) -> Option<Vec<Entry>> {
        let fewer_than =
            |count| move |state: &mut State| !state.closed && state.entries.len() < count;
        let state = self.changed.wait_while(self.lock(), fewer_than(1)).ok()?;
        let (mut state, _) =
            self.changed.wait_timeout_while(state, linger, fewer_than(FULL_BATCH)).ok()?;
        Some(std::mem::take(&mut state.entries)).filter(|entries| !entries.is_empty())
    }

    /// How many entries were dropped because the backlog was full or closed.
    pub(super) fn refused(&self) -> u64 {
        self.lock().refused
    }

    pub(super) fn close(&self) {
        self.lock().closed = true;
        self.changed.notify_one();
    }

    pub(super) fn count_dropped(&self, items: usize) {
        self.dropped.fetch_add(items as u64, Relaxed);
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
