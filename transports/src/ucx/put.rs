//! One-sided writes into a peer's pool, and the flush that shows that they have landed.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_ucx_sys as sys;
use tokio::sync::oneshot;

use super::Export;
use super::endpoint::Endpoint;
use super::read_back::ReadBacks;
use super::registration::Registration;
use super::remote_key::{RemoteKey, RemoteSpan};
use super::requests::Operation;
use crate::TransportError;
use crate::memory::{Region, Strided};

/// The put lane posts no more while this many bytes, or this many puts, are still being read.
const WINDOW: (usize, usize) = (4 << 20, 512);

/// A peer's pool, as puts reach it.
pub struct RemoteRegion {
    spans: Rc<[RemoteSpan]>,
    path: PutPath,
    /// Puts into a ring are bounded by its buffers, and take no part of the window.
    pub(super) is_ring: bool,
}

/// How puts get to a region.
#[derive(Debug, Clone)]
pub(super) enum PutPath {
    Rdma,
    /// With our own mapping of the segment.
    SharedMemory(Arc<Region>),
    Emulated,
}

impl RemoteRegion {
    pub(super) fn attach(
        endpoint: &Endpoint,
        exports: &[Export],
        path: PutPath,
    ) -> Result<Self, TransportError> {
        let span = |export: &Export| {
            export.address.checked_add(export.len).ok_or(TransportError::OutOfBounds)?;
            let key = match &path {
                PutPath::Emulated => None,
                PutPath::SharedMemory(mapped) => {
                    Some(RemoteKey::unpack(endpoint, export, Some(Arc::clone(mapped)))?)
                }
                _ => Some(RemoteKey::unpack(endpoint, export, None)?),
            };
            Ok::<_, TransportError>(RemoteSpan {
                address: export.address,
                len: export.len as usize,
                key,
            })
        };
        Ok(Self {
            spans: exports.iter().map(span).collect::<Result<_, _>>()?,
            path,
            is_ring: false,
        })
    }

    /// Whether UCX can write the region without the peer's help.
    pub fn is_direct(&self) -> bool {
        !matches!(self.path, PutPath::Emulated)
    }

    /// Whether puts can reach this region from the kind of memory that `region` has.
    pub fn takes_puts_from(&self, region: &Region) -> bool {
        match self.path {
            PutPath::Rdma => region.is_known_to_rdma(),
            _ => region.device().is_none(),
        }
    }

    /// The windows of `boxes`, with neighbours joined.
    pub(super) fn runs(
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

    pub(super) fn address(&self, run: &Run) -> u64 {
        self.spans[run.spans[1]].address + run.offsets[1] as u64
    }
}

/// Bytes that are contiguous both here and at the peer.
pub(super) struct Run {
    pub(super) spans: [usize; 2],
    pub(super) offsets: [usize; 2],
    pub(super) len: usize,
}

/// The puts of one endpoint.
#[derive(Default)]
pub(super) struct Puts {
    open_bytes: Cell<usize>,
    open: Cell<usize>,
    ever_posted: Cell<bool>,
    /// Once set, no flush on this endpoint proves anything.
    failed: Cell<bool>,
    pub(super) read_backs: Rc<ReadBacks>,
}

/// Everything that UCX may read until it completes a put (U4).
struct Posted {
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
        let library = endpoint.worker.library();
        let key = to.spans[spans[1]].key.as_ref().ok_or(TransportError::OutOfReach)?.handle;
        if let PutPath::Rdma = to.path {
            self.read_backs.note_put(from, &to.spans, (spans[1], offsets[1] + len))?;
        }
        self.ever_posted.set(true);
        self.open.update(|open| open + 1);
        let counted = if to.is_ring { 0 } else { len };
        self.open_bytes.update(|bytes| bytes + counted);
        endpoint.worker.note_activity();
        let _memory = (Arc::clone(from), Rc::clone(&to.spans));
        let posted = Posted { puts: Rc::clone(self), len: counted, _memory };
        // SAFETY: `RemoteRegion::runs` found the run inside both spans (M2), and `posted` keeps the
        // memory and the key (U4).
        let finished = unsafe {
            endpoint.worker.requests.post(posted, |_, mut params| {
                // Without this, UCX picks a protocol for one put's latency, and copies short ones.
                params.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_MULTI_SEND;
                if let Some(registration) = Registration::of(from, spans[0]) {
                    params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
                    params.memh = registration.handle;
                }
                let local = from.spans()[spans[0]].start.add(offsets[0]).as_ptr().cast();
                library.api().ucp_put_nbx(
                    endpoint.handle,
                    local,
                    len,
                    to.address(run),
                    key,
                    &params,
                )
            })
        };
        let Some((posted, status)) = finished else {
            endpoint.puts_in_background.set(true);
            return Ok(());
        };
        posted.complete(status);
        library.check("put", status)
    }

    /// Tells `done` whether the peer has acknowledged every put posted so far.
    pub(super) fn flush(self: &Rc<Self>, endpoint: &Endpoint, done: oneshot::Sender<bool>) {
        let (worker, flush) = (&endpoint.worker, Flush { puts: Rc::clone(self), done });
        if !self.ever_posted.get() {
            return flush.complete(sys::UCS_OK);
        }
        worker.note_activity();
        // SAFETY: the endpoint is live (U3).
        let finished = unsafe {
            let api = worker.library().api();
            worker.requests.post(flush, |_, params| api.ucp_ep_flush_nbx(endpoint.handle, &params))
        };
        finished.into_iter().for_each(|(flush, status)| flush.complete(status));
    }
}

impl Operation for Posted {
    fn complete(self, status: sys::ucs_status_t) {
        self.puts.open.update(|open| open - 1);
        self.puts.open_bytes.update(|bytes| bytes - self.len);
        self.puts.failed.update(|failed| failed || status != sys::UCS_OK);
    }
}

struct Flush {
    puts: Rc<Puts>,
    done: oneshot::Sender<bool>,
}

impl Operation for Flush {
    fn complete(self, status: sys::ucs_status_t) {
        self.puts.failed.update(|failed| failed || status != sys::UCS_OK);
        let _ = self.done.send(!self.puts.failed.get());
    }
}
