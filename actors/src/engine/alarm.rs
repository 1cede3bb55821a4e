//! Carries out [`Handover`]'s decisions to wake the engine's thread.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Wake;
use std::thread::Thread;
use std::time::Instant;

use tokio::sync::Notify;

use crate::Progress;
use crate::protocol::Handover;

/// As a waker, it says that the loop has work.
pub(super) struct Alarm {
    handover: Mutex<Handover>,
    /// The thread is parked while it stands by, since in the reactor each packet would wake it.
    pub(super) thread: OnceLock<Thread>,
    /// It ends the thread's sleep in the reactor.
    pub(super) rung: Notify,
}

impl Alarm {
    pub(super) fn new(progress: Progress) -> Self {
        let handover = Mutex::new(Handover::new(progress, Instant::now()));
        Self { handover, thread: OnceLock::new(), rung: Notify::new() }
    }

    pub(super) fn handover(&self) -> MutexGuard<'_, Handover> {
        self.handover.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes the thread if `decide` says so.
    pub(super) fn ring_if(&self, decide: impl FnOnce(&mut Handover) -> bool) {
        let rings = decide(&mut self.handover());
        if rings {
            self.rung.notify_one();
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring_if(Handover::work_arrived);
    }
}
