//! Host memory that is page-locked, so that a GPU's kernels can reach it.

use std::ptr::NonNull;

use super::{Device, sys};
use crate::error::CudaError;

/// A host span that one device can reach.
pub(crate) struct Pinned {
    pub(crate) device: &'static Device,
    start: *mut u8,
    /// Where the device's kernels find the span.
    pub(crate) address: u64,
}

// SAFETY: `start` is only passed to the driver, which any thread may call (C2).
unsafe impl Send for Pinned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// # Safety
    /// The `len` bytes at `start` must stay mapped until the result is dropped.
    pub(crate) unsafe fn new(
        device: &'static Device,
        start: NonNull<u8>,
        len: usize,
    ) -> Result<Self, CudaError> {
        let start = start.as_ptr();
        let flags = sys::HOST_PORTABLE | sys::HOST_DEVICE_MAP;
        // SAFETY: the caller keeps the span mapped until `drop` has unregistered it.
        let register = || unsafe { sys::cuMemHostRegister_v2(start, len, flags) };
        device.call("pin host memory", register)?;
        let mut pinned = Self { device, start, address: 0 };
        // SAFETY: the call writes one address (C2).
        device.call("map host memory", || unsafe {
            sys::cuMemHostGetDevicePointer_v2(&raw mut pinned.address, start, 0)
        })?;
        Ok(pinned)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the span was registered. Its region is gone, so no kernel still uses it (C3).
        let _ = self
            .device
            .call("unpin host memory", || unsafe { sys::cuMemHostUnregister(self.start) });
    }
}
