//! A request's id, options and blocks.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::arguments::{BytesOrText, cuda_event, range, seconds};
use crate::pool::Pool;
use crate::process::Local;

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Request(kvferry::Request);

#[pymethods]
impl Request {
    #[new]
    #[pyo3(signature = (id, *, timeout = None, priority = 0, stored = false, traceparent = None, tracestate = None))]
    fn new(
        id: &str,
        timeout: Option<f64>,
        priority: i8,
        stored: bool,
        traceparent: Option<&str>,
        tracestate: Option<&str>,
    ) -> PyResult<Self> {
        let mut request = kvferry::Request::new(id).priority(priority);
        request =
            timeout.map(seconds).transpose()?.into_iter().fold(request, kvferry::Request::timeout);
        request = traceparent.into_iter().fold(request, kvferry::Request::traceparent);
        request = tracestate.into_iter().fold(request, kvferry::Request::tracestate);
        Ok(Self(if stored { request.stored() } else { request }))
    }
}

#[derive(FromPyObject)]
pub(crate) enum IdOrRequest<'py> {
    #[pyo3(annotation = "Request")]
    Request(PyRef<'py, Request>),
    #[pyo3(annotation = "str")]
    Id(String),
}

impl From<IdOrRequest<'_>> for kvferry::Request {
    fn from(request: IdOrRequest<'_>) -> Self {
        match request {
            IdOrRequest::Request(request) => request.0.clone(),
            IdOrRequest::Id(id) => id.into(),
        }
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Blocks(Local<kvferry::Blocks>);

impl Blocks {
    pub(crate) fn cloned(&self) -> PyResult<kvferry::Blocks> {
        self.0.get().cloned()
    }
}

#[pymethods]
impl Blocks {
    #[new]
    #[pyo3(signature = (
        pool, keys, slots = Vec::new(), *, tokens = None, key_tokens = None, components = None,
        windows_from = 0, payload = None, after = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        pool: &Pool,
        keys: Vec<BytesOrText>,
        slots: Vec<u32>,
        tokens: Option<&Bound<'_, PyRange>>,
        key_tokens: Option<u32>,
        components: Option<BTreeMap<String, Option<Vec<u32>>>>,
        windows_from: u32,
        payload: Option<&[u8]>,
        after: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        type Native = kvferry::Blocks;
        let mut blocks = Native::new(pool.0.get()?, keys, slots).windows_from(windows_from);
        blocks = tokens.map(range).transpose()?.into_iter().fold(blocks, Native::tokens);
        blocks = key_tokens.into_iter().fold(blocks, Native::key_tokens);
        blocks = payload.into_iter().fold(blocks, Native::payload);
        blocks = after.map(cuda_event).transpose()?.into_iter().fold(blocks, Native::after);
        for (name, slots) in components.into_iter().flatten() {
            blocks = match slots {
                Some(slots) => blocks.component(name, slots),
                None => blocks.without(name),
            };
        }
        Ok(Self(Local::new(blocks)))
    }
}
