//! Memory that UCX knows, and the keys by which peers reach it.

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use kvferry_ucx_sys as sys;
use serde::{Deserialize, Serialize};

use super::context::PUTS_ON_DEVICES;
use super::packed_key::{self, Segment};
use super::{Context, Envelope};
use crate::TransportError;
use crate::cuda::Device;
use crate::machine::{self, SharedMemory, Size};
use crate::memory::{Region, RegionPermit, Span, check_available_memory};
use crate::topology;

/// The size of the buffer that puts are read back into.
pub(super) const READ_BACK_BYTES: usize = 256 << 10;

/// What a peer needs to map one span of a region, or to put into it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) key: Envelope,
}

impl Export {
    /// The shared memory that holds the span, and the key without that entry.
    pub(super) fn segment(&self) -> Option<(Segment, Vec<u8>)> {
        packed_key::split(self.key.open().ok()?, self.address)
    }
}

impl Context {
    /// Allocates `len` zeroed bytes, in shared memory where UCX has any.
    pub fn allocate(
        self: &Arc<Self>,
        len: usize,
        _: RegionPermit,
    ) -> Result<Region, TransportError> {
        check_available_memory(len)?;
        let (registration, span, export) = Registration::new(self, None, len)?;
        span.populate()?;
        if self.inventory().has_shared_memory() && !export.is_shared_memory() {
            warn_of_private_pool(len);
        }
        let spans = vec![Arc::new((registration, export))];
        let registrations = Registrations { spans, read_back: self.read_back_buffer(None)? };
        // SAFETY: the memory is ours alone until `registration` drops (M1, M3). UCX's last resort is
        // the heap, whose bytes are not zeroed.
        unsafe {
            span.start.write_bytes(0, len);
            Ok(Region::new(vec![span], ()).registered(registrations))
        }
    }

    /// Lets puts read and write a region. With RDMA this pins its pages, which takes a while.
    ///
    /// A region on a device stays unregistered unless the result shows that an adapter reaches it.
    /// Otherwise UCX would emulate puts, or take the memory for the host's, and either can crash.
    pub fn register(self: &Arc<Self>, region: Region) -> Result<Region, TransportError> {
        let register = || {
            let spans = self.register_spans(&region)?;
            Ok::<_, TransportError>(Registrations {
                spans,
                read_back: self.read_back_buffer(region.device())?,
            })
        };
        let registrations = match region.device() {
            None => register()?,
            Some(_) if self.library.version < PUTS_ON_DEVICES || !self.has_rdma() => {
                return Ok(region);
            }
            Some(device) => device.within(register)?.unwrap_or_default(),
        };
        Ok(region.registered(registrations))
    }

    /// Whether RDMA could put into this device's memory. It tries with a small allocation.
    pub fn can_put_on(self: &Arc<Self>, device: &'static Device) -> bool {
        self.library.version >= PUTS_ON_DEVICES
            && device.within(|| matches!(self.read_back_buffer(Some(device)), Ok(Some(_))))
                == Ok(true)
    }

    fn register_spans(
        self: &Arc<Self>,
        region: &Region,
    ) -> Result<Vec<Registered>, TransportError> {
        let register = |span: &Span| {
            let (registration, _, export) = Registration::new(self, Some(span.start), span.len)?;
            let is_reached = region.device().is_none()
                || (registration.is_on_device() && self.rdma_reaches(&export));
            is_reached.then(|| Arc::new((registration, export))).ok_or(TransportError::OutOfReach)
        };
        region.spans().iter().map(register).collect()
    }

    /// UCX reports success if any of its transports took the memory, so only the key tells.
    fn rdma_reaches(&self, export: &Export) -> bool {
        let domains = export.key.open().ok().and_then(packed_key::domains);
        domains.unwrap_or(0) & self.inventory().rdma_domains != 0
    }

    /// It is in the same kind of memory as the region that it serves, so that UCX picks the same
    /// adapters for both. `None` without RDMA.
    fn read_back_buffer(
        self: &Arc<Self>,
        device: Option<&'static Device>,
    ) -> Result<Option<Arc<Region>>, TransportError> {
        if !self.has_rdma() {
            return Ok(None);
        }
        // SAFETY: adapters write the buffer, and nothing reads it (M3).
        let permit = unsafe { RegionPermit::new() };
        let buffer = match device {
            Some(device) => device.allocate(READ_BACK_BYTES, permit)?,
            None => Region::private(READ_BACK_BYTES, permit)?,
        };
        let spans = self.register_spans(&buffer)?;
        let is_reached = spans.iter().all(|span| self.rdma_reaches(&span.1));
        Ok(is_reached
            .then(|| Arc::new(buffer.registered(Registrations { spans, read_back: None }))))
    }
}

/// UCX silently falls back to private memory when shared memory is full.
fn warn_of_private_pool(len: usize) {
    let reason = SharedMemory::shortage().or_else(|| SharedMemory::too_little_for(len as u64));
    let pool = Size(len as u64);
    tracing::warn!(
        reason = reason.map(tracing::field::display),
        "a pool of {pool} is not in shared memory, so peers on this host take a slower lane"
    );
}

type Registered = Arc<(Registration, Export)>;

/// A region's registrations.
#[derive(Default)]
struct Registrations {
    /// One for each span.
    spans: Vec<Registered>,
    read_back: Option<Arc<Region>>,
}

impl Region {
    /// A region of all the spans of `parts`, which peers reach as they would reach those.
    ///
    /// # Safety
    /// The other users of `parts` must respect the engine's leases (M3).
    pub unsafe fn joined(parts: Vec<Arc<Self>>, owner: impl std::any::Any + Send + Sync) -> Self {
        let spans = parts.iter().flat_map(|part| part.spans()).copied().collect();
        let registered = parts.iter().filter_map(|part| part.registration::<Registrations>());
        let read_back = registered.clone().find_map(|all| all.read_back.clone());
        let registrations = Registrations {
            spans: registered.flat_map(|all| all.spans.clone()).collect(),
            read_back,
        };
        // SAFETY: the parts keep their spans alive (M1), and the caller vouches for M3.
        unsafe { Self::of_caller(spans, (owner, parts)) }.registered(registrations)
    }

    /// What a peer needs to reach each span, if UCX knows the region.
    pub fn exports(&self) -> Vec<Export> {
        let registrations =
            self.registration::<Registrations>().into_iter().flat_map(|all| &all.spans);
        registrations.map(|one| one.1.clone()).collect()
    }

    /// Whether an RDMA adapter can read and write the region.
    pub fn is_known_to_rdma(&self) -> bool {
        self.read_back_buffer().is_some()
    }

    /// Where to read back the puts that came out of this region.
    pub(super) fn read_back_buffer(&self) -> Option<&Arc<Self>> {
        self.registration::<Registrations>()?.read_back.as_ref()
    }
}

/// One span's handle. If UCX allocated the span, this also owns it.
pub(super) struct Registration {
    context: Arc<Context>,
    pub(super) handle: sys::ucp_mem_h,
}

// SAFETY: the handle is made and released under the context's lock, and only read between (U2).
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

impl Registration {
    /// The registration of one of a region's spans, if UCX knows the region.
    pub(super) fn of(region: &Region, span: usize) -> Option<&Self> {
        region.registration::<Registrations>()?.spans.get(span).map(|one| &one.0)
    }

    /// Registers `len` bytes at `start`, or has UCX allocate them.
    pub(super) fn new(
        context: &Arc<Context>,
        start: Option<NonNull<u8>>,
        len: usize,
    ) -> Result<(Self, Span, Export), TransportError> {
        let params = sys::ucp_mem_map_params_t {
            field_mask: u64::from(
                sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                    | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                    | sys::UCP_MEM_MAP_PARAM_FIELD_FLAGS,
            ),
            address: start.map_or(ptr::null_mut(), |start| start.as_ptr().cast()),
            length: len,
            flags: if start.is_some() { 0 } else { sys::UCP_MEM_MAP_ALLOCATE },
            ..Default::default()
        };
        let (library, mut handle) = (context.library, ptr::null_mut());
        // SAFETY: the context is live (U3), `params` follows U1, and a given span is valid (M1).
        let status = unsafe { library.api().ucp_mem_map(context.handle, &params, &raw mut handle) };
        library
            .check("register the memory", status)
            .map_err(|error| explain_memlock_limit(error, len))?;
        let registration = Self { context: Arc::clone(context), handle };
        let span = Span { start: start.map_or_else(|| registration.address(), Ok)?, len };
        let (address, key) = (span.start.addr().get() as u64, registration.key()?);
        Ok((registration, span, Export { address, len: len as u64, key }))
    }

    fn is_on_device(&self) -> bool {
        let found = self.query(sys::UCP_MEM_ATTR_FIELD_MEM_TYPE);
        found.is_ok_and(|found| found.mem_type == sys::UCS_MEMORY_TYPE_CUDA)
    }

    fn address(&self) -> Result<NonNull<u8>, TransportError> {
        let address = self.query(sys::UCP_MEM_ATTR_FIELD_ADDRESS)?.address;
        NonNull::new(address.cast()).ok_or(TransportError::OutOfBounds)
    }

    fn query(&self, field: sys::ucp_mem_attr_field) -> Result<sys::ucp_mem_attr_t, TransportError> {
        let mut attributes = sys::ucp_mem_attr_t { field_mask: field.into(), ..Default::default() };
        let library = self.context.library;
        // SAFETY: the handle is live (U3), and `attributes` follows U1.
        let status = unsafe { library.api().ucp_mem_query(self.handle, &raw mut attributes) };
        library.check("describe its memory", status).map(|()| attributes)
    }

    fn key(&self) -> Result<Envelope, TransportError> {
        let Context { library, handle: context, .. } = *self.context;
        let (mut key, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the handles are live, and the buffer is copied before its one release (U3).
        unsafe {
            let status =
                library.api().ucp_rkey_pack(context, self.handle, &raw mut key, &raw mut len);
            library.check("pack a memory key", status)?;
            let envelope = Envelope::new(slice::from_raw_parts(key.cast(), len));
            library.api().ucp_rkey_buffer_release(key);
            Ok(envelope)
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the region that used the memory is being dropped (M1, U3).
        unsafe { self.context.library.api().ucp_mem_unmap(self.context.handle, self.handle) };
    }
}

/// RDMA pins what it registers, and UCX reports the limit on that as a mere I/O error.
pub(super) fn explain_memlock_limit(error: TransportError, needed: usize) -> TransportError {
    match rdma_memlock_limit() {
        Some(limit) => TransportError::LockedMemory { error: error.into(), limit, needed },
        None => error,
    }
}

/// If RDMA is subject to a memory lock limit, checks that `len` more bytes can be locked. Only a
/// trial registration takes account of what is locked already, of privileges, and of which devices
/// UCX uses.
pub(super) fn check_lockable(context: &Arc<Context>, len: usize) -> Result<(), TransportError> {
    rdma_memlock_limit().map_or(Ok(()), |_| Registration::new(context, None, len).map(drop))
}

fn rdma_memlock_limit() -> Option<u64> {
    machine::locked_memory_limit().filter(|_| !topology::rdma_ports().is_empty())
}
