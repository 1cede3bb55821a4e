//! A store's memory and files, and the copies between them and a pool.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::memory::{AXES, CopyPool, Place, Region, Stores, Strided, cuda};
use smallvec::smallvec;

use super::disk::Disk;
use super::index::{Location, Move, Tag};
use super::job::{Direction, Leased};
use crate::formatter::layout::StoredBlock;
use crate::formatter::{Cursor, Extent, Plan, Share, Side, Slice, SlotTable};
use crate::ledger::Traffic;
use crate::pool::PoolCore;
use crate::{Cause, Shard, Tier};

#[derive(Debug)]
pub(super) struct Media {
    pub(super) block: StoredBlock,
    pub(super) shard: Shard,
    /// The host tier's slots, then one for each worker, then those for staging.
    pub(super) host: Arc<PoolCore>,
    pub(super) device: Option<Region>,
    pub(super) disk: Option<Disk>,
}

/// One worker's buffers and copy pool.
pub(super) struct Scratch {
    /// A host slot of its own, for blocks that go between the disk and anything but the host tier.
    pub(super) bounce: Location,
    copy_pool: CopyPool,
    boxes: Vec<Strided<2>>,
    next_boxes: Vec<Strided<2>>,
}

impl Scratch {
    pub(super) fn new(slot: u32) -> Self {
        Self {
            bounce: Location { tier: Tier::Host, slot },
            copy_pool: CopyPool::new(1),
            boxes: Vec::new(),
            next_boxes: Vec::new(),
        }
    }
}

impl Media {
    /// Copies a whole block from one tier to another.
    pub(super) fn move_block(
        &self,
        Move { tag, from, to }: Move,
        scratch: &mut Scratch,
    ) -> Result<(), Cause> {
        match (from.tier, to.tier, &self.disk) {
            (Tier::Host, Tier::Disk, Some(disk)) => self.write(disk, &tag, from, to.slot),
            (Tier::Disk, Tier::Host, Some(disk)) => self.read(disk, &tag, from.slot, to),
            (Tier::Disk, ..) | (_, Tier::Disk, _) => {
                self.move_block(Move { tag, from, to: scratch.bounce }, scratch)?;
                self.move_block(Move { tag, from: scratch.bounce, to }, scratch)
            }
            _ => {
                let place =
                    |location| Place { offset: self.bytes_of(location).start, ..Place::default() };
                let whole =
                    Strided::new(self.block.slot_bytes as usize, [1; AXES], [from, to].map(place));
                let regions = [self.region(from.tier), self.region(to.tier)];
                copy(&mut scratch.copy_pool, regions, &[whole], Stores::Streaming)
            }
        }
    }

    /// Copies the tokens of some keys between a pool and their slots in one memory tier. They are
    /// visible on return.
    pub(super) fn pool_copy(
        &self,
        (leased, direction): (&Leased, Direction),
        (tier, keys): (Tier, impl Iterator<Item = (u32, u32)>),
        (scratch, stores): (&mut Scratch, Stores),
    ) -> Result<(), Cause> {
        let mut regions = [&*leased.pool.region, self.region(tier)];
        if direction == Direction::IntoPool {
            regions.reverse();
        }
        scratch.boxes.clear();
        keys.for_each(|key| self.list_boxes((leased, direction), key, scratch));
        copy(&mut scratch.copy_pool, regions, &scratch.boxes, stores)
    }

    fn list_boxes(
        &self,
        (Leased { pool, table }, direction): (&Leased, Direction),
        (key, slot): (u32, u32),
        scratch: &mut Scratch,
    ) {
        let (tokens, block) =
            (table.extent(pool.block_tokens()).tokens_of_key(key), pool.block_tokens());
        let [first, last] =
            [tokens.start, tokens.end - 1].map(|at| ((at - table.tokens.start) / block) as usize);
        let paged = table.slots.iter().zip(&self.host.layout.components);
        let paged = paged.map(|(slots, stored)| slots.as_ref().filter(|_| stored.slots > 0));
        let in_pool: SlotTable = paged.map(|slots| Some(slots?[first..=last].into())).collect();
        let in_store = smallvec![Some(smallvec![slot]); in_pool.len()];
        let slots = if direction == Direction::IntoPool {
            [&in_store, &in_pool]
        } else {
            [&in_pool, &in_store]
        };
        let extent = Extent {
            tokens,
            source_block: self.block.tokens,
            target_block: block,
            windows_from: 0,
        };
        let mut cursor =
            Cursor::new(Slice::Paged { layers: self.shard.layers(), blocks: 0..u32::MAX });
        let plan = &self.plans(pool)[direction as usize];
        loop {
            let (_, over) =
                cursor.advance(plan, &extent, slots, usize::MAX, &mut scratch.next_boxes);
            scratch.boxes.append(&mut scratch.next_boxes);
            if over {
                return;
            }
        }
    }

    pub(super) fn whole_block(&self, time: Duration) -> Traffic {
        Traffic { blocks: 1, bytes: self.block.bytes, time }
    }

    pub(super) fn part_of_block(&self, leased: &Leased, key: u32, time: Duration) -> Traffic {
        let tokens = leased.table.extent(self.block.tokens).tokens_of_key(key).len() as u64;
        Traffic { blocks: 1, bytes: tokens * self.token_bytes(leased), time }
    }

    /// The bytes of one token, in the components that the table names.
    pub(super) fn token_bytes(&self, Leased { pool, table }: &Leased) -> u64 {
        self.plans(pool)[0].cost(&table.extent(self.block.tokens), &table.slots).token_bytes
    }

    fn plans<'a>(&self, pool: &'a PoolCore) -> &'a [Plan<2>; 2] {
        pool.store_plans.get_or_init(|| {
            let whole = Share::new(&pool.model, &self.shard, &self.shard, 0);
            let [own, store] =
                [pool, &self.host].map(|pool| Side { shard: &self.shard, layout: &pool.layout });
            [[own, store], [store, own]]
                .map(|sides| Plan::between(&pool.model, &whole, sides).fused())
        })
    }

    fn write(&self, disk: &Disk, tag: &Tag, from: Location, slot: u32) -> Result<(), Cause> {
        disk.write(slot, tag, (&self.host.region, self.bytes_of(from))).map_err(|error| {
            tracing::warn!(%error, "a block could not be written to the disk tier");
            Cause::Storage(format!("cannot write to the disk tier: {error}"))
        })
    }

    /// A block that cannot be read, or is damaged, is a miss.
    fn read(&self, disk: &Disk, tag: &Tag, slot: u32, to: Location) -> Result<(), Cause> {
        disk.read(slot, tag, (&self.host.region, self.bytes_of(to))).map_err(|error| {
            tracing::warn!(%error, slot, "a block of the disk tier was dropped");
            Cause::NotFound
        })
    }

    fn region(&self, tier: Tier) -> &Region {
        self.device.as_ref().filter(|_| tier == Tier::Device).unwrap_or(&self.host.region)
    }

    fn bytes_of(&self, location: Location) -> Range<usize> {
        let len = self.block.slot_bytes as usize;
        location.slot as usize * len..(location.slot as usize + 1) * len
    }
}

fn copy(
    copy_pool: &mut CopyPool,
    regions: [&Region; 2],
    boxes: &[Strided<2>],
    stores: Stores,
) -> Result<(), Cause> {
    match regions.iter().any(|region| region.device().is_some()) {
        true => cuda::copy(regions, boxes).map_err(|error| Cause::Device(error.to_string())),
        false => copy_pool
            .copy(regions, boxes, stores, None)
            .map_err(|error| Cause::Storage(error.to_string())),
    }
}
