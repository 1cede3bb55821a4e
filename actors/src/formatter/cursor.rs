//! Walks a plan over a request's slots, a bounded number of bytes at a time.
//!
//! The order is part of the wire format: by component, then by piece, then by layer and part. A
//! piece is a stretch of tokens that lies in one block at both ends.

use std::ops::Range;

use kvferry_transports::memory::Strided;

use super::plan::{ComponentPlan, PlanePlan};
use super::{Extent, Plan, Retention, SlotTable};

/// Longer boxes are cut, so that copy threads can share them.
const MAX_BOX_BYTES: usize = 128 << 10;
/// Bounds the list when planes are tiny. A target refuses a chunk to read that needs more.
pub(crate) const MAX_BOXES: usize = 2048;

/// A part of a request that a source sends in one go.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Slice {
    /// Some layers of some target blocks, in every component that grows with the prompt.
    Paged { layers: Range<u32>, blocks: Range<u32> },
    /// The windows and the recurrent state.
    State,
}

/// A position in a slice.
#[derive(Debug)]
pub(crate) struct Cursor {
    slice: Slice,
    component: usize,
    /// Tokens done in this component, planes done in this piece, and bytes done in this plane.
    tokens_done: u32,
    planes_done: usize,
    bytes_done: usize,
}

impl Cursor {
    pub(crate) fn new(slice: Slice) -> Self {
        Self { slice, component: 0, tokens_done: 0, planes_done: 0, bytes_done: 0 }
    }

    pub(crate) fn slice(&self) -> &Slice {
        &self.slice
    }

    /// Replaces `boxes` with the slice's next bytes, at most `budget` of them. Returns how many,
    /// and whether the slice is over.
    pub(crate) fn advance<const N: usize>(
        &mut self,
        plan: &Plan<N>,
        extent: &Extent,
        slots: [&SlotTable; N],
        budget: usize,
        boxes: &mut Vec<Strided<N>>,
    ) -> (usize, bool) {
        boxes.clear();
        let mut left = budget;
        while let Some(component) = plan.components.get(self.component) {
            let lists = slots.map(|table| table[self.component].as_deref());
            if lists.iter().all(Option::is_some) {
                let lists = lists.map(Option::unwrap_or_default);
                if !self.walk(component, extent, lists, &mut left, boxes) {
                    return (budget - left, false);
                }
            }
            (self.component, self.tokens_done) = (self.component + 1, 0);
        }
        (budget - left, true)
    }

    /// Returns false if the budget or the list ran out before the component did.
    fn walk<const N: usize>(
        &mut self,
        component: &ComponentPlan<N>,
        extent: &Extent,
        slots: [&[u32]; N],
        left: &mut usize,
        boxes: &mut Vec<Strided<N>>,
    ) -> bool {
        let Some((tokens, planes)) = component.part_in(&self.slice, extent) else { return true };
        while !planes.is_empty() && tokens.start + self.tokens_done < tokens.end {
            let first = tokens.start + self.tokens_done;
            let count = piece_len(extent, component.retention, &(first..tokens.end));
            let origins = component.origins(extent, slots, first);
            while let Some(plane) = planes.get(self.planes_done) {
                let whole = plane.piece(origins, count);
                while self.bytes_done < whole.window.end {
                    let len = (whole.window.end - self.bytes_done).min(MAX_BOX_BYTES).min(*left);
                    if len == 0 || boxes.len() == MAX_BOXES {
                        return false;
                    }
                    boxes.push(Strided { window: self.bytes_done..self.bytes_done + len, ..whole });
                    (self.bytes_done, *left) = (self.bytes_done + len, *left - len);
                }
                (self.planes_done, self.bytes_done) = (self.planes_done + 1, 0);
            }
            (self.tokens_done, self.planes_done) = (self.tokens_done + count, 0);
        }
        true
    }
}

/// How many tokens the first piece of `tokens` has.
pub(super) fn piece_len(extent: &Extent, retention: Retention, tokens: &Range<u32>) -> u32 {
    let cuts = match retention {
        Retention::State { rows } => [rows; 2],
        _ => [extent.source_block, extent.target_block],
    };
    let [a, b] = cuts.map(|block| block - tokens.start % block);
    a.min(b).min(tokens.end - tokens.start)
}

impl<const N: usize> ComponentPlan<N> {
    /// The component's tokens and planes in `slice`, if it has any.
    pub(super) fn part_in(
        &self,
        slice: &Slice,
        extent: &Extent,
    ) -> Option<(Range<u32>, &[PlanePlan<N>])> {
        match (slice, self.retention) {
            (Slice::Paged { layers, blocks }, Retention::Paged) => {
                let edge = |layer| self.planes.partition_point(|plane| plane.layer < layer);
                Some((
                    extent.tokens_of(blocks.clone()),
                    &self.planes[edge(layers.start)..edge(layers.end)],
                ))
            }
            (Slice::Paged { .. }, _) | (Slice::State, Retention::Paged) => None,
            (Slice::State, _) => Some((extent.live(self.retention), &self.planes)),
        }
    }

    /// The slot and the row of `token`, on each side.
    pub(super) fn origins(
        &self,
        extent: &Extent,
        slots: [&[u32]; N],
        token: u32,
    ) -> [(u32, u32); N] {
        let first = extent.live(self.retention).start;
        std::array::from_fn(|side| {
            let rows = self.rows[side];
            (slots[side][(token / rows - first / rows) as usize], token % rows)
        })
    }
}

impl<const N: usize> PlanePlan<N> {
    /// The box of `tokens` tokens that start at a slot and a row on each side.
    pub(super) fn piece(&self, origins: [(u32, u32); N], tokens: u32) -> Strided<N> {
        let (mut counts, mut places) = (self.counts, self.places);
        counts[self.token_axis] = tokens as usize;
        for ((place, slot_stride), (slot, row)) in
            places.iter_mut().zip(self.slot_strides).zip(origins)
        {
            place.offset +=
                slot as usize * slot_stride + row as usize * place.strides[self.token_axis];
        }
        Strided::new(self.run, counts, places)
    }
}
