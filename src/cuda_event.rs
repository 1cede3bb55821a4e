//! Ordering against the caller's own work on a GPU.

use std::any::Any;
use std::ffi::c_void;

use kvferry_transports::memory::cuda::{Device, Event};

use crate::Error;

/// A CUDA event that the caller has recorded, for [`Blocks::after`](crate::Blocks::after) and
/// [`OfferStream::after`](crate::OfferStream::after).
///
/// The engine polls it, and touches no slot before it has happened.
#[derive(Debug, Clone)]
pub struct CudaEvent(pub(crate) Event);

impl CudaEvent {
    /// Wraps a `CUevent` or a `cudaEvent_t`. The engine drops `owner` when it has no more use for
    /// the event. Record it first: one that was never recorded counts as having happened.
    ///
    /// # Safety
    /// Until `owner` is dropped, `event` must be an event of the primary context of `device`, and
    /// may be recorded again only after the work that it stands for now.
    pub unsafe fn new(
        device: u32,
        event: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> Result<Self, Error> {
        // SAFETY: the caller makes the same promise to us.
        Ok(Self(unsafe { Event::new(Device::open(device)?, event, owner) }?))
    }
}
