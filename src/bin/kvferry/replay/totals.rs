//! Adds up what prefill has done, over its requests and over its processes.

use std::time::Duration;

use kvferry::{StoreStats, TierStats, Traffic};
use serde::{Deserialize, Serialize};

use super::prefill::Served;

#[derive(Default)]
pub(super) struct PrefillTotals {
    pub(super) counts: Counts,
    pub(super) lookups: Vec<Duration>,
    pub(super) deposits: Vec<Duration>,
    pub(super) fault: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Counts {
    pub(super) hit_blocks: u64,
    pub(super) usable_blocks: u64,
    pub(super) peer_blocks: u64,
    pub(super) fully_cached_requests: u64,
    pub(super) checkpoints_stored: u64,
    pub(super) checkpoints_dropped: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct StoreTotals {
    /// Fastest first.
    pub(super) tiers: Vec<(String, TierTotals)>,
    pub(super) paths: [Moved; 5],
    pub(super) checkpoint_bytes_written: u64,
    pub(super) checkpoint_bytes_read: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct TierTotals {
    pub(super) capacity_blocks: u64,
    pub(super) blocks: u64,
    pub(super) checkpoint_blocks: u64,
    pub(super) hits: u64,
    pub(super) evictions: u64,
    pub(super) lost: u64,
    pub(super) read: Moved,
    pub(super) written: Moved,
}

#[derive(Default, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Moved {
    pub(super) blocks: u64,
    pub(super) bytes: u64,
    pub(super) time: Duration,
}

impl PrefillTotals {
    pub(super) fn add(&mut self, served: Served) {
        let counts = &mut self.counts;
        counts.hit_blocks += u64::from(served.hit_blocks);
        counts.usable_blocks += u64::from(served.usable_blocks);
        counts.peer_blocks += u64::from(served.peer_blocks);
        counts.fully_cached_requests += u64::from(served.is_fully_cached);
        counts.checkpoints_stored += u64::from(served.checkpoints_stored);
        counts.checkpoints_dropped += u64::from(served.checkpoints_dropped);
        self.lookups.extend(served.lookup);
        self.deposits.extend(served.deposit);
        self.fault = self.fault.take().or(served.fault);
    }
}

impl StoreTotals {
    pub(super) const PATHS: [&str; 5] =
        ["deposit", "delivery", "promotion", "demotion", "write_behind"];

    pub(super) fn new(it: &StoreStats) -> Self {
        Self {
            tiers: it.tiers().map(|(tier, stats)| (tier.to_string(), stats.into())).collect(),
            paths: [it.deposit, it.delivery, it.promotion, it.demotion, it.write_behind]
                .map(Moved::from),
            checkpoint_bytes_written: it.checkpoint_deposit.bytes,
            checkpoint_bytes_read: it.checkpoint_delivery.bytes,
        }
    }

    pub(super) fn add(&mut self, other: Self) {
        for (at, (name, theirs)) in other.tiers.into_iter().enumerate() {
            self.tiers.extend((at == self.tiers.len()).then(|| (name, TierTotals::default())));
            let (_, ours) = &mut self.tiers[at];
            ours.capacity_blocks += theirs.capacity_blocks;
            ours.blocks += theirs.blocks;
            ours.checkpoint_blocks += theirs.checkpoint_blocks;
            ours.hits += theirs.hits;
            ours.evictions += theirs.evictions;
            ours.lost += theirs.lost;
            ours.read.add(theirs.read);
            ours.written.add(theirs.written);
        }
        self.paths.iter_mut().zip(other.paths).for_each(|(ours, theirs)| ours.add(theirs));
        self.checkpoint_bytes_written += other.checkpoint_bytes_written;
        self.checkpoint_bytes_read += other.checkpoint_bytes_read;
    }

    /// Adds what a process did before it was restarted. Its successor has its tiers.
    pub(super) fn add_earlier(&mut self, mut other: Self) {
        for (_, tier) in &mut other.tiers {
            (tier.capacity_blocks, tier.blocks, tier.checkpoint_blocks) = (0, 0, 0);
        }
        self.add(other);
    }
}

impl Moved {
    fn add(&mut self, other: Self) {
        self.blocks += other.blocks;
        self.bytes += other.bytes;
        self.time += other.time;
    }
}

impl From<TierStats> for TierTotals {
    fn from(it: TierStats) -> Self {
        let TierStats { capacity_blocks, blocks, checkpoint_blocks, hits, evictions, lost, .. } =
            it;
        let (read, written) = (it.read.into(), it.written.into());
        Self { capacity_blocks, blocks, checkpoint_blocks, hits, evictions, lost, read, written }
    }
}

impl From<Traffic> for Moved {
    fn from(Traffic { blocks, bytes, time, .. }: Traffic) -> Self {
        Self { blocks, bytes, time }
    }
}
