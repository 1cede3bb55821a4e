//! Turns the library's errors into the exceptions of `kvferry.errors`.

use kvferry::Error;
use pyo3::{PyErr, import_exception};

import_exception!(kvferry.errors, KvferryError);
import_exception!(kvferry.errors, BlocksError);
import_exception!(kvferry.errors, ConfigError);
import_exception!(kvferry.errors, CudaError);
import_exception!(kvferry.errors, DirectoryError);
import_exception!(kvferry.errors, ForkError);
import_exception!(kvferry.errors, LimitError);
import_exception!(kvferry.errors, ModelError);
import_exception!(kvferry.errors, NoHintError);
import_exception!(kvferry.errors, PoolError);
import_exception!(kvferry.errors, ResourceError);
import_exception!(kvferry.errors, ShutdownError);
import_exception!(kvferry.errors, SlotBusyError);

pub(crate) fn exception(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let new: fn(String) -> PyErr = match error {
        Error::Model(_) | Error::Parallelism(_) => ModelError::new_err,
        Error::Config(_) => ConfigError::new_err,
        Error::Pool(_) | Error::NotHeld(_) => PoolError::new_err,
        Error::Blocks(_)
        | Error::SlotOutOfRange { .. }
        | Error::DuplicateSlot { .. }
        | Error::Key { .. }
        | Error::LengthMismatch { .. } => BlocksError::new_err,
        Error::SlotBusy { .. } => SlotBusyError::new_err,
        Error::Limit { .. } => LimitError::new_err,
        Error::NoHint(_) => NoHintError::new_err,
        Error::Cuda(_) => CudaError::new_err,
        Error::UcxMissing(_)
        | Error::Ucx(_)
        | Error::Listen { .. }
        | Error::Memory { .. }
        | Error::Output { .. }
        | Error::Disk { .. }
        | Error::System(_) => ResourceError::new_err,
        Error::Directory(_) => DirectoryError::new_err,
        Error::Shutdown => ShutdownError::new_err,
        _ => KvferryError::new_err,
    };
    new(error.to_string())
}
