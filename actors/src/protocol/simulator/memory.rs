//! What the slots hold, and who may write to them.

use std::ops::Range;

use super::Situation;
use super::state::{Cell, Content, Slot, World};
use crate::formatter::Slice;

/// A layer of state costs more than a layer of a block, so that mixing them up shows (S7).
pub(super) const STATE_BYTES: u64 = 7;

/// The cells of a slice, in the order in which they travel.
pub(super) fn cells(slice: &Slice, share: &Range<u32>, blocks: u32) -> Vec<Cell> {
    let (layers, blocks) = match slice {
        Slice::Paged { layers, blocks } => (layers.clone(), blocks.clone()),
        Slice::State => (share.clone(), blocks..blocks + 1),
    };
    blocks.flat_map(|block| layers.clone().map(move |layer| Cell { block, layer })).collect()
}

impl World {
    /// Takes the lowest free slots, so that one which comes back is soon used again.
    pub(super) fn lease(&mut self, process: usize, delivery: usize, count: u32) -> Vec<usize> {
        let take = |_| {
            let free = self.processes[process].slots.iter().position(|slot| slot.holder.is_none());
            self.note(Situation::SlotReused, free.is_some());
            let slots = &mut self.processes[process].slots;
            let index = free.unwrap_or(slots.len());
            slots.resize_with(slots.len().max(index + 1), Slot::default);
            slots[index] = Slot { holder: Some(delivery), ..Slot::default() };
            index
        };
        (0..count).map(take).collect()
    }

    /// Gives the caller the first `count` of the delivery's slots, unless it has them already.
    pub(super) fn give_back(&mut self, delivery: usize, count: usize) {
        let state = &self.deliveries[delivery];
        for &slot in state.slots.iter().take(count) {
            self.processes[state.process].slots[slot].holder.take_if(|&mut it| it == delivery);
        }
    }

    pub(super) fn read(&mut self, offer: usize, cell: Cell) -> Content {
        let state = &self.offers[offer];
        let (prompt, pinned) = (state.prompt, state.releases == 0);
        let (held, has_state) = self.prompts[prompt].held[self.stage_of(state.process)];
        let produced = if cell.block == self.prompts[prompt].blocks {
            has_state && state.finished
        } else {
            cell.block < held && (state.finished || cell.block < state.ready[cell.layer as usize])
        };
        self.note(Situation::ReadAfterRelease, !pinned);
        Content { prompt, cell, pinned, produced }
    }

    pub(super) fn write(&mut self, delivery: usize, cell: Cell, content: Content) {
        self.trace("  write", (delivery, cell));
        assert!(self.holds(delivery, cell), "S3: delivery {delivery} wrote to a returned slot");
        assert!(content.produced, "S1: a source touched a block beyond its own prefix");
        let state = &self.deliveries[delivery];
        let slot = &mut self.processes[state.process].slots[state.slots[cell.block as usize]];
        slot.layers[cell.layer as usize] = Some(content);
        self.note(Situation::WriteIntoQuarantine, state.outcome.is_some());
    }

    pub(super) fn holds(&self, delivery: usize, cell: Cell) -> bool {
        self.slot(delivery, cell.block).holder == Some(delivery)
    }

    pub(super) fn slot(&self, delivery: usize, block: u32) -> &Slot {
        let state = &self.deliveries[delivery];
        &self.processes[state.process].slots[state.slots[block as usize]]
    }
}
