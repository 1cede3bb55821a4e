//! Keeps the library from a forked child, and its threads from an interpreter that is exiting.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use crate::errors::ForkError;

/// The process that started the first engine, or 0. The library's threads exist only there.
static STARTED_IN: AtomicU32 = AtomicU32::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Call this before the library starts a thread.
pub(crate) fn claim() -> PyResult<()> {
    let _ = STARTED_IN.compare_exchange(0, std::process::id(), Relaxed, Relaxed);
    refuse_a_child()
}

pub(crate) fn is_forked() -> bool {
    ![0, std::process::id()].contains(&STARTED_IN.load(Relaxed))
}

pub(crate) fn refuse_a_child() -> PyResult<()> {
    if is_forked() {
        return Err(ForkError::new_err(
            "this process was forked after kvferry had started an engine, and lacks its threads; \
             fork first, or use multiprocessing's `spawn` method",
        ));
    }
    Ok(())
}

pub(crate) fn begin_exiting() {
    IS_EXITING.store(true, Relaxed);
}

/// Runs `call` with the GIL, unless the interpreter is exiting and might never give it back.
pub(crate) fn attach_unless_exiting(call: impl FnOnce(Python<'_>)) {
    if !IS_EXITING.load(Relaxed) {
        Python::try_attach(call);
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value of the library's. A forked child can neither use nor drop it, since that may wait for a
/// lock or a thread of the parent's.
pub(crate) struct Local<T>(ManuallyDrop<T>);

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        refuse_a_child().map(|()| &*self.0)
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if !is_forked() {
            // SAFETY: the value is dropped only here, and nothing can use it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// Python objects that the library keeps alive, and drops on a thread of its own.
pub(crate) struct Owner(pub(crate) Vec<Py<PyAny>>);

impl Drop for Owner {
    fn drop(&mut self) {
        // Without the GIL, PyO3 would put the release off until the next call into this module.
        attach_unless_exiting(|_| self.0.clear());
    }
}
