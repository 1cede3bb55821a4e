//! Waits for the library's futures, on a Python thread or through a descriptor.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::arguments::seconds;
use crate::errors::exception;
use crate::process::{lock, refuse_a_child};

/// How often a wait lets Python run its signal handlers.
pub(crate) const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    /// A future keeps each distinct waker until it ends, so a thread reuses its one.
    static UNPARKER: Waker = Arc::new(Unparker(thread::current())).into();
}

pub(crate) fn waker_of_this_thread() -> Waker {
    UNPARKER.with(Waker::clone)
}

/// Waits without the GIL until `is_ready`, which must arrange for its waker to be woken. Returns
/// false if `timeout` passes first.
pub(crate) fn wait(
    py: Python<'_>,
    timeout: Option<f64>,
    mut is_ready: impl FnMut(&Waker) -> bool,
) -> PyResult<bool> {
    let (timeout, started) = (timeout.map_or(Ok(Duration::MAX), seconds)?, Instant::now());
    let waker = waker_of_this_thread();
    while !is_ready(&waker) {
        let left = timeout.saturating_sub(started.elapsed());
        if left.is_zero() {
            return Ok(false);
        }
        py.detach(|| thread::park_timeout(left.min(SIGNAL_INTERVAL)));
        py.check_signals()?;
    }
    Ok(true)
}

/// Collects the tokens of futures that have ended. Its descriptor is readable while it has any.
#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Notifier(Arc<Queue>);

struct Queue {
    /// The tokens, and the thread that waits for one.
    state: Mutex<(Vec<u64>, Option<Waker>)>,
    eventfd: OwnedFd,
}

struct Token(Arc<Queue>, u64);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        let (tokens, waiter) = &mut *lock(&self.0.state);
        tokens.push(self.1);
        if tokens.len() == 1 {
            let _ = rustix::io::write(&self.0.eventfd, &1_u64.to_ne_bytes());
        }
        waiter.take().into_iter().for_each(Waker::wake);
    }
}

impl Notifier {
    /// Queues `token` once `is_ready`, which must otherwise arrange for its waker to be woken.
    pub(crate) fn watch(&self, token: u64, is_ready: impl FnOnce(&Waker) -> bool) {
        let waker = Waker::from(Arc::new(Token(Arc::clone(&self.0), token)));
        if is_ready(&waker) {
            waker.wake();
        }
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| exception(kvferry::Error::System(error.into())))?;
        Ok(Self(Arc::new(Queue { state: Mutex::default(), eventfd })))
    }

    fn fileno(&self) -> i32 {
        self.0.eventfd.as_raw_fd()
    }

    fn take(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<u64>> {
        refuse_a_child()?;
        let mut taken = Vec::new();
        wait(py, timeout, |waker| {
            let (tokens, waiter) = &mut *lock(&self.0.state);
            if tokens.is_empty() {
                *waiter = Some(waker.clone());
                return false;
            }
            let _ = rustix::io::read(&self.0.eventfd, &mut [0; 8]);
            taken = std::mem::take(tokens);
            true
        })?;
        Ok(taken)
    }
}
