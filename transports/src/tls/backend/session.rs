//! One socket's TLS. No call waits.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, ServerConnection};
use tokio::io::Interest;

use super::identity::Identity;
use super::reasons;
use crate::memory::prefetch;
use crate::syscalls::{receive, send};
use crate::tls::error::TlsError;

/// The most plain text in a record.
const RECORD_BYTES: usize = 16 << 10;
/// The most that one system call moves, which is a data stream's share and its records' headers.
const BATCH_BYTES: usize = (512 << 10) + RECORD_BYTES;
/// This much of the next record is fetched from memory while one is encrypted.
const PREFETCH_BYTES: usize = 4096;

pub(in crate::tls) struct Session {
    connection: Connection,
    /// rustls would ask the socket for 4 KiB at a time.
    received: Box<[u8]>,
    unread: Range<usize>,
    /// The bytes of a write that have been encrypted, but not all sent.
    accepted: usize,
}

struct Sender<'a>(BorrowedFd<'a>);

impl Session {
    pub(in crate::tls) fn new(identity: &Identity, dialed: bool) -> Result<Self, TlsError> {
        let unused_name = ServerName::from(Ipv4Addr::UNSPECIFIED);
        let connection = match dialed {
            true => {
                ClientConnection::new(Arc::clone(&identity.client), unused_name).map(Into::into)
            }
            false => ServerConnection::new(Arc::clone(&identity.server)).map(Into::into),
        };
        let mut connection: Connection = connection.map_err(|it| reasons::of_handshake(&it))?;
        connection.set_buffer_limit(Some(BATCH_BYTES));
        Ok(Self { connection, received: vec![0; BATCH_BYTES].into(), unread: 0..0, accepted: 0 })
    }

    /// Goes as far as it can, and returns what to wait for. In TLS 1.3 a dialer learns that its
    /// certificate was accepted only from the listener's first data, so its handshake lasts till then.
    pub(in crate::tls) fn handshake(
        &mut self,
        socket: BorrowedFd<'_>,
    ) -> Result<Option<Interest>, TlsError> {
        loop {
            let state = self.connection.process_new_packets().map_err(|error| {
                let error = reasons::of_handshake(&error);
                // The alert tells the peer why. It means nothing to one that has no TLS.
                if !matches!(error, TlsError::NotTls) {
                    let _ = self.flush(socket);
                }
                error
            })?;
            match self.flush(socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(Some(Interest::WRITABLE));
                }
                flushed => flushed?,
            }
            let is_done = match self.connection {
                Connection::Client(_) => state.plaintext_bytes_to_read() > 0,
                Connection::Server(_) => !self.connection.is_handshaking(),
            };
            if is_done {
                return Ok(None);
            }
            match self.feed(socket) {
                Ok(true) => {}
                Ok(false) => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(Some(Interest::READABLE));
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Only bytes that have been authenticated reach `into`. The end of the socket counts as the end
    /// of the data, since every message says how long it is.
    pub(in crate::tls) fn read(
        &mut self,
        socket: BorrowedFd<'_>,
        into: &mut [u8],
    ) -> io::Result<usize> {
        let mut filled = 0;
        loop {
            match self.connection.reader().read(&mut into[filled..]) {
                Ok(0) => return Ok(filled),
                Ok(read) => filled += read,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
            // An error of the socket's must not cost the bytes that came before it.
            let has_enough = filled == into.len() || (filled > 0 && self.unread.is_empty());
            if has_enough || !self.feed(socket)? {
                return Ok(filled);
            }
            self.connection.process_new_packets().map_err(io::Error::other)?;
        }
    }

    /// See [`MaybeTls::try_write`](crate::tls::MaybeTls::try_write).
    pub(in crate::tls) fn write(
        &mut self,
        socket: BorrowedFd<'_>,
        slices: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        if self.accepted == 0 {
            self.flush(socket)?;
            self.accepted = self.encrypt(slices)?;
        }
        self.flush(socket).map(|()| std::mem::take(&mut self.accepted))
    }

    /// Returns how many bytes it has taken.
    fn encrypt(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // Short slices share a record.
        if slices.iter().any(|slice| slice.len() < RECORD_BYTES) {
            return self.connection.writer().write_vectored(slices);
        }
        let mut records = slices.iter().flat_map(|slice| slice.chunks(RECORD_BYTES)).peekable();
        let mut taken = 0;
        while let Some(record) = records.next() {
            records.peek().and_then(|next| next.first_chunk::<PREFETCH_BYTES>()).map(prefetch);
            let written = self.connection.writer().write(record)?;
            taken += written;
            if written < record.len() {
                break;
            }
        }
        Ok(taken)
    }

    /// Gives rustls more of what the peer has sent. Returns false if that has ended.
    fn feed(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        if self.unread.is_empty() {
            self.unread = 0..receive(socket, &mut self.received)?;
        }
        if self.unread.is_empty() {
            return Ok(false);
        }
        let taken = self.connection.read_tls(&mut &self.received[self.unread.clone()])?;
        self.unread.start += taken;
        Ok(taken > 0)
    }

    fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Sender(socket))?;
        }
        Ok(())
    }
}

impl Write for Sender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        send(self.0, slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
