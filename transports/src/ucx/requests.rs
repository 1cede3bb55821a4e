//! Operations that UCX has yet to complete, each with everything that UCX may read (U4).

use std::cell::RefCell;
use std::ffi::c_void;
use std::rc::Rc;

use foldhash::HashMap;
use kvferry_ucx_sys as sys;

use super::library::Library;

/// A send, put, flush or close.
pub(super) trait Operation: 'static {
    /// UCX is done with it.
    fn complete(self, status: sys::ucs_status_t);

    /// Whether UCX may complete it a second time if it fails.
    ///
    /// UCX's TCP transport does that to a half-written send, and aborts if the count of completions
    /// in its request is then zero. So such a request lives in our memory, which is filled with a
    /// large count after the first completion. The second completion then only decrements that
    /// count.
    fn may_fail_twice(&self) -> bool {
        false
    }
}

/// Memory for UCX's own record of an operation, aligned as `malloc` would.
type RequestMemory = Vec<u128>;
/// A fill pattern that reads as a large positive number at any integer width.
const LARGE_COUNTS: u128 = u128::from_ne_bytes([0x7f; 16]);

/// Completes and frees an [`Entry`] whose type is known only to this function.
type Finish = unsafe fn(*mut c_void, sys::ucs_status_t);

/// One worker's operations.
pub(super) struct Requests {
    library: &'static Library,
    request_size: usize,
    open: RefCell<HashMap<*mut c_void, Finish>>,
    /// Completed requests of ours, which UCX may touch until the call that completed them returns.
    completed: RefCell<Vec<RequestMemory>>,
}

struct Entry<T> {
    operation: T,
    requests: Rc<Requests>,
    /// `None` if UCX allocates the request.
    memory: Option<RequestMemory>,
}

impl Requests {
    pub(super) fn new(library: &'static Library, request_size: usize) -> Rc<Self> {
        let (open, completed) = Default::default();
        Rc::new(Self { library, request_size, open, completed })
    }

    /// # Safety
    /// No call into this worker may be under way.
    pub(super) unsafe fn free_completed(&self) {
        self.completed.borrow_mut().clear();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }

    /// Has `start` begin the operation, which stays at its address until it is complete. One that
    /// UCX finishes at once comes back with its status, and is not completed.
    ///
    /// # Safety
    /// `start` must pass the parameters to one `_nbx` call on this worker, and return its result.
    pub(super) unsafe fn post<T: Operation>(
        self: &Rc<Self>,
        operation: T,
        start: impl FnOnce(*const T, sys::ucp_request_param_t) -> sys::ucs_status_ptr_t,
    ) -> Option<(T, sys::ucs_status_t)> {
        let mut params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA,
            ..Default::default()
        };
        let memory = operation.may_fail_twice().then(|| {
            let mut memory = vec![0; self.request_size.div_ceil(size_of::<u128>())];
            // UCX takes the address at which its part of the request ends.
            params.request = memory.as_mut_ptr().wrapping_byte_add(self.request_size).cast();
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_REQUEST;
            memory
        });
        let entry = Box::into_raw(Box::new(Entry { operation, requests: Rc::clone(self), memory }));
        self.open.borrow_mut().insert(entry.cast(), finish::<T>);
        params.user_data = entry.cast();
        params.cb.send = Some(on_completed::<T>);
        // SAFETY: the entry is freed here only if UCX has no request for it, and so will not call
        // back (U4).
        unsafe {
            let status = status_of(start(&raw const (*entry).operation, params));
            (status != sys::UCS_INPROGRESS).then(|| (take::<T>(entry.cast()), status))
        }
    }

    /// Completes what UCX never did, as cancelled.
    ///
    /// # Safety
    /// The worker must have been destroyed.
    pub(super) unsafe fn cancel_all(&self) {
        for (entry, finish) in self.open.take() {
            // SAFETY: the entry was still listed, and UCX can no longer reach it (U4).
            unsafe { finish(entry, sys::UCS_ERR_CANCELED) };
        }
    }
}

/// Reads a `ucs_status_ptr_t`: null, an error code, or a request in progress.
fn status_of(request: sys::ucs_status_ptr_t) -> sys::ucs_status_t {
    match sys::ucs_status_t::try_from(request.addr().cast_signed()) {
        Ok(status @ sys::UCS_ERR_LAST..=sys::UCS_OK) => status,
        _ => sys::UCS_INPROGRESS,
    }
}

/// # Safety
/// `entry` must be an `Entry<T>` from `post`, which nothing else will use again.
unsafe fn take<T>(entry: *mut c_void) -> T {
    // SAFETY: the caller hands the entry over (U4).
    let Entry { operation, requests, .. } = *unsafe { Box::from_raw(entry.cast::<Entry<T>>()) };
    requests.open.borrow_mut().remove(&entry);
    operation
}

/// # Safety
/// As for [`take`].
unsafe fn finish<T: Operation>(entry: *mut c_void, status: sys::ucs_status_t) {
    // SAFETY: the caller hands the entry over (U4).
    unsafe { take::<T>(entry) }.complete(status);
}

unsafe extern "C" fn on_completed<T: Operation>(
    request: *mut c_void,
    status: sys::ucs_status_t,
    entry: *mut c_void,
) {
    // SAFETY: UCX calls this once, in the engine's loop (U2), when it is done with the entry (U4)
    // and with the request (U3).
    unsafe {
        let Entry { requests, memory, .. } = &mut *entry.cast::<Entry<T>>();
        match memory.take() {
            None => requests.library.api().ucp_request_free(request),
            Some(mut memory) => {
                if status != sys::UCS_OK {
                    memory.fill(LARGE_COUNTS);
                }
                requests.completed.borrow_mut().push(memory);
            }
        }
        finish::<T>(entry, status);
    }
}
