//! Cuts a socket's bytes into frames.

use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::frame::{self, PREFIX_BYTES};
use crate::tls::MaybeTls;
use crate::{Link, TransportError};

/// Small enough to stay in a core's cache between the socket and the pool.
pub(super) const CHUNK_BYTES: usize = 256 << 10;
/// How far to read past the current frame: enough to get several small frames in one call, while
/// leaving few bytes to move to the buffer's front.
const READ_AHEAD: usize = 8 << 10;
/// How much to read between two frames. One call then takes the whole answer to a small request.
const FIRST_READ: usize = 128 << 10;

pub(super) struct Reader {
    buffer: Vec<u8>,
    filled: usize,
    /// How far the next read may fill the buffer.
    limit: usize,
}

impl Default for Reader {
    fn default() -> Self {
        let buffer = vec![0; PREFIX_BYTES + usize::from(u8::MAX) + CHUNK_BYTES + READ_AHEAD];
        Self { buffer, filled: 0, limit: FIRST_READ }
    }
}

impl Reader {
    /// Reads once, and gives the link the frames that are then whole. Returns whether bytes came.
    pub(super) fn read(&mut self, socket: &MaybeTls, link: &Link) -> Result<bool, TransportError> {
        let room = &mut self.buffer[self.filled..self.limit];
        self.filled += match socket.try_read(room) {
            Ok(0) => return Err(TransportError::Closed),
            Ok(read) => read,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(TransportError::system("read from the peer")(error)),
        };
        let mut rest = &self.buffer[..self.filled];
        self.limit = loop {
            let Some((header_len, body_len)) = frame::lengths(rest) else { break FIRST_READ };
            if body_len > CHUNK_BYTES {
                return Err(TransportError::Malformed("a frame over 256 KiB"));
            }
            let Some((header, body)) = frame::take(&mut rest) else {
                break PREFIX_BYTES + header_len + body_len + READ_AHEAD;
            };
            catch_unwind(AssertUnwindSafe(|| link.receive(header, body)))
                .map_err(|_| TransportError::Malformed("a frame that could not be handled"))?;
        };
        let consumed = self.filled - rest.len();
        if consumed > 0 {
            self.buffer.copy_within(consumed..self.filled, 0);
            self.filled -= consumed;
        }
        Ok(true)
    }
}
