//! The sending half of a UCX link.
//!
//! Every frame is one eager message, so the receiver sees it in its handler and may decline it.
//! Rendezvous would expose the target's slots to a write that cannot be recalled (S3).

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::io::IoSlice;
use std::ptr;
use std::rc::{Rc, Weak};
use std::sync::{Arc, OnceLock};

use kvferry_ucx_sys as sys;
use tokio::sync::{Notify, oneshot};

use super::endpoint::Endpoint;
use super::inbox::{Inbox, Label};
use super::library::Library;
use super::path_monitor::SentFrames;
use super::put::Puts;
use super::requests::Operation;
use super::worker::FRAME_ID;
use crate::TransportError;
use crate::link::{Body, CONGESTED_BYTES, Carrier, MAX_HEADER_BYTES};
use crate::memory::{
    AXES, Place, Region, Strided, check_bounds, gather, gather_raw, list_runs, total_len,
};
use crate::tasks::{self, AbortHandle};
use crate::tls::MaybeTls;

/// UCX sends at most 16 buffers in one piece, and the headers take some of them.
const MAX_VECTORED_RUNS: usize = 14;
/// The approximate memory that a queued send takes besides its bytes, here and in UCX.
const POSTED_OVERHEAD: usize = 512;
/// `ucp_dt_make_contig(1)`.
const BYTES: sys::ucp_datatype_t = 1 << sys::UCP_DATATYPE_SHIFT;

/// UCX's datatype, address and count for a body. With no address, it is the [`Posted`] itself.
type Buffer = (sys::ucp_datatype_t, Option<*const c_void>, usize);

pub(super) struct Sender {
    pub(super) endpoint: Endpoint,
    pub(super) inbox: Rc<Inbox>,
    token: u64,
    sent: Rc<SentFrames>,
    unsent: Rc<Unsent>,
    /// Chunks that UCX will gather when it has a free send buffer.
    ungathered: RefCell<Vec<Weak<RefCell<Chunk>>>>,
    pub(super) puts: Rc<Puts>,
    /// Whether the next frame should show the peer which of its endpoints is paired with ours.
    pub(super) announce_pairing: Cell<bool>,
    /// Where UCX cannot wake the peer, a byte is written to this socket after each send.
    doorbell: Option<Rc<MaybeTls>>,
    watching: AbortHandle,
}

/// What UCX has yet to send.
#[derive(Default)]
struct Unsent {
    chunks: Cell<usize>,
    bytes: Cell<usize>,
    /// Notified when the link stops being congested.
    backlog_shrank: Rc<Notify>,
}

/// Everything that UCX may read until it completes a send (U4).
struct Posted {
    header: [u8; Label::BYTES + MAX_HEADER_BYTES],
    header_len: usize,
    bytes: Vec<u8>,
    vector: Vec<sys::ucp_dt_iov_t>,
    chunk: Option<Rc<RefCell<Chunk>>>,
    unsent: Rc<Unsent>,
    is_over_tcp: bool,
}

struct Chunk {
    region: Arc<Region>,
    boxes: Vec<Strided<1>>,
}

impl Sender {
    pub(super) fn new(
        endpoint: Endpoint,
        inbox: Rc<Inbox>,
        (token, sent): (u64, Rc<SentFrames>),
        backlog_shrank: Rc<Notify>,
        doorbell: Option<Rc<MaybeTls>>,
        watching: AbortHandle,
    ) -> Self {
        let unsent = Rc::new(Unsent { backlog_shrank, ..Unsent::default() });
        // Over TCP the first frame announces the pairing, which starts UCX's own handshake.
        // Otherwise the first frame that had to queue would start it, the handshake would queue
        // too, and UCX 1.13 aborts if the peer has died by the time it is sent.
        let announce_pairing = Cell::new(endpoint.route.is_over_tcp());
        let (ungathered, puts) = Default::default();
        Self {
            endpoint,
            inbox,
            token,
            sent,
            unsent,
            ungathered,
            puts,
            announce_pairing,
            doorbell,
            watching,
        }
    }

    /// Moves `body` into `posted`.
    fn describe(&self, body: &mut Body<'_>, posted: &mut Posted) -> Result<Buffer, TransportError> {
        let (region, boxes) = match body {
            &mut Body::Runs(region, boxes) if total_len(boxes) > 0 => (region, boxes),
            Body::Runs(..) => return self.describe(&mut Body::Bytes(&[]), posted),
            Body::Bytes(bytes) => {
                return self.describe(&mut Body::Batch(&mut bytes.to_vec()), posted);
            }
            Body::Batch(bytes) => {
                posted.bytes = std::mem::take(bytes);
                self.unsent.bytes.update(|unsent| unsent + posted.bytes.len());
                return Ok((BYTES, Some(posted.bytes.as_ptr().cast()), posted.bytes.len()));
            }
        };
        check_bounds(region, boxes)?;
        self.unsent.chunks.update(|chunks| chunks + 1);
        let chunk = Chunk { region: Arc::clone(region), boxes: Vec::new() };
        let chunk = posted.chunk.insert(Rc::new(RefCell::new(chunk)));
        // Only TCP gains by sending long runs straight from the pool: shared memory copies anyway,
        // and RDMA would register each run.
        if self.endpoint.route.is_over_tcp()
            && let Some(runs) = list_runs(region, boxes, MAX_VECTORED_RUNS)?
        {
            let entry =
                |(at, length): (*mut u8, _)| sys::ucp_dt_iov_t { buffer: at.cast(), length };
            posted.vector = runs.into_iter().map(entry).collect();
            let datatype = sys::UCP_DATATYPE_IOV.into();
            return Ok((datatype, Some(posted.vector.as_ptr().cast()), posted.vector.len()));
        }
        chunk.borrow_mut().boxes = boxes.to_vec();
        let mut ungathered = self.ungathered.borrow_mut();
        ungathered.retain(|chunk| chunk.strong_count() > 0);
        ungathered.push(Rc::downgrade(chunk));
        Ok((strided_datatype(self.endpoint.worker.library())?, None, 1))
    }
}

/// Sends the test frame that shows the peer that this endpoint reaches it.
pub(super) fn send_path_test(endpoint: &Endpoint, token: u64) -> Result<(), TransportError> {
    let posted = Posted::new(Label { token, sequence: Label::PATH_TEST }, &[], Rc::default());
    posted.send(endpoint, (BYTES, None, 0), 0).map(drop)
}

impl Posted {
    fn new(label: Label, header: &[u8], unsent: Rc<Unsent>) -> Self {
        let (mut labelled, header_len) = ([0; _], Label::BYTES + header.len());
        labelled[..Label::BYTES].copy_from_slice(&label.to_bytes());
        labelled[Label::BYTES..header_len].copy_from_slice(header);
        unsent.bytes.update(|unsent| unsent + POSTED_OVERHEAD);
        let (bytes, vector, chunk) = Default::default();
        Self { header: labelled, header_len, bytes, vector, chunk, unsent, is_over_tcp: false }
    }

    /// Returns `self` if UCX completes the send immediately.
    fn send(
        mut self,
        endpoint: &Endpoint,
        (datatype, buffer, count): Buffer,
        flags: u32,
    ) -> Result<Option<Self>, TransportError> {
        let (worker, header_len) = (&endpoint.worker, self.header_len);
        let library = worker.library();
        self.is_over_tcp = endpoint.route.is_over_tcp();
        worker.note_activity();
        // SAFETY: the operation owns the header and the buffer (U4), and the endpoint is live (U3).
        let finished = unsafe {
            worker.requests.post(self, |posted, mut params| {
                params.op_attr_mask |=
                    sys::UCP_OP_ATTR_FIELD_DATATYPE | sys::UCP_OP_ATTR_FIELD_FLAGS;
                (params.datatype, params.flags) = (datatype, sys::UCP_AM_SEND_FLAG_EAGER | flags);
                let (header, buffer) =
                    ((&raw const (*posted).header).cast(), buffer.unwrap_or(posted.cast()));
                let to = endpoint.handle;
                library
                    .api()
                    .ucp_am_send_nbx(to, FRAME_ID, header, header_len, buffer, count, &params)
            })
        };
        finished.map(|(posted, status)| library.check("send", status).map(|()| posted)).transpose()
    }
}

impl Operation for Posted {
    /// A failed send also reaches the endpoint's error handler, which closes the link.
    fn complete(self, _: sys::ucs_status_t) {}

    fn may_fail_twice(&self) -> bool {
        self.is_over_tcp
    }
}

impl Carrier for Sender {
    fn send(&self, header: &[u8], mut body: Body<'_>) -> Result<(), TransportError> {
        let label = Label { token: self.token, sequence: self.sent.next() };
        let mut posted = Posted::new(label, header, Rc::clone(&self.unsent));
        let buffer = self.describe(&mut body, &mut posted)?;
        let reply = if self.announce_pairing.take() { sys::UCP_AM_SEND_FLAG_REPLY } else { 0 };
        let sent = posted.send(&self.endpoint, buffer, reply)?;
        if let (Some(mut posted), Body::Batch(bytes)) = (sent, body) {
            self.unsent.bytes.update(|unsent| unsent - posted.bytes.len());
            *bytes = std::mem::take(&mut posted.bytes);
        }
        // Errors can be ignored: a full socket already wakes the peer, and a failed one closes the
        // link.
        self.doorbell.iter().for_each(|socket| drop(socket.try_write(&[IoSlice::new(&[0])])));
        Ok(())
    }

    fn is_drained(&self) -> bool {
        self.unsent.chunks.get() == 0 && self.puts.has_room()
    }

    fn stop_reading(&self) {
        for chunk in self.ungathered.take().iter().filter_map(Weak::upgrade) {
            let copy = chunk.borrow().copy();
            // `describe` has checked the bounds, which is the only way to fail.
            let _ = copy.map(|copy| chunk.replace(copy));
        }
    }

    fn backlog(&self) -> usize {
        self.unsent.bytes.get()
    }

    fn flush_puts(self: Rc<Self>, done: oneshot::Sender<bool>) {
        let read_backs = Rc::clone(&self.puts.read_backs);
        let Some(puts) = read_backs.unconfirmed() else {
            return self.puts.flush(&self.endpoint, done);
        };
        let ((flush, flushed), sender) = (oneshot::channel(), Rc::downgrade(&self));
        self.puts.flush(&self.endpoint, flush);
        // The task holds the endpoint only to post, so that closing the link closes it.
        let post =
            move || sender.upgrade().map(|sender| sender.puts.read_backs.post(&sender.endpoint));
        tasks::spawn(async move {
            done.send(flushed.await == Ok(true) && read_backs.confirm(puts, post).await)
        });
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.watching.abort();
        // A shared worker goes on polling, and the sessions are about to release their pins.
        self.stop_reading();
    }
}

impl Chunk {
    fn copy(&self) -> Result<Self, TransportError> {
        let mut bytes = Vec::new();
        gather(&self.region, &self.boxes, &mut bytes)?;
        let boxes = vec![Strided::new(bytes.len(), [1; AXES], [Place::default()])];
        // SAFETY: a chunk is only ever read (M3).
        Ok(Self { region: Arc::new(unsafe { Region::from_vec(bytes) }), boxes })
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        self.unsent.chunks.update(|chunks| chunks - usize::from(self.chunk.is_some()));
        let before = self.unsent.bytes.get();
        self.unsent.bytes.set(before - self.bytes.len() - POSTED_OVERHEAD);
        if before >= CONGESTED_BYTES && self.unsent.bytes.get() < CONGESTED_BYTES {
            self.unsent.backlog_shrank.notify_one();
        }
    }
}

/// A datatype whose buffer is a [`Posted`] chunk, so runs are gathered straight into UCX's segment.
/// It belongs to no worker, so the process makes one and keeps it.
fn strided_datatype(library: &Library) -> Result<sys::ucp_datatype_t, TransportError> {
    static CREATED: OnceLock<Result<sys::ucp_datatype_t, TransportError>> = OnceLock::new();
    CREATED.get_or_init(|| create_strided_datatype(library)).clone()
}

fn create_strided_datatype(library: &Library) -> Result<sys::ucp_datatype_t, TransportError> {
    unsafe extern "C" fn start(_: *mut c_void, posted: *const c_void, _: usize) -> *mut c_void {
        posted.cast_mut()
    }
    unsafe extern "C" fn size(posted: *mut c_void) -> usize {
        // SAFETY: the send that owns `posted` has not completed (U4).
        let chunk = unsafe { &(*posted.cast::<Posted>()).chunk };
        chunk.as_ref().map_or(0, |chunk| total_len(&chunk.borrow().boxes))
    }
    unsafe extern "C" fn pack(
        posted: *mut c_void,
        at: usize,
        to: *mut c_void,
        most: usize,
    ) -> usize {
        // SAFETY: the send has not completed (U4), and UCX offers `most` bytes at `to`.
        unsafe {
            let Some(chunk) = &(*posted.cast::<Posted>()).chunk else { return 0 };
            let Chunk { region, boxes } = &*chunk.borrow();
            let wanted = at..total_len(boxes).min(at.saturating_add(most));
            // `describe` has checked the bounds, which is the only way to fail.
            gather_raw(region, boxes, wanted.clone(), to.cast()).map_or(0, |()| wanted.len())
        }
    }
    unsafe extern "C" fn finish(_: *mut c_void) {}

    let operations = sys::ucp_generic_dt_ops_t {
        start_pack: Some(start),
        packed_size: Some(size),
        pack: Some(pack),
        finish: Some(finish),
        start_unpack: None,
        unpack: None,
    };
    let mut datatype = 0;
    // SAFETY: UCX copies the table. The datatype is only sent, so nothing unpacks it.
    let status = unsafe {
        library.api().ucp_dt_create_generic(&operations, ptr::null_mut(), &raw mut datatype)
    };
    library.check("create a datatype", status).map(|()| datatype)
}
