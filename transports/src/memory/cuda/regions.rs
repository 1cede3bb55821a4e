//! Regions in a GPU's memory, and host regions that a GPU can reach.

use std::ptr::{self, NonNull};

use super::deferred_free::DeferredFree;
use super::staging_buffer::StagingBuffer;
use crate::cuda::sys::{self, PointerAttribute as Attribute, Status};
use crate::cuda::{CopyOptions, Device, Pinned, driver};
use crate::error::CudaError;
use crate::memory::{Region, RegionPermit, Span};

const MAPPING_GRANULE: usize = 2 << 20;

impl Device {
    /// Allocates `len` zeroed bytes.
    pub fn allocate(&'static self, len: usize, _: RegionPermit) -> Result<Region, CudaError> {
        let (staging, mut address) = (StagingBuffer::take(self, CopyOptions::default())?, 0);
        // SAFETY: the call writes one address (C1, C2).
        self.call("allocate device memory", || unsafe {
            sys::cuMemAlloc_v2(&raw mut address, len)
        })?;
        let allocation = Allocation(self, address);
        staging.zero(address, len)?;
        // SAFETY: the memory lives until `allocation` drops (M1), and the permit vouches for M3.
        Ok(self.share(unsafe { self.region(vec![span_at(address, len)?], allocation) }))
    }

    /// Wraps memory that somebody else allocated, once the driver confirms that it is here.
    ///
    /// # Safety
    /// As for [`Region::new`], for this device's reads and writes.
    pub unsafe fn adopt(
        &'static self,
        spans: Vec<Span>,
        owner: impl Send + Sync + 'static,
    ) -> Result<Region, CudaError> {
        self.within(|| spans.iter().try_for_each(|span| self.check_span(span)))??;
        // SAFETY: the caller vouches for M1 and M3.
        Ok(self.share(unsafe { self.region(spans, owner) }))
    }

    /// # Safety
    /// As for [`adopt`](Self::adopt), and the spans must be reachable from this device.
    pub(super) unsafe fn region(
        &'static self,
        spans: Vec<Span>,
        owner: impl Send + Sync + 'static,
    ) -> Region {
        // SAFETY: the caller vouches for M1 and M3, and the host refuses a region on a device.
        unsafe { Region::new(spans, DeferredFree::new(owner)) }.on_device(self)
    }

    fn check_span(&self, span: &Span) -> Result<(), CudaError> {
        let address = span.start.addr().get() as u64;
        let refuse = |problem: String| Err(CudaError::WrongPointer { address, problem });
        if !is_device_memory(address) {
            return refuse("is not in device memory".into());
        }
        let ordinal = attribute(address, Attribute::DeviceOrdinal).unwrap_or(u64::MAX);
        if ordinal != u64::from(self.ordinal()) {
            return refuse(format!("is on device {ordinal}, not {}", self.ordinal()));
        }
        // Memory that was mapped, or came from a stream's pool, belongs to no context.
        let context = attribute(address, Attribute::Context).unwrap_or(0);
        if ![0, self.context.addr() as u64].contains(&context) {
            return refuse("belongs to a context other than the device's primary one".into());
        }
        let last = address.saturating_add(span.len.saturating_sub(1) as u64);
        let is_mapped = context == 0 && attribute(address, Attribute::MemoryPool).unwrap_or(0) == 0;
        // Mapped memory may have holes, and may go on in the next mapping or reservation.
        let is_here =
            |at| is_device_memory(at) && attribute(at, Attribute::DeviceOrdinal) == Some(ordinal);
        let fits = match is_mapped {
            true => (address..last).step_by(MAPPING_GRANULE).chain([last]).all(is_here),
            false => allocation_of(address).is_some_and(|allocation| last < allocation.end),
        };
        if !fits {
            return refuse(format!(
                "is followed by fewer than the {} bytes that its planes need",
                span.len
            ));
        }
        Ok(())
    }

    /// Lets kernels reach a host region of one span. That locks its pages, and takes a while.
    pub fn pin(&'static self, region: &Region) -> Result<(), CudaError> {
        let ([span], None, None) = (region.spans(), region.device(), region.pinned.get()) else {
            return Ok(());
        };
        // SAFETY: the span is live, and its region drops `pinned` before its owner (M1).
        let pinned = unsafe { Pinned::new(self, span.start, span.len) }?;
        region.pinned.get_or_init(|| pinned);
        Ok(())
    }

    /// Where this device's kernels find one of a region's spans.
    pub(super) fn address_of(&self, region: &Region, span: usize) -> Option<u64> {
        match (region.device(), region.pinned.get()) {
            (Some(device), _) if ptr::eq(device, self) => {
                Some(region.spans().get(span)?.start.addr().get() as u64)
            }
            (None, Some(pinned)) if ptr::eq(pinned.device, self) => Some(pinned.address),
            _ => None,
        }
    }
}

/// Refuses device memory that is given as the host's. It starts no driver that is not running.
pub fn refuse_device_memory(spans: &[Span]) -> Result<(), CudaError> {
    if !driver::is_running() {
        return Ok(());
    }
    let is_managed = |address| attribute(address, Attribute::IsManaged) == Some(1);
    let mut addresses = spans.iter().map(|span| span.start.addr().get() as u64);
    let wrong = addresses.find(|&address| is_device_memory(address) && !is_managed(address));
    wrong.map_or(Ok(()), |address| {
        Err(CudaError::WrongPointer { address, problem: "is in device memory".into() })
    })
}

fn is_device_memory(address: u64) -> bool {
    attribute(address, Attribute::MemoryType) == Some(sys::MEMORY_TYPE_DEVICE)
}

pub(super) fn allocation_of(address: u64) -> Option<std::ops::Range<u64>> {
    let start = attribute(address, Attribute::RangeStart)?;
    Some(start..start.checked_add(attribute(address, Attribute::RangeSize)?)?)
}

/// Shorter attributes fill the low bytes, since CUDA runs only on little-endian machines.
fn attribute(address: u64, which: Attribute) -> Option<u64> {
    let mut value = 0_u64;
    // SAFETY: the driver is loaded (C1), and no attribute that is asked for is longer than `value`.
    let result = unsafe { sys::cuPointerGetAttribute(&raw mut value, which, address) };
    (result == Status::SUCCESS).then_some(value)
}

pub(super) fn span_at(address: u64, len: usize) -> Result<Span, CudaError> {
    let start = NonNull::new(ptr::with_exposed_provenance_mut(address as usize));
    Ok(Span {
        start: start.ok_or(CudaError::WrongPointer { address, problem: "is null".into() })?,
        len,
    })
}

struct Allocation(&'static Device, u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the region that used the memory is gone, and with it every kernel (M1, C3).
        let _ = self.0.call("free device memory", || unsafe { sys::cuMemFree_v2(self.1) });
    }
}
