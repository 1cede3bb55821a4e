//! Reads the kinds of argument that several classes take.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use kvferry::CudaEvent;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyRange, PyRangeMethods};

use crate::errors::{BlocksError, ConfigError, CudaError, exception};

/// A key or a secret.
#[derive(FromPyObject)]
pub(crate) enum BytesOrText {
    #[pyo3(annotation = "bytes")]
    Bytes(PyBackedBytes),
    #[pyo3(annotation = "str")]
    Text(PyBackedStr),
}

impl AsRef<[u8]> for BytesOrText {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
        }
    }
}

pub(crate) fn seconds(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        ConfigError::new_err(format!(
            "a time must be a finite number of seconds from 0, not {seconds}"
        ))
    })
}

pub(crate) fn range(range: &Bound<'_, PyRange>) -> PyResult<Range<u32>> {
    match (range.start()?.try_into(), range.stop()?.try_into(), range.step()?) {
        (Ok(start), Ok(stop), 1) => Ok(start..stop),
        _ => Err(BlocksError::new_err(format!("{range} must lie in 0 to 2**32, with a step of 1"))),
    }
}

pub(crate) fn address(text: &str) -> PyResult<SocketAddr> {
    text.parse().map_err(|_| {
        ConfigError::new_err(format!(
            "`{text}` is not an IP address and a port, as in 10.0.0.5:7000"
        ))
    })
}

/// The one of `choices` that is displayed as `name`.
pub(crate) fn choice<T: Display + Copy>(setting: &str, name: &str, choices: &[T]) -> PyResult<T> {
    choices.iter().copied().find(|choice| choice.to_string() == name).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(T::to_string).collect();
        ConfigError::new_err(format!(
            "`{setting}` must be one of {}, not `{name}`",
            names.join(", ")
        ))
    })
}

/// Takes a `torch.cuda.Event`.
pub(crate) fn cuda_event(event: &Bound<'_, PyAny>) -> PyResult<CudaEvent> {
    let (handle, device): (usize, _) =
        (event.getattr("cuda_event")?.extract()?, event.getattr("device")?);
    if handle == 0 || device.is_none() {
        return Err(CudaError::new_err("the event has not been recorded; call its `record` first"));
    }
    let (device, owner) = (device.getattr("index")?.extract()?, event.clone().unbind());
    // SAFETY: PyTorch makes its events in the primary context, and destroys one only with its Python
    // object, which the owner keeps. The manual tells the caller not to record it again.
    unsafe { CudaEvent::new(device, std::ptr::with_exposed_provenance_mut(handle), owner) }
        .map_err(exception)
}
