//! The key with which an endpoint reaches a peer's memory.

use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_ucx_sys as sys;

use super::endpoint::Endpoint;
use super::packed_key::Segment;
use super::{Export, Worker};
use crate::TransportError;
use crate::memory::Region;

/// One span of a peer's memory.
pub(super) struct RemoteSpan {
    pub(super) address: u64,
    pub(super) len: usize,
    /// Emulated puts need no key.
    pub(super) key: Option<RemoteKey>,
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
    /// UCX crashes if it cannot attach a segment that a key names. So the segment is removed from
    /// the key, unless it is a System V segment that is already `mapped` here, which stays
    /// attachable whatever the peer does.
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
        // SAFETY: the endpoint is live (U3), and the key's checksum matched (U5).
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
