//! Writes frames to a socket, straight from the pool when their runs are long.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice};

use smallvec::{SmallVec, smallvec};

use crate::link::Body;
use crate::memory::{gather, list_runs};
use crate::tls::MaybeTls;
use crate::{TransportError, frame};

/// With more runs than this in a chunk, packing them beats the kernel's walk over the list.
const MAX_VECTORED_RUNS: usize = 128;
/// The capacity that an empty backlog keeps, which is enough for a few chunks.
const KEPT_BACKLOG_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Writer {
    packed: Vec<u8>,
    /// The bytes that the socket has not accepted yet. They are a copy, so no send outlasts a pin
    /// (S4).
    backlog: VecDeque<u8>,
}

impl Writer {
    pub(super) fn backlog(&self) -> usize {
        self.backlog.len()
    }

    pub(super) fn send(
        &mut self,
        socket: &MaybeTls,
        header: &[u8],
        body: Body<'_>,
    ) -> Result<(), TransportError> {
        let prefix = frame::prefix(header, body.len());
        let mut slices: SmallVec<[_; 3]> = smallvec![IoSlice::new(&prefix), IoSlice::new(header)];
        match body {
            Body::Bytes(bytes) => slices.push(IoSlice::new(bytes)),
            Body::Batch(bytes) => slices.push(IoSlice::new(bytes)),
            Body::Runs(region, boxes) => match list_runs(region, boxes, MAX_VECTORED_RUNS)? {
                Some(runs) => slices.extend(runs.into_iter().map(|(at, len)| {
                    // SAFETY: the run lies in a live span (M1, M2), and is pinned, so nothing
                    // writes to it during this call (M3).
                    IoSlice::new(unsafe { std::slice::from_raw_parts(at, len) })
                })),
                None => {
                    self.packed.clear();
                    gather(region, boxes, &mut self.packed)?;
                    slices.push(IoSlice::new(&self.packed));
                }
            },
        }
        let mut unsent = &mut slices[..];
        let written = if self.backlog.is_empty() { write(socket, unsent)? } else { 0 };
        IoSlice::advance_slices(&mut unsent, written);
        unsent.iter().for_each(|slice| self.backlog.extend(&slice[..]));
        Ok(())
    }

    /// Writes some of the backlog, and returns whether the socket took any.
    pub(super) fn flush(&mut self, socket: &MaybeTls) -> Result<bool, TransportError> {
        if self.backlog.is_empty() {
            return Ok(false);
        }
        let (front, back) = self.backlog.as_slices();
        let written = write(socket, &[IoSlice::new(front), IoSlice::new(back)])?;
        self.backlog.drain(..written);
        if self.backlog.is_empty() {
            // A burst of large messages would otherwise keep its memory permanently.
            self.backlog.shrink_to(KEPT_BACKLOG_BYTES);
        }
        Ok(written > 0)
    }
}

fn write(socket: &MaybeTls, slices: &[IoSlice<'_>]) -> Result<usize, TransportError> {
    match socket.try_write(slices) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        result => result.map_err(TransportError::system("write to the peer")),
    }
}
