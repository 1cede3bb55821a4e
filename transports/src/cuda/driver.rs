//! Finds the CUDA driver, and turns its results into errors.

use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use kvferry_ucx_sys::libloading::os::unix::{Library, RTLD_LAZY};

use super::sys::{self, Status};
use crate::error::CudaError;

/// The shipped PTX needs CUDA 12.0.
const OLDEST_VERSION: i32 = 12_000;

/// Starts the driver, and returns how many devices it shows.
pub(super) fn load() -> Result<u32, CudaError> {
    static LOADED: OnceLock<Result<u32, CudaError>> = OnceLock::new();
    LOADED.get_or_init(start).clone()
}

/// Whether anything in this process has loaded and started a driver that kvferry can use.
pub(crate) fn is_running() -> bool {
    // SAFETY: `RTLD_NOLOAD` runs no code.
    let found = unsafe { Library::open(Some(sys::LIBRARY), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok();
    // SAFETY: the call writes only the number.
    let started = || unsafe { sys::cuDeviceGetCount(&mut 0) } == Status::SUCCESS;
    found && has_driver() && started() && load().is_ok()
}

/// Whether the driver's library loads.
pub fn has_driver() -> bool {
    sys::load()
}

/// The driver's handle for a visible device.
pub(super) fn find(ordinal: u32) -> Result<i32, CudaError> {
    let (count, mut handle) = (load()?, 0);
    if ordinal >= count {
        return Err(CudaError::NoDevice { device: ordinal, count });
    }
    // SAFETY: the driver is loaded (C1), and the call writes one handle.
    check("find the device", unsafe { sys::cuDeviceGet(&raw mut handle, ordinal) }).map(|()| handle)
}

fn start() -> Result<u32, CudaError> {
    if !has_driver() {
        return Err(CudaError::NoDriver("libcuda.so.1 cannot be loaded".into()));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: every driver has these calls, and they write only the numbers.
    unsafe {
        match sys::cuInit(0) {
            Status::SUCCESS => {}
            Status::NO_DEVICE => return Ok(0),
            refusal => return Err(CudaError::NoDriver(name_of(refusal))),
        }
        check("give its version", sys::cuDriverGetVersion(&raw mut version))?;
        check("count its devices", sys::cuDeviceGetCount(&raw mut count))?;
    }
    if version < OLDEST_VERSION {
        return Err(CudaError::NoDriver(format!(
            "it has CUDA {}.{}",
            version / 1000,
            version % 1000 / 10
        )));
    }
    Ok(count.unsigned_abs())
}

pub(crate) fn check(action: &'static str, result: Status) -> Result<(), CudaError> {
    match result {
        Status::SUCCESS => Ok(()),
        Status::OUT_OF_MEMORY => Err(CudaError::OutOfMemory(action)),
        _ => Err(CudaError::Failed { action, reason: name_of(result) }),
    }
}

/// For a query: whether the work has finished.
pub(crate) fn finished(action: &'static str, result: Status) -> Result<bool, CudaError> {
    if result == Status::NOT_READY { Ok(false) } else { check(action, result).map(|()| true) }
}

/// Asks the driver for the name, since it knows every code that it returns.
fn name_of(result: Status) -> String {
    let mut name = ptr::null();
    // SAFETY: the driver is loaded, since it gave `result`, and its names are static strings.
    unsafe {
        if sys::cuGetErrorName(result, &raw mut name) == Status::SUCCESS && !name.is_null() {
            return CStr::from_ptr(name).to_string_lossy().into();
        }
    }
    format!("error {}", result.0)
}
