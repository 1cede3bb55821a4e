//! A value that one thread sets once, and others await, wait for or poll.

use std::cell::RefCell;
use std::panic::catch_unwind;
use std::sync::{Arc, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::blocking::Blocking;
use crate::sync::{Condvar, Mutex, MutexGuard};

/// tokio's oneshot channel would panic or stall when waited for inside a runtime; this does not.
#[derive(Debug)]
pub struct Promise<T> {
    state: Mutex<State<T>>,
    was_set: Condvar,
}

#[derive(Debug)]
struct State<T> {
    value: Option<T>,
    wakers: Vec<Waker>,
    /// Whether a thread has called `wait`. If none has, `set` saves a system call.
    waited_for: bool,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        let state = State { value: None, wakers: Vec::new(), waited_for: false };
        Self { state: Mutex::new(state), was_set: Condvar::new() }
    }
}

thread_local! {
    /// The wakers that have been put off, while a [`Wakeups`] lives on this thread.
    static DEFERRED: RefCell<Option<Vec<Waker>>> = const { RefCell::new(None) };
}

/// Batches the wake-ups of the promises that this thread sets. A caller that was woken for each
/// would take the CPU from the engine, only to find one outcome.
pub(crate) struct Wakeups(Vec<Waker>);

impl Wakeups {
    pub(crate) fn gather() -> Self {
        DEFERRED.set(Some(Vec::new()));
        Self(Vec::new())
    }

    /// Wakes the gathered wakers, and returns whether there were any.
    pub(crate) fn send(&mut self) -> bool {
        DEFERRED.with_borrow_mut(|deferred| {
            deferred.iter_mut().for_each(|deferred| self.0.append(deferred))
        });
        self.0.drain(..).map(wake).count() > 0
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        DEFERRED.take().into_iter().flatten().for_each(wake);
    }
}

/// Catches a panic, since a waker is the caller's code and runs on the engine's thread.
fn wake(waker: Waker) {
    // The waker may call the engine, whose calls take the store's lock.
    let _allowed = Blocking::allow();
    drop(catch_unwind(|| waker.wake()));
}

impl<T> Wake for Promise<T> {
    fn wake(self: Arc<Self>) {
        self.was_set.notify_all();
    }
}

impl<T: Send + 'static> Promise<T> {
    pub(crate) fn set(self: &Arc<Self>, value: T) {
        let mut state = self.lock();
        state.value = Some(value);
        let blocked = state.waited_for.then(|| Waker::from(Arc::clone(self)));
        let mut wakers = std::mem::take(&mut state.wakers).into_iter().chain(blocked);
        drop(state);
        let _ = DEFERRED.try_with(|deferred| {
            deferred.borrow_mut().as_mut().map(|deferred| deferred.extend(&mut wakers))
        });
        wakers.for_each(wake);
    }
}

impl<T> Promise<T> {
    /// Whether the value is there.
    pub fn is_set(&self) -> bool {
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
        let waited = self.was_set.wait_timeout_while(state, timeout, |state| state.value.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.value.is_some()
    }

    /// Ready once the value is there.
    pub fn poll_set(&self, context: &Context<'_>) -> Poll<()> {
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
    pub fn wake_when_set(&self, waker: Waker) {
        if self.poll_set(&Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
