//! Checkpoints: the windows and the recurrent state of a prompt at one of its tokens.
//!
//! A checkpoint is cut into *pieces* of one slot each, which follow their block in its chain. So
//! they share the tiers, the order of use and the disk's format with blocks. On its way to or from a
//! pool or a peer, a checkpoint is whole in one of a few *buffers* of host memory.

use std::ops::Range;

use sha2::{Digest as _, Sha256};
use smallvec::smallvec;

use super::index::{Digest, Kind, Link};
use crate::formatter::layout::{StoredBlock, StoredState};
use crate::formatter::{BlockTable, Extent, Retention, SlotTable};

/// A larger checkpoint has one buffer for pools and one for peers. A smaller one has two of each.
const LARGE_BYTES: u64 = 256 << 20;

/// A slot's worth of one component of a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Piece {
    area: u16,
    index: u32,
}

/// Where one component lies in the buffers.
#[derive(Debug)]
struct Area {
    state: StoredState,
    start: u64,
    /// A buffer has slots to spare, since its last piece may end past the component.
    slots_a_buffer: u32,
}

#[derive(Debug)]
pub(super) struct Checkpoints {
    areas: Vec<Area>,
    /// The tokens in one slot of a window.
    block_tokens: u32,
    slot_bytes: u64,
    components: usize,
    /// The digest of the components' shapes, so that no checkpoint is read as another shape.
    shapes: Digest,
    /// How many buffers there are for pools, and as many again for peers.
    pub(super) buffers: u32,
    /// Where the buffers end in the store's host memory.
    pub(super) end: u64,
}

impl Checkpoints {
    /// `None` if this rank holds no window and no state. The buffers lie from `start` on.
    pub(super) fn new(block: &StoredBlock, shapes: Digest, start: u64) -> Option<Self> {
        let block_tokens = block.tokens / block.split.ranks;
        let slots = |state: &StoredState| match state.retention {
            Retention::Window { tokens } | Retention::Chunk { tokens } => {
                tokens.div_ceil(block_tokens) + 1
            }
            _ => 1,
        };
        let bytes: u64 = block.states.iter().map(|it| it.stride * u64::from(slots(it))).sum();
        let (buffers, mut end) = (if bytes > LARGE_BYTES { 1 } else { 2 }, start);
        let area = |state: &StoredState| {
            let slots_a_buffer = slots(state) + block.slot_bytes.div_ceil(state.stride) as u32;
            let start = end;
            end += 2 * u64::from(buffers) * u64::from(slots_a_buffer) * state.stride;
            Area { state: state.clone(), start, slots_a_buffer }
        };
        let areas: Vec<_> = block.states.iter().map(area).collect();
        let (slot_bytes, components) = (block.slot_bytes, block.component_count());
        (!areas.is_empty()).then_some(Self {
            areas,
            block_tokens,
            slot_bytes,
            components,
            shapes,
            buffers,
            end,
        })
    }

    /// Each component's place in the store's host pool: its first byte and its slots.
    pub(super) fn places(&self) -> impl Iterator<Item = (u64, u32)> {
        self.areas.iter().map(|area| (area.start, 2 * self.buffers * area.slots_a_buffer))
    }

    pub(super) fn is_any_named(&self, table: &BlockTable) -> bool {
        self.areas.iter().any(|area| table.slots[area.state.component].is_some())
    }

    /// Whether the table has every component, and all of each window.
    pub(super) fn is_whole_in(&self, table: &BlockTable) -> bool {
        self.areas.iter().all(|Area { state, .. }| {
            let named = table.extent(self.block_tokens).live(state.retention);
            table.slots[state.component].is_some() && named == self.rows(state, table.tokens.end)
        })
    }

    /// The pieces of the checkpoint at token `end`, which lies in `block`.
    pub(super) fn pieces<'a>(
        &self,
        block: &Link<'a>,
        end: u32,
    ) -> impl Iterator<Item = (Piece, Link<'a>)> {
        let name = Sha256::new_with_prefix(block.digest).chain_update(self.shapes);
        let (name, key) =
            (Digest::from(name.chain_update(end.to_le_bytes()).finalize()), block.key);
        let count = self.piece_count(end);
        let of_area =
            move |(area, it)| (0..self.pieces_of(it, end)).map(move |index| Piece { area, index });
        (0..).zip(&self.areas).flat_map(of_area).zip(1_u32..).map(move |(piece, number)| {
            // No key is known whose SHA-256 differs from another in just these bits.
            let mut digest = name;
            digest.iter_mut().zip(number.to_le_bytes()).for_each(|(byte, bits)| *byte ^= bits);
            let (key, kind) =
                if number == count { (key, Kind::Checkpoint(end)) } else { (&[][..], Kind::Piece) };
            (piece, Link { digest, key, kind })
        })
    }

    pub(super) fn piece_count(&self, end: u32) -> u32 {
        self.areas.iter().map(|area| self.pieces_of(area, end)).fold(0, u32::saturating_add)
    }

    /// Where a piece lies in the store's host memory, while it is in a buffer.
    pub(super) fn offset(&self, buffer: u32, Piece { area, index }: Piece) -> u64 {
        let Area { state, start, slots_a_buffer } = &self.areas[usize::from(area)];
        start
            + u64::from(buffer * slots_a_buffer) * state.stride
            + u64::from(index) * self.slot_bytes
    }

    /// The slots of the store's host pool that hold, in `buffer`, the windows and state of `extent`.
    pub(super) fn slots(&self, buffer: u32, extent: &Extent) -> SlotTable {
        let mut table: SlotTable = smallvec![None; self.components];
        for Area { state, slots_a_buffer, .. } in &self.areas {
            let all = self.blocks(state, self.rows(state, extent.tokens.end));
            let wanted = self.blocks(state, extent.live(state.retention));
            let slots = wanted.map(|block| buffer * slots_a_buffer + block - all.start);
            table[state.component] = Some(slots.collect());
        }
        table
    }

    fn pieces_of(&self, Area { state, .. }: &Area, end: u32) -> u32 {
        let bytes = self.blocks(state, self.rows(state, end)).len() as u64 * state.stride;
        bytes.div_ceil(self.slot_bytes).try_into().unwrap_or(u32::MAX)
    }

    fn rows(&self, state: &StoredState, end: u32) -> Range<u32> {
        let (source_block, target_block) = (self.block_tokens, self.block_tokens);
        Extent { tokens: 0..end, source_block, target_block, windows_from: 0 }.live(state.retention)
    }

    fn blocks(&self, state: &StoredState, rows: Range<u32>) -> Range<u32> {
        match state.retention {
            Retention::State { .. } => 0..1,
            _ => rows.start / self.block_tokens..rows.end.div_ceil(self.block_tokens),
        }
    }
}
