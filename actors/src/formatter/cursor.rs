//! Walks a plan over a request's slots, a bounded number of bytes at a time.
//!
//! The order is part of the wire format: by component, then by piece, then by layer and part. A
//! piece is a set of evenly spaced rows that lies in one block at both ends.

use std::ops::Range;

use kvferry_transports::memory::Strided;

use super::plan::{ComponentPlan, Origin, PlanePlan};
use super::rows::{Piece, slot_tokens};
use super::{Extent, Plan, SlotTable};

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
    /// The row after this component's last piece, planes done in this piece, and bytes done in this
    /// plane.
    next_row: u32,
    planes_done: usize,
    bytes_done: usize,
}

impl Cursor {
    pub(crate) fn new(slice: Slice) -> Self {
        Self { slice, component: 0, next_row: 0, planes_done: 0, bytes_done: 0 }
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
            (self.component, self.next_row) = (self.component + 1, 0);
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
        let Some((rows, planes)) = component.part_in(&self.slice, extent) else { return true };
        let blocks = component.blocks(extent);
        let next =
            |row: u32| component.selection.first_piece(row.max(rows.start)..rows.end, blocks);
        while let Some(piece) = next(self.next_row) {
            let origins = component.origins(extent, slots, piece);
            while let Some(plane) = planes.get(self.planes_done) {
                let whole = plane.piece(origins, piece.count);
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
            (self.next_row, self.planes_done) = (piece.end(), 0);
        }
        true
    }
}

impl<const N: usize> ComponentPlan<N> {
    /// The tokens that a slot spans, at the source and at the target.
    pub(super) fn blocks(&self, extent: &Extent) -> [u32; 2] {
        let blocks = [extent.source_block, extent.target_block];
        [0, 1].map(|end| slot_tokens(self.retention, blocks[end], self.splits[end]))
    }

    /// The component's rows and planes in `slice`, if it has any.
    pub(super) fn part_in(
        &self,
        slice: &Slice,
        extent: &Extent,
    ) -> Option<(Range<u32>, &[PlanePlan<N>])> {
        let (tokens, planes) = match (slice, self.retention.is_paged()) {
            (Slice::Paged { layers, blocks }, true) => {
                let edge = |layer| self.planes.partition_point(|plane| plane.layer < layer);
                (
                    extent.tokens_of(blocks.clone()),
                    &self.planes[edge(layers.start)..edge(layers.end)],
                )
            }
            (Slice::State, false) => (extent.live(self.retention), &self.planes[..]),
            _ => return None,
        };
        (!planes.is_empty()).then(|| (self.selection.rows_of(tokens), planes))
    }

    /// Where `piece` lies, on each side.
    pub(super) fn origins(&self, extent: &Extent, slots: [&[u32]; N], piece: Piece) -> [Origin; N] {
        let first = extent.live(self.retention).start;
        let token = self.selection.last_token(piece.first);
        std::array::from_fn(|side| {
            let (span, stripe) = self.slots[side];
            let slots_first_row = (token - token % span) / self.selection.row_tokens;
            Origin {
                slot: slots[side][(token / span - first / span) as usize],
                row: stripe.before(piece.first) - stripe.before(slots_first_row),
                step: stripe.local_step(piece.step),
            }
        })
    }
}
