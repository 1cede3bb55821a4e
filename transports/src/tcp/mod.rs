//! The built-in transport: frames on one socket, which the engine's loop polls.

mod reader;
mod writer;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::task::Context;
use std::time::Instant;

use tokio::io::Interest;

use crate::activity::would_block;
use crate::link::{Body, CONGESTED_BYTES, Carrier};
use crate::tls::MaybeTls;
use crate::{Link, TransportError};
use reader::Reader;
use writer::Writer;

/// This many reads take more than a socket's buffer holds.
const DRAIN_READS: usize = 128;

/// The socket of one link.
pub(crate) struct Socket {
    stream: MaybeTls,
    link: Weak<Link>,
    reader: RefCell<Reader>,
    writer: RefCell<Writer>,
    /// `None` means that it has had work since `last_active` was last called.
    last_active: Cell<Option<Instant>>,
}

impl Socket {
    pub(crate) fn open(link: &Rc<Link>, stream: MaybeTls) -> Weak<Self> {
        let route = if stream.is_tls() { "tls" } else { "socket" };
        let (reader, writer, last_active) = Default::default();
        let socket =
            Rc::new(Self { stream, link: Rc::downgrade(link), reader, writer, last_active });
        link.attach(Rc::clone(&socket) as _, route.into(), reader::CHUNK_BYTES, true);
        Rc::downgrade(&socket)
    }

    /// When the socket last sent or received anything, as of `now`.
    pub(crate) fn last_active(&self, now: Instant) -> Instant {
        let last = self.last_active.get().unwrap_or(now);
        self.last_active.set(Some(last));
        last
    }

    /// Writes and reads once, and returns whether anything moved. A failure closes the link.
    pub(crate) fn progress(&self) -> bool {
        let Some(link) = self.link.upgrade() else { return false };
        let wrote = self.writer.borrow_mut().flush(&self.stream);
        if matches!(wrote, Ok(true)) && self.backlog() < CONGESTED_BYTES {
            link.backlog_shrank().notify_one();
        }
        // What a peer sent before it closed the socket is still valid, so reading comes first.
        let read = self.reader.borrow_mut().read(&self.stream, &link);
        let moved =
            read.and_then(|read| if read { Ok(true) } else { wrote }).unwrap_or_else(|error| {
                link.close(error);
                true
            });
        self.last_active.update(|last| last.filter(|_| !moved));
        moved
    }

    /// Receives what the socket holds. A peer that goes on sending cannot make this last.
    pub(crate) fn drain(&self) {
        let is_open = || self.link.upgrade().is_some_and(|link| link.is_open());
        (0..DRAIN_READS).find(|_| !is_open() || !self.progress());
    }

    /// Has the socket's next event wake `context`. Returns true if there is work already.
    pub(crate) fn arm(&self, context: &mut Context<'_>) -> bool {
        let socket = self.stream.get_ref();
        let _ = socket.try_io(Interest::READABLE, would_block);
        let _ = socket.try_io(Interest::WRITABLE, would_block);
        self.progress()
            || socket.poll_read_ready(context).is_ready()
            || (!self.is_drained() && socket.poll_write_ready(context).is_ready())
    }
}

impl Carrier for Socket {
    fn send(&self, header: &[u8], body: Body<'_>) -> Result<(), TransportError> {
        self.last_active.set(None);
        self.writer.borrow_mut().send(&self.stream, header, body)
    }

    fn is_drained(&self) -> bool {
        self.backlog() == 0
    }

    fn backlog(&self) -> usize {
        self.writer.borrow().backlog()
    }
}
