//! Lets several threads take turns with an engine's loop, whose state is not `Send`.
//!
//! - L1. Whatever shares an `Rc` or a cell with a [`Confined`] value is inside that value or its
//!   tasks, and is reached only under its lock. Nothing in it depends on which thread that is.
//!
//! The closures and their results are `Send`, so no such thing can enter or leave through them. The
//! compiler cannot see thread-local storage, so for that a [`ConfinePermit`] vouches.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use tokio::runtime::Handle;

use crate::background::Borrowed;
use crate::tasks::Spawned;

/// Shows that some `unsafe` code has taken on L1.
#[derive(Debug, Clone, Copy)]
pub struct ConfinePermit(());

impl ConfinePermit {
    /// Makes the promise.
    ///
    /// # Safety
    /// The code that runs under a [`Confined`] made with this permit must keep L1: it may leave no
    /// part of the value in thread-local storage, and put into the value nothing that is tied to
    /// one thread, such as a lock's guard.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

/// A value that one thread at a time uses, with its engine's tasks, queues, timers and reactor.
pub struct Confined<T> {
    state: Mutex<State<T>>,
    runtime: Handle,
}

struct State<T> {
    value: Option<T>,
    spawned: Spawned,
    queues: Borrowed,
}

// SAFETY: the state is reached only under the lock, and shares nothing with any thread (L1).
unsafe impl<T> Send for Confined<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Confined<T> {}

/// Lends a loop's thread-local state to this thread.
struct Entered<'a, T>(MutexGuard<'a, State<T>>);

impl<T> Confined<T> {
    /// An empty place for a value. Call this on the engine's thread, whose queues it shares.
    pub fn new(runtime: Handle, _: ConfinePermit) -> Self {
        let state = State { value: None, spawned: Spawned::new(), queues: Borrowed::from_thread() };
        Self { state: Mutex::new(state), runtime }
    }

    /// Waits for the lock, and calls `work`.
    pub fn with<R: Send>(&self, work: impl FnOnce(&mut Option<T>) -> R + Send) -> R {
        self.enter(self.state.lock().unwrap_or_else(PoisonError::into_inner), work)
    }

    /// `None` if another thread has the lock.
    pub fn try_with<R: Send>(&self, work: impl FnOnce(&mut Option<T>) -> R + Send) -> Option<R> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(self.enter(state, work))
    }

    /// Drops the value and the tasks that it has yet to poll, and lets go of the queues.
    pub fn close(&self) {
        self.with(|value| {
            *value = None;
            Spawned::discard();
        });
        self.state.lock().unwrap_or_else(PoisonError::into_inner).queues = Borrowed::default();
    }

    /// Whether this thread can have the value. It cannot once its thread-local variables have been
    /// destroyed, as they are before exit handlers run.
    pub fn admits_this_thread(&self) -> bool {
        let has_context = !Handle::try_current().is_err_and(|it| it.is_thread_local_destroyed());
        has_context && Spawned::has_a_place() && Borrowed::has_a_place()
    }

    fn enter<R>(
        &self,
        state: MutexGuard<'_, State<T>>,
        work: impl FnOnce(&mut Option<T>) -> R,
    ) -> R {
        let (_runtime, mut entered) = (self.runtime.enter(), Entered(state));
        entered.swap();
        work(&mut entered.0.value)
    }
}

impl<T> Entered<'_, T> {
    fn swap(&mut self) {
        self.0.spawned.swap_with_thread();
        self.0.queues.swap_with_thread();
    }
}

impl<T> Drop for Entered<'_, T> {
    fn drop(&mut self) {
        self.swap();
    }
}
