//! Copies a chunk between a pool and a buffer of a ring: by threads on the host, by a kernel on a GPU.

use std::cell::RefCell;
use std::sync::Arc;

use super::Gate;
use super::chunk::{Chunk, SHARE_BYTES, Share};
use super::workers::Workers;
use crate::TransportError;
use crate::memory::cuda::{CopyQueue, KernelSum};
use crate::memory::{self, Direction, Region, Stores, Strided, split};

/// The threads that fill and empty an engine's rings in host memory. They start with the first chunk.
pub struct RingThreads(Workers);

impl RingThreads {
    /// This many of them.
    pub fn new(threads: usize) -> Self {
        Self(Workers::new("ring", threads))
    }
}

/// A chunk that has no buffer yet. Dropping it finishes the chunk, with nothing copied.
pub struct RingChunk {
    chunk: Arc<Chunk>,
    shares: Vec<Share>,
}

impl RingChunk {
    /// The chunk of `boxes` in the gate's pool.
    pub fn new((gate, boxes): (&Arc<Gate>, &[Strided<1>]), has_checksums: bool) -> Self {
        let share_bytes = if gate.device_region().is_some() { usize::MAX } else { SHARE_BYTES };
        let (chunk, shares) = Chunk::of_parts(gate, split(boxes, share_bytes), has_checksums);
        Self { chunk, shares }
    }

    /// What becomes of it.
    pub fn chunk(&self) -> Arc<Chunk> {
        Arc::clone(&self.chunk)
    }

    /// Whether its leg is still running.
    pub fn is_wanted(&self) -> bool {
        self.chunk.is_wanted()
    }

    /// Copies between the pool and the bytes at `offset` of `ring`, which the caller must keep to
    /// itself until this resolves (M3). A pool on a GPU needs that GPU's `queue`. The error is
    /// `Closed` if the leg stopped first.
    pub async fn copy(
        self,
        direction: Direction,
        (ring, offset): (&Arc<Region>, usize),
        (threads, queue): (&RingThreads, Option<&RefCell<CopyQueue>>),
    ) -> Result<(), TransportError> {
        for share in self.shares {
            if let Some(queue) = queue {
                let launched = copy_on_device(direction, &share, (ring, offset), queue).await;
                launched.unwrap_or_else(|error| share.fail(error));
                continue;
            }
            let (ring, offset) =
                (Arc::clone(ring), offset.saturating_add(share.index * SHARE_BYTES));
            let queued = threads.0.push(move |_| {
                // The bytes are read again at once, by a put or a checksum, or else not for long.
                let is_last_use = direction == Direction::Scatter && !share.chunk.has_checksums;
                let stores = if is_last_use { Stores::Streaming } else { Stores::Cached };
                let copied = share.chunk.gate.enter(|pool| {
                    memory::copy_dense(direction, (pool, &share.boxes), (&ring, offset), stores)?;
                    share.note_read(pool)
                });
                copied.and_then(Result::err).into_iter().for_each(|error| share.fail(error));
            });
            queued.unwrap_or_else(|error| self.chunk.fail(error));
        }
        Arc::clone(&self.chunk).finished().await;
        self.chunk.checksum().map(drop)
    }
}

async fn copy_on_device(
    direction: Direction,
    share: &Share,
    ring: (&Arc<Region>, usize),
    queue: &RefCell<CopyQueue>,
) -> Result<(), TransportError> {
    while !queue.borrow().has_room() {
        let landing = queue.borrow().next_landing(queue.borrow().mark());
        // Another session's failure leaves room too.
        let _ = landing.passed().await;
    }
    let Some(inside) = share.chunk.gate.hold() else { return Ok(()) };
    let sum = share.chunk.has_checksums.then(KernelSum::default);
    let pool = (&inside.region, &*share.boxes);
    let fence = queue.borrow_mut().copy_dense(direction, pool, ring, sum.clone())?;
    // Only a kernel that writes the pool has to stay inside the gate (S3).
    let _inside = (direction == Direction::Scatter).then_some(inside);
    fence.passed().await?;
    share.note_summed(sum.and_then(|sum| sum.get().cloned()).unwrap_or_default());
    Ok(())
}
