//! Shows that RDMA puts can be read at their target (S2), by reading the target's memory back.
//!
//! UCX's flush ends when the peer's adapter has acknowledged a put, which may be before that has
//! crossed the peer's PCIe bus. A later message proves nothing either: it may take another adapter,
//! and it goes to the host's memory where the put went to a GPU's. But on PCIe a read does not pass
//! the writes that its adapter has made to the same device.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use kvferry_ucx_sys as sys;
use tokio::sync::{Mutex, oneshot};

use super::endpoint::Endpoint;
use super::registration::{READ_BACK_BYTES, Registration};
use super::remote_key::RemoteSpan;
use super::requests::Operation;
use crate::TransportError;
use crate::memory::Region;

/// With one rail, any read follows the puts' way, unless it is so short that UCX does not leave it to
/// the adapter. With more, it has to be long enough for UCX to stripe it over them as it does the puts.
const BYTES_ON_ONE_RAIL: usize = 4 << 10;

/// The puts of one endpoint, which are numbered from 1.
#[derive(Default)]
pub(super) struct ReadBacks {
    posted: Cell<u64>,
    acknowledged: Cell<u64>,
    confirmed: Cell<u64>,
    /// The last put into each region that has one which is not confirmed.
    written: RefCell<Vec<Written>>,
    /// One read-back runs at a time, so that none reads a region which another has let the peer free.
    turn: Mutex<()>,
}

#[derive(Clone)]
struct Written {
    put: u64,
    spans: Rc<[RemoteSpan]>,
    /// The span, and the offset in it at which the put ended.
    end: (usize, usize),
    buffer: Arc<Region>,
}

/// Everything that UCX may use until it completes a read (U4).
struct Posted {
    done: oneshot::Sender<bool>,
    _memory: Written,
}

impl ReadBacks {
    pub(super) fn note_put(
        &self,
        from: &Region,
        spans: &Rc<[RemoteSpan]>,
        end: (usize, usize),
    ) -> Result<(), TransportError> {
        let buffer = from.read_back_buffer().ok_or(TransportError::OutOfReach)?;
        self.posted.update(|posted| posted + 1);
        let (put, mut written) = (self.posted.get(), self.written.borrow_mut());
        let is_alike =
            |it: &&mut Written| Rc::ptr_eq(&it.spans, spans) && Arc::ptr_eq(&it.buffer, buffer);
        match written.iter_mut().find(is_alike) {
            Some(known) => (known.put, known.end) = (put, end),
            None => written.push(Written {
                put,
                spans: Rc::clone(spans),
                end,
                buffer: Arc::clone(buffer),
            }),
        }
        Ok(())
    }

    /// The number of the last put, unless it is confirmed.
    pub(super) fn unconfirmed(&self) -> Option<u64> {
        Some(self.posted.get()).filter(|&put| put > self.confirmed.get())
    }

    /// Call this once a flush has covered the first `puts`. Resolves to whether they can be read at
    /// the peer. `post` calls [`post`](Self::post), unless the endpoint has gone.
    pub(super) async fn confirm(
        &self,
        puts: u64,
        post: impl FnOnce() -> Option<Vec<oneshot::Receiver<bool>>>,
    ) -> bool {
        self.acknowledged.update(|known| known.max(puts));
        let _turn = self.turn.lock().await;
        if self.confirmed.get() >= puts {
            return true;
        }
        let (covered, Some(reads)) = (self.acknowledged.get(), post()) else { return false };
        for read in reads {
            if read.await != Ok(true) {
                return false;
            }
        }
        self.confirmed.set(covered);
        self.written.borrow_mut().retain(|written| written.put > covered);
        true
    }

    /// Starts a read of each region that has been written.
    pub(super) fn post(&self, endpoint: &Endpoint) -> Vec<oneshot::Receiver<bool>> {
        self.written.borrow().iter().map(|written| written.read(endpoint)).collect()
    }
}

impl Written {
    fn read(&self, endpoint: &Endpoint) -> oneshot::Receiver<bool> {
        let ((done, result), span) = (oneshot::channel(), &self.spans[self.end.0]);
        let (Some(key), Some(local)) = (&span.key, Registration::of(&self.buffer, 0)) else {
            return result;
        };
        let len = if endpoint.route.rails > 1 { READ_BACK_BYTES } else { BYTES_ON_ONE_RAIL };
        let (len, worker) = (len.min(span.len), &endpoint.worker);
        let address = span.address + self.end.1.saturating_sub(len) as u64;
        worker.note_activity();
        // SAFETY: the bytes lie in the span and fit the buffer (M2), and the operation keeps the
        // buffer and the key (U4).
        let finished = unsafe {
            worker.requests.post(Posted { done, _memory: self.clone() }, |_, mut params| {
                params.op_attr_mask |=
                    sys::UCP_OP_ATTR_FIELD_MEMH | sys::UCP_OP_ATTR_FLAG_MULTI_SEND;
                params.memh = local.handle;
                let buffer = self.buffer.spans()[0].start.as_ptr().cast();
                worker.library().api().ucp_get_nbx(
                    endpoint.handle,
                    buffer,
                    len,
                    address,
                    key.handle,
                    &params,
                )
            })
        };
        finished.into_iter().for_each(|(posted, status)| posted.complete(status));
        result
    }
}

impl Operation for Posted {
    fn complete(self, status: sys::ucs_status_t) {
        let _ = self.done.send(status == sys::UCS_OK);
    }
}
