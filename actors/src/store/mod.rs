//! A block store: tiers, eviction, and the threads that move blocks between tiers and pools.
//!
//! A session claims its keys, and hands the store a job. Workers take a job's blocks a batch at a
//! time: they plan the batch under the lock, copy without it, and book the result under it again.

mod config;
mod disk;
mod hold;
mod index;
mod job;
mod media;
#[cfg(test)]
mod reference;
mod state;
mod worker;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use kvferry_transports::memory::Region;
use kvferry_transports::memory::cuda::Device;
use tokio::sync::oneshot;

use crate::formatter::layout::PoolLayout;
use crate::ledger::{Path, StoreStats, Traffic};
use crate::pool::PoolCore;
use crate::session::Settings;
use crate::{Cause, Error, Tier};
pub use config::StoreConfig;
use disk::Disk;
pub use disk::DiskError;
pub use hold::Claim;
pub(crate) use hold::{Block, Hold};
use index::Index;
use job::Job;
pub(crate) use job::{Done, Errand, Leased, Report};
use media::{Hands, Media};
use state::State;
use worker::Worker;

/// With a disk tier there are this many workers, and so this many reads or writes at once.
const DISK_WORKERS: usize = 8;
/// Host memory through which peers are served blocks that have no place in the host tier.
const STAGING_BYTES: u64 = 32 << 20;
const MIN_STAGING_SLOTS: u64 = 4;
/// A hung disk must not hold up a shutdown (S8).
const CLOSE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) block_tokens: u32,
    pub(crate) block_bytes: u64,
    state: Mutex<State>,
    work: Condvar,
    /// Fires when a worker leaves a cancelled job's pool, or ends.
    left: Condvar,
}

/// A job. Dropping this cancels it, and waits for the copies that have its pool in hand (S3, S4).
#[derive(Debug)]
pub(crate) struct Running {
    store: Arc<Store>,
    id: u64,
    priority: i8,
}

/// A worker's leave to touch a job's pool.
struct InPool<'a>(&'a Store, u64);

impl Store {
    /// `allocate` gives host memory, and `pool` makes a pool of it.
    pub(crate) fn open(
        config: &StoreConfig,
        settings: &Settings,
        allocate: impl FnOnce(u64) -> Result<Region, Error>,
        pool: impl Fn(PoolLayout, Region) -> Arc<PoolCore>,
    ) -> Result<Arc<Self>, Error> {
        let (model, shard) = (&settings.model, settings.shard.clone());
        let block = config.block(model, &shard)?;
        let capacities @ [in_device, in_host, on_disk] = config.capacities(&block)?;
        let workers = if on_disk > 0 { DISK_WORKERS } else { settings.copy_threads.max(1) };
        let bounces = in_host..in_host + if on_disk > 0 { workers as u32 } else { 0 };
        let staged = (STAGING_BYTES / block.slot_bytes).max(MIN_STAGING_SLOTS) as u32;
        let staging = bounces.end..bounces.end + staged.min(in_device + on_disk);
        let region = allocate(block.slot_bytes * u64::from(staging.end))?;
        let on_gpu = |ordinal| {
            let len = block.slot_bytes * u64::from(in_device);
            Device::open(ordinal)?.allocate(len as usize, settings.permit)
        };
        let device = (in_device > 0).then_some(config.device).map(on_gpu).transpose()?;
        let identity = disk::Identity::new(model, &shard, &block, config.layout);
        let disk = (on_disk > 0)
            .then(|| Disk::open(&config.folder, &identity, (on_disk, block.slot_bytes), &region));
        let (disk, stored) = disk.transpose()?.unzip();
        if disk.is_some() && model.revision().is_empty() {
            tracing::warn!(
                "the disk tier cannot tell this model from other weights of the same shape; name \
                 them with `Model::with_revision`"
            );
        }

        let (block_tokens, block_bytes) = (block.tokens, block.slot_bytes);
        let media = Arc::new(Media {
            host: pool(block.pool(staging.end), region),
            device,
            block,
            shard,
            disk,
        });
        let state = Mutex::new(State {
            index: Index::new(capacities, stored.into_iter().flatten()),
            staging: staging.collect(),
            jobs: Default::default(),
            queue: Default::default(),
            jobs_started: 0,
            totals: StoreStats::default(),
            media: Some(Arc::clone(&media)),
            workers: 0,
            idle_workers: 0,
        });
        let (work, left) = Default::default();
        let store = Arc::new(Self { block_tokens, block_bytes, state, work, left });
        for bounce in (bounces.start..).take(workers) {
            let worker = Worker {
                store: Arc::clone(&store),
                media: Arc::clone(&media),
                hands: Hands::new(bounce),
            };
            let started =
                thread::Builder::new().name("kvferry-store".into()).spawn(|| worker.run());
            started.map_err(Error::System).inspect_err(|_| store.close())?;
            store.lock().workers += 1;
        }
        if let Some(device) = media.device.as_ref().and_then(Region::device) {
            store.prepare_for(device).inspect_err(|_| store.close())?;
        }
        Ok(store)
    }

    /// Gets the workers ready to copy with `device`. The first device can then also reach the host
    /// tier, which saves its copies a step.
    pub(crate) fn prepare_for(&self, device: &'static Device) -> Result<(), Error> {
        let workers = self.lock().workers;
        device.reserve(workers)?;
        if let Some(Err(error)) = self.host_pool().map(|host| device.pin(&host.region)) {
            tracing::warn!(%error, "the host tier is not pinned, so copies with the GPU are slower");
        }
        Ok(())
    }

    /// The pool in which host slots lie, until the store is closed.
    pub(crate) fn host_pool(&self) -> Option<Arc<PoolCore>> {
        self.lock().media.as_ref().map(|media| Arc::clone(&media.host))
    }

    /// What one token costs between the store and these slots.
    pub(crate) fn token_bytes(&self, leased: &Leased) -> u64 {
        let media = self.lock().media.clone();
        media.map_or(0, |media| media.token_bytes(leased))
    }

    /// The fastest tier that has each key. It claims nothing, and is no use of them.
    pub(crate) fn query<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Vec<Option<Tier>> {
        let digests: Vec<_> = keys.map(hold::digest).collect();
        let state = self.lock();
        digests.iter().map(|digest| Some(state.index.entry(digest).home_of(1)?.tier)).collect()
    }

    /// Claims a chain's keys, and says which are stored. If it is `used` now, it becomes the newest.
    pub(crate) fn claim(self: &Arc<Self>, blocks: Vec<Block>, used: bool) -> (Hold, Vec<bool>) {
        let mut state = self.lock();
        let mut stamps = state.index.stamps(if used { blocks.len() } else { 0 });
        let held = blocks.iter().map(|block| {
            let entry = state.index.claim(&block.digest, stamps.next().unwrap_or(0));
            entry.home_of(block.tokens).is_some()
        });
        let held = held.collect();
        if let Some(first) = blocks.first().filter(|_| used) {
            blocks.windows(2).for_each(|pair| state.index.link(&pair[0].digest, &pair[1].digest));
            state.index.use_ancestors(&first.digest);
        }
        drop(state);
        (Hold { store: Arc::clone(self), blocks, slots: Vec::new() }, held)
    }

    /// Starts `errand` on `blocks`, which `hold` has claimed.
    pub(crate) fn start(
        hold: Hold,
        blocks: Vec<Block>,
        errand: Errand,
        priority: i8,
    ) -> (Running, Pending) {
        let (job, pending) = Self::prepare(hold, blocks, errand, priority);
        job.proceed();
        (job, pending)
    }

    /// As `start`, but the job waits for [`Running::proceed`].
    pub(crate) fn prepare(
        hold: Hold,
        blocks: Vec<Block>,
        errand: Errand,
        priority: i8,
    ) -> (Running, Pending) {
        let (store, (reply, report)) = (Arc::clone(&hold.store), oneshot::channel());
        let job = Job {
            errand: Arc::new(errand),
            done: vec![None; blocks.len()],
            blocks,
            hold,
            next: 0,
            failure: None,
            cancelled: false,
            batches_out: 0,
            in_pool: 0,
            stats: StoreStats::default(),
            started: Instant::now(),
            reply: Some(reply),
        };
        let mut state = store.lock();
        state.jobs_started += 1;
        let (id, closed) = (state.jobs_started, state.media.is_none());
        state.jobs.insert(id, job);
        drop(state);
        let running = Running { store, id, priority };
        if closed {
            running.cancel(Cause::Shutdown);
        }
        (running, Pending(report))
    }

    /// Books keys that were `missed`, and what a session has `sent` from the host tier.
    pub(crate) fn book(&self, missed: usize, sent: Traffic) -> StoreStats {
        let mut stats = StoreStats { misses: missed as u64, ..StoreStats::default() };
        stats.record(Path::Delivery(Tier::Host), sent);
        self.lock().book(&mut stats);
        stats
    }

    pub(crate) fn totals(&self) -> StoreStats {
        let mut state = self.lock();
        state.book(&mut StoreStats::default());
        state.totals
    }

    /// Ends every job, and waits for the workers, which frees the memory and the disk's folder.
    pub(crate) fn close(&self) {
        let mut state = self.lock();
        let (media, jobs): (_, Vec<_>) = (state.media.take(), state.jobs.keys().copied().collect());
        drop((state, media));
        jobs.into_iter().for_each(|id| self.cancel(id, Cause::Shutdown));
        self.work.notify_all();
        drop(self.left.wait_timeout_while(self.lock(), CLOSE_PATIENCE, |state| state.workers > 0));
    }

    fn cancel(&self, id: u64, cause: Cause) {
        let mut state = self.lock();
        if let Some(job) = state.jobs.get_mut(&id).filter(|job| !job.cancelled) {
            let first_undone = job.done.iter().take_while(|done| done.is_some()).count();
            job.fail(first_undone, cause);
            job.cancelled = true;
        }
        let farewell = state.settle(id);
        drop(state);
        farewell.say();
    }

    fn enter_pool(&self, id: u64) -> Option<InPool<'_>> {
        self.lock().jobs.get_mut(&id).filter(|job| !job.cancelled)?.in_pool += 1;
        Some(InPool(self, id))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for InPool<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        let Some(job) = state.jobs.get_mut(&self.1) else { return };
        job.in_pool -= 1;
        if job.cancelled {
            let farewell = state.settle(self.1);
            drop(state);
            self.0.left.notify_all();
            farewell.say();
        }
    }
}

impl Running {
    /// Lets the workers take it. Call it once.
    pub(crate) fn proceed(&self) {
        self.store.lock().enqueue(self.priority, self.id);
        self.store.work.notify_one();
    }

    /// The report follows as soon as no worker is in the job's pool.
    pub(crate) fn cancel(&self, cause: Cause) {
        self.store.cancel(self.id, cause);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.cancel(Cause::Cancelled);
        let in_pool =
            |state: &mut State| state.jobs.get(&self.id).is_some_and(|job| job.in_pool > 0);
        drop(self.store.left.wait_while(self.store.lock(), in_pool));
    }
}

/// A job's report, which always comes.
#[derive(Debug)]
pub(crate) struct Pending(oneshot::Receiver<Report>);

impl Pending {
    pub(crate) async fn report(self) -> Report {
        self.0.await.unwrap_or_else(|_| Report {
            done: Vec::new(),
            cause: Some(Cause::Shutdown),
            stats: StoreStats::default(),
            during: Instant::now()..Instant::now(),
            hold: None,
        })
    }
}
