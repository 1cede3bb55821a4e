//! Cuts a socket's bytes into frames.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::rc::{Rc, Weak};

use tokio::net::TcpStream;

use super::CHUNK_BYTES;
use crate::frame::{self, PREFIX_BYTES};
use crate::{Link, TransportError};

/// How far to read past the current frame: enough to get several small frames in one call, while
/// leaving few bytes to move to the buffer's front.
const READ_AHEAD: usize = 8 << 10;

pub(super) async fn run(socket: Rc<TcpStream>, link: Weak<Link>) {
    let Err(reason) = read_frames(&socket, &link).await;
    if let Some(link) = link.upgrade() {
        link.close(reason);
    }
}

async fn read_frames(socket: &TcpStream, link: &Weak<Link>) -> Result<Infallible, TransportError> {
    let failed = TransportError::system("read from the peer");
    let mut buffer = vec![0; PREFIX_BYTES + usize::from(u8::MAX) + CHUNK_BYTES + READ_AHEAD];
    let (mut filled, mut wanted) = (0, 0);
    loop {
        socket.readable().await.map_err(&failed)?;
        filled += match socket.try_read(&mut buffer[filled..wanted + READ_AHEAD]) {
            Ok(0) => return Err(TransportError::Closed),
            Ok(read) => read,
            Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
            Err(error) => return Err(failed(error)),
        };
        let mut rest = &buffer[..filled];
        wanted = loop {
            let Some((header_len, body_len)) = frame::lengths(rest) else { break 0 };
            if body_len > CHUNK_BYTES {
                return Err(TransportError::Malformed("a frame over 256 KiB"));
            }
            let Some((header, body)) = frame::take(&mut rest) else {
                break PREFIX_BYTES + header_len + body_len;
            };
            link.upgrade().ok_or(TransportError::Closed)?.receive(header, body);
        };
        let consumed = filled - rest.len();
        if consumed > 0 {
            buffer.copy_within(consumed..filled, 0);
            filled -= consumed;
            // A socket that is always readable must not starve the sessions.
            tokio::task::yield_now().await;
        }
    }
}
