//! A store's memory and files, and the copies between them and a pool.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::memory::{AXES, CopyPool, Place, Region, Stores, Strided, cuda};
use smallvec::smallvec;

use super::checkpoint::Checkpoints;
use super::disk::Disk;
use super::index::{Kind, Location, Move, Tag};
use super::job::{Direction, Leased};
use crate::formatter::layout::StoredBlock;
use crate::formatter::{Cost, Cursor, Extent, Plan, Share, Side, Slice, SlotTable};
use crate::ledger::Traffic;
use crate::pool::PoolCore;
use crate::{Cause, Shard, Tier};

#[derive(Debug)]
pub(super) struct Media {
    pub(super) block: StoredBlock,
    pub(super) shard: Shard,
    /// The host tier's slots, two for each worker, those for staging, and the checkpoints' buffers.
    pub(super) host: Arc<PoolCore>,
    pub(super) device: Option<Region>,
    pub(super) disk: Option<Disk>,
}

/// One worker's buffers and copy pool.
pub(super) struct Scratch {
    /// A host slot of its own, for blocks that go between the disk and anything but the host tier.
    pub(super) bounce: Location,
    /// Another, for a block that trades places with one in a faster tier.
    pub(super) swap: Location,
    copy_pool: CopyPool,
    boxes: Vec<Strided<2>>,
    next_boxes: Vec<Strided<2>>,
}

impl Scratch {
    pub(super) const SLOTS: u32 = 2;

    pub(super) fn new(slot: u32) -> Self {
        Self {
            bounce: Location { tier: Tier::Host, slot },
            swap: Location { tier: Tier::Host, slot: slot + 1 },
            copy_pool: CopyPool::new(1),
            boxes: Vec::new(),
            next_boxes: Vec::new(),
        }
    }
}

/// A slot's worth of bytes, at this offset in a tier.
#[derive(Debug, Clone, Copy)]
pub(super) struct Spot(pub(super) Tier, pub(super) u64);

impl Media {
    pub(super) fn spot(&self, Location { tier, slot }: Location) -> Spot {
        Spot(tier, u64::from(slot) * self.block.slot_bytes)
    }

    pub(super) fn carry_out(&self, it: &Move, scratch: &mut Scratch) -> Result<(), Cause> {
        let ends = [it.from, it.to].map(|end| self.spot(end));
        self.move_block(&it.tag, ends, scratch).inspect_err(|_| self.abandon(it.to))
    }

    /// See [`Disk::abandon`]. A slot in memory needs nothing.
    pub(super) fn abandon(&self, Location { tier, slot }: Location) {
        self.disk.iter().filter(|_| tier == Tier::Disk).for_each(|disk| disk.abandon(slot));
    }

    /// Copies a whole block from one place to another.
    pub(super) fn move_block(
        &self,
        tag: &Tag,
        [from, to]: [Spot; 2],
        scratch: &mut Scratch,
    ) -> Result<(), Cause> {
        let slot = |spot: Spot| (spot.1 / self.block.slot_bytes) as u32;
        match (from.0, to.0, &self.disk) {
            (Tier::Host, Tier::Disk, Some(disk)) => self.write(disk, tag, from, slot(to)),
            (Tier::Disk, Tier::Host, Some(disk)) => self.read(disk, tag, slot(from), to),
            (Tier::Disk, ..) | (_, Tier::Disk, _) => {
                let bounce = self.spot(scratch.bounce);
                self.move_block(tag, [from, bounce], scratch)?;
                self.move_block(tag, [bounce, to], scratch)
            }
            _ => {
                let place = |spot: Spot| Place { offset: spot.1 as usize, ..Place::default() };
                let whole =
                    Strided::new(self.block.slot_bytes as usize, [1; AXES], [from, to].map(place));
                let regions = [self.region(from.0), self.region(to.0)];
                copy(&mut scratch.copy_pool, regions, &[whole], Stores::Streaming)
            }
        }
    }

    /// Copies the windows and state between a pool and a checkpoint's buffer.
    pub(super) fn state_copy(
        &self,
        (Leased { pool, table }, direction): (&Leased, Direction),
        (checkpoints, buffer): (&Checkpoints, u32),
        scratch: &mut Scratch,
    ) -> Result<(), Cause> {
        let extent = table.extent(pool.block_tokens());
        let in_store = checkpoints.slots(buffer, &extent);
        scratch.boxes.clear();
        self.add_boxes(
            (pool, direction),
            (Slice::State, &extent),
            [&table.slots, &in_store],
            scratch,
        );
        let regions = direction.order([&*pool.region, &*self.host.region]);
        let stores =
            Stores::for_transfer(self.plans(pool)[0].cost(&extent, &table.slots).state_bytes);
        copy(&mut scratch.copy_pool, regions, &scratch.boxes, stores)
    }

    /// Copies the tokens of some keys between a pool and their slots in one memory tier. They are
    /// visible on return.
    pub(super) fn pool_copy(
        &self,
        (leased, direction): (&Leased, Direction),
        (tier, keys): (Tier, impl Iterator<Item = (u32, u32)>),
        (scratch, stores): (&mut Scratch, Stores),
    ) -> Result<(), Cause> {
        let regions = direction.order([&*leased.pool.region, self.region(tier)]);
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
        let paged = table.slots.iter().zip(pool.model.components());
        let paged = paged.map(|(slots, it)| slots.as_ref().filter(|_| it.retention().is_paged()));
        let in_pool: SlotTable = paged.map(|slots| Some(slots?[first..=last].into())).collect();
        let in_store = smallvec![Some(smallvec![slot]); in_pool.len()];
        let extent = Extent {
            tokens,
            source_block: self.block.tokens,
            target_block: block,
            windows_from: 0,
        };
        let slice = Slice::Paged { layers: self.shard.layers(), blocks: 0..u32::MAX };
        self.add_boxes((pool, direction), (slice, &extent), [&in_pool, &in_store], scratch);
    }

    /// `slots` are the pool's, and then the store's.
    fn add_boxes(
        &self,
        (pool, direction): (&PoolCore, Direction),
        (slice, extent): (Slice, &Extent),
        slots: [&SlotTable; 2],
        scratch: &mut Scratch,
    ) {
        let (mut cursor, slots) = (Cursor::new(slice), direction.order(slots));
        let plan = &self.plans(pool)[direction as usize];
        loop {
            let (_, over) =
                cursor.advance(plan, extent, slots, usize::MAX, &mut scratch.next_boxes);
            scratch.boxes.append(&mut scratch.next_boxes);
            if over {
                return;
            }
        }
    }

    fn whole_block(&self, time: Duration) -> Traffic {
        Traffic { blocks: 1, bytes: self.block.bytes, time }
    }

    pub(super) fn piece(&self, time: Duration) -> Traffic {
        Traffic { blocks: 1, bytes: self.block.slot_bytes, time }
    }

    pub(super) fn moved(&self, it: &Move, time: Duration) -> Traffic {
        if it.tag.label.kind == Kind::Block { self.whole_block(time) } else { self.piece(time) }
    }

    pub(super) fn part_of_block(&self, leased: &Leased, key: u32, time: Duration) -> Traffic {
        let tokens = leased.table.extent(self.block.tokens).tokens_of_key(key);
        Traffic { blocks: 1, bytes: self.cost(leased).of_tokens(tokens), time }
    }

    /// The bytes of the components that the table names.
    pub(super) fn cost(&self, Leased { pool, table }: &Leased) -> Cost {
        self.plans(pool)[0].cost(&table.extent(self.block.tokens), &table.slots)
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

    fn write(&self, disk: &Disk, tag: &Tag, from: Spot, slot: u32) -> Result<(), Cause> {
        disk.write(slot, tag, (&self.host.region, self.bytes_of(from))).map_err(|error| {
            tracing::warn!(%error, "a block could not be written to the disk tier");
            Cause::Storage(format!("cannot write to the disk tier: {error}"))
        })
    }

    /// A block that cannot be read, or is damaged, is a miss.
    fn read(&self, disk: &Disk, tag: &Tag, slot: u32, to: Spot) -> Result<(), Cause> {
        disk.read(slot, tag, (&self.host.region, self.bytes_of(to))).map_err(|error| {
            tracing::warn!(%error, slot, "a block of the disk tier was dropped");
            Cause::NotFound
        })
    }

    fn region(&self, tier: Tier) -> &Region {
        self.device.as_ref().filter(|_| tier == Tier::Device).unwrap_or(&self.host.region)
    }

    fn bytes_of(&self, Spot(_, offset): Spot) -> Range<usize> {
        offset as usize..(offset + self.block.slot_bytes) as usize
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
