//! Keeps calls into UCX apart from its destructors, which `exit` runs while other threads go on.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

/// How long an exit waits for the calls that have begun, since one may hang in a driver.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long later calls wait for the process to end. They then go on, since one of the host's own
/// exit handlers may be waiting for an engine.
const PAUSE: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_micros(200);
const EXITING: usize = 1 << (usize::BITS - 1);

/// The number of threads inside UCX, plus `EXITING`.
static STATE: AtomicUsize = AtomicUsize::new(0);
static PAUSE_END: OnceLock<Instant> = OnceLock::new();

thread_local! {
    /// Calls nest when UCX calls back, and only the outermost is counted or paused.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// An exit waits while a thread holds one.
pub(super) struct CallGuard(PhantomData<*const ()>);

impl CallGuard {
    pub(super) fn enter() -> Self {
        let is_outermost = DEPTH.replace(DEPTH.get() + 1) == 0;
        if is_outermost && STATE.fetch_add(1, AcqRel) & EXITING != 0 {
            STATE.fetch_sub(1, Release);
            thread::sleep(PAUSE_END.wait().saturating_duration_since(Instant::now()));
            STATE.fetch_add(1, AcqRel);
        }
        Self(PhantomData)
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            STATE.fetch_sub(1, Release);
        }
    }
}

/// Call this once, before UCX loads. `exit` runs its handlers before any library's destructors.
pub(super) fn install_handlers() {
    // SAFETY: both handlers touch only statics and cannot unwind. The second takes no lock, so a
    // forked child may run it.
    unsafe {
        libc::atexit(wait_for_calls);
        libc::pthread_atfork(None, None, Some(forget_other_threads));
    }
}

extern "C" fn wait_for_calls() {
    let (own, start) = (DEPTH.get().min(1), Instant::now());
    STATE.fetch_or(EXITING, AcqRel);
    while STATE.load(Acquire) & !EXITING > own && start.elapsed() < CALL_TIMEOUT {
        thread::sleep(POLL_INTERVAL);
    }
    PAUSE_END.get_or_init(|| Instant::now() + PAUSE);
}

/// A forked child inherits the count, but only the thread that forked.
extern "C" fn forget_other_threads() {
    STATE.store(DEPTH.get().min(1), Release);
}
