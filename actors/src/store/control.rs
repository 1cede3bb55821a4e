//! Keeps the engine's loop from waiting for the store's lock.
//!
//! The engine's loop has two ways to reach a store. It queues an [`Update`](super::hold::Update),
//! which the next holder of the lock applies first. Or it sends a call to the control thread, which
//! runs calls in order. The control thread does no I/O, so it answers even if every worker is stuck
//! on a hung disk.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use tokio::sync::oneshot;

use super::Store;
use crate::blocking::Blocking;

type Call = Box<dyn FnOnce(&Arc<Store>) + Send>;

/// The control thread's queue, until the store is closed. Its lock is held only for a moment.
#[derive(Debug)]
pub(super) struct ControlQueue(Mutex<Option<mpsc::Sender<Call>>>);

impl ControlQueue {
    /// Also returns the body of the control thread.
    pub(super) fn new() -> (Self, impl FnOnce(&Arc<Store>) + Send) {
        let (sender, calls) = mpsc::channel::<Call>();
        let serve = move |store: &Arc<Store>| {
            for call in calls {
                // A panic fails the one call, since other sessions depend on this thread (S8).
                drop(catch_unwind(AssertUnwindSafe(|| call(store))));
            }
        };
        (Self(Mutex::new(Some(sender))), serve)
    }

    /// The control thread ends once it has run the calls that were already sent.
    pub(super) fn close(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// A copy, since a call that is dropped unsent may drop a hold, which sends another.
    fn sender(&self) -> Option<mpsc::Sender<Call>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Store {
    /// Runs `call` now if this thread may block, and otherwise on the control thread.
    pub(super) fn run(self: &Arc<Self>, call: impl FnOnce(&Arc<Self>) + Send + 'static) {
        if !Blocking::is_allowed()
            && let Some(sender) = self.calls.sender()
        {
            return drop(sender.send(Box::new(call)));
        }
        // A closed store has no control thread, but neither does it start any work under its lock.
        let _allowed = Blocking::allow();
        call(self);
    }

    /// Has the workers look at the jobs that wait. Any thread may call it, even under the lock.
    pub(super) fn wake(&self) {
        let wake = |store: &Arc<Self>| store.unlock_and_wake(store.lock());
        let _ = self.calls.sender().map(|sender| sender.send(Box::new(wake)));
    }

    /// Lets the engine's loop await a call that takes the lock. `None` means that it panicked.
    pub(crate) fn call<T: Send + 'static, F: FnOnce(&Arc<Self>) -> T + Send + 'static>(
        self: &Arc<Self>,
        call: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (reply, result) = oneshot::channel();
        self.run(move |store| drop(reply.send(call(store))));
        async { result.await.ok() }
    }
}
