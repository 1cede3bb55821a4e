//! One-sided writes into a peer's pool, and the flush that shows that they have landed.

use std::cell::Cell;
use std::ffi::c_void;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_ucx_sys as sys;
use tokio::sync::oneshot;

use super::Export;
use super::endpoint::Endpoint;
use super::library::Library;
use super::registration::RemoteKey;
use super::send::status_of;
use crate::TransportError;
use crate::memory::{Region, Strided};

/// Puts stop being posted while this many bytes, or this many puts, are still being read.
const WINDOW: (usize, usize) = (4 << 20, 512);

/// A peer's pool, as puts reach it.
pub struct RemoteRegion {
    spans: Rc<[RemoteSpan]>,
    path: PutPath,
}

/// How puts get to a region.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum PutPath {
    Rdma,
    SharedMemory,
    /// UCX's own CUDA IPC.
    BetweenDevices,
    Imitated,
}

struct RemoteSpan {
    address: u64,
    len: usize,
    key: RemoteKey,
}

impl RemoteRegion {
    pub(super) fn attach(
        endpoint: &Endpoint,
        exports: &[Export],
        path: PutPath,
    ) -> Result<Self, TransportError> {
        let span = |export: &Export| {
            export.address.checked_add(export.len).ok_or(TransportError::OutOfBounds)?;
            let key = RemoteKey::unpack(endpoint, export)?;
            Ok::<_, TransportError>(RemoteSpan {
                address: export.address,
                len: export.len as usize,
                key,
            })
        };
        Ok(Self { spans: exports.iter().map(span).collect::<Result<_, _>>()?, path })
    }

    /// Whether UCX can write it without the peer's help.
    pub(crate) fn is_direct(&self) -> bool {
        self.path != PutPath::Imitated
    }

    /// Whether puts can get here from that kind of memory.
    pub fn takes_puts_from(&self, region: &Region) -> bool {
        let known_to_ucx = region.registration(0).is_some();
        match (self.path, region.device()) {
            (PutPath::Rdma | PutPath::BetweenDevices, Some(_)) => known_to_ucx,
            (PutPath::BetweenDevices, None) | (_, Some(_)) => false,
            (_, None) => true,
        }
    }

    /// The windows of `boxes`, with neighbours joined.
    pub(crate) fn runs(
        &self,
        from: &Region,
        boxes: &[Strided<2>],
    ) -> Result<Vec<Run>, TransportError> {
        let mut runs: Vec<Run> = Vec::with_capacity(boxes.len());
        for strided in boxes {
            let spans = strided.places.map(|place| place.span);
            // UCX checks no address, at either end (S6).
            strided.check(0, from.spans().get(spans[0]).map(|span| span.len))?;
            strided.check(1, self.spans.get(spans[1]).map(|span| span.len))?;
            strided.for_each_run(|offsets, len| match runs.last_mut() {
                Some(last)
                    if last.spans == spans && last.offsets.map(|at| at + last.len) == offsets =>
                {
                    last.len += len
                }
                _ => runs.push(Run { spans, offsets, len }),
            });
        }
        Ok(runs)
    }

    pub(crate) fn address(&self, run: &Run) -> u64 {
        self.spans[run.spans[1]].address + run.offsets[1] as u64
    }
}

/// Bytes that are contiguous both here and at the peer.
pub(crate) struct Run {
    pub(crate) spans: [usize; 2],
    pub(crate) offsets: [usize; 2],
    pub(crate) len: usize,
}

/// The puts of one endpoint.
#[derive(Default)]
pub(super) struct Puts {
    open_bytes: Cell<usize>,
    open: Cell<usize>,
    ever_posted: Cell<bool>,
    /// Once set, no flush on this endpoint proves anything.
    failed: Cell<bool>,
}

/// Everything that UCX may read until it completes a put (U4).
struct Posted {
    library: &'static Library,
    puts: Rc<Puts>,
    len: usize,
    _memory: (Arc<Region>, Rc<[RemoteSpan]>),
}

impl Puts {
    pub(super) fn has_room(&self) -> bool {
        self.open_bytes.get() < WINDOW.0 && self.open.get() < WINDOW.1
    }

    pub(super) fn post(
        self: &Rc<Self>,
        endpoint: &Endpoint,
        (from, to): (&Arc<Region>, &RemoteRegion),
        run: &Run,
    ) -> Result<(), TransportError> {
        let Run { spans, offsets, len } = *run;
        let (library, remote) = (endpoint.worker.library(), &to.spans[spans[1]]);
        self.ever_posted.set(true);
        self.open.update(|open| open + 1);
        self.open_bytes.update(|bytes| bytes + len);
        let _memory = (Arc::clone(from), Rc::clone(&to.spans));
        let posted =
            Box::into_raw(Box::new(Posted { library, puts: Rc::clone(self), len, _memory }));
        let mut params = callback(on_put, posted.cast());
        if let Some(registration) = from.registration(spans[0]) {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
            params.memh = registration.handle;
        }
        // SAFETY: `RemoteRegion::runs` found the run inside both spans (M2). `posted` keeps the memory and the key, and is
        // freed here only if UCX is already done with them; otherwise `on_put` frees it (U4).
        unsafe {
            let local = from.spans()[spans[0]].start.add(offsets[0]).as_ptr().cast();
            let (address, key) = (to.address(run), remote.key.handle);
            match status_of(library.api.ucp_put_nbx(
                endpoint.handle,
                local,
                len,
                address,
                key,
                &params,
            )) {
                sys::UCS_INPROGRESS => Ok(()),
                status => {
                    Box::from_raw(posted).complete(status);
                    library.check("put", status)
                }
            }
        }
    }

    /// Tells `done` whether every put posted so far has landed (S2).
    pub(super) fn flush(self: &Rc<Self>, endpoint: &Endpoint, done: oneshot::Sender<bool>) {
        let library = endpoint.worker.library();
        let flush = Box::new(Flush { library, puts: Rc::clone(self), done });
        if !self.ever_posted.get() {
            return flush.complete(sys::UCS_OK);
        }
        let flush = Box::into_raw(flush);
        // SAFETY: the endpoint is live (U3), and `flush` is freed once, here or by `on_flushed`.
        unsafe {
            let params = callback(on_flushed, flush.cast());
            match status_of(library.api.ucp_ep_flush_nbx(endpoint.handle, &params)) {
                sys::UCS_INPROGRESS => {}
                status => Box::from_raw(flush).complete(status),
            }
        }
    }
}

impl Posted {
    fn complete(self, status: sys::ucs_status_t) {
        self.puts.open.update(|open| open - 1);
        self.puts.open_bytes.update(|bytes| bytes - self.len);
        self.puts.failed.update(|failed| failed || status != sys::UCS_OK);
    }
}

struct Flush {
    library: &'static Library,
    puts: Rc<Puts>,
    done: oneshot::Sender<bool>,
}

impl Flush {
    fn complete(self, status: sys::ucs_status_t) {
        self.puts.failed.update(|failed| failed || status != sys::UCS_OK);
        let _ = self.done.send(!self.puts.failed.get());
    }
}

type Callback = unsafe extern "C" fn(*mut c_void, sys::ucs_status_t, *mut c_void);

/// Parameters that have UCX call `completed` with `user_data`, unless it finishes at once.
pub(super) fn callback(completed: Callback, user_data: *mut c_void) -> sys::ucp_request_param_t {
    let op_attr_mask = sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA;
    let mut params = sys::ucp_request_param_t { op_attr_mask, user_data, ..Default::default() };
    params.cb.send = Some(completed);
    params
}

unsafe extern "C" fn on_put(request: *mut c_void, status: sys::ucs_status_t, posted: *mut c_void) {
    // SAFETY: UCX calls this once, when it is done with `posted` (U4) and with the request (U3).
    unsafe {
        let posted = Box::from_raw(posted.cast::<Posted>());
        posted.library.api.ucp_request_free(request);
        posted.complete(status);
    }
}

unsafe extern "C" fn on_flushed(
    request: *mut c_void,
    status: sys::ucs_status_t,
    flush: *mut c_void,
) {
    // SAFETY: as for `on_put`.
    unsafe {
        let flush = Box::from_raw(flush.cast::<Flush>());
        flush.library.api.ucp_request_free(request);
        flush.complete(status);
    }
}
