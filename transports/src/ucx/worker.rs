//! The UCX worker: polling, sleeping, and handing arrivals to their links.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;
use std::{slice, task};

use foldhash::HashMap;
use kvferry_ucx_sys as sys;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use super::inbox::{Inbox, Label};
use super::library::Library;
use super::requests::{Operation, Requests};
use super::worker_handle::WorkerHandle;
use super::{Context, Envelope};
use crate::TransportError;
use crate::activity::would_block;
use crate::background::{self, DeferredDrop, Work};

/// The one active-message id that all frames use.
pub(super) const FRAME_ID: u32 = 0;
/// After UCX refuses to arm this many times in a row with no progress, we sleep instead of
/// spinning.
const ARM_ATTEMPTS: usize = 64;
/// Other peers may keep the worker busy for ever, so draining is bounded.
const DRAIN_POLLS: usize = 1024;

pub(crate) struct Worker {
    pub(super) context: Arc<Context>,
    pub(super) handle: sys::ucp_worker_h,
    pub(super) address: Envelope,
    pub(super) requests: Rc<Requests>,
    pub(super) handlers: Rc<HandlerState>,
    /// Whether several peers use it.
    pub(super) is_shared: bool,
    /// Whether a peer's puts may reach it by RDMA, so that they stop only with its queue pairs.
    pub(super) has_rdma: Cell<bool>,
    /// It is cleared for good once an endpoint takes a transport that cannot wake the worker.
    pub(crate) raises_events: Cell<bool>,
    /// Endpoints to close at the next `progress`: a link may end inside one of UCX's handlers.
    unwanted: RefCell<Vec<sys::ucp_ep_h>>,
    /// Endpoints that are unwanted, or that UCX is still closing.
    closing: watch::Sender<usize>,
    stopped: Cell<bool>,
    /// When the worker last had work. `None` means that it has had some since `last_active` was
    /// last called.
    last_active: Cell<Option<Instant>>,
    events: OnceCell<AsyncFd<RawFd>>,
    owner: DeferredDrop<WorkerHandle>,
}

/// The state that UCX's callbacks use. It is allocated separately, since the callbacks also run
/// while `Worker::drop` holds the one reference that may exist to the worker.
#[derive(Default)]
pub(super) struct HandlerState {
    pub(super) inboxes: RefCell<HashMap<u64, Weak<Inbox>>>,
    /// Endpoints that UCX has reported as failed. Their links close after `progress`, not inside
    /// it.
    failed: RefCell<Vec<(sys::ucp_ep_h, sys::ucs_status_t)>>,
}

struct Close(watch::Sender<usize>);

impl Operation for Close {
    fn complete(self, _: sys::ucs_status_t) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Worker {
    /// Creates a worker and destroys it again, on this thread.
    pub(crate) fn check(context: Arc<Context>) -> Result<(), TransportError> {
        WorkerHandle::create(context).map(drop)
    }

    pub(crate) async fn create(
        context: Arc<Context>,
        is_shared: bool,
    ) -> Result<Rc<Self>, TransportError> {
        let create = || {
            let handle = WorkerHandle::create(context)?;
            Ok::<_, TransportError>((
                handle.address()?,
                DeferredDrop::new(Work::Disconnect, handle),
            ))
        };
        let panicked = TransportError::Ucx { action: "create a worker", reason: "a panic".into() };
        let (address, owner) = background::run(Work::Connect, create).await.ok_or(panicked)??;
        let worker = Self {
            context: Arc::clone(&owner.context),
            handle: owner.handle,
            address,
            requests: Requests::new(owner.context.library, owner.context.request_size),
            handlers: Rc::default(),
            is_shared,
            has_rdma: Cell::new(false),
            raises_events: Cell::new(true),
            unwanted: RefCell::default(),
            closing: watch::Sender::new(0),
            stopped: Cell::new(false),
            last_active: Cell::new(None),
            events: OnceCell::new(),
            owner,
        };
        worker.listen()?;
        Ok(Rc::new(worker))
    }

    fn listen(&self) -> Result<(), TransportError> {
        let library = self.library();
        let handler = sys::ucp_am_handler_param_t {
            field_mask: u64::from(
                sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG,
            ),
            id: FRAME_ID,
            cb: Some(on_frame),
            arg: Rc::as_ptr(&self.handlers).cast_mut().cast(),
            ..Default::default()
        };
        let mut descriptor = -1;
        // SAFETY: the worker is live (U3). Handlers run only inside `progress`, so `arg` is too.
        unsafe {
            let status = library.api().ucp_worker_set_am_recv_handler(self.handle, &handler);
            library.check("take a message handler", status)?;
            let status = library.api().ucp_worker_get_efd(self.handle, &raw mut descriptor);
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

    pub(super) fn close_later(&self, endpoint: sys::ucp_ep_h) {
        self.unwanted.borrow_mut().push(endpoint);
        self.closing.send_modify(|count| *count += 1);
        self.note_activity();
    }

    /// Ends all polling, so that UCX reads and writes nothing more until it is destroyed.
    ///
    /// UCX's TCP transport keeps a closed endpoint's socket, and a half-written message with it.
    /// If it were polled after the peer had reset that socket, it would use the freed endpoint.
    pub(super) fn stop(&self) {
        self.stopped.set(true);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.get()
    }

    pub(crate) fn is_closing(&self) -> bool {
        *self.closing.borrow() > 0
    }

    pub(crate) fn closes_finished(&self) -> impl Future<Output = ()> + use<> {
        let closing = (!self.is_stopped()).then(|| self.closing.subscribe());
        async move {
            if let Some(mut closing) = closing {
                drop(closing.wait_for(|&count| count == 0).await);
            }
        }
    }

    /// A channel that closes once the worker is destroyed, if puts may land until then (S3).
    pub(crate) fn rdma_lifetime(&self) -> Option<watch::Receiver<()>> {
        self.has_rdma.get().then(|| self.owner.alive.subscribe())
    }

    fn close_unwanted(&self) {
        for endpoint in self.unwanted.take() {
            // SAFETY: the endpoint's wrapper is gone, and this is its one release (U3).
            let closed = unsafe {
                self.requests.post(Close(self.closing.clone()), |_, mut params| {
                    params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
                    params.flags = sys::UCP_EP_CLOSE_FLAG_FORCE;
                    self.library().api().ucp_ep_close_nbx(endpoint, &params)
                })
            };
            closed.into_iter().for_each(|(close, status)| close.complete(status));
        }
    }

    pub(super) fn note_activity(&self) {
        self.last_active.set(None);
    }

    /// When the worker last sent or received anything, as of `now`.
    pub(crate) fn last_active(&self, now: Instant) -> Instant {
        let last = self.last_active.get().unwrap_or(now);
        self.last_active.set(Some(last));
        last
    }

    pub(crate) fn progress(&self) -> bool {
        if self.is_stopped() {
            return false;
        }
        self.close_unwanted();
        // SAFETY: this thread has the engine's loop (U2), and no handler calls this.
        let events = unsafe {
            let events = self.library().api().ucp_worker_progress(self.handle);
            self.requests.free_completed();
            events
        };
        for (endpoint, status) in self.handlers.failed.take() {
            let inboxes: Vec<_> =
                self.handlers.inboxes.borrow().values().filter_map(Weak::upgrade).collect();
            if let Err(error) = self.library().check("reach the peer", status) {
                inboxes.iter().for_each(|inbox| inbox.endpoint_failed(endpoint, &error));
            }
        }
        if events > 0 {
            self.note_activity();
        }
        events > 0
    }

    /// Receives the frames that a peer sent before it disconnected. They are still valid.
    pub(crate) fn drain(&self) {
        (0..DRAIN_POLLS).find(|_| !self.progress());
    }

    /// Has the worker's next event wake `task`, and returns true if there is work already. The caller
    /// must bound its sleep, since not all work raises an event.
    pub(crate) fn arm(&self, task: &mut task::Context<'_>) -> bool {
        let Some(events) = self.events.get().filter(|_| !self.is_stopped()) else { return true };
        // Readiness is cleared before arming, so that an event right after arming is not lost.
        let _ = events.try_io(Interest::READABLE, |_| would_block());
        for _ in 0..ARM_ATTEMPTS {
            // SAFETY: this thread has the engine's loop (U2).
            if unsafe { self.library().api().ucp_worker_arm(self.handle) } == sys::UCS_OK {
                break;
            }
            if self.progress() || self.is_stopped() {
                return true;
            }
        }
        // The shared-memory transport refuses to arm while our sends wait for a stalled receiver.
        // The caller's timeout, which grows during the stall, then ends the sleep.
        events.poll_read_ready(task).is_ready()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The descriptor must leave the reactor before UCX closes it.
        self.events.take();
        self.close_unwanted();
        if !self.requests.is_empty() {
            self.drain();
        }
        if !self.requests.is_empty() {
            // Destroying the worker may call back, which only this thread may do (U2).
            self.owner.drop_now();
            // SAFETY: the worker has just been destroyed.
            unsafe { self.requests.cancel_all() };
        }
    }
}

pub(super) unsafe extern "C" fn on_endpoint_failure(
    state: *mut c_void,
    endpoint: sys::ucp_ep_h,
    status: sys::ucs_status_t,
) {
    // SAFETY: the argument is the state of the worker that is calling us (U2, U3).
    let state = unsafe { &*state.cast::<HandlerState>() };
    state.failed.borrow_mut().push((endpoint, status));
}

unsafe extern "C" fn on_frame(
    state: *mut c_void,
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
    // SAFETY: the argument is the state of the worker inside whose `progress` we run (U2, U3).
    let (state, param) = unsafe { (&*state.cast::<HandlerState>(), &*param) };
    if param.recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 {
        return sys::UCS_ERR_UNSUPPORTED;
    }
    let Some((label, header)) = Label::split(bytes(header, header_len)) else { return sys::UCS_OK };
    let inbox = state.inboxes.borrow().get(&label.token).and_then(Weak::upgrade);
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
