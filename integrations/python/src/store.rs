//! A store's settings and its events.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use kvferry::StoreConfig;
use pyo3::prelude::*;

use crate::arguments::seconds;
use crate::errors::exception;
use crate::process::{Local, lock};
use crate::results;
use crate::waiting::SIGNAL_INTERVAL;

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Store(pub(crate) StoreConfig);

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (
        block_tokens, *, host_bytes = 0, disk = None, device = None, layout = "nhd",
        write_behind = None
    ))]
    fn new(
        block_tokens: u32,
        host_bytes: u64,
        disk: Option<(PathBuf, u64)>,
        device: Option<(u32, u64)>,
        layout: &str,
        write_behind: Option<u64>,
    ) -> PyResult<Self> {
        let mut store = StoreConfig::new(block_tokens).host(host_bytes);
        store = disk.into_iter().fold(store, |it, (folder, bytes)| it.disk(folder, bytes));
        store = device.into_iter().fold(store, |it, (device, bytes)| it.device(device, bytes));
        store = write_behind.into_iter().fold(store, StoreConfig::write_behind);
        Ok(Self(store.layout(layout.parse().map_err(exception)?)))
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct StoreEvents(pub(crate) Local<Mutex<kvferry::StoreEvents>>);

#[pymethods]
impl StoreEvents {
    #[pyo3(signature = (timeout = None))]
    fn wait<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let (timeout, started) = (timeout.map_or(Ok(Duration::MAX), seconds)?, Instant::now());
        let events = self.0.get()?;
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            let batch =
                py.detach(|| lock(events).wait(left.min(SIGNAL_INTERVAL))).map_err(exception)?;
            if !batch.events.is_empty() || left <= SIGNAL_INTERVAL {
                return results::event_batch(py, &batch);
            }
            py.check_signals()?;
        }
    }

    fn rewind(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get().map(|events| py.detach(|| lock(events).rewind()))
    }
}
