//! Memory that UCX knows, and the keys by which peers reach it.

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use kvferry_ucx_sys as sys;
use serde::{Deserialize, Serialize};

use super::context::PUTS_ON_DEVICES;
use super::packed_key::{self, Segment};
use super::{Context, Envelope, devices};
use crate::TransportError;
use crate::machine::{self, SharedMemory, Size};
use crate::memory::{Region, RegionPermit, Span, check_available_memory};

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
        // SAFETY: the memory is ours alone until `registration` drops (M1, M3). UCX's last resort is
        // the heap, whose bytes are not zeroed.
        unsafe {
            span.start.write_bytes(0, len);
            Ok(Region::new(vec![span], ())
                .registered(Registrations(vec![Arc::new((registration, export))])))
        }
    }

    /// Lets puts read and write a region. With RDMA this pins its pages, which takes a while.
    ///
    /// A region on a device stays unregistered unless UCX itself finds that it is device memory. If
    /// UCX mistook it for host memory, the first put would crash.
    pub fn register(self: &Arc<Self>, region: Region) -> Result<Region, TransportError> {
        let register = |span: &Span| {
            let (registration, _, export) = Registration::new(self, Some(span.start), span.len)?;
            Ok(Arc::new((registration, export)))
        };
        let register_all =
            || region.spans().iter().map(register).collect::<Result<Vec<_>, TransportError>>();
        let registrations = match region.device() {
            None => register_all()?,
            Some(_) if self.library.version < PUTS_ON_DEVICES => Vec::new(),
            // UCX would emulate the puts, and crash the target if the source died.
            Some(device) if !devices::rdma_ports().is_empty() && !device.has_gpudirect() => {
                Vec::new()
            }
            Some(device) => {
                let seen =
                    |all: &Vec<Arc<(Registration, _)>>| all.iter().all(|one| one.0.is_on_device());
                device.within(register_all)?.ok().filter(seen).unwrap_or_default()
            }
        };
        Ok(region.registered(Registrations(registrations)))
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

/// A region's registrations, one for each span.
struct Registrations(Vec<Arc<(Registration, Export)>>);

impl Region {
    /// A region of all the spans of `parts`, which peers reach as they would reach those.
    ///
    /// # Safety
    /// The other users of `parts` must respect the engine's leases (M3).
    pub unsafe fn joined(parts: Vec<Arc<Self>>, owner: impl std::any::Any + Send + Sync) -> Self {
        let spans = parts.iter().flat_map(|part| part.spans()).copied().collect();
        let registered = parts.iter().filter_map(|part| part.registration::<Registrations>());
        let registrations = Registrations(registered.flat_map(|all| all.0.clone()).collect());
        // SAFETY: the parts keep their spans alive (M1), and the caller vouches for M3.
        unsafe { Self::of_caller(spans, (owner, parts)) }.registered(registrations)
    }

    /// What a peer needs to reach each span, if UCX knows the region.
    pub fn exports(&self) -> Vec<Export> {
        let registrations = self.registration::<Registrations>().into_iter().flat_map(|all| &all.0);
        registrations.map(|one| one.1.clone()).collect()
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
        region.registration::<Registrations>()?.0.get(span).map(|one| &one.0)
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

    pub(super) fn is_on_device(&self) -> bool {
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
    machine::locked_memory_limit().filter(|_| !devices::rdma_ports().is_empty())
}
