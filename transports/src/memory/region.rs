//! Memory that copies may touch.

use std::any::Any;
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::RegionPermit;
use crate::background::{DeferredDrop, Work};
use crate::cuda::{CopyOptions, Device, IpcExport, Pinned};
use crate::{TransportError, machine};

/// A contiguous range of addresses.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    /// The first byte.
    pub start: NonNull<u8>,
    /// The length in bytes.
    pub len: usize,
}

// SAFETY: a span is only a pair of numbers; using it as memory takes a `Region` (M1).
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

/// One pool's memory: some spans, and whatever keeps them alive.
///
/// When the engine's thread drops a region, a background thread frees its fields, in their declared
/// order.
pub struct Region {
    spans: Vec<Span>,
    queue: Work,
    /// A transport's registration of the spans. It is dropped before the owner.
    registration: DeferredDrop<Box<dyn Any + Send + Sync>>,
    device: Option<&'static Device>,
    pub(super) copy_options: CopyOptions,
    ipc: Vec<IpcExport>,
    pub(super) pinned: DeferredDrop<OnceLock<Pinned>>,
    _owner: DeferredDrop<Box<dyn Any + Send + Sync>>,
}

impl Region {
    /// Wraps memory that somebody else allocated.
    ///
    /// # Safety
    /// The spans must be valid for reads and writes, from any thread, until `owner` is dropped
    /// (M1), and their other users must respect the engine's leases (M3).
    pub unsafe fn new(spans: Vec<Span>, owner: impl Any + Send + Sync) -> Self {
        Self::freed_by(Work::Free, spans, owner)
    }

    /// Wraps a caller's memory. Dropping its owner may block, so no other memory waits for that.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn of_caller(spans: Vec<Span>, owner: impl Any + Send + Sync) -> Self {
        Self::freed_by(Work::Release, spans, owner)
    }

    fn freed_by(queue: Work, spans: Vec<Span>, owner: impl Any + Send + Sync) -> Self {
        Self {
            spans,
            queue,
            registration: DeferredDrop::new(queue, Box::new(())),
            device: None,
            copy_options: CopyOptions::default(),
            ipc: Vec::new(),
            pinned: DeferredDrop::new(queue, OnceLock::new()),
            _owner: DeferredDrop::new(queue, Box::new(owner)),
        }
    }

    /// Allocates `len` zeroed bytes that only this process can reach.
    pub fn private(len: usize, _: RegionPermit) -> Result<Self, TransportError> {
        check_available_memory(len)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: with no address given, the kernel picks pages that nothing else uses.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }
            .map_err(TransportError::system("map the memory"))?;
        let start = NonNull::new(start.cast()).ok_or(TransportError::OutOfBounds)?;
        let span = Span { start, len };
        // SAFETY: the mapping lives until `Mapping` drops (M1), and the permit vouches for M3.
        let region = unsafe { Self::new(vec![span], Mapping(span)) };
        span.populate()?;
        Ok(region)
    }

    /// # Safety
    /// The region's users must keep M3.
    pub(crate) unsafe fn from_vec(mut bytes: Vec<u8>) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        // SAFETY: the vector owns the bytes until it drops (M1), and the caller vouches for M3.
        unsafe { Self::new(vec![Span { start, len: bytes.len() }], bytes) }
    }

    pub(crate) fn registered(self, registration: impl Any + Send + Sync) -> Self {
        Self { registration: DeferredDrop::new(self.queue, Box::new(registration)), ..self }
    }

    pub(super) fn on_device(self, device: &'static Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Says how other threads than the engine's copy to and from a region on a device.
    #[must_use]
    pub fn with_copy_options(self, copy_options: CopyOptions) -> Self {
        Self { copy_options, ..self }
    }

    pub(super) fn with_ipc_exports(self, ipc: Vec<IpcExport>) -> Self {
        Self { ipc, ..self }
    }

    /// The GPU that has the memory, or `None` for the host.
    pub fn device(&self) -> Option<&'static Device> {
        self.device
    }

    /// What a peer needs to map each span of a region on a device, or nothing.
    pub fn ipc_exports(&self) -> &[IpcExport] {
        &self.ipc
    }

    /// What [`registered`](Self::registered) was given, if that was a `T`.
    pub(crate) fn registration<T: Any>(&self) -> Option<&T> {
        self.registration.downcast_ref()
    }

    /// The region's spans, which [`Place::span`](super::Place::span) indexes.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("spans", &self.spans).finish_non_exhaustive()
    }
}

impl Span {
    /// Backs a new allocation with pages now, so that transfers take no page faults and a lack of
    /// memory is an error here rather than a SIGBUS later.
    pub(crate) fn populate(self) -> Result<(), TransportError> {
        // Huge pages are optional, so a failure is ignored.
        let _ = self.advise(Advice::LinuxHugepage);
        match self.advise(Advice::LinuxPopulateWrite) {
            // Linux before 5.14 lacks the call, and faults pages in on first use.
            Ok(()) | Err(rustix::io::Errno::INVAL) => Ok(()),
            Err(error) => Err(TransportError::system("back the memory with pages")(error)),
        }
    }

    /// Fills in this process's page tables for a part of memory that already has pages.
    pub(crate) fn prefault(self, offset: usize, most: usize) -> bool {
        let start = self.start.map_addr(|start| start.saturating_add(offset));
        Self { start, len: most.min(self.len - offset) }.advise(Advice::LinuxPopulateRead).is_ok()
    }

    fn advise(self, advice: Advice) -> rustix::io::Result<()> {
        let lead = self.start.addr().get() % rustix::param::page_size();
        let page = self.start.as_ptr().wrapping_sub(lead);
        // SAFETY: none of the advice given in this file changes a byte or unmaps a page, and the
        // kernel checks the range, so it is harmless even once the span is gone.
        unsafe { mm::madvise(page.cast(), self.len + lead, advice) }
    }
}

/// Fails if less than `len` is available. Linux grants more memory than it has, and kills a process
/// once the pages are touched.
pub(crate) fn check_available_memory(len: usize) -> Result<(), TransportError> {
    match machine::available_memory() {
        Some(available) if available < len as u64 => {
            Err(TransportError::system("find the memory")(format!(
                "only {available} bytes are available"
            )))
        }
        _ => Ok(()),
    }
}

struct Mapping(Span);

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our own mapping, and its region is being dropped (M1). The
        // call goes through libc, where UCX's registration cache sees it.
        unsafe { libc::munmap(self.0.start.as_ptr().cast(), self.0.len) };
    }
}
