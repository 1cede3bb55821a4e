//! Memory that UCX knows, and the keys by which peers reach it.

use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::slice;
use std::sync::Arc;

use kvferry_ucx_sys as sys;
use serde::{Deserialize, Serialize};

use super::endpoint::Endpoint;
use super::packed_key::{self, Segment};
use super::{Context, Envelope, Worker, devices};
use crate::TransportError;
use crate::machine;
use crate::memory::{Region, Span};

/// What a peer needs to map one span of a region, or to put into it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub(super) address: u64,
    pub(super) len: u64,
    key: Envelope,
}

impl Export {
    /// The shared memory that holds the span, and the key without that entry.
    pub(super) fn segment(&self) -> Option<(Segment, Vec<u8>)> {
        packed_key::split(self.key.open().ok()?, self.address)
    }
}

/// One span's handle. If UCX allocated the span, this also owns it.
pub(crate) struct Registration {
    context: Arc<Context>,
    pub(super) handle: sys::ucp_mem_h,
}

// SAFETY: the handle is made and released under the context's lock, and only read between (U2).
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

impl Registration {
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
        library.check("register the memory", status).map_err(|error| blame_memlock(error, len))?;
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
            let sealed = Envelope::new(slice::from_raw_parts(key.cast(), len));
            library.api().ucp_rkey_buffer_release(key);
            Ok(sealed)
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
pub(super) fn blame_memlock(error: TransportError, needed: usize) -> TransportError {
    match rdma_memlock_limit() {
        Some(limit) => TransportError::LockedMemory { error: error.into(), limit, needed },
        None => error,
    }
}

/// Tries whether `len` more bytes can be locked, where that is in doubt. Only a trial takes account
/// of what is locked already, of privileges, and of which devices UCX uses.
pub(super) fn check_lockable(context: &Arc<Context>, len: usize) -> Result<(), TransportError> {
    rdma_memlock_limit().map_or(Ok(()), |_| Registration::new(context, None, len).map(drop))
}

fn rdma_memlock_limit() -> Option<u64> {
    machine::locked_memory_limit().filter(|_| !devices::rdma_ports().is_empty())
}

/// A peer's key, unpacked.
///
/// A forced close cancels puts that still use the key, so it may outlive its endpoint. UCX's
/// manual prefers the other order, but releasing a key touches only the worker.
pub(super) struct RemoteKey {
    worker: Rc<Worker>,
    pub(super) handle: sys::ucp_rkey_h,
    /// Our own mapping of the segment that UCX has attached for the key, if it has.
    _mapped: Option<Arc<Region>>,
}

impl RemoteKey {
    /// UCX crashes if it cannot attach a segment that a key names. So it is shown only a System V
    /// segment that is `mapped` here already, which stays attachable whatever the peer does.
    pub(super) fn unpack(
        endpoint: &Endpoint,
        export: &Export,
        mapped: Option<Arc<Region>>,
    ) -> Result<Self, TransportError> {
        let segment = export.segment();
        let key = match &segment {
            Some((Segment::SystemV(_), _)) if mapped.is_some() => export.key.open()?,
            Some((_, others)) => others,
            None => export.key.open()?,
        };
        let (library, mut handle) = (endpoint.worker.library(), ptr::null_mut());
        // SAFETY: the endpoint is live (U3), and the key was sealed (U5).
        let status = unsafe {
            library.api().ucp_ep_rkey_unpack(endpoint.handle, key.as_ptr().cast(), &raw mut handle)
        };
        library.check("unpack the peer's memory key", status)?;
        Ok(Self { worker: Rc::clone(&endpoint.worker), handle, _mapped: mapped })
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: every put that used the key held it, and so is over (U3, U4).
        unsafe { self.worker.library().api().ucp_rkey_destroy(self.handle) };
    }
}
