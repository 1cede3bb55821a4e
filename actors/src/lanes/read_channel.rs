//! How a connection's target reads large chunks for itself, and how far its source may run ahead.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::Strided;
use kvferry_transports::reads::{Chunk, Gate, ProcessReader, Streams};

/// A source announces no more while this many bytes are unread. That covers the wake-ups of both
/// engines, and is what an urgent large request may have to wait for.
const WINDOW_BYTES: u64 = 16 << 20;
/// A leg that stops gives its part of the window back, though its zeros may be unsent (S8).
const MAX_UNSENT_SHARES: usize = 1024;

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
    pub(super) unread: Cell<u64>,
}

impl ReadChannel {
    pub(crate) fn new(reader: Result<Reader, String>) -> Self {
        let refusal = RefCell::new(reader.as_ref().err().cloned());
        Self { reader: RefCell::new(reader.unwrap_or_default()), refusal, unread: Cell::new(0) }
    }

    /// Whether this end may ask for the read lane.
    pub(crate) fn reads_memory(&self) -> bool {
        matches!(*self.reader.borrow(), Reader::Process(_)) && self.refusal.borrow().is_none()
    }

    pub(crate) fn refusal(&self) -> Option<String> {
        self.refusal.borrow().clone()
    }

    /// Keeps later requests off the read lane.
    pub(crate) fn refuse(&self, reason: String) {
        self.refusal.replace(Some(reason));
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

    pub(super) fn read(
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
