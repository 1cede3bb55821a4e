//! Which tokens a request is about, where they lie, and how many of them a source has.

use std::ops::Range;

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::layout::PoolLayout;
use super::rows::slot_tokens;
use super::{Keys, Model, Retention, Share};
use crate::errors::check_limit;
use crate::{Error, limits};

/// One component's slots. Those of a small request need no allocation.
pub type SlotList = SmallVec<[u32; 16]>;
/// Slots for each of the model's components, or `None` where the request leaves one out.
pub type SlotTable = SmallVec<[Option<SlotList>; 1]>;

/// A request's tokens, and the block sizes at its two ends.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) tokens: Range<u32>,
    pub(crate) source_block: u32,
    pub(crate) target_block: u32,
    pub(crate) windows_from: u32,
}

impl Extent {
    /// Target blocks in the request.
    pub(crate) fn blocks(&self) -> u32 {
        blocks_touched(&self.tokens, self.target_block) as u32
    }

    /// The valid tokens of some target blocks, counted from the request's first.
    pub(crate) fn tokens_of(&self, blocks: Range<u32>) -> Range<u32> {
        let edge = |block: u32| {
            let token = self.tokens.start.saturating_add(block.saturating_mul(self.target_block));
            token.min(self.tokens.end)
        };
        edge(blocks.start)..edge(blocks.end)
    }

    /// The request's tokens in the block that a key names.
    pub(crate) fn tokens_of_key(&self, key: u32) -> Range<u32> {
        let first = self.tokens.start / self.source_block;
        let edge = |key: u32| {
            (first + key)
                .saturating_mul(self.source_block)
                .clamp(self.tokens.start, self.tokens.end)
        };
        edge(key)..edge(key + 1)
    }

    /// The tokens, or rows of state, that a component has for this request.
    pub(crate) fn live(&self, retention: Retention) -> Range<u32> {
        match retention {
            Retention::Paged | Retention::Compressed { .. } => self.tokens.clone(),
            Retention::Chunk { tokens } => {
                let start = self.tokens.end.saturating_sub(1) / tokens * tokens;
                start.max(self.windows_from)..self.tokens.end
            }
            Retention::Window { tokens } => {
                self.tokens.end.saturating_sub(tokens).max(self.windows_from)..self.tokens.end
            }
            Retention::State { rows } => 0..rows,
        }
    }
}

/// The blocks of an offer or a delivery.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BlockTable {
    /// One key for each `key_tokens` tokens.
    pub keys: Keys,
    /// The tokens that a block spans at the source.
    pub key_tokens: u32,
    /// Positions in the prompt.
    pub tokens: Range<u32>,
    /// Where the tokens lie in the pool.
    pub slots: SlotTable,
    /// Windows leave out the tokens before this one.
    pub windows_from: u32,
}

/// Where a source has the keys of one request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Found {
    /// For each requested key up to the first that is missing, its index in the offer.
    indices: SlotList,
    /// The source's slots, in the request's order.
    pub(crate) slots: SlotTable,
    /// Whether the source has the windows and state that belong to the request's last token.
    pub(crate) state: bool,
}

impl BlockTable {
    pub(crate) fn extent(&self, target_block: u32) -> Extent {
        let (tokens, windows_from) = (self.tokens.clone(), self.windows_from);
        Extent { tokens, source_block: self.key_tokens, target_block, windows_from }
    }

    /// The memory that the table takes.
    pub(crate) fn footprint(&self) -> usize {
        self.keys.footprint()
            + self.slots.iter().flatten().map(|slots| size_of_val(&slots[..])).sum::<usize>()
    }

    /// Whether the table asks for a window or recurrent state of which `share` has a part.
    pub(crate) fn wants_state(&self, model: &Model, share: &Share) -> bool {
        let mut components = model.components().iter().zip(&self.slots).enumerate();
        components.any(|(index, (component, slots))| {
            !component.retention().is_paged() && slots.is_some() && share.includes(index)
        })
    }

    /// Whether the table asks for any window or recurrent state.
    pub(crate) fn names_state(&self, model: &Model) -> bool {
        let mut components = model.components().iter().zip(&self.slots);
        components.any(|(it, slots)| !it.retention().is_paged() && slots.is_some())
    }

    /// A table that names nothing, for the same model.
    pub(crate) fn emptied(&self) -> Self {
        Self {
            key_tokens: self.key_tokens,
            slots: smallvec![None; self.slots.len()],
            ..Self::default()
        }
    }

    /// The rest of a delivery, once its first `blocks` of `block` tokens each have arrived.
    pub(crate) fn without_first(&self, blocks: u32, block: u32, model: &Model) -> Self {
        let start = self.tokens.start + blocks * block;
        let skipped_keys = start / self.key_tokens - self.tokens.start / self.key_tokens;
        let slots = model.components().iter().zip(&self.slots).map(|(component, slots)| {
            let skipped = if component.retention().is_paged() { blocks } else { 0 };
            slots.as_ref().map(|slots| slots[skipped as usize..].into())
        });
        let keys = self.keys.iter().skip(skipped_keys as usize).collect();
        Self { keys, tokens: start..self.tokens.end, slots: slots.collect(), ..*self }
    }

    /// How many of `request`'s first keys this table has.
    pub(crate) fn prefix_of(&self, request: &Self) -> usize {
        self.indices_of(&request.keys).len()
    }

    /// Checks a caller's table against the pool that it is about.
    pub(crate) fn check(&self, model: &Model, pool: &PoolLayout) -> Result<(), Error> {
        self.keys.check()?;
        self.check_bounds(model, pool)?;
        let mut components = model.components().iter().zip(&pool.components).zip(&self.slots);
        components.try_for_each(|((component, layout), slots)| {
            check_distinct(component.name(), slots.as_deref().unwrap_or_default(), layout.slots)
        })
    }

    /// Checks a peer's table (S6). Its own engine has looked for repeats, which could harm only
    /// that peer, and a source with many targets would pay for that search many times.
    pub(crate) fn check_bounds(&self, model: &Model, pool: &PoolLayout) -> Result<(), Error> {
        self.keys.check_bounds()?;
        self.check_tokens(pool.block_tokens)?;
        let extent = self.extent(pool.block_tokens);
        check_length("slot lists", model.components().len(), self.slots.len())?;
        for ((component, layout), slots) in
            model.components().iter().zip(&pool.components).zip(&self.slots)
        {
            let (Some(slots), retention) = (slots, component.retention()) else { continue };
            if !retention.is_paged() && self.keys.is_empty() {
                return Err(Error::Blocks(format!(
                    "`{}` belongs to the prompt's last block, so name at least that block",
                    component.name()
                )));
            }
            let needed = blocks_touched(&extent.live(retention), pool.slot_tokens(retention));
            if slots.len() != needed {
                return check_length(&format!("`{}` slots", component.name()), needed, slots.len());
            }
            check_limit("slots a request", slots.len(), limits::BLOCKS)?;
            let highest = slots.iter().copied().fold(0, u32::max);
            if highest >= layout.slots {
                let component = component.name().into();
                return Err(Error::SlotOutOfRange {
                    component,
                    slot: highest,
                    slots: layout.slots,
                });
            }
        }
        Ok(())
    }

    /// Checks that the tokens start with a block of a pool, and have a key each.
    pub(crate) fn check_tokens(&self, block: u32) -> Result<(), Error> {
        let Range { start, end } = self.tokens;
        check_limit("tokens a prompt", end as usize, limits::TOKENS)?;
        if !(1..=limits::TOKENS).contains(&(self.key_tokens as usize)) {
            return Err(Error::Blocks("a key must name at least one token".into()));
        }
        if start > end || (start < end && start % block != 0) {
            return Err(Error::Blocks(format!(
                "tokens {start}..{end} must rise from a multiple of the pool's {block} a block"
            )));
        }
        let from = self.windows_from;
        if from > 0 && (from >= end || !from.is_multiple_of(block)) {
            return Err(Error::Blocks(format!(
                "windows cannot start at token {from}; name a multiple of the pool's {block} a \
                 block, before token {end}"
            )));
        }
        check_length("keys", blocks_touched(&self.tokens, self.key_tokens), self.keys.len())
    }

    /// Whether this table only adds to `earlier`, as a streamed offer's tables must.
    pub(crate) fn extends(&self, earlier: &Self) -> bool {
        let keeps = |(now, before): (&Option<SlotList>, &Option<SlotList>)| match (now, before) {
            (Some(now), Some(before)) => now.starts_with(before),
            (_, before) => before.is_none(),
        };
        self.tokens.start == earlier.tokens.start
            && self.tokens.end >= earlier.tokens.end
            && self.keys.starts_with(&earlier.keys)
            && self.slots.iter().zip(&earlier.slots).all(keeps)
    }

    pub(crate) fn holds_first_key_of(&self, request: &Self) -> bool {
        request.keys.iter().next().is_some_and(|first| self.keys.iter().any(|key| key == first))
    }

    /// Looks up `request`'s keys in this offer, up to the first that it lacks.
    pub(crate) fn find(&self, request: &Self, model: &Model, share: &Share) -> Found {
        let mut indices = self.indices_of(&request.keys);
        let whole = indices.len() == request.keys.len()
            && indices.last().is_some_and(|&last| last as usize + 1 == self.keys.len());
        let mut state = whole && self.tokens.end == request.tokens.end;
        let mut slots: SlotTable = smallvec![None; self.slots.len()];
        for (index, component) in model.components().iter().enumerate() {
            if request.slots[index].is_none() || !share.includes(index) {
                continue;
            }
            match (component.retention(), &self.slots[index]) {
                (retention, Some(held)) if retention.is_paged() => {
                    slots[index] = Some(indices.iter().map(|&at| held[at as usize]).collect());
                }
                (retention, None) if retention.is_paged() => {
                    (indices, state) = (SlotList::new(), false)
                }
                (retention, Some(held)) => {
                    let [ours, theirs] =
                        [self, request].map(|it| it.extent(0).live(retention).start);
                    state &= ours <= theirs;
                    let block = slot_tokens(retention, self.key_tokens, share.stripes[0].split);
                    let skipped = (theirs / block).saturating_sub(ours / block);
                    slots[index] = Some(held.iter().skip(skipped as usize).copied().collect());
                }
                (_, None) => state = false,
            }
        }
        Found { indices, slots, state }
    }

    fn indices_of(&self, wanted: &Keys) -> SlotList {
        // Nearly always the request is a stretch of the offer, which needs no hashing.
        if let Some(first) = self.keys.position_of(wanted) {
            return (first as u32..(first + wanted.len()) as u32).collect();
        }
        let first = wanted.iter().next();
        let held = (0..).zip(self.keys.iter());
        let stretch = held.clone().skip_while(|&(_, key)| Some(key) != first).zip(wanted.iter());
        let mut indices: SlotList = stretch
            .map_while(|((index, held), wanted)| (held == wanted).then_some(index))
            .collect();
        if (1..wanted.len()).contains(&indices.len()) {
            let by_key: HashMap<_, _> = held.map(|(index, key)| (key, index)).collect();
            let rest = wanted.iter().skip(indices.len());
            indices.extend(rest.map_while(|key| by_key.get(key).copied()));
        }
        indices
    }
}

impl Found {
    /// How many whole target blocks the offer fills, once its tokens before `ready` are written.
    pub(crate) fn blocks(&self, offer: &BlockTable, extent: &Extent, ready: u32) -> u32 {
        let (Range { start, end }, block) = (extent.tokens.clone(), extent.source_block);
        let written = ready.min(offer.tokens.end).saturating_sub(offer.tokens.start);
        let (filled, rest) = (written / block, written % block);
        let full = self.indices.iter().take_while(|&&index| index < filled).count();
        let partial = if self.indices.get(full) == Some(&filled) { rest } else { 0 };
        let reached = start - start % block + full as u32 * block + partial;
        if reached >= end {
            extent.blocks()
        } else {
            reached.saturating_sub(start) / extent.target_block
        }
    }
}

fn blocks_touched(tokens: &Range<u32>, block: u32) -> usize {
    if tokens.is_empty() { 0 } else { (tokens.end.div_ceil(block) - tokens.start / block) as usize }
}

fn check_length(what: &str, expected: usize, found: usize) -> Result<(), Error> {
    if expected == found {
        return Ok(());
    }
    Err(Error::LengthMismatch { what: what.into(), expected, found })
}

fn check_distinct(component: &str, named: &[u32], slots: u32) -> Result<(), Error> {
    // A bitmap beats sorting, unless the pool dwarfs the request. Only sorting names the slot.
    let words = slots.div_ceil(64) as usize;
    if words <= 4 * named.len() {
        let mut seen: SmallVec<[u64; 64]> = smallvec![0; words];
        let mut is_new = |slot: u32| {
            let (word, bit) = (&mut seen[slot as usize / 64], 1 << (slot % 64));
            std::mem::replace(word, *word | bit) & bit == 0
        };
        if named.iter().all(|&slot| is_new(slot)) {
            return Ok(());
        }
    }
    let mut sorted = SlotList::from_slice(named);
    sorted.sort_unstable();

    match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::DuplicateSlot { component: component.into(), slot: pair[0] }),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_slots_are_named_in_small_pools_and_in_large() {
        for slots in [70, 1 << 20] {
            let check = |named: &[u32]| check_distinct("c", named, slots);
            assert!(check(&[slots - 1, 0, 64, 1]).is_ok());
            assert!(matches!(check(&[65, 1, 65]), Err(Error::DuplicateSlot { slot: 65, .. })));
        }
    }

    #[test]
    fn keys_are_found_in_any_order_up_to_the_first_that_is_missing() {
        let keys = |text: &str| text.as_bytes().chunks(1).collect();
        let offer = BlockTable { keys: keys("abcde"), ..BlockTable::default() };
        assert_eq!(offer.indices_of(&keys("bcd"))[..], [1, 2, 3]);
        assert_eq!(offer.indices_of(&keys("bceaxd"))[..], [1, 2, 4, 0]);
        assert!(offer.indices_of(&keys("xa")).is_empty());
    }
}
