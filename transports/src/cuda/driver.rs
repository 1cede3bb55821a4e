//! Finds the CUDA driver, and turns its results into errors.

use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use kvferry_ucx_sys::libloading::os::unix::{Library, RTLD_LAZY};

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
    let found = |name| unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok();
    // SAFETY: the library is there, every driver has this call, and it writes only the number.
    let started = || unsafe { sys::cuDeviceGetCount(&mut 0) } == CUresult::CUDA_SUCCESS;
    ["libcuda.so.1", "libcuda.so"].into_iter().any(found) && started() && load().is_ok()
}

/// Whether the driver's library loads, without which cudarc panics. Its own test for that exists
/// only if no other crate of the program, such as candle, has chosen to link CUDA.
pub fn has_driver() -> bool {
    let open = |name: &String| {
        // SAFETY: the driver's initialisers are sound to run, and it is never unloaded.
        unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NODELETE) }.is_ok()
    };
    cudarc::get_lib_name_candidates("cuda").iter().any(open)
}

fn start() -> Result<u32, CudaError> {
    if !has_driver() {
        return Err(CudaError::NoDriver("libcuda.so.1 cannot be loaded".into()));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: every driver has these calls, and they write only the numbers.
    unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_SUCCESS => {}
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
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

pub(super) fn check(action: &'static str, result: CUresult) -> Result<(), CudaError> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(CudaError::OutOfMemory(action)),
        _ => Err(CudaError::Failed { action, reason: name_of(result) }),
    }
}

/// For a query: whether the work has finished.
pub(crate) fn finished(action: &'static str, result: CUresult) -> Result<bool, CudaError> {
    if result == CUresult::CUDA_ERROR_NOT_READY {
        Ok(false)
    } else {
        check(action, result).map(|()| true)
    }
}

/// Asks the driver for the name, since it also knows codes that are newer than the bindings.
fn name_of(result: CUresult) -> String {
    let mut name = ptr::null();
    // SAFETY: the driver is loaded, since it gave `result`, and its names are static strings.
    unsafe {
        if sys::cuGetErrorName(result, &raw mut name) == CUresult::CUDA_SUCCESS && !name.is_null() {
            return CStr::from_ptr(name).to_string_lossy().into();
        }
    }
    format!("error {}", result as u32)
}
