//! The oracle, and a slot allocator that keeps a canary in every free slot.
//!
//! A block's bytes depend on its key alone, so they are right or wrong whichever offer served it.
//! At a target, a damaged canary is a late write (S3). At a source, the canary replaces a block as
//! soon as its pin is released, so a late read delivers wrong bytes (S4).

use std::collections::VecDeque;
use std::sync::Arc;

use kvferry::{Blocks, Component, Dtype, Engine, Error, Model, Pool, PoolSpec, Quarantine};

use crate::Result;

pub(crate) const LAYERS: u32 = 4;
pub(crate) const BLOCK_TOKENS: u32 = 16;
const KV: &str = "attention";
/// Keys are below this, and the canary of slot `n` is the block of the key `CANARY + n`.
pub(crate) const CANARY: u64 = 1 << 47;

/// Its blocks have 128 KiB.
pub(crate) fn model() -> Result<Model> {
    Ok(Model::new("chaos", LAYERS, [Component::attention(0..LAYERS, 4, 128, Dtype::Bf16)])?)
}

pub(crate) struct Slots {
    pool: Pool,
    count: u32,
    /// The slot that was freed first is reused first, so that each canary stays as long as it can.
    free: VecDeque<u32>,
    quarantined: Vec<Quarantine>,
    /// Slots whose transfer's handle was dropped. They are free once the pool lends them.
    abandoned: Vec<u32>,
}

impl Slots {
    pub(crate) fn allocate(engine: &Engine, count: u32, device: Option<u32>) -> Result<Self> {
        let spec = device.into_iter().fold(PoolSpec::new(count, BLOCK_TOKENS), PoolSpec::device);
        Self::new(engine.allocate(&spec)?, count)
    }

    /// The engine holds `token` for as long as it holds the memory, which is then unmapped.
    pub(crate) fn register(engine: &Engine, count: u32, token: Arc<()>) -> Result<Self> {
        let spec = PoolSpec::new(count, BLOCK_TOKENS);
        let bytes = spec.bytes(engine.model(), engine.shard())?;
        let mut memory = memmap2::MmapMut::map_anon(bytes as usize)?;
        let base = memory.as_mut_ptr();
        // SAFETY: the mapping has the spec's size, the pool owns it, and only guards touch it.
        let pool = unsafe {
            engine.register(&spec, (memory, token), |plane| {
                (base.add(plane.offset as usize), plane.strides)
            })
        };
        Self::new(pool?, count)
    }

    fn new(pool: Pool, count: u32) -> Result<Self> {
        let (free, quarantined, abandoned) = Default::default();
        let mut slots = Self { pool, count, free, quarantined, abandoned };
        (0..count).try_for_each(|slot| slots.release(slot))?;
        Ok(slots)
    }

    pub(crate) fn available(&self) -> usize {
        self.free.len()
    }

    pub(crate) fn in_use(&self) -> usize {
        self.count as usize - self.free.len()
    }

    /// Makes the next slots to be taken as nearly consecutive as they can be.
    pub(crate) fn sort(&mut self) {
        self.free.make_contiguous().sort_unstable();
    }

    /// Takes `count` slots, which must be available.
    pub(crate) fn take(&mut self, count: usize) -> Result<Vec<u32>> {
        let slots: Vec<_> = self.free.drain(..count).collect();
        slots.iter().try_for_each(|&slot| self.check_canary(slot))?;
        Ok(slots)
    }

    pub(crate) fn blocks(&self, keys: &[u64], slots: &[u32]) -> Blocks {
        Blocks::new(&self.pool, keys.iter().map(|key| key.to_be_bytes()), slots.iter().copied())
    }

    /// Takes back the slots of a transfer that has ended, apart from those in its quarantine.
    pub(crate) fn give_back(&mut self, slots: &[u32], held: Option<Quarantine>) -> Result<()> {
        let is_held = |slot| held.as_ref().is_some_and(|held| held.slots(KV).contains(slot));
        slots.iter().filter(|slot| !is_held(slot)).try_for_each(|&slot| self.release(slot))?;
        self.quarantined.extend(held);
        Ok(())
    }

    pub(crate) fn abandon(&mut self, slots: Vec<u32>) {
        self.abandoned.extend(slots);
    }

    /// Frees the quarantined and abandoned slots that the engine has finished with.
    pub(crate) fn reclaim(&mut self) -> Result<()> {
        let lifted: Vec<_> = self.quarantined.extract_if(.., |held| held.is_lifted()).collect();
        lifted.iter().flat_map(|held| held.slots(KV)).try_for_each(|&slot| self.release(slot))?;
        let is_idle =
            |slot: &mut u32| !matches!(self.pool.write(KV, *slot), Err(Error::SlotBusy { .. }));
        let idle: Vec<_> = self.abandoned.extract_if(.., is_idle).collect();
        idle.into_iter().try_for_each(|slot| self.release(slot))
    }

    pub(crate) fn check_canaries(&self) -> Result<()> {
        self.free.iter().try_for_each(|&slot| self.check_canary(slot))
    }

    pub(crate) fn fill(&self, slot: u32, key: u64) -> Result<()> {
        let mut guard = self.pool.write(KV, slot)?;
        for (plane, (layer, part)) in planes().enumerate() {
            let words = guard.plane_mut(layer, part)?.as_chunks_mut().0;
            words.iter_mut().zip(first_word(key, plane)..).for_each(|(to, word)| {
                *to = word.to_le_bytes();
            });
        }
        Ok(())
    }

    /// Checks that `slot` holds the block of `key`, and returns how many bytes that is.
    pub(crate) fn verify(&self, slot: u32, key: u64) -> Result<u64> {
        let (guard, mut bytes) = (self.pool.read(KV, slot)?, 0);
        for (plane, (layer, part)) in planes().enumerate() {
            let words = guard.plane(layer, part)?.as_chunks().0;
            let mut pairs =
                words.iter().map(|word| u64::from_le_bytes(*word)).zip(first_word(key, plane)..);
            if let Some((found, due)) = pairs.find(|(found, due)| found != due) {
                let (found, due) = (describe(found), describe(due));
                return Err(format!("slot {slot} has {found} in place of {due}").into());
            }
            bytes += size_of_val(words) as u64;
        }
        Ok(bytes)
    }

    fn release(&mut self, slot: u32) -> Result<()> {
        self.fill(slot, CANARY + u64::from(slot))
            .map_err(|error| format!("a slot that was returned is still in use: {error}"))?;
        self.free.push_back(slot);
        Ok(())
    }

    fn check_canary(&self, slot: u32) -> Result<()> {
        self.verify(slot, CANARY + u64::from(slot))
            .map_err(|error| format!("a late write damaged a canary: {error}"))?;
        Ok(())
    }
}

fn planes() -> impl Iterator<Item = (u32, &'static str)> {
    (0..LAYERS).flat_map(|layer| [(layer, "k"), (layer, "v")])
}

/// No word is the same as one of another key, plane or position.
fn first_word(key: u64, plane: usize) -> u64 {
    key << 16 | (plane as u64) << 12
}

fn describe(word: u64) -> String {
    let (key, plane, position) = (word >> 16, word >> 12 & 0xf, word & 0xfff);
    match key.checked_sub(CANARY) {
        Some(slot) => format!("word {position} of plane {plane} of slot {slot}'s canary"),
        None => format!("word {position} of plane {plane} of key {key:#x}"),
    }
}
