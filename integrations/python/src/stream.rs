//! An offer that grows as prefill runs.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::arguments::{cuda_event, range};
use crate::blocks::Blocks;
use crate::errors::{BlocksError, exception};
use crate::process::{Local, lock};
use crate::transfer::{SlotRelease, Transfer};

type Native = kvferry::OfferStream;

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct OfferStream(pub(crate) Local<Mutex<Option<Native>>>);

impl OfferStream {
    fn with<T>(&self, call: impl FnOnce(&mut Native) -> T) -> PyResult<T> {
        lock(self.0.get()?).as_mut().map(call).ok_or_else(has_ended)
    }

    fn end(&self, how: fn(Native) -> kvferry::Transfer) -> PyResult<Transfer> {
        lock(self.0.get()?).take().map(|stream| how(stream).into()).ok_or_else(has_ended)
    }
}

#[pymethods]
impl OfferStream {
    fn extend(&self, blocks: &Blocks) -> PyResult<()> {
        let blocks = blocks.cloned()?;
        self.with(|stream| stream.extend(blocks))?.map_err(exception)
    }

    #[pyo3(signature = (layers, tokens, *, after = None))]
    fn ready(
        &self,
        layers: &Bound<'_, PyRange>,
        tokens: u32,
        after: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (layers, event) = (range(layers)?, after.map(cuda_event).transpose()?);
        let ready = |stream: &mut Native| {
            event.into_iter().for_each(|event| stream.after(event));
            stream.ready(layers, tokens)
        };
        self.with(ready)?.map_err(exception)
    }

    #[pyo3(signature = (*, payload = None, after = None))]
    fn finish(
        &self,
        payload: Option<&[u8]>,
        after: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        let event = after.map(cuda_event).transpose()?;
        let prepare = |stream: &mut Native| {
            event.into_iter().for_each(|event| stream.after(event));
            payload.map_or(Ok(()), |payload| stream.set_payload(payload))
        };
        self.with(prepare)?.map_err(exception)?;
        self.end(Native::finish)
    }

    fn cancel(&self) -> PyResult<Transfer> {
        self.end(Native::cancel)
    }

    fn release(&self) -> PyResult<SlotRelease> {
        self.with(|stream| stream.release().into())
    }
}

fn has_ended() -> PyErr {
    BlocksError::new_err(
        "the stream has been finished or cancelled; use the transfer that this returned",
    )
}
