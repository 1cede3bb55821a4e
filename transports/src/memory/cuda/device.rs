//! One GPU's primary context, and regions in its memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute, CUresult};

use super::deferred_free::Reaped;
use super::driver::{self, check};
use super::staging_buffer::StagingBuffer;
use crate::error::CudaError;
use crate::memory::{Region, RegionPermit, Span};

const PTX: &str = concat!(include_str!("copy.ptx"), "\0");

const MAPPING_GRANULE: usize = 2 << 20;

/// A GPU. It uses the primary context, which is also the one that candle and PyTorch use.
#[derive(Debug)]
pub struct Device {
    ordinal: u32,
    handle: sys::CUdevice,
    context: sys::CUcontext,
    pub(super) kernel: sys::CUfunction,
}

// SAFETY: the driver's handles may be used from any thread (C2).
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    /// The first call for a device loads the kernel, which can take a second.
    pub fn open(ordinal: u32) -> Result<&'static Self, CudaError> {
        static OPEN: Mutex<BTreeMap<u32, &'static Device>> = Mutex::new(BTreeMap::new());
        let count = driver::load()?;
        if ordinal >= count {
            return Err(CudaError::NoDevice { device: ordinal, count });
        }
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device);
        }
        let (mut handle, mut module, mut kernel) = (0, ptr::null_mut(), ptr::null_mut());
        let mut device = Self { ordinal, handle, context: ptr::null_mut(), kernel };
        // SAFETY: the driver is loaded (C1), the strings end in NUL, and each call writes one handle.
        unsafe {
            check("find the device", sys::cuDeviceGet(&raw mut handle, ordinal.cast_signed()))?;
            check(
                "open the device",
                sys::cuDevicePrimaryCtxRetain(&raw mut device.context, handle),
            )?;
            device.call("load kvferry's kernel", || {
                sys::cuModuleLoadData(&raw mut module, PTX.as_ptr().cast())
            })?;
            device.call("find kvferry's kernel", || {
                sys::cuModuleGetFunction(&raw mut kernel, module, c"kvferry_copy".as_ptr())
            })?;
        }
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(Self { handle, kernel, ..device }))))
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
        struct Restore(sys::CUstreamCaptureMode);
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
        let mut restore = Restore(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the call swaps one mode for another (C1).
        check("relax its capture mode", unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&raw mut restore.0)
        })?;
        Ok(work())
    }

    /// Makes sure that this many threads can copy at once without allocating, which may wait for
    /// the device, or find that the stack has filled it.
    pub fn reserve(&'static self, threads: usize) -> Result<(), CudaError> {
        (0..threads).map(|_| StagingBuffer::take(self)).collect::<Result<Vec<_>, _>>().map(drop)
    }

    /// Whether an RDMA adapter can reach this device's memory.
    pub(crate) fn has_gpudirect(&self) -> bool {
        let loaded = |module| Path::new("/sys/module").join(module).exists();
        let (mut dma_buf, which) =
            (0, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
        // SAFETY: the call writes one number (C1). A failure leaves it 0.
        let _ = unsafe { sys::cuDeviceGetAttribute(&raw mut dma_buf, which, self.handle) };
        dma_buf != 0 || ["nvidia_peermem", "nv_peer_mem"].into_iter().any(loaded)
    }

    /// Leaves the context current on a thread of kvferry's own, where UCX looks for it.
    pub fn bind_thread(&self) -> Result<(), CudaError> {
        // SAFETY: the context is live (C2).
        check("enter its context", unsafe { sys::cuCtxSetCurrent(self.context) })
    }

    pub(super) fn call(
        &self,
        action: &'static str,
        call: impl FnOnce() -> CUresult,
    ) -> Result<(), CudaError> {
        check(action, self.within(call)?)
    }

    /// Allocates `len` zeroed bytes.
    pub fn allocate(&'static self, len: usize, _: RegionPermit) -> Result<Region, CudaError> {
        let (bay, mut address) = (StagingBuffer::take(self)?, 0);
        // SAFETY: the call writes one address (C1, C2).
        self.call("allocate device memory", || unsafe {
            sys::cuMemAlloc_v2(&raw mut address, len)
        })?;
        let allocation = Allocation(self, address);
        bay.zero(address, len)?;
        // SAFETY: the memory lives until `allocation` drops (M1), and the permit vouches for M3.
        Ok(unsafe { self.region(vec![span_at(address, len)?], allocation) }.shared())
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
        Ok(unsafe { self.region(spans, owner) }.shared())
    }

    /// # Safety
    /// As for [`adopt`](Self::adopt), and the spans must be reachable from this device.
    pub(super) unsafe fn region(
        &'static self,
        spans: Vec<Span>,
        owner: impl Send + Sync + 'static,
    ) -> Region {
        // SAFETY: the caller vouches for M1 and M3, and the host refuses a region on a device.
        unsafe { Region::new(spans, Reaped::new(owner)) }.on_device(self)
    }

    fn check_span(&self, span: &Span) -> Result<(), CudaError> {
        let address = span.start.addr().get() as u64;
        let refuse = |problem: String| Err(CudaError::WrongPointer { address, problem });
        if !is_device_memory(address) {
            return refuse("is not in device memory".into());
        }
        let ordinal =
            attribute(address, Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL).unwrap_or(u64::MAX);
        if ordinal != u64::from(self.ordinal) {
            return refuse(format!("is on device {ordinal}, not {}", self.ordinal));
        }
        // Memory that was mapped, or came from a stream's pool, belongs to no context.
        let context = attribute(address, Attribute::CU_POINTER_ATTRIBUTE_CONTEXT).unwrap_or(0);
        if ![0, self.context.addr() as u64].contains(&context) {
            return refuse("belongs to a context other than the device's primary one".into());
        }
        let end = allocation_of(address).map_or(0, |allocation| allocation.end);
        let last = address.saturating_add(span.len.saturating_sub(1) as u64);
        // For mapped memory that range is the whole reservation, which may have holes.
        let mut granules = (address..last).step_by(MAPPING_GRANULE).chain([last]);
        if last >= end || (context == 0 && !granules.all(is_device_memory)) {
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
        let (start, mut address) = (span.start.as_ptr().cast(), 0);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the span is live, and its region unregisters it before its owner goes (M1).
        self.call("pin host memory", || unsafe {
            sys::cuMemHostRegister_v2(start, span.len, flags)
        })?;
        let mut pinned = Pinned { device: self, span: *span, address };
        // SAFETY: the call writes one address (C2).
        self.call("map host memory", || unsafe {
            sys::cuMemHostGetDevicePointer_v2(&raw mut address, start, 0)
        })?;
        pinned.address = address;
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
    let is_managed =
        |address| attribute(address, Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED) == Some(1);
    let mut addresses = spans.iter().map(|span| span.start.addr().get() as u64);
    let wrong = addresses.find(|&address| is_device_memory(address) && !is_managed(address));
    wrong.map_or(Ok(()), |address| {
        Err(CudaError::WrongPointer { address, problem: "is in device memory".into() })
    })
}

fn is_device_memory(address: u64) -> bool {
    attribute(address, Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        == Some(sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64)
}

pub(super) fn allocation_of(address: u64) -> Option<std::ops::Range<u64>> {
    let start = attribute(address, Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)?;
    Some(
        start
            ..start.checked_add(attribute(address, Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE)?)?,
    )
}

/// Shorter attributes fill the low bytes, since CUDA runs only on little-endian machines.
fn attribute(address: u64, which: Attribute) -> Option<u64> {
    let mut value = 0_u64;
    // SAFETY: the driver is loaded (C1), and no attribute that is asked for is longer than `value`.
    let result = unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, address) };
    (result == CUresult::CUDA_SUCCESS).then_some(value)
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

/// A host span that one device can reach.
pub(in crate::memory) struct Pinned {
    device: &'static Device,
    span: Span,
    address: u64,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start: *mut c_void = self.span.start.as_ptr().cast();
        // SAFETY: the span was registered, and its region is gone, and with it every kernel (C3).
        let _ =
            self.device.call("unpin host memory", || unsafe { sys::cuMemHostUnregister(start) });
    }
}
