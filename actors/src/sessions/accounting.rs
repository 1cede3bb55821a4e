//! What callers' threads and the engine's thread both use to count sessions.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::ledger::Ledger;
use crate::peers::Hint;
use crate::protocol::Admission;
use crate::settings::Settings;
use crate::trace::{Sequel, TraceContext};

pub(crate) struct Accounting {
    pub(crate) settings: Arc<Settings>,
    pub(crate) ledger: Arc<Ledger>,
    admission: Mutex<Admission<Arc<Hint>>>,
    next_id: AtomicU64,
    stopping: AtomicBool,
}

impl Accounting {
    pub(crate) fn new(settings: Settings) -> Self {
        let admission = Mutex::new(Admission::new(settings.max_sessions, settings.timeout));
        let (ledger, next_id, stopping) = Default::default();
        Self { settings: Arc::new(settings), ledger, admission, next_id, stopping }
    }

    pub(crate) fn admission(&self) -> MutexGuard<'_, Admission<Arc<Hint>>> {
        self.admission.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frees the room of an aborted request's unused hint, and returns that hint.
    pub(crate) fn abort_hint(&self, request_id: &str) -> Option<Arc<Hint>> {
        // The copy has no task that keeps connecting for it.
        let copy = |it: Arc<Hint>| Arc::new(Hint::new(Arc::clone(&it.addresses), it.submitted));
        self.admission().abort_hint(request_id, Instant::now(), copy)
    }

    /// Sessions and pools take their ids from this one counter.
    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(crate) fn begin_stopping(&self) {
        self.stopping.store(true, SeqCst);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    /// Tells the observer what has happened to a traced delivery since its outcome.
    pub(super) fn sequel(&self, delivery: Option<&TraceContext>, sequel: Sequel, since: Instant) {
        if let Some((delivery, observer)) = delivery.zip(self.settings.observer.as_ref()) {
            observer.sequel(delivery.clone(), sequel, since..Instant::now());
        }
    }
}

impl std::fmt::Debug for Accounting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Accounting").finish_non_exhaustive()
    }
}
