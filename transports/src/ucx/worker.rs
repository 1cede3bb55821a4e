//! The UCX worker: polling, sleeping, and handing arrivals to their links.

use std::cell::{OnceCell, RefCell};
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::{ptr, slice};

use foldhash::HashMap;
use kvferry_ucx_sys as sys;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use super::doorway::{Inbox, Label};
use super::library::Library;
use super::put::callback;
use super::registration::{blame_memlock, check_lockable};
use super::{Context, Sealed, room, send};
use crate::TransportError;

/// The one active-message id that all frames use.
pub(super) const FRAME_ID: u32 = 0;
/// Refusals to arm, with no progress between, after which we sleep rather than spin.
const ARM_ATTEMPTS: usize = 64;
/// Other peers may keep the worker busy for ever, so draining is bounded.
const DRAIN_POLLS: usize = 1024;
/// Roughly what a worker locks for an RDMA device's queues.
const QUEUE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Closing {
    Now,
    /// UCX's TCP transport keeps a closed endpoint's socket, and a half-written message with it.
    /// If the peer then resets the socket, UCX frees the endpoint and goes on using it.
    OnceSent,
}

pub(crate) struct Worker {
    pub(super) context: Arc<Context>,
    pub(super) handle: sys::ucp_worker_h,
    pub(super) strided_datatype: OnceCell<sys::ucp_datatype_t>,
    pub(super) inboxes: RefCell<HashMap<u64, Weak<Inbox>>>,
    /// Endpoints that UCX has reported. Their links close after `progress`, not inside it.
    failed: RefCell<Vec<(sys::ucp_ep_h, sys::ucs_status_t)>>,
    /// Endpoints to close at the next `progress`: a link may end inside one of UCX's handlers.
    unwanted: RefCell<Vec<(sys::ucp_ep_h, Closing)>>,
    /// Endpoints over TCP that are closed only once their sockets have taken every send.
    lingering: RefCell<Vec<sys::ucp_ep_h>>,
    /// Endpoints that are unwanted, or that UCX is still closing.
    closing: watch::Sender<usize>,
    events: OnceCell<AsyncFd<RawFd>>,
}

impl Worker {
    pub(crate) fn new(context: Arc<Context>) -> Result<Rc<Self>, TransportError> {
        // If it cannot lock a receive queue, UCX 1.22 tries again for ever instead of failing.
        check_lockable(&context, QUEUE_BYTES)?;
        room::check_for_a_worker(&context)?;
        let library = context.library;
        let params = sys::ucp_worker_params_t {
            field_mask: u64::from(sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE),
            thread_mode: sys::UCS_THREAD_MODE_SINGLE,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live (U3), and `params` follows U1.
        let status =
            unsafe { library.api.ucp_worker_create(context.handle, &params, &raw mut handle) };
        library
            .check("create a worker", status)
            .map_err(|error| blame_memlock(error, QUEUE_BYTES))?;
        let (strided_datatype, inboxes, failed, unwanted, lingering, closing, events) =
            Default::default();
        let worker = Rc::new(Self {
            context,
            handle,
            strided_datatype,
            inboxes,
            failed,
            unwanted,
            lingering,
            closing,
            events,
        });
        worker.listen()?;
        let datatype = send::create_strided_datatype(library)?;
        worker.strided_datatype.get_or_init(|| datatype);
        Ok(worker)
    }

    fn listen(self: &Rc<Self>) -> Result<(), TransportError> {
        let library = self.library();
        let handler = sys::ucp_am_handler_param_t {
            field_mask: u64::from(
                sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG,
            ),
            id: FRAME_ID,
            cb: Some(on_frame),
            arg: Rc::as_ptr(self).cast_mut().cast(),
            ..Default::default()
        };
        let mut descriptor = -1;
        // SAFETY: the worker is live (U3). Handlers run only inside calls on it, so `arg` is too.
        unsafe {
            let status = library.api.ucp_worker_set_am_recv_handler(self.handle, &handler);
            library.check("take a message handler", status)?;
            let status = library.api.ucp_worker_get_efd(self.handle, &raw mut descriptor);
            library.check("give its event descriptor", status)?;
        }
        // SAFETY: the descriptor is open until the worker is destroyed, which `drop` does last (U3).
        let events = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
            .map_err(TransportError::system("watch UCX's events"))?;
        self.events.get_or_init(|| events);
        Ok(())
    }

    pub(super) fn library(&self) -> &'static Library {
        self.context.library
    }

    pub(super) fn address(&self) -> Result<Sealed, TransportError> {
        let library = self.library();
        let (mut address, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the worker is live, and the address is copied before its one release (U3).
        unsafe {
            let status =
                library.api.ucp_worker_get_address(self.handle, &raw mut address, &raw mut len);
            library.check("give its address", status)?;
            let sealed = Sealed::new(slice::from_raw_parts(address.cast(), len));
            library.api.ucp_worker_release_address(self.handle, address);
            Ok(sealed)
        }
    }

    pub(super) fn close_later(&self, endpoint: sys::ucp_ep_h, when: Closing) {
        self.unwanted.borrow_mut().push((endpoint, when));
        self.closing.send_modify(|count| *count += 1);
    }

    pub(crate) fn closes_finished(&self) -> impl Future<Output = ()> + use<> {
        let mut closing = self.closing.subscribe();
        async move { drop(closing.wait_for(|&count| count == 0).await) }
    }

    pub(crate) fn is_closing(&self) -> bool {
        *self.closing.borrow() > 0 || !self.lingering.borrow().is_empty()
    }

    fn close_unwanted(&self) {
        for (endpoint, when) in self.unwanted.take() {
            if when == Closing::OnceSent && self.linger(endpoint) {
                self.closing.send_modify(|count| *count -= 1);
                continue;
            }
            let mut params = callback(on_closed, ptr::from_ref(self).cast_mut().cast());
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
            params.flags = sys::UCP_EP_CLOSE_FLAG_FORCE;
            // SAFETY: the wrapper is gone (U3). `on_closed` runs only inside calls on this worker.
            let request = unsafe { self.library().api.ucp_ep_close_nbx(endpoint, &params) };
            if send::status_of(request) != sys::UCS_INPROGRESS {
                self.closing.send_modify(|count| *count -= 1);
            }
        }
    }

    /// Returns whether sends are left, and so `on_all_sent` will be called.
    fn linger(&self, endpoint: sys::ucp_ep_h) -> bool {
        let argument = Box::into_raw(Box::new((ptr::from_ref(self), endpoint)));
        let params = callback(on_all_sent, argument.cast());
        // SAFETY: the endpoint is not closed yet (U3), and `argument` is freed once, here or by
        // the callback, which runs only inside later calls on this worker.
        unsafe {
            let request = self.library().api.ucp_ep_flush_nbx(endpoint, &params);
            if send::status_of(request) != sys::UCS_INPROGRESS {
                drop(Box::from_raw(argument));
                return false;
            }
        }
        self.lingering.borrow_mut().push(endpoint);
        true
    }

    fn stop_lingering(&self, picked: impl FnMut(&mut sys::ucp_ep_h) -> bool) {
        let mut lingering = self.lingering.borrow_mut();
        lingering
            .extract_if(.., picked)
            .for_each(|endpoint| self.close_later(endpoint, Closing::Now));
    }

    pub(crate) fn progress(&self) -> bool {
        self.close_unwanted();
        // SAFETY: we are the engine thread (U2), and no handler calls this.
        let events = unsafe { self.library().api.ucp_worker_progress(self.handle) };
        for (endpoint, status) in self.failed.take() {
            let inboxes =
                self.inboxes.borrow().values().filter_map(Weak::upgrade).collect::<Vec<_>>();
            if let Err(error) = self.library().check("reach the peer", status) {
                inboxes.iter().for_each(|inbox| inbox.endpoint_failed(endpoint, &error));
            }
        }
        events > 0
    }

    /// Takes in what a peer sent before it left, which still counts.
    pub(crate) fn drain(&self) {
        (0..DRAIN_POLLS).find(|_| !self.progress());
    }

    /// Returns once `progress` has been called or may have something to do. The caller must bound
    /// the wait, since not every such thing raises an event.
    pub(crate) async fn wait_for_event(&self) {
        let Some(events) = self.events.get() else { return };
        // Readiness is cleared before arming, so that an event right after arming is not lost.
        let _ = events
            .try_io(Interest::READABLE, |_| Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
        for _ in 0..ARM_ATTEMPTS {
            // SAFETY: we are the engine thread (U2).
            if unsafe { self.library().api.ucp_worker_arm(self.handle) } == sys::UCS_OK {
                break;
            }
            if self.progress() {
                return;
            }
        }
        // Shared memory refuses for as long as a stalled receiver has our sends backed up. The
        // caller's bound, which grows with the stall, then ends the wait.
        let _ = events.readable().await;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The descriptor must leave the reactor before UCX closes it.
        self.events.take();
        self.unwanted.get_mut().iter_mut().for_each(|(_, when)| *when = Closing::Now);
        self.stop_lingering(|_| true);
        self.close_unwanted();
        let api = &self.library().api;
        // SAFETY: endpoints hold an `Rc` of this, so they are closed (U3). Progress lets UCX
        // finish those closes and cancel their sends, which use the datatype until then.
        unsafe {
            while api.ucp_worker_progress(self.handle) > 0 {}
            api.ucp_worker_destroy(self.handle);
            if let Some(&datatype) = self.strided_datatype.get() {
                api.ucp_dt_destroy(datatype);
            }
        }
    }
}

unsafe extern "C" fn on_all_sent(
    request: *mut c_void,
    _: sys::ucs_status_t,
    argument: *mut c_void,
) {
    // SAFETY: UCX calls this once with `linger`'s argument, inside a call on that worker (U2, U3).
    unsafe {
        let (worker, endpoint) = *Box::from_raw(argument.cast::<(*const Worker, sys::ucp_ep_h)>());
        (*worker).library().api.ucp_request_free(request);
        (*worker).stop_lingering(|lingering| *lingering == endpoint);
    }
}

unsafe extern "C" fn on_closed(request: *mut c_void, _: sys::ucs_status_t, worker: *mut c_void) {
    // SAFETY: the argument is the worker, inside whose `progress` we run, and UCX is done with the
    // request (U2, U3).
    unsafe {
        let worker = &*worker.cast::<Worker>();
        worker.library().api.ucp_request_free(request);
        worker.closing.send_modify(|count| *count -= 1);
    }
}

pub(super) unsafe extern "C" fn on_endpoint_failure(
    worker: *mut c_void,
    endpoint: sys::ucp_ep_h,
    status: sys::ucs_status_t,
) {
    // SAFETY: the argument is the worker, inside whose `progress` we run (U2, U3).
    let worker = unsafe { &*worker.cast::<Worker>() };
    worker.failed.borrow_mut().push((endpoint, status));
}

unsafe extern "C" fn on_frame(
    worker: *mut c_void,
    header: *const c_void,
    header_len: usize,
    body: *mut c_void,
    body_len: usize,
    param: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    let bytes = |at: *const c_void, len| match len {
        0 => &[][..],
        // SAFETY: UCX keeps an eager message's header and body valid during this call.
        _ => unsafe { slice::from_raw_parts(at.cast::<u8>(), len) },
    };
    // SAFETY: the argument is the worker, inside whose `progress` we run (U2, U3).
    let (worker, param) = unsafe { (&*worker.cast::<Worker>(), &*param) };
    if param.recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 {
        return sys::UCS_ERR_UNSUPPORTED;
    }
    let Some((label, header)) = Label::split(bytes(header, header_len)) else { return sys::UCS_OK };
    let inbox = worker.inboxes.borrow().get(&label.token).and_then(Weak::upgrade);
    if let Some(inbox) = inbox {
        if param.recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0 {
            inbox.counterpart.set(param.reply_ep);
        }
        // Unwinding into C would abort the host.
        let arrive = || inbox.arrive(label.sequence, header, bytes(body, body_len));
        if catch_unwind(AssertUnwindSafe(arrive)).is_err() {
            inbox.fail(TransportError::Malformed("a frame that could not be handled"));
        }
    }
    sys::UCS_OK
}
