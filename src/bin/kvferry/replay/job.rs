//! What both ranks of a replay know: the requests, the sizes, and what each block holds.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use kvferry::{
    Component, Error, Model, Parallelism, Pool, PoolSpec, Retention, Shard, StoreConfig,
};

use super::Args;
use super::line::Key;
use super::requests::{self, TracedRequest};
use crate::{Failure, cache};

/// The tokens that one hash id stands for.
const BLOCK_TOKENS: u32 = 512;
/// The size of each pool in an open loop, unless the longest request needs more.
const OPEN_LOOP_POOL_BYTES: u64 = 256 << 20;
/// A request may wait for a whole pool to be made, stored and sent at this pace.
const SLOWEST_BYTES_PER_SECOND: u64 = 4 << 20;
const POISON: u8 = 0xA5;

pub(super) struct Job<'a> {
    pub(super) args: &'a Args,
    pub(super) model: Model,
    pub(super) shard: Shard,
    pub(super) requests: Vec<TracedRequest>,
    pub(super) blocks: u64,
    pub(super) distinct_blocks: u64,
    /// The bytes that a block takes in a tier.
    pub(super) block_bytes: u64,
    /// The slots in each rank's pool.
    pub(super) slots: u32,
}

impl<'a> Job<'a> {
    pub(super) fn new(args: &'a Args) -> Result<Self, Failure> {
        let model = Model::load(&args.model, args.kv_dtype).map_err(Error::from)?;
        let model = model.with_revision(revision(&args.model));
        if model.bytes_per_token() == 0 {
            let reason = "keeps nothing that grows with the prompt; choose another --model";
            return Err(Failure::Input(format!("`{}` {reason}", args.model)));
        }
        let shard = Parallelism::default().shard(&model, 0)?;
        let block_bytes = StoreConfig::new(BLOCK_TOKENS).block_bytes(&model, &shard)?;
        check_tiers(args, block_bytes)?;

        let requests = requests::read(&args.trace, args.requests, args.speed).map_err(|error| {
            Failure::Input(format!("cannot replay {}: {error}", args.trace.display()))
        })?;
        let keys = || requests.iter().flat_map(|request| &request.keys);
        let (blocks, distinct_blocks) =
            (keys().count() as u64, keys().collect::<HashSet<_>>().len() as u64);
        let longest = requests.iter().map(|request| request.keys.len() as u64).fold(1, u64::max);
        let overlapping = args.speed.map_or(0, |_| blocks.min(OPEN_LOOP_POOL_BYTES / block_bytes));
        let slots = longest.max(overlapping) as u32;
        Ok(Self { args, model, shard, requests, blocks, distinct_blocks, block_bytes, slots })
    }

    pub(super) fn has_store(&self) -> bool {
        self.args.host_bytes > 0 || self.args.disk_bytes > 0
    }

    pub(super) fn needs_scratch(&self) -> bool {
        self.args.disk_bytes > 0 && self.args.disk_dir.is_none()
    }

    pub(super) fn store(&self, folder: Option<PathBuf>) -> Option<StoreConfig> {
        let store = StoreConfig::new(BLOCK_TOKENS).host(self.fillable(self.args.host_bytes));
        let asked = self.args.disk_bytes;
        // A folder that is kept may hold other traces' blocks, now or later.
        let disk_bytes = if self.needs_scratch() { self.fillable(asked) } else { asked };
        let store = match folder {
            Some(folder) => store.disk(folder, disk_bytes),
            None => store,
        };
        self.has_store().then_some(store)
    }

    /// Limits a tier's size to what the trace can fill, since a tier allocates all of its space at
    /// the start.
    fn fillable(&self, asked: u64) -> u64 {
        asked.min(self.distinct_blocks.max(1).saturating_mul(self.block_bytes))
    }

    pub(super) fn pool_spec(&self) -> PoolSpec {
        let unused = self.model.components().iter().filter(|it| it.retention() != Retention::Paged);
        let spec = PoolSpec::new(self.slots, BLOCK_TOKENS);
        unused.fold(spec, |spec, component| spec.component_slots(component.name(), 1))
    }

    /// What the two ranks take together.
    pub(super) fn memory_bytes(&self) -> Result<u64, Error> {
        let pools = self.pool_spec().bytes(&self.model, &self.shard)?.saturating_mul(2);
        Ok(pools.saturating_add(self.fillable(self.args.host_bytes)))
    }

    pub(super) fn timeout(&self) -> Duration {
        let pool_bytes = self.block_bytes.saturating_mul(self.slots.into());
        Duration::from_secs(60 + pool_bytes / SLOWEST_BYTES_PER_SECOND)
    }

    /// Stands in for prefill's computing.
    pub(super) fn fill(&self, pool: &Pool, slot: u32, key: &Key) -> Result<(), Error> {
        self.paged().try_for_each(|name| cache::fill(pool, name, slot, &contents(key)))
    }

    pub(super) fn find_fault(
        &self,
        pool: &Pool,
        slot: u32,
        key: &Key,
    ) -> Result<Option<String>, Error> {
        let check = |name| cache::find_fault(pool, name, slot, &contents(key)).transpose();
        self.paged().find_map(check).transpose()
    }

    /// Prompts share blocks, so a slot's old contents could hide a missing write unless it is
    /// poisoned.
    pub(super) fn poison(&self, pool: &Pool, slot: u32) -> Result<(), Error> {
        for name in self.paged() {
            let mut guard = pool.write(name, slot)?;
            for plane in pool.planes().iter().filter(|plane| plane.component == name) {
                guard.plane_mut(plane.layer, plane.part.name())?.fill(POISON);
            }
        }
        Ok(())
    }

    fn paged(&self) -> impl Iterator<Item = &str> {
        let components = self.model.components().iter();
        components.filter(|it| it.retention() == Retention::Paged).map(Component::name)
    }
}

fn contents(key: &Key) -> impl Fn(u32) -> Option<u64> + use<> {
    let of_key = cache::hash(key.map(u64::from));
    move |row| Some(cache::hash([of_key, row.into()]))
}

fn check_tiers(args: &Args, block_bytes: u64) -> Result<(), Failure> {
    if args.disk_dir.is_some() && args.disk_bytes == 0 {
        let reason = "--disk-dir needs a size; add one, as in --disk-bytes 8GiB";
        return Err(Failure::Input(reason.into()));
    }
    for (flag, bytes) in [("--host-bytes", args.host_bytes), ("--disk-bytes", args.disk_bytes)] {
        if (1..block_bytes).contains(&bytes) {
            return Err(Failure::Input(format!(
                "{flag} is {bytes} bytes, and one block of `{}` takes {block_bytes}; give at least \
                 that, or 0 for no such tier",
                args.model
            )));
        }
    }
    Ok(())
}

/// Configs of one family and shape differ only in their paths, and must not share a disk tier.
fn revision(model: &str) -> String {
    let place = fs::canonicalize(model).unwrap_or_else(|_| model.into());
    let bytes = place.into_os_string().into_encoded_bytes();
    format!("{:016x}", cache::hash(bytes.into_iter().map(u64::from)))
}
