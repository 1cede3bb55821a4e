//! An ordered, flow-controlled channel to one peer, over either transport.
//!
//! A transport carries frames: a short header and a bounded body. The header's first byte says
//! whether the frame is a part of a control message, a chunk of data, a return of credit, a step of
//! an emulated put, or a batch of such frames.
//!
//! Small frames wait in a batch until the next pass of the engine's loop, so that many sessions'
//! messages, or a small request's data and its `write_done`, cost one send.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use tokio::sync::{Notify, oneshot};

use crate::emulated_put::EmulatedPuts;
use crate::memory::{AXES, Place, Region, Strided, gather, total_len};
use crate::{Activity, TransportError, frame, tasks};

/// The longest control message: above a request for a million keys of 32 bytes.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The longest frame header.
pub(crate) const MAX_HEADER_BYTES: usize = 96;
/// The send window is the smaller of these two limits. A larger one would only lengthen the queue
/// in front of a small request.
const WINDOW_CHUNKS: usize = 16;
const WINDOW_BYTES: usize = 4 << 20;

/// The longest body that is copied into a batch. The limit is higher on a socket, where batching
/// also saves a system call.
const BATCHED_BYTES: usize = 8 << 10;
const BATCHED_BYTES_ON_A_SOCKET: usize = 96 << 10;

/// A request through shared memory is cut into chunks no shorter than this.
const SHORTEST_CHUNK_BYTES: usize = 16 << 10;

/// When this many bytes are unsent, sessions wait before they send a request or a payload.
pub(crate) const CONGESTED_BYTES: usize = 16 << 20;
/// A link closes at this many unsent bytes, so that a stalled peer cannot exhaust memory (S8).
const MAX_BACKLOG_BYTES: usize = 256 << 20;

const MESSAGE: u8 = 0;
const MESSAGE_PART: u8 = 1;
const DATA: u8 = 2;
const CREDIT: u8 = 3;
const PUT: u8 = 4;
const FLUSH: u8 = 5;
const FLUSHED: u8 = 6;
const BATCH: u8 = 7;

/// Takes what arrives on a link, in the order in which it was sent.
pub trait Receiver {
    /// A whole control message.
    fn message(&self, bytes: &[u8]);
    /// A chunk of data, valid only during this call. No receive is ever posted into a pool, so
    /// ignoring a chunk is all it takes to keep it out (S3).
    fn data(&self, header: &[u8], body: &[u8]);
    /// The link has failed or the peer has closed it. This is the last call.
    fn closed(&self, reason: TransportError);
}

/// A frame's body.
pub(crate) enum Body<'a> {
    Bytes(&'a [u8]),
    /// A carrier that needs the bytes for longer may take the vector.
    Batch(&'a mut Vec<u8>),
    Runs(&'a Arc<Region>, &'a [Strided<1>]),
}

impl Body<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Batch(bytes) => bytes.len(),
            Self::Runs(_, boxes) => total_len(boxes),
        }
    }
}

/// What a transport does for a link.
pub(crate) trait Carrier: Any {
    fn send(&self, header: &[u8], body: Body<'_>) -> Result<(), TransportError>;
    /// Whether every chunk sent so far has been read out of its region, and more puts would fit.
    fn is_drained(&self) -> bool;
    /// Copies the chunks that are still to be gathered out of their regions.
    fn stop_reading(&self) {}
    /// The memory that unsent frames take.
    fn backlog(&self) -> usize;
    /// Tells `done` whether every put that the carrier itself has posted has landed (S2).
    fn flush_puts(self: Rc<Self>, done: oneshot::Sender<bool>) {
        let _ = done.send(true);
    }
}

/// An engine's links that have a batch to send.
pub(crate) type PendingBatches = RefCell<Vec<Weak<Link>>>;

/// One connection to a peer. It lives in the engine's loop.
pub struct Link {
    /// `None` before the transport is attached and after the link has closed.
    carrier: RefCell<Option<Rc<dyn Carrier>>>,
    receiver: OnceCell<Box<dyn Receiver>>,
    activity: Rc<Activity>,
    pending_batches: Rc<PendingBatches>,
    route: OnceCell<String>,
    chunk_bytes: Cell<usize>,
    batch: RefCell<Vec<u8>>,
    longest_batched: Cell<usize>,
    this: Weak<Self>,
    unacknowledged: Cell<usize>,
    credit_due: Cell<usize>,
    credit_held: Cell<bool>,
    partial_message: RefCell<Vec<u8>>,
    emulated_puts: EmulatedPuts,
    /// The carrier notifies this when its backlog falls below [`CONGESTED_BYTES`].
    backlog_shrank: Rc<Notify>,
}

impl Link {
    pub(crate) fn new(activity: Rc<Activity>, pending_batches: Rc<PendingBatches>) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            carrier: RefCell::new(None),
            receiver: OnceCell::new(),
            activity,
            pending_batches,
            route: OnceCell::new(),
            chunk_bytes: Cell::new(0),
            batch: RefCell::default(),
            longest_batched: Cell::new(0),
            this: this.clone(),
            unacknowledged: Cell::new(0),
            credit_due: Cell::new(0),
            credit_held: Cell::new(false),
            partial_message: RefCell::default(),
            emulated_puts: EmulatedPuts::default(),
            backlog_shrank: Rc::default(),
        })
    }

    pub(crate) fn attach(
        &self,
        carrier: Rc<dyn Carrier>,
        route: String,
        chunk_bytes: usize,
        on_a_socket: bool,
    ) {
        let batched = if on_a_socket { BATCHED_BYTES_ON_A_SOCKET } else { BATCHED_BYTES };
        self.longest_batched.set(batched.min(chunk_bytes / 2));
        self.carrier.replace(Some(carrier));
        self.route.get_or_init(|| route);
        self.chunk_bytes.set(chunk_bytes);
    }

    /// The flag that keeps the engine's loop awake.
    pub fn activity(&self) -> &Rc<Activity> {
        &self.activity
    }

    pub(crate) fn backlog_shrank(&self) -> Rc<Notify> {
        Rc::clone(&self.backlog_shrank)
    }

    /// Sets the receiver of incoming frames. Call it before yielding to the runtime.
    pub fn deliver_to(&self, receiver: impl Receiver + 'static) {
        self.receiver.get_or_init(|| Box::new(receiver));
    }

    /// The transport and device that carry messages, such as `sysv/memory` or `tcp/lo`.
    pub fn route(&self) -> &str {
        self.route.get().map_or("", String::as_str)
    }

    /// The most data that one [`send_data`](Self::send_data) takes.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_bytes.get()
    }

    /// The size of chunk in which `bytes` arrive soonest. Through shared memory a frame is cheap, and
    /// with several the target places one while the source gathers the next.
    pub fn chunk_bytes_for(&self, bytes: u64) -> usize {
        let shortest = if self.longest_batched.get() > BATCHED_BYTES {
            usize::MAX
        } else {
            SHORTEST_CHUNK_BYTES
        };
        ((bytes / 4) as usize).max(shortest).min(self.chunk_bytes())
    }

    /// Whether the link still works.
    pub fn is_open(&self) -> bool {
        self.carrier.borrow().is_some()
    }

    /// Whether every chunk sent so far has been read out of its region (S4).
    pub fn is_drained(&self) -> bool {
        self.carrier().is_some_and(|carrier| carrier.is_drained())
    }

    /// Call this before releasing memory from which a queued chunk may still be read (M3). The
    /// kernel or an adapter may still read what it was handed, but no code of this process will.
    pub fn stop_reading(&self) {
        self.carrier().inspect(|carrier| carrier.stop_reading());
    }

    /// Whether the send window allows another chunk.
    pub fn has_credit(&self) -> bool {
        self.unacknowledged.get() < self.window()
    }

    fn window(&self) -> usize {
        WINDOW_BYTES.min(WINDOW_CHUNKS * self.chunk_bytes())
    }

    /// Whether so much is unsent that a large message should wait for [`uncongested`](Self::uncongested).
    pub fn is_congested(&self) -> bool {
        self.carrier.borrow().as_ref().is_some_and(|carrier| carrier.backlog() >= CONGESTED_BYTES)
    }

    /// Resolves once the link is not congested, or has closed. Waiters resume one at a time, so
    /// whatever one sends before it yields is in the backlog that the next one checks.
    pub fn uncongested(self: &Rc<Self>) -> impl Future<Output = ()> + use<> {
        let link = Rc::clone(self);
        async move {
            while link.is_congested() {
                link.backlog_shrank.notified().await;
            }
            link.backlog_shrank.notify_one();
        }
    }

    /// Queues a control message. A failure closes the link.
    pub fn send_message(&self, message: &[u8]) {
        let mut parts = message.chunks(self.chunk_bytes()).peekable();
        while let Some(part) = parts.next() {
            let kind = if parts.peek().is_some() { MESSAGE_PART } else { MESSAGE };
            self.send(&[kind], Body::Bytes(part));
        }
    }

    /// Queues the windows of `boxes` as one chunk. They may be read until the link is drained.
    ///
    /// # Panics
    /// If `header` is longer than 95 bytes.
    pub fn send_data(&self, header: &[u8], region: &Arc<Region>, boxes: &[Strided<1>]) {
        self.send_chunk(header, total_len(boxes), Body::Runs(region, boxes));
    }

    /// As [`send_data`](Self::send_data), for bytes of any length that are borrowed only during
    /// this call.
    pub fn send_dense(&self, header: &[u8], bytes: &[u8]) {
        let empty = bytes.is_empty().then_some(bytes);
        for chunk in bytes.chunks(self.chunk_bytes()).chain(empty) {
            self.send_chunk(header, chunk.len(), Body::Bytes(chunk));
        }
    }

    fn send_chunk(&self, header: &[u8], len: usize, body: Body<'_>) {
        let mut framed = [DATA; MAX_HEADER_BYTES];
        framed[1..=header.len()].copy_from_slice(header);
        self.unacknowledged.update(|bytes| bytes + len);
        self.send(&framed[..=header.len()], body);
    }

    /// Returns no credit to the peer until `resume` resolves, so that its chunks soon stop.
    pub fn hold_credit(self: &Rc<Self>, resume: impl Future + 'static) {
        if !self.credit_held.replace(true) {
            let link = Rc::clone(self);
            tasks::spawn(async move {
                resume.await;
                link.credit_held.set(false);
                link.return_credit(0);
            });
        }
    }

    /// Lets the peer's emulated puts reach `region`. Real ones need only its exports.
    pub fn expose(&self, region: &Arc<Region>) {
        self.emulated_puts.expose(region);
    }

    /// Sends `bytes` of one of a region's spans as frames, which the peer writes at `address`.
    pub(crate) fn emulate_put(
        &self,
        from: &Arc<Region>,
        span: usize,
        bytes: Range<usize>,
        address: u64,
    ) {
        self.emulated_puts.used.set(true);
        for done in (0..bytes.len()).step_by(self.chunk_bytes()) {
            let place = Place { span, offset: bytes.start + done, strides: [0; AXES] };
            let part = Strided::new(self.chunk_bytes().min(bytes.len() - done), [1; AXES], [place]);
            self.send(&put_header(address + done as u64), Body::Runs(from, &[part]));
        }
    }

    /// Resolves to whether every put posted before this call has landed (S2). A peer that has
    /// stalled can keep it waiting until the link closes.
    pub fn flush(&self) -> impl Future<Output = bool> + use<> {
        let [(done, flushed), (echo, echoed)] = [(); 2].map(|()| oneshot::channel());
        self.activity.note();
        match self.carrier() {
            Some(carrier) => carrier.flush_puts(done),
            None => done.send(false).unwrap_or_default(),
        }
        let emulated = self.emulated_puts.used.get() && self.is_open();
        if emulated {
            self.emulated_puts.flushes.borrow_mut().push_back(echo);
            self.send(&[FLUSH], Body::Bytes(&[]));
        }
        async move { flushed.await == Ok(true) && (!emulated || echoed.await.is_ok()) }
    }

    /// Drops whatever is unsent, and tells the receiver why.
    pub fn close(&self, reason: TransportError) {
        self.emulated_puts.flushes.take();
        let carrier = self.carrier.take();
        self.backlog_shrank.notify_one();
        if let (Some(_carrier), Some(receiver)) = (carrier, self.receiver.get()) {
            self.activity.note();
            receiver.closed(reason);
        }
    }

    pub(crate) fn carrier(&self) -> Option<Rc<dyn Carrier>> {
        self.carrier.borrow().clone()
    }

    fn send(&self, header: &[u8], body: Body<'_>) {
        let len = body.len();
        let framed_len = frame::PREFIX_BYTES + header.len() + len;
        let batched = len <= self.longest_batched.get() && self.is_open();
        if !batched || self.batch.borrow().len() + framed_len > self.chunk_bytes() {
            self.send_batch();
        }
        if !batched {
            return self.send_now(header, body);
        }
        let mut batch = self.batch.borrow_mut();
        if batch.is_empty() {
            self.pending_batches.borrow_mut().push(self.this.clone());
            self.activity.note();
        }
        batch.extend_from_slice(&frame::prefix(header, len));
        batch.extend_from_slice(header);
        match body {
            Body::Bytes(bytes) => batch.extend_from_slice(bytes),
            Body::Batch(bytes) => batch.extend_from_slice(bytes),
            Body::Runs(region, boxes) => {
                gather(region, boxes, &mut batch).unwrap_or_else(|error| self.close(error))
            }
        }
    }

    pub(crate) fn send_batch(&self) {
        let mut batch = self.batch.take();
        if !batch.is_empty() {
            self.send_now(&[BATCH], Body::Batch(&mut batch));
            batch.clear();
        }
        self.batch.replace(batch);
    }

    fn send_now(&self, header: &[u8], body: Body<'_>) {
        self.activity.note();
        let sent = self.carrier().map(|carrier| match carrier.backlog() {
            ..MAX_BACKLOG_BYTES => carrier.send(header, body),
            _ => Err(TransportError::Backlog),
        });
        if let Some(Err(error)) = sent {
            self.close(error);
        }
    }

    pub(crate) fn receive(&self, header: &[u8], mut body: &[u8]) {
        if header != [BATCH] {
            return self.receive_one(header, body);
        }
        while let Some((header, body)) = frame::take(&mut body) {
            self.receive_one(header, body);
        }
        if !body.is_empty() {
            self.close(TransportError::Malformed("a batch that ends inside a frame"));
        }
    }

    fn receive_one(&self, header: &[u8], body: &[u8]) {
        let Some(receiver) = self.receiver.get().filter(|_| self.is_open()) else { return };
        self.activity.note();
        match (header.split_first(), <[u8; 4]>::try_from(header.get(1..).unwrap_or_default())) {
            (Some((&DATA, header)), _) => {
                self.activity.note_data();
                receiver.data(header, body);
                self.return_credit(body.len());
            }
            (Some((&CREDIT, _)), Ok(credit)) => {
                let credit = u32::from_le_bytes(credit) as usize;
                self.unacknowledged.update(|bytes| bytes.saturating_sub(credit));
            }
            (Some((&PUT, address)), _) => {
                self.activity.note_data();
                self.emulated_puts.apply(address, body).unwrap_or_else(|error| self.close(error));
            }
            (Some((&FLUSH, _)), _) => self.send(&[FLUSHED], Body::Bytes(&[])),
            (Some((&FLUSHED, _)), _) => {
                self.emulated_puts.flushes.borrow_mut().pop_front().map(|done| done.send(true));
            }
            (Some((&MESSAGE, _)), _) if self.partial_message.borrow().is_empty() => {
                receiver.message(body);
            }
            (Some((&kind @ (MESSAGE | MESSAGE_PART), _)), _) => {
                if self.partial_message.borrow().len() + body.len() > MAX_MESSAGE_BYTES {
                    return self.close(TransportError::Malformed("a message over 64 MiB"));
                }
                self.partial_message.borrow_mut().extend_from_slice(body);
                if kind == MESSAGE {
                    receiver.message(&self.partial_message.take());
                }
            }
            _ => self.close(TransportError::Malformed("a frame of an unknown kind")),
        }
    }

    fn return_credit(&self, bytes: usize) {
        self.credit_due.update(|due| due + bytes);
        if self.credit_due.get() > MAX_MESSAGE_BYTES {
            self.close(TransportError::Malformed("far more chunks than its credit allows"));
        } else if !self.credit_held.get() && self.credit_due.get() >= self.window() / 2 {
            let [a, b, c, d] = (self.credit_due.take() as u32).to_le_bytes();
            // Credit skips the batch, since many more chunks may arrive before the loop next sends
            // it.
            self.send_now(&[CREDIT, a, b, c, d], Body::Bytes(&[]));
        }
    }
}

fn put_header(address: u64) -> Vec<u8> {
    [&[PUT][..], &address.to_le_bytes()].concat()
}

#[cfg(test)]
mod golden;
