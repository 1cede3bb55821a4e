//! A part of a transfer that several threads move, a share each.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::Gate;
use crate::TransportError;
use crate::memory::{Checksum, Region, Strided, split};

/// A share fits in a core's cache, and takes about 150 µs. Both ends of a stream cut a chunk into
/// shares for themselves, so this is a part of the wire format.
pub(super) const SHARE_BYTES: usize = 512 << 10;

/// What has become of a chunk.
#[derive(Debug)]
pub struct Chunk {
    pub(super) gate: Arc<Gate>,
    pub(super) has_checksums: bool,
    /// Each is set once its share has been read out of the pool, or into it.
    sums: Box<[OnceLock<Checksum>]>,
    error: OnceLock<TransportError>,
    unfinished: AtomicUsize,
    finished: Notify,
}

/// Dropping it counts it as finished, whether or not its bytes have moved.
pub(super) struct Share {
    pub(super) chunk: Arc<Chunk>,
    pub(super) index: usize,
    pub(super) boxes: Vec<Strided<1>>,
}

impl Chunk {
    pub(super) fn new(
        gate: &Arc<Gate>,
        boxes: &[Strided<1>],
        has_checksums: bool,
    ) -> (Arc<Self>, Vec<Share>) {
        Self::of_parts(gate, split(boxes, SHARE_BYTES), has_checksums)
    }

    pub(super) fn of_parts(
        gate: &Arc<Gate>,
        parts: Vec<Vec<Strided<1>>>,
        has_checksums: bool,
    ) -> (Arc<Self>, Vec<Share>) {
        let chunk = Arc::new(Self {
            gate: Arc::clone(gate),
            has_checksums,
            sums: parts.iter().map(|_| OnceLock::new()).collect(),
            error: OnceLock::new(),
            unfinished: AtomicUsize::new(parts.len()),
            finished: Notify::new(),
        });
        let share = |(index, boxes)| Share { chunk: Arc::clone(&chunk), index, boxes };
        let shares = parts.into_iter().enumerate().map(share).collect();
        (chunk, shares)
    }

    /// Whether its leg is still running.
    pub fn is_wanted(&self) -> bool {
        self.gate.is_open()
    }

    /// Resolves once its leg has stopped.
    pub async fn abandoned(&self) {
        self.gate.closed().await;
    }

    /// Says why the chunk will not be whole, unless that is known already.
    pub fn fail(&self, error: TransportError) {
        self.error.get_or_init(|| error);
    }

    /// Whether every thread is done with the chunk.
    pub fn is_finished(&self) -> bool {
        self.unfinished.load(Acquire) == 0
    }

    /// Resolves once the chunk [`is_finished`](Self::is_finished).
    pub async fn finished(self: Arc<Self>) {
        let notified = self.finished.notified();
        if !self.is_finished() {
            notified.await;
        }
    }

    /// The chunk's checksum, which is that of no bytes where there are no checksums. It is an error
    /// unless all of the chunk has been read.
    pub fn checksum(&self) -> Result<Checksum, TransportError> {
        let error = || self.error.get().cloned().unwrap_or(TransportError::Closed);
        self.sums.iter().try_fold(Checksum::new(), |mut whole, share| {
            whole.combine(share.get().ok_or_else(error)?);
            Ok(whole)
        })
    }
}

impl Share {
    /// Counts the share as read, and sums it while it is in this core's cache.
    pub(super) fn note_read(&self, region: &Region) -> Result<(), TransportError> {
        let mut sum = Checksum::new();
        if self.chunk.has_checksums {
            crate::memory::add_to_checksum(&mut sum, region, &self.boxes)?;
        }
        self.note_summed(sum);
        Ok(())
    }

    /// Counts the share as read by a kernel, which has summed it if that is wanted.
    pub(super) fn note_summed(&self, sum: Checksum) {
        self.chunk.sums[self.index].get_or_init(|| sum);
    }

    pub(super) fn fail(&self, error: TransportError) {
        self.chunk.fail(error);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.chunk.unfinished.fetch_sub(1, AcqRel) == 1 {
            self.chunk.finished.notify_waiters();
        }
    }
}
