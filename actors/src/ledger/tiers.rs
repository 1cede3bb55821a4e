//! What moves into, out of and between a store's tiers (S7).

use std::fmt;
use std::time::Duration;

/// A level of a store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// A GPU's memory.
    Device,
    /// This process's memory.
    Host,
    /// Files, which outlast the engine.
    Disk,
}

impl Tier {
    pub(crate) const ALL: [Self; 3] = [Self::Device, Self::Host, Self::Disk];
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["device", "host", "disk"][*self as usize])
    }
}

/// What a store has done: in `Stats` since it opened, and in an `Outcome` for that one session.
///
/// Each move counts on one path, as read from the tier that it left and written to the one that it
/// entered. Pools and peers do not count as tiers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStats {
    /// Keys that a delivery, a fetch or a peer did not get from this store.
    pub misses: u64,
    /// From a pool into the store.
    pub deposit: Traffic,
    /// From the store into a pool, or to a peer.
    pub delivery: Traffic,
    /// To a faster tier, after a hit.
    pub promotion: Traffic,
    /// To a slower tier, to make room.
    pub demotion: Traffic,
    /// To the disk ahead of need, while it was idle or at a shutdown.
    pub write_behind: Traffic,
    /// The part of `deposit` that was windows and state. Its blocks are the slots that those took.
    pub checkpoint_deposit: Traffic,
    /// The same for `delivery`.
    pub checkpoint_delivery: Traffic,
    pub(crate) tiers: [TierStats; 3],
}

/// One tier's part of [`StoreStats`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TierStats {
    /// The blocks that fit.
    pub capacity_blocks: u64,
    /// The blocks that it holds now.
    pub blocks: u64,
    /// How many of those are slots that hold checkpoints.
    pub checkpoint_blocks: u64,
    /// Keys for which this was the fastest tier to have them.
    pub hits: u64,
    /// Blocks that left to make room, for a slower tier or for good.
    pub evictions: u64,
    /// Blocks that were dropped since they were damaged, or could not be read or written.
    pub lost: u64,
    /// What was read from the tier.
    pub read: Traffic,
    /// What was written to the tier.
    pub written: Traffic,
}

/// Blocks and bytes, with the time in which they moved.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Blocks, in the store's block size.
    pub blocks: u64,
    /// Whole blocks between tiers, and only valid tokens to or from a pool or a peer.
    pub bytes: u64,
    /// Each block's time, added up even where several moved at once.
    pub time: Duration,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Path {
    Deposit(Tier),
    Delivery(Tier),
    Between(Tier, Tier),
    WriteBehind(Tier),
    CheckpointDeposit(Tier),
    CheckpointDelivery(Tier),
    /// From a peer into the host tier, which the session's ledger counts as `remote_fetch`.
    Fetch,
}

impl StoreStats {
    /// One tier's figures, which are all 0 if the store lacks it.
    pub fn tier(&self, tier: Tier) -> TierStats {
        self.tiers[tier as usize]
    }

    /// The tiers that the store has, fastest first.
    pub fn tiers(&self) -> impl Iterator<Item = (Tier, TierStats)> + use<> {
        Tier::ALL.into_iter().zip(self.tiers).filter(|(_, tier)| tier.capacity_blocks > 0)
    }

    /// The one place where a store's blocks and bytes are added up.
    pub(crate) fn record(&mut self, path: Path, moved: Traffic) {
        let (total, from, to) = match path {
            Path::Deposit(to) => (Some(&mut self.deposit), None, Some(to)),
            Path::Delivery(from) => (Some(&mut self.delivery), Some(from), None),
            Path::Between(from, to) if to < from => {
                (Some(&mut self.promotion), Some(from), Some(to))
            }
            Path::Between(from, to) => (Some(&mut self.demotion), Some(from), Some(to)),
            Path::WriteBehind(from) => (Some(&mut self.write_behind), Some(from), Some(Tier::Disk)),
            Path::CheckpointDeposit(to) => {
                self.checkpoint_deposit.add(moved);
                return self.record(Path::Deposit(to), moved);
            }
            Path::CheckpointDelivery(from) => {
                self.checkpoint_delivery.add(moved);
                return self.record(Path::Delivery(from), moved);
            }
            Path::Fetch => (None, None, Some(Tier::Host)),
        };
        total.into_iter().for_each(|total| total.add(moved));
        from.into_iter().for_each(|from| self.tiers[from as usize].read.add(moved));
        to.into_iter().for_each(|to| self.tiers[to as usize].written.add(moved));
    }

    /// Adds what `later` did, and takes its occupancy.
    pub(crate) fn absorb(&mut self, later: &Self) {
        self.misses += later.misses;
        self.deposit.add(later.deposit);
        self.delivery.add(later.delivery);
        self.promotion.add(later.promotion);
        self.demotion.add(later.demotion);
        self.write_behind.add(later.write_behind);
        self.checkpoint_deposit.add(later.checkpoint_deposit);
        self.checkpoint_delivery.add(later.checkpoint_delivery);
        for (tier, later) in self.tiers.iter_mut().zip(later.tiers) {
            (tier.capacity_blocks, tier.blocks) = (later.capacity_blocks, later.blocks);
            tier.checkpoint_blocks = later.checkpoint_blocks;
            tier.hits += later.hits;
            tier.evictions += later.evictions;
            tier.lost += later.lost;
            tier.read.add(later.read);
            tier.written.add(later.written);
        }
    }
}

impl Traffic {
    fn add(&mut self, more: Self) {
        self.blocks += more.blocks;
        self.bytes += more.bytes;
        self.time += more.time;
    }
}
