//! What can be awaited: a transfer, the release of its slots, and a drain. Also a fetch's claim.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};

use kvferry::Outcome;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::process::{Local, lock};
use crate::results;
use crate::waiting::{Notifier, wait};

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Transfer(Local<Mutex<State>>);

struct State {
    /// It is `None` only while the state is dropped.
    transfer: Option<kvferry::Transfer>,
    outcome: Option<Outcome>,
    release: kvferry::SlotRelease,
    is_detached: bool,
}

impl State {
    fn has_ended(&mut self, waker: &Waker) -> bool {
        if let (None, Some(transfer)) = (&self.outcome, &mut self.transfer)
            && let Poll::Ready(outcome) = Pin::new(transfer).poll(&mut Context::from_waker(waker))
        {
            self.outcome = Some(outcome);
        }
        self.outcome.is_some()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.transfer.take_if(|_| self.is_detached).into_iter().for_each(kvferry::Transfer::detach);
    }
}

impl From<kvferry::Transfer> for Transfer {
    fn from(transfer: kvferry::Transfer) -> Self {
        Self(Local::new(Mutex::new(State {
            release: transfer.release(),
            transfer: Some(transfer),
            outcome: None,
            is_detached: false,
        })))
    }
}

#[pymethods]
impl Transfer {
    #[pyo3(signature = (timeout = None))]
    fn wait<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let state = self.0.get()?;
        wait(py, timeout, |waker| lock(state).has_ended(waker))?;
        // Python may switch threads while it builds the outcome, so the lock is released first.
        let outcome = lock(state).outcome.clone();
        results::outcome(
            py,
            &outcome.ok_or_else(|| PyTimeoutError::new_err("the transfer is still running"))?,
        )
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let state = self.0.get()?;
        wait(py, Some(0.0), |waker| lock(state).has_ended(waker))
    }

    fn cancel(&self) -> PyResult<()> {
        lock(self.0.get()?).transfer.iter().for_each(kvferry::Transfer::cancel);
        Ok(())
    }

    fn detach(&self) -> PyResult<()> {
        lock(self.0.get()?).is_detached = true;
        Ok(())
    }

    fn release(&self) -> PyResult<SlotRelease> {
        Ok(lock(self.0.get()?).release.clone().into())
    }

    fn _notify(&self, notifier: &Notifier, token: u64) -> PyResult<()> {
        let state = self.0.get()?;
        notifier.watch(token, |waker| lock(state).has_ended(waker));
        Ok(())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting("outcome_of", this)
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct SlotRelease(Local<kvferry::SlotRelease>);

impl From<kvferry::SlotRelease> for SlotRelease {
    fn from(release: kvferry::SlotRelease) -> Self {
        Self(Local::new(release))
    }
}

#[pymethods]
impl SlotRelease {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let release = self.0.get()?;
        let is_released = wait(py, timeout, |waker| is_done(release, waker))?;
        is_released
            .then_some(())
            .ok_or_else(|| PyTimeoutError::new_err("the slots are still in use"))
    }

    fn done(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_done())
    }

    fn _notify(&self, notifier: &Notifier, token: u64) -> PyResult<()> {
        let release = self.0.get()?;
        notifier.watch(token, |waker| is_done(release, waker));
        Ok(())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting("until_done", this)
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Drain(pub(crate) Local<kvferry::Drain>);

#[pymethods]
impl Drain {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let drain = self.0.get()?;
        let has_ended = wait(py, timeout, |waker| is_done(drain, waker))?;
        has_ended
            .then_some(())
            .ok_or_else(|| PyTimeoutError::new_err("the engine is still draining"))
    }

    fn done(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_done())
    }

    fn _notify(&self, notifier: &Notifier, token: u64) -> PyResult<()> {
        let drain = self.0.get()?;
        notifier.watch(token, |waker| is_done(drain, waker));
        Ok(())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting("until_done", this)
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Claim(pub(crate) Local<Mutex<Option<kvferry::Claim>>>);

#[pymethods]
impl Claim {
    fn release(&self) -> PyResult<()> {
        lock(self.0.get()?).take().into_iter().for_each(kvferry::Claim::release);
        Ok(())
    }
}

fn is_done(event: &(impl Future + Clone + Unpin), waker: &Waker) -> bool {
    Pin::new(&mut event.clone()).poll(&mut Context::from_waker(waker)).is_ready()
}

fn awaiting<'py>(coroutine: &str, subject: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    subject
        .py()
        .import("kvferry._awaiting")?
        .call_method1(coroutine, (subject,))?
        .call_method0("__await__")
}
