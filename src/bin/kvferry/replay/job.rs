//! What every process of a replay knows: the requests, the sizes, and what each block holds.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use kvferry::{
    Component, DirectoryConfig, Error, Model, Parallelism, Pool, PoolSpec, Shard, StoreConfig,
};

use tempfile::TempDir;

use super::block::{Key, Naming, contents};
use super::requests::{self, TracedRequest};
use super::{Args, state};
use crate::failure::say;
use crate::{Failure, cache};

/// Names the temporary folder that the launching process made, and removes however the ranks end.
pub(super) const SCRATCH_VARIABLE: &str = "KVFERRY_REPLAY_SCRATCH";
/// Requests under way at once in an open loop. Later ones queue, and their latency shows it.
const MAX_IN_FLIGHT: u64 = 256;
/// Keeps a replay's made-up blocks apart from those of real servers, and with its process id from
/// those of other replays.
const TENANT: &str = "kvferry replay";
/// The size of each pool in an open loop, unless the longest request needs more.
const OPEN_LOOP_POOL_BYTES: u64 = 256 << 20;
/// A request may wait for a whole pool to be made, stored and sent at this pace.
const SLOWEST_BYTES_PER_SECOND: u64 = 4 << 20;
const OLD_FOLDER: &str = "the folder is from a version that kept blocks by their ids alone; if the \
                          trace's ids do not each name a whole prefix, use a new one";
const POISON: u8 = 0xA5;

pub(super) struct Job<'a> {
    pub(super) args: &'a Args,
    pub(super) model: Model,
    pub(super) shard: Shard,
    pub(super) requests: Vec<TracedRequest>,
    /// What may make the figures wrong.
    warnings: Vec<&'static str>,
    /// The bytes that a block takes in a tier.
    pub(super) block_bytes: u64,
    /// The slots in each rank's pool.
    pub(super) slots: u32,
    pub(super) most_in_flight: u32,
    /// The most that a checkpoint takes in a tier.
    checkpoint_bytes: u64,
}

impl<'a> Job<'a> {
    pub(super) fn new(args: &'a Args) -> Result<Self, Failure> {
        let model = Model::load(&args.model, args.kv_dtype).map_err(Error::from)?;
        let (revision, naming) = naming(args);
        let (model, is_old) = (model.with_revision(revision), !matches!(naming, Naming::Chained));
        if model.bytes_per_token() == 0 {
            let reason = "keeps nothing that grows with the prompt; choose another --model";
            return Err(Failure::Input(format!("`{}` {reason}", args.model)));
        }
        let shard = Parallelism::default().shard(&model, 0)?;
        let block_bytes = StoreConfig::new(args.block_tokens).block_bytes(&model, &shard)?;
        check_tiers(args, block_bytes)?;

        let (requests, warning) = requests::read(args, naming).map_err(|error| {
            Failure::Input(format!("cannot replay {}: {error}", args.trace.display()))
        })?;
        let blocks: u64 = requests.iter().map(|request| request.keys.len() as u64).sum();
        let longest = requests.iter().map(|request| request.keys.len() as u64).fold(1, u64::max);
        let overlapping = args.speed.map_or(0, |_| blocks.min(OPEN_LOOP_POOL_BYTES / block_bytes));
        let slots = longest.max(overlapping) as u32;
        let tokens = longest as u32 * args.block_tokens;
        let checkpoint_bytes =
            StoreConfig::new(args.block_tokens).checkpoint_bytes(&model, &shard, tokens)?;
        let states = (OPEN_LOOP_POOL_BYTES / checkpoint_bytes.max(1)).clamp(1, MAX_IN_FLIGHT);
        let most_in_flight = args.speed.map_or(1, |_| states as u32);
        if let Some(late) = args.restart_after.iter().find(|&&it| it >= requests.len() as u64) {
            return Err(Failure::Input(format!(
                "--restart-after {late} leaves none of the {} requests; give a smaller number",
                requests.len()
            )));
        }
        Ok(Self {
            args,
            model,
            shard,
            requests,
            warnings: warning.into_iter().chain(is_old.then_some(OLD_FOLDER)).collect(),
            block_bytes,
            slots,
            most_in_flight,
            checkpoint_bytes,
        })
    }

    pub(super) fn warn(&self) {
        self.warnings.iter().for_each(|it| say(format_args!("warning: {it}")));
    }

    pub(super) fn has_state(&self) -> bool {
        self.checkpoint_bytes > 0
    }

    /// Whether a prompt of `blocks` stores a checkpoint after its first `end`. A trace's last block
    /// is often partial, so the next turn of a conversation goes on from the one before.
    pub(super) fn checkpoints_at(&self, end: u32, blocks: u32) -> bool {
        end + 1 >= blocks || self.args.checkpoint_every.is_some_and(|it| end.is_multiple_of(it))
    }

    /// For a prefill process, which is decode's child.
    pub(super) fn directory(&self) -> Option<DirectoryConfig> {
        let tenant = format!("{TENANT} {}", std::os::unix::process::parent_id());
        self.args.directory.as_ref().map(|url| DirectoryConfig::new(url).tenant(tenant))
    }

    /// The folder for the disk tiers, unless another launcher has started this process.
    pub(super) fn folder(&self) -> Option<PathBuf> {
        self.args.disk_dir.clone().or_else(|| env::var_os(SCRATCH_VARIABLE).map(Into::into))
    }

    pub(super) fn has_store(&self) -> bool {
        self.args.host_bytes > 0 || self.args.disk_bytes > 0
    }

    pub(super) fn needs_scratch(&self) -> bool {
        self.args.disk_bytes > 0 && self.args.disk_dir.is_none()
    }

    /// The store of the prefill process with this number.
    pub(super) fn store(&self, folder: Option<PathBuf>, prefill: u32) -> Option<StoreConfig> {
        let (asked, fillable) = (self.args.disk_bytes, self.fillable(prefill));
        let store =
            StoreConfig::new(self.args.block_tokens).host(self.args.host_bytes.min(fillable));
        let store = self.args.write_behind.into_iter().fold(store, StoreConfig::write_behind);
        // A folder that is kept may hold other traces' blocks, now or later.
        let disk_bytes = if self.needs_scratch() { asked.min(fillable) } else { asked };
        let store = match folder {
            Some(folder) if self.args.prefills > 1 => {
                store.disk(folder.join(format!("prefill-{prefill}")), disk_bytes)
            }
            Some(folder) => store.disk(folder, disk_bytes),
            None => store,
        };
        self.has_store().then_some(store)
    }

    /// What a process's share of the trace can fill, since a tier allocates all of its space at the
    /// start.
    fn fillable(&self, prefill: u32) -> u64 {
        let share =
            self.requests.iter().skip(prefill as usize).step_by(self.args.prefills as usize);
        let blocks =
            share.clone().flat_map(|request| &request.keys).collect::<HashSet<_>>().len() as u64;
        // One more may be stored where a prompt parts from an earlier one.
        let checkpoints = share.map(|it| it.keys.len() as u32).map(|blocks| {
            1 + (1..=blocks).filter(|&end| self.checkpoints_at(end, blocks)).count() as u64
        });
        let checkpoints =
            checkpoints.sum::<u64>().min(blocks).saturating_mul(self.checkpoint_bytes);
        blocks.max(1).saturating_mul(self.block_bytes).saturating_add(checkpoints)
    }

    /// Only prefill touches windows and state.
    pub(super) fn pool_spec(&self, is_prefill: bool) -> PoolSpec {
        let sets = if is_prefill { self.most_in_flight } else { 1 };
        let block = self.args.block_tokens;
        state::with_slots(PoolSpec::new(self.slots, block), (&self.model, block), sets)
    }

    /// What all the processes take together.
    pub(super) fn memory_bytes(&self) -> Result<u64, Error> {
        let pool = |is_prefill| self.pool_spec(is_prefill).bytes(&self.model, &self.shard);
        let (for_prefill, for_decode) = (pool(true)?, pool(false)?);
        let hosts = (0..self.args.prefills).map(|it| self.args.host_bytes.min(self.fillable(it)));
        Ok(hosts.fold(for_decode, |sum, host| sum.saturating_add(host).saturating_add(for_prefill)))
    }

    pub(super) fn write_down_time(&self) -> Duration {
        Duration::from_secs(60 + self.args.host_bytes / SLOWEST_BYTES_PER_SECOND)
    }

    pub(super) fn timeout(&self) -> Duration {
        let pool_bytes = self.block_bytes.saturating_mul(self.slots.into());
        Duration::from_secs(60 + pool_bytes / SLOWEST_BYTES_PER_SECOND)
    }

    /// Stands in for prefill's computing.
    pub(super) fn fill(&self, pool: &Pool, slot: u32, block: (u32, &Key)) -> Result<(), Error> {
        self.paged().try_for_each(|it| cache::fill(pool, it.name(), slot, &self.rows(it, block)))
    }

    pub(super) fn find_fault(
        &self,
        pool: &Pool,
        slot: u32,
        block: (u32, &Key),
    ) -> Result<Option<String>, Error> {
        let check = |it: &Component| {
            cache::find_fault(pool, it.name(), slot, &self.rows(it, block)).transpose()
        };
        self.paged().find_map(check).transpose()
    }

    /// Prompts share blocks, so a slot's old contents could hide a missing write unless it is
    /// poisoned.
    pub(super) fn poison(&self, pool: &Pool, slot: u32) -> Result<(), Error> {
        for name in self.paged().map(Component::name) {
            let mut guard = pool.write(name, slot)?;
            for plane in pool.planes().iter().filter(|plane| plane.component == name) {
                guard.plane_mut(plane.layer, plane.part.name())?.fill(POISON);
            }
        }
        Ok(())
    }

    /// What a prompt's `nth` block holds. A compressed row lies in the block in which it ends.
    fn rows(&self, component: &Component, (nth, key): (u32, &Key)) -> impl Fn(u32) -> Option<u64> {
        let rows_before =
            |block| block * self.args.block_tokens / component.retention().row_tokens();
        let (rows, contents) = (rows_before(nth + 1) - rows_before(nth), contents(key));
        move |row| contents(row).filter(|_| row < rows)
    }

    fn paged(&self) -> impl Iterator<Item = &Component> {
        self.model.components().iter().filter(|it| it.retention().is_paged())
    }
}

pub(super) fn make_scratch() -> Result<TempDir, Failure> {
    TempDir::with_prefix("kvferry-replay-").map_err(|error| {
        Failure::Input(format!("cannot make a folder for the disk tier: {error}; give --disk-dir"))
    })
}

fn check_tiers(args: &Args, block_bytes: u64) -> Result<(), Failure> {
    if args.disk_dir.is_some() && args.disk_bytes == 0 {
        let reason = "--disk-dir needs a size; add one, as in --disk-bytes 8GiB";
        return Err(Failure::Input(reason.into()));
    }
    if args.directory.is_some() && args.host_bytes == 0 && args.disk_bytes == 0 {
        return Err(Failure::Input("--directory needs a store; give --host-bytes a size".into()));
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

/// The model's revision, and the naming of blocks that it stands for in a kept folder. Configs of one
/// family and shape differ only in their paths, and must not share a disk tier.
fn naming(args: &Args) -> (String, Naming) {
    let place = fs::canonicalize(&args.model).unwrap_or_else(|_| args.model.clone().into());
    let bytes = place.into_os_string().into_encoded_bytes();
    let unchained = format!("{:016x}", cache::hash(bytes.into_iter().map(u64::from)));
    let manifest = args.disk_dir.as_ref().map(|folder| folder.join("kvferry.json"));
    let manifest = manifest.filter(|it| it.is_file()).and_then(|it| fs::read_to_string(it).ok());
    match manifest.is_some_and(|text| text.contains(&format!("\"{unchained}\""))) {
        true => (unchained, Naming::Unchained(Default::default())),
        false => (format!("{unchained} chained"), Naming::Chained),
    }
}
