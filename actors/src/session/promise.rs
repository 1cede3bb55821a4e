//! A value that one thread sets once, and others await, wait for or poll.

use std::panic::catch_unwind;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// tokio's oneshot channel would panic or stall when waited for inside a runtime; this does not.
#[derive(Debug)]
pub struct Promise<T> {
    state: Mutex<State<T>>,
    kept: Condvar,
}

#[derive(Debug)]
struct State<T> {
    value: Option<T>,
    wakers: Vec<Waker>,
    /// Spares the system call of a notification that nobody waits for.
    waited_for: bool,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        let state = State { value: None, wakers: Vec::new(), waited_for: false };
        Self { state: Mutex::new(state), kept: Condvar::new() }
    }
}

impl<T> Promise<T> {
    pub(crate) fn keep(&self, value: T) {
        let mut state = self.lock();
        state.value = Some(value);
        let (wakers, waited_for) = (std::mem::take(&mut state.wakers), state.waited_for);
        drop(state);
        if waited_for {
            self.kept.notify_all();
        }
        // A waker is the caller's code, and this is the engine's thread.
        wakers.into_iter().for_each(|waker| drop(catch_unwind(|| waker.wake())));
    }

    /// Whether the value is there.
    pub fn is_kept(&self) -> bool {
        self.lock().value.is_some()
    }

    /// Takes the value, if it is there.
    pub fn take(&self) -> Option<T> {
        self.lock().value.take()
    }

    /// Blocks until the value is there or `timeout` passes, and returns whether it is.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let mut state = self.lock();
        state.waited_for = true;
        let timeout = timeout.unwrap_or(Duration::MAX);
        let waited = self.kept.wait_timeout_while(state, timeout, |state| state.value.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.value.is_some()
    }

    /// Ready once the value is there.
    pub fn poll_kept(&self, context: &Context<'_>) -> Poll<()> {
        let mut state = self.lock();
        if state.value.is_some() {
            return Poll::Ready(());
        }
        if !state.wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            state.wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    /// Wakes `waker` once the value is there, which may be now.
    pub fn wake_when_kept(&self, waker: Waker) {
        if self.poll_kept(&Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
