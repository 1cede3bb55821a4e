//! A caller's CUDA event.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::driver::finished;
use super::{Device, sys};
use crate::background::{DeferredDrop, Work};
use crate::error::CudaError;

/// An event that a caller has recorded.
///
/// The engine polls the event. A stream that waited for it could block other streams that share its
/// hardware queue.
#[derive(Clone)]
pub struct Event {
    device: &'static Device,
    handle: sys::Handle,
    _owner: Arc<DeferredDrop<Box<dyn Send + Sync>>>,
}

// SAFETY: an event may be queried from any thread (C2).
unsafe impl Send for Event {}
// SAFETY: as for `Send`.
unsafe impl Sync for Event {}

impl Event {
    /// # Safety
    /// `handle` must be an event of the device's primary context until `owner` is dropped.
    pub unsafe fn new(
        device: &'static Device,
        handle: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self, CudaError> {
        let _owner = Arc::new(DeferredDrop::new(Work::Release, Box::new(owner) as _));
        let event = Self { device, handle, _owner };
        event.has_happened().map(|_| event)
    }

    /// Whether the work that was recorded in it has finished. It does not wait.
    pub fn has_happened(&self) -> Result<bool, CudaError> {
        // SAFETY: the owner keeps the event alive, and its context is current (C2).
        finished(
            "query an event",
            self.device.within(|| unsafe { sys::cuEventQuery(self.handle) })?,
        )
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.handle).finish()
    }
}
