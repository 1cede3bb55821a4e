//! A value that one thread sets once, and others await, wait for or poll.

use std::cell::RefCell;
use std::panic::catch_unwind;
use std::sync::{Arc, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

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
    /// Each waker has whether it is this library's own, and so runs none of the caller's code.
    wakers: Vec<(Waker, bool)>,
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
    /// The wakers that have been put off, and whether a [`Wakeups`] lives on this thread.
    static DEFERRED: RefCell<(Vec<(Waker, bool)>, bool)> = const { RefCell::new((Vec::new(), false)) };
}

/// Puts off the wake-ups of the promises that this thread sets, until it has left the engine's loop.
/// A caller that was woken for each would take the CPU from the engine, only to find one outcome.
#[must_use]
pub(crate) struct Wakeups(());

impl Wakeups {
    /// It is false once this thread's thread-local variables have been destroyed.
    pub(crate) fn can_gather() -> bool {
        DEFERRED.try_with(|_| ()).is_ok()
    }

    pub(crate) fn gather() -> Self {
        DEFERRED.with_borrow_mut(|(_, gathers)| *gathers = true);
        Self(())
    }

    /// Wakes the library's own wakers, and adds the others to `of_callers`. Returns whether there
    /// were any of either kind.
    pub(crate) fn finish(self, of_callers: &mut Vec<Waker>) -> bool {
        let mut count = 0;
        // One of ours may add one of the caller's.
        while let Some((waker, is_own)) = DEFERRED.with_borrow_mut(|(wakers, _)| {
            let (waker, is_own) = wakers.get_mut(count)?;
            Some((std::mem::replace(waker, Waker::noop().clone()), *is_own))
        }) {
            if is_own {
                wake(waker)
            } else {
                of_callers.push(waker)
            }
            count += 1;
        }
        DEFERRED.with_borrow_mut(|(wakers, gathers)| (wakers.clear(), *gathers = false));
        count > 0
    }
}

/// Catches a panic, since a waker is the caller's code and may run on the engine's thread.
pub(crate) fn wake(waker: Waker) {
    drop(catch_unwind(|| waker.wake()));
}

/// Wakes a waker that a caller has given, on a thread and at a time at which that is safe.
pub fn wake_task(waker: Waker) {
    defer_or_wake([(waker, false)]);
}

fn defer_or_wake(wakers: impl IntoIterator<Item = (Waker, bool)>) {
    let mut wakers = wakers.into_iter();
    let _ = DEFERRED.try_with(|deferred| {
        if let (deferred, true) = &mut *deferred.borrow_mut() {
            deferred.extend(&mut wakers);
        }
    });
    wakers.for_each(|(waker, _)| wake(waker));
}

impl<T> Wake for Promise<T> {
    fn wake(self: Arc<Self>) {
        self.was_set.notify_all();
    }
}

impl<T: Send + 'static> Promise<T> {
    /// Sets the value, and wakes those who wait for it.
    pub fn set(self: &Arc<Self>, value: T) {
        let mut state = self.lock();
        state.value = Some(value);
        let blocked = state.waited_for.then(|| (Waker::from(Arc::clone(self)), true));
        let wakers = std::mem::take(&mut state.wakers).into_iter().chain(blocked);
        drop(state);
        defer_or_wake(wakers);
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
        let timeout = timeout.unwrap_or(Duration::MAX);
        if state.value.is_some() || timeout.is_zero() {
            return state.value.is_some();
        }
        state.waited_for = true;
        let waited = self.was_set.wait_timeout_while(state, timeout, |state| state.value.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.value.is_some()
    }

    /// Ready once the value is there.
    pub fn poll_set(&self, context: &Context<'_>) -> Poll<()> {
        let mut state = self.lock();
        if state.value.is_some() {
            return Poll::Ready(());
        }
        if !state.wakers.iter().any(|(waker, _)| waker.will_wake(context.waker())) {
            state.wakers.push((context.waker().clone(), false));
        }
        Poll::Pending
    }

    /// Wakes `waker` once the value is there, which may be now. Any thread that runs the engine's
    /// loop may do that, so the waker must call a caller's code only through [`wake_task`].
    pub fn wake_when_set(&self, waker: Waker) {
        let mut state = self.lock();
        if state.value.is_none() {
            return state.wakers.push((waker, true));
        }
        drop(state);
        waker.wake();
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
