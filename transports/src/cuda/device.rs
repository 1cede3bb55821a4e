//! One GPU's primary context, with the copy kernel loaded.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use super::driver::{self, check};
use super::sys::{self, Status};
use crate::error::CudaError;

const PTX: &str = concat!(include_str!("copy.ptx"), "\0");

/// A GPU. It uses the primary context, which is also the one that candle and PyTorch use.
#[derive(Debug)]
pub struct Device {
    ordinal: u32,
    pub(crate) sms: u32,
    pub(crate) context: sys::Handle,
    pub(crate) kernel: sys::Handle,
}

// SAFETY: the driver's handles may be used from any thread (C2).
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    /// The first call for a device loads the kernel, which can take a second.
    pub fn open(ordinal: u32) -> Result<&'static Self, CudaError> {
        static OPEN: Mutex<BTreeMap<u32, &'static Device>> = Mutex::new(BTreeMap::new());
        let handle = driver::find(ordinal)?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device);
        }
        let (mut module, mut kernel) = (ptr::null_mut(), ptr::null_mut());
        let mut device = Self { ordinal, sms: 0, context: ptr::null_mut(), kernel };
        // SAFETY: the driver is loaded (C1), the strings end in NUL, and each call writes one value.
        unsafe {
            let sms = sys::ATTRIBUTE_MULTIPROCESSOR_COUNT;
            check("count its SMs", sys::cuDeviceGetAttribute(&raw mut device.sms, sms, handle))?;
            check(
                "open the device",
                sys::cuDevicePrimaryCtxRetain(&raw mut device.context, handle),
            )?;
            device.call("load kvferry's kernel", || {
                sys::cuModuleLoadData(&raw mut module, PTX.as_ptr())
            })?;
            device.call("find kvferry's kernel", || {
                sys::cuModuleGetFunction(&raw mut kernel, module, c"kvferry_copy".as_ptr())
            })?;
        }
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(Self { kernel, ..device }))))
    }

    /// Its number among the visible devices.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Runs `work` with this device's context current, and then restores the thread's own.
    ///
    /// The thread's capture mode is relaxed meanwhile. Otherwise, while the stack captures a CUDA
    /// graph on any thread, a query would fail and spoil that capture.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> Result<T, CudaError> {
        struct Restore(u32);
        impl Drop for Restore {
            fn drop(&mut self) {
                // SAFETY: this undoes the two calls below (C2).
                unsafe {
                    let _ = sys::cuThreadExchangeStreamCaptureMode(&raw mut self.0);
                    let _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
                }
            }
        }
        // SAFETY: the context is live (C2).
        check("enter its context", unsafe { sys::cuCtxPushCurrent_v2(self.context) })?;
        let mut restore = Restore(sys::CAPTURE_MODE_RELAXED);
        // SAFETY: the call swaps one mode for another (C1).
        check("relax its capture mode", unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&raw mut restore.0)
        })?;
        Ok(work())
    }

    /// Leaves the context current on a thread of kvferry's own, where UCX looks for it.
    pub fn bind_thread(&self) -> Result<(), CudaError> {
        // SAFETY: the context is live (C2).
        check("enter its context", unsafe { sys::cuCtxSetCurrent(self.context) })
    }

    pub(crate) fn call(
        &self,
        action: &'static str,
        call: impl FnOnce() -> Status,
    ) -> Result<(), CudaError> {
        check(action, self.within(call)?)
    }
}
