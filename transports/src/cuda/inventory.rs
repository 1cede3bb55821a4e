//! The GPUs that the driver shows. None of these calls opens one.

use std::ffi::CStr;

use super::driver::{self, check};
use super::sys::{self, Status};
use crate::error::CudaError;

/// Each visible device's name, in order.
pub fn device_names() -> Result<Vec<String>, CudaError> {
    (0..driver::load()?).map(|ordinal| describe(ordinal, sys::cuDeviceGetName)).collect()
}

/// The device's PCI address, as `sysfs` spells it.
pub fn pci_address(ordinal: u32) -> Result<String, CudaError> {
    describe(ordinal, sys::cuDeviceGetPCIBusId).map(|address| address.to_ascii_lowercase())
}

/// The device whose context is current on this thread. It starts no driver that is not running.
pub fn current_device() -> Option<u32> {
    let mut current = 0;
    // SAFETY: the driver is running (C1), and the call writes one handle.
    (driver::is_running() && unsafe { sys::cuCtxGetDevice(&raw mut current) } == Status::SUCCESS)
        .then_some(())?;
    (0..driver::load().ok()?).find(|&ordinal| driver::find(ordinal) == Ok(current))
}

fn describe(
    ordinal: u32,
    call: unsafe fn(*mut u8, i32, i32) -> Status,
) -> Result<String, CudaError> {
    let (device, mut text) = (driver::find(ordinal)?, [0_u8; 256]);
    // SAFETY: the driver is loaded (C1), and the text is written short of its last NUL.
    check("describe the device", unsafe { call(text.as_mut_ptr(), 255, device) })?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into())
}
