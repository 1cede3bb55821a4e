//! The GPUs that the driver shows.

use std::ffi::CStr;

use cudarc::driver::sys;

use super::driver::{self, check};
use crate::error::CudaError;

/// Each visible device's name, in order. This opens none of them.
pub fn device_names() -> Result<Vec<String>, CudaError> {
    let name = |ordinal: u32| {
        let (mut device, mut name) = (0, [0_u8; 256]);
        // SAFETY: the driver is loaded (C1), and the name is written short of its last NUL.
        unsafe {
            check("find the device", sys::cuDeviceGet(&raw mut device, ordinal.cast_signed()))?;
            check("name the device", sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    };
    (0..driver::load()?).map(name).collect()
}
