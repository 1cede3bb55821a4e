//! Sums a slice where it lies. Each end reads its own pool, so the whole way between is covered.

use std::collections::VecDeque;
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::cuda::KernelSum;
use kvferry_transports::memory::{Checksum, Region, Strided, add_to_checksum};
use kvferry_transports::reads::Chunk;

use crate::formatter::{Cursor, Extent, Plan, Slice, SlotTable};

/// The CRC-32 of the first bytes of a slice, in packed order.
pub(super) struct RunningSum(Cursor, Checksum);

impl RunningSum {
    pub(super) fn new(slice: Slice) -> Self {
        Self(Cursor::new(slice), Checksum::new())
    }

    /// Adds the slice's next `bytes`, or as many as it has left.
    pub(super) fn add(
        &mut self,
        plan: &Plan<1>,
        extent: &Extent,
        (region, slots): (&Region, &SlotTable),
        mut bytes: usize,
        boxes: &mut Vec<Strided<1>>,
    ) -> Result<(), TransportError> {
        while bytes > 0 {
            let (len, over) = self.0.advance(plan, extent, [slots], bytes, boxes);
            add_to_checksum(&mut self.1, region, boxes)?;
            bytes = if over { 0 } else { bytes - len };
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Checksum {
        self.1
    }
}

/// The sum of what one turn has moved.
pub(super) enum TurnSum {
    Known(Checksum),
    /// Other threads sum the chunk as they send it.
    OfChunk(Arc<Chunk>),
    OfKernel(KernelSum),
}

/// The sums of the slices that have yet to be reported as written, or to be checked.
#[derive(Default)]
pub(super) struct SliceSums {
    current: Vec<TurnSum>,
    posted: VecDeque<Vec<TurnSum>>,
}

impl SliceSums {
    pub(super) fn push(&mut self, sum: Option<TurnSum>, ends_slice: bool) {
        self.current.extend(sum);
        self.posted.extend(ends_slice.then(|| std::mem::take(&mut self.current)));
    }

    /// Lets `add` continue the current slice's sum.
    pub(super) fn update<T>(&mut self, add: impl FnOnce(&mut Checksum) -> T) -> T {
        match self.current.last_mut() {
            Some(TurnSum::Known(sum)) => add(sum),
            _ => {
                let mut sum = Checksum::new();
                let result = add(&mut sum);
                self.current.push(TurnSum::Known(sum));
                result
            }
        }
    }

    /// Whether a kernel has yet to sum a part of the oldest slice.
    pub(super) fn awaits_a_kernel(&self) -> bool {
        let is_unset =
            |turn: &TurnSum| matches!(turn, TurnSum::OfKernel(sum) if sum.get().is_none());
        self.posted.front().is_some_and(|turns| turns.iter().any(is_unset))
    }

    /// The oldest slice's sum. It is known, unless a kernel has failed or the peer has claimed bytes
    /// that were not sent.
    pub(super) fn pop(&mut self) -> Option<u32> {
        let mut whole = Checksum::new();
        for turn in self.posted.pop_front()? {
            whole.combine(&match turn {
                TurnSum::Known(sum) => sum,
                TurnSum::OfChunk(chunk) => chunk.checksum().ok()?,
                TurnSum::OfKernel(sum) => sum.get()?.clone(),
            });
        }
        Some(whole.finalize())
    }
}
