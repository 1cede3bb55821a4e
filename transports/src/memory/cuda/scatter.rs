//! Scatters arriving chunks into device memory, through pinned buffers.

use std::collections::VecDeque;
use std::sync::Arc;

use super::staging_buffer::PooledBuffer;
use super::{CopyBuffers, CopyQueue, CudaError, Fence, KernelSum, Mark, Repeated, STAGED_BYTES};
use crate::TransportError;
use crate::memory::{Direction, Region, Strided, total_len};

/// Each chunk starts at a multiple of this in its buffer, so that wide accesses stay possible.
const ALIGNMENT: usize = 16;

/// Chunks collect in one staging buffer while the previous launch is running, and then go in one
/// launch.
pub struct ScatterQueue {
    queue: CopyQueue,
    filling: Option<Filling>,
    /// Chunks that found no staging buffer. A received chunk is only borrowed, so it is copied
    /// here.
    overflow: VecDeque<Waiting>,
    /// How many chunks have reached a staging buffer.
    staged: u64,
}

type Waiting = (Vec<u8>, Arc<Region>, Vec<Strided<1>>, Option<KernelSum>);

struct Filling {
    staging: PooledBuffer,
    regions: Vec<Arc<Region>>,
    sums: Vec<KernelSum>,
    len: usize,
}

impl ScatterQueue {
    /// An empty queue.
    pub fn new(buffers: CopyBuffers) -> Self {
        Self { queue: CopyQueue::new(buffers), filling: None, overflow: VecDeque::new(), staged: 0 }
    }

    /// Takes `dense` for the windows of `boxes`. It is in place once a later fence has passed.
    pub fn scatter(
        &mut self,
        dense: &[u8],
        (region, boxes): (&Arc<Region>, &[Strided<1>]),
        sum: Option<KernelSum>,
    ) -> Result<(), TransportError> {
        if total_len(boxes) != dense.len()
            || dense.len() > STAGED_BYTES
            || boxes.len() > Repeated::LIMITS.0
        {
            return Err(TransportError::OutOfBounds);
        }
        self.queue.copies += 1;
        if self.is_behind() || !self.stage(dense, (region, boxes), &sum) {
            self.overflow.push_back((dense.to_vec(), Arc::clone(region), boxes.to_vec(), sum));
        }
        Ok(())
    }

    /// Whether chunks come faster than the GPU takes them. Their senders must then be held up (S8).
    pub fn is_behind(&self) -> bool {
        !self.overflow.is_empty()
    }

    /// Whether any chunk is not in place yet.
    pub fn is_busy(&self) -> bool {
        self.queue.is_busy() || self.filling.is_some()
    }

    /// The mark for a session that starts now.
    pub fn mark(&self) -> Mark {
        self.queue.mark()
    }

    /// A fence after every chunk received so far.
    pub fn fence(&self, since: Mark) -> Fence {
        self.queue.fence(since)
    }

    /// Returns whether any launch has finished.
    pub fn poll(&mut self) -> bool {
        let finished = self.queue.poll();
        while let Some(chunk) = self.overflow.pop_front() {
            if !self.stage(&chunk.0, (&chunk.1, &chunk.2), &chunk.3) {
                self.overflow.push_front(chunk);
                break;
            }
        }
        if !self.queue.is_busy() {
            self.launch();
        }
        finished
    }

    /// Copies a chunk into a staging buffer. Returns false if none is free.
    fn stage(
        &mut self,
        dense: &[u8],
        (region, boxes): (&Arc<Region>, &[Strided<1>]),
        sum: &Option<KernelSum>,
    ) -> bool {
        let fits = |it: &Filling| {
            it.len + dense.len() <= STAGED_BYTES && it.staging.table.has_room(boxes.len(), 0)
        };
        if !self.filling.as_ref().is_some_and(fits) {
            self.launch();
            self.filling = self.queue.free.pop().map(|staging| Filling {
                staging,
                regions: Vec::new(),
                sums: Vec::new(),
                len: 0,
            });
        }
        let Some(Filling { staging, regions, sums, len }) = &mut self.filling else { return false };
        let (device, bytes) = (staging.device(), *len..*len + dense.len());
        staging.buffer()[bytes.clone()].copy_from_slice(dense);
        if !regions.iter().any(|known| Arc::ptr_eq(known, region)) {
            regions.push(Arc::clone(region));
        }
        let (pool, buffer) = ((device, &**region), staging.dense(bytes.clone()));
        let listed =
            staging.table.push_dense(Direction::Scatter, pool, boxes, buffer, sum.is_some());
        // A chunk that could not be listed may still have taken a checksum's place.
        let sum = sum.clone().filter(|_| listed.is_ok()).unwrap_or_default();
        sums.resize(staging.table.sums.len(), sum);
        let failed = |error: TransportError| CudaError::Failed {
            action: "place a chunk",
            reason: error.to_string(),
        };
        self.queue.record_failure(self.staged + 1, listed.map_err(failed));
        (*len, self.staged) = (bytes.end.next_multiple_of(ALIGNMENT), self.staged + 1);
        true
    }

    fn launch(&mut self) {
        if let Some(Filling { staging, regions, sums, .. }) = self.filling.take() {
            self.queue.launch(staging, regions, (self.staged, sums), None);
        }
    }
}
