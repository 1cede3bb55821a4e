//! A UCX worker's handle. Creating and destroying it are slow, so any thread may do them.

use std::sync::{Arc, Mutex, PoisonError};
use std::{ptr, slice};

use kvferry_ucx_sys as sys;
use tokio::sync::watch;

use super::registration::{check_lockable, explain_memlock_limit};
use super::{Context, Envelope, resource_check};
use crate::TransportError;

/// Roughly what a worker locks for an RDMA device's queues.
const QUEUE_BYTES: usize = 16 << 20;

/// Engines of one process create workers one at a time, so that two never count on the same free
/// descriptors.
static CREATING: Mutex<()> = Mutex::new(());

pub(super) struct WorkerHandle {
    pub(super) context: Arc<Context>,
    pub(super) handle: sys::ucp_worker_h,
    /// Its receivers see the channel close once the worker is destroyed.
    pub(super) alive: watch::Sender<()>,
}

// SAFETY: the worker is created in serialized mode, and one thread at a time owns this (U2).
unsafe impl Send for WorkerHandle {}

impl WorkerHandle {
    pub(super) fn create(context: Arc<Context>) -> Result<Self, TransportError> {
        let _guard = CREATING.lock().unwrap_or_else(PoisonError::into_inner);
        // If it cannot lock a receive queue, UCX 1.22 tries again for ever instead of failing.
        check_lockable(&context, QUEUE_BYTES)?;
        resource_check::check_for_a_worker(context.inventory(), context.settings.ports.as_ref())?;
        let params = sys::ucp_worker_params_t {
            field_mask: u64::from(sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let (library, mut handle) = (context.library, ptr::null_mut());
        // SAFETY: the context is live (U3), and `params` follows U1.
        let status =
            unsafe { library.api().ucp_worker_create(context.handle, &params, &raw mut handle) };
        library
            .check("create a worker", status)
            .map_err(|error| explain_memlock_limit(error, QUEUE_BYTES))?;
        Ok(Self { context, handle, alive: watch::Sender::new(()) })
    }

    pub(super) fn address(&self) -> Result<Envelope, TransportError> {
        let (library, mut address, mut len) = (self.context.library, ptr::null_mut(), 0);
        // SAFETY: the worker is live, and the address is copied before its one release (U3).
        unsafe {
            let status =
                library.api().ucp_worker_get_address(self.handle, &raw mut address, &raw mut len);
            library.check("give its address", status)?;
            let envelope = Envelope::new(slice::from_raw_parts(address.cast(), len));
            library.api().ucp_worker_release_address(self.handle, address);
            Ok(envelope)
        }
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is released once (U3). `Worker` lets another thread get here only
        // with no request open, so no callback runs outside the engine's loop (U2).
        unsafe { self.context.library.api().ucp_worker_destroy(self.handle) };
    }
}
