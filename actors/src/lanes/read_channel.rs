//! How a connection's target reads large chunks for itself, and how far its source may run ahead.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::Strided;
use kvferry_transports::reads::{Chunk, Gate, ProcessReader, Streams};

/// A source announces no more while this many bytes are unread. That covers the wake-ups of both
/// engines, and is what an urgent large request may have to wait for.
const WINDOW_BYTES: u64 = 16 << 20;
/// What a chunk takes of the window beside its bytes, which bounds the number of tiny ones (S8).
const CHUNK_OVERHEAD: u64 = 64 << 10;
/// A leg that stops gives its part of the window back, though its zeros may be unsent. They must not
/// pile up in front of later legs, so this is little more than a full window (S8).
const MAX_UNSENT_SHARES: usize = 64;
/// After this many deliveries in a row have failed to read, the fault is taken to last.
const MAX_FAILURES: u32 = 3;

const UNASKED: TransportError = TransportError::Malformed("a chunk to read that nobody asked for");

#[derive(Default)]
pub(crate) enum Reader {
    #[default]
    None,
    Process(ProcessReader),
    Streams(Streams),
}

#[derive(Default)]
pub(crate) struct ReadChannel {
    reader: RefCell<Reader>,
    /// Why this process may not read a peer that is on its host.
    refusal: RefCell<Option<String>>,
    failures: Cell<u32>,
    unread: Cell<u64>,
}

/// One leg's part of a channel's window.
pub(super) struct WindowShare {
    pub(super) channel: Rc<ReadChannel>,
    taken: u64,
}

impl WindowShare {
    pub(super) fn new(channel: &Rc<ReadChannel>) -> Self {
        Self { channel: Rc::clone(channel), taken: 0 }
    }

    /// Takes the count and the bytes of the leg's chunks that its target has yet to read.
    pub(super) fn set(&mut self, (chunks, bytes): (usize, u64)) {
        let before = std::mem::replace(&mut self.taken, bytes + chunks as u64 * CHUNK_OVERHEAD);
        self.channel.unread.update(|all| all + self.taken - before);
    }
}

impl ReadChannel {
    pub(crate) fn new(reader: Result<Reader, String>) -> Self {
        let refusal = RefCell::new(reader.as_ref().err().cloned());
        Self { reader: RefCell::new(reader.unwrap_or_default()), refusal, ..Self::default() }
    }

    /// Whether this end may ask for the read lane.
    pub(crate) fn reads_memory(&self) -> bool {
        matches!(*self.reader.borrow(), Reader::Process(_)) && self.refusal.borrow().is_none()
    }

    pub(crate) fn refusal(&self) -> Option<String> {
        self.refusal.borrow().clone()
    }

    /// Returns whether later requests are kept off the read lane. A single failure may only mean
    /// that the source has cancelled, and freed its pool.
    pub(crate) fn note_failure(&self, error: &TransportError) -> bool {
        self.failures.update(|count| count.saturating_add(1));
        let lasts =
            matches!(error, TransportError::Forbidden(_)) || self.failures.get() >= MAX_FAILURES;
        lasts.then(|| self.refusal.replace(Some(error.to_string()))).is_some()
    }

    pub(crate) fn note_success(&self) {
        self.failures.set(0);
    }

    /// The part of the window that is taken, for which a new chunk has to wait.
    pub(crate) fn unread(&self) -> u64 {
        self.unread.get()
    }

    /// `None` unless the link has data streams.
    pub(crate) fn with_streams<T>(&self, call: impl FnOnce(&Streams) -> T) -> Option<T> {
        if let Reader::Streams(streams) = &*self.reader.borrow() {
            Some(call(streams))
        } else {
            None
        }
    }

    /// Whether the source may announce another chunk.
    pub(crate) fn has_room(&self) -> bool {
        self.unread.get() < WINDOW_BYTES
            && self.with_streams(Streams::unsent).is_none_or(|unsent| unsent < MAX_UNSENT_SHARES)
    }

    pub(crate) fn read(
        &self,
        ours: (&Arc<Gate>, &[Strided<1>]),
        theirs: &[Strided<1>],
        has_checksums: bool,
    ) -> Result<Arc<Chunk>, TransportError> {
        match &*self.reader.borrow() {
            Reader::Process(process) => process.read(ours, theirs, has_checksums),
            Reader::Streams(streams) => streams.receive(ours, has_checksums),
            Reader::None => Err(UNASKED),
        }
    }

    /// Passes over a chunk that no delivery wants any more.
    pub(crate) fn discard(&self, bytes: usize) -> Result<(), TransportError> {
        self.with_streams(|streams| streams.discard(bytes)).unwrap_or(Ok(()))
    }

    /// Ends the threads, and closes any streams.
    pub(crate) fn close(&self) {
        self.reader.take();
    }
}
