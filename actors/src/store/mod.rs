//! A block store: tiers, eviction, and the threads that move blocks between tiers and pools.
//!
//! A session claims its keys, and hands the store a job. Workers take a job's blocks a batch at a
//! time: they plan the batch under the lock, copy without it, and record the result under it again.
//! The engine's loop never takes that lock: see [`control`].

mod chain;
mod checkpoint;
mod config;
mod control;
mod disk;
mod events;
mod forgetting;
mod hold;
mod index;
mod job;
mod media;
mod planner;
#[cfg(test)]
mod reference;
mod running;
mod state;
mod upkeep;
mod worker;
mod write_down;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread;
use std::time::Duration;

use kvferry_transports::memory::Region;
use kvferry_transports::memory::cuda::{CopyOptions, Device};

use crate::blocking::Blocking;
use crate::formatter::layout::PoolLayout;
use crate::formatter::{BlockTable, Cost};
use crate::ledger::{Path, StoreStats, Traffic};
use crate::pool::PoolCore;
use crate::settings::Settings;
use crate::{Cause, Error};

pub use chain::Lookup;
pub(crate) use chain::{Claimed, WithCheckpoint};
use checkpoint::Checkpoints;
pub use config::StoreConfig;
use control::ControlQueue;
use disk::Disk;
pub use events::{EventBatch, StoreEvents};
pub use hold::Claim;
use hold::Update;
pub(crate) use hold::{Clearing, Entered, Hold};
use index::{Index, RecordChange};
pub use index::{StoreChange, StoreEvent, TierEntry};
use job::Buffers;
pub(crate) use job::{Leased, Operation, Report};
use media::{Media, Scratch};
pub(crate) use planner::Done;
pub(crate) use running::{Pending, Running};
use state::State;
use upkeep::Upkeep;
use worker::Worker;

/// With a disk tier there are this many workers, and so this many reads or writes at once.
const DISK_WORKERS: usize = 8;
/// Host memory through which peers are served blocks that have no place in the host tier.
const STAGING_BYTES: u64 = 32 << 20;
const MIN_STAGING_SLOTS: u64 = 4;
/// A hung disk must not hold up a shutdown (S8).
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) block_tokens: u32,
    pub(crate) block_bytes: u64,
    /// The slots of all the tiers.
    capacity: u64,
    checkpoints: Option<Checkpoints>,
    clearings: AtomicU64,
    /// This lock and the next are taken before the state's.
    clearing: Mutex<()>,
    /// Erasures of records that the disk has refused, for the next attempt.
    failed_erasures: Mutex<Vec<RecordChange>>,
    host: Weak<PoolCore>,
    workers: usize,
    state: Mutex<State>,
    updates: mpsc::Sender<Update>,
    calls: ControlQueue,
    work: Condvar,
    /// Fires when a worker leaves a cancelled job's pool or ends work on the disk, and when a thread
    /// ends.
    left: Condvar,
    /// Fires for the readers of events.
    changed: Condvar,
}

/// A worker's permission to read or write a job's pool, until this is dropped.
struct PoolAccess<'a>(&'a Store, u64);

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
        let moves_blocks = in_device + on_disk > 0;
        let bounces = in_host..in_host + u32::from(moves_blocks) * Scratch::SLOTS * workers as u32;
        let staged = (STAGING_BYTES / block.slot_bytes).max(MIN_STAGING_SLOTS) as u32;
        let staging = bounces.end..bounces.end + staged.min(in_device + on_disk);
        let slots_end = block.slot_bytes * u64::from(staging.end);
        let checkpoints =
            Checkpoints::new(&block, disk::checkpoint_shapes(model, &shard), slots_end);
        let (buffers, host_bytes) =
            checkpoints.as_ref().map_or((0, slots_end), |it| (it.buffers, it.end));
        let region = allocate(host_bytes)?;
        let on_gpu = |ordinal| {
            let len = block.slot_bytes * u64::from(in_device);
            let region = Device::open(ordinal)?.allocate(len as usize, settings.permit);
            region.map(|region| region.with_copy_options(settings.copy_options))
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
            host: pool(
                block.pool(
                    (staging.end, host_bytes),
                    checkpoints.iter().flat_map(Checkpoints::places),
                ),
                region,
            ),
            device,
            block,
            shard,
            disk,
        });
        let ((updates, queued_updates), (calls, serve_calls)) =
            (mpsc::channel(), ControlQueue::new());
        let state = Mutex::new(State {
            index: Index::new(capacities, config.write_behind > 0, stored.unwrap_or_default()),
            staging: staging.collect(),
            buffers: Buffers {
                for_pools: (0..buffers).collect(),
                for_peers: (buffers..2 * buffers).collect(),
            },
            first_peer_buffer: buffers,
            upkeep: Upkeep::new(config.write_behind, block_bytes),
            disk_work: Default::default(),
            jobs: Default::default(),
            queue: Default::default(),
            jobs_started: 0,
            totals: StoreStats::default(),
            media: Some(Arc::clone(&media)),
            updates: queued_updates,
            threads: 0,
            idle_workers: 0,
            waiting_readers: 0,
        });
        let (clearings, clearing, failed_erasures, work, left, changed) = Default::default();
        let host = Arc::downgrade(&media.host);
        let store = Arc::new(Self {
            block_tokens,
            block_bytes,
            capacity: capacities.map(u64::from).iter().sum(),
            checkpoints,
            clearings,
            clearing,
            failed_erasures,
            host,
            workers,
            state,
            updates,
            calls,
            work,
            left,
            changed,
        });
        store.spawn("kvferry-control", serve_calls)?;
        for bounce in (bounces.start..).step_by(Scratch::SLOTS as usize).take(workers) {
            let worker = Worker {
                store: Arc::clone(&store),
                media: Arc::clone(&media),
                scratch: Scratch::new(bounce),
            };
            store.spawn("kvferry-store", |_| worker.run())?;
        }
        if let Some(device) = media.device.as_ref().and_then(Region::device) {
            store.prepare_for(device, settings.copy_options).inspect_err(|_| store.close())?;
        }
        Ok(store)
    }

    /// Starts a thread that `close` waits for. A failure closes the store.
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        body: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> Result<(), Error> {
        let store = Arc::clone(self);
        let started = thread::Builder::new().name(name.into()).spawn(move || {
            body(&store);
            store.lock().threads -= 1;
            store.left.notify_all();
        });
        started.map_err(Error::System).inspect_err(|_| self.close())?;
        self.lock().threads += 1;
        Ok(())
    }

    /// Gets the workers ready to copy with `device`. The first device can then also reach the host
    /// tier, which saves its copies a step.
    pub(crate) fn prepare_for(
        &self,
        device: &'static Device,
        options: CopyOptions,
    ) -> Result<(), Error> {
        device.reserve(self.workers, options)?;
        if let Some(Err(error)) = self.host_pool().map(|host| device.pin(&host.region)) {
            tracing::warn!(%error, "the host tier is not pinned, so copies with the GPU are slower");
        }
        Ok(())
    }

    /// The pool in which host slots lie, until closing the store has freed it.
    pub(crate) fn host_pool(&self) -> Option<Arc<PoolCore>> {
        self.host.upgrade()
    }

    /// The bytes of a copy between the store and these slots.
    pub(crate) fn cost(&self, leased: &Leased) -> Cost {
        let media = self.lock().media.clone();
        media.map(|media| media.cost(leased)).unwrap_or_default()
    }

    /// Whether a deposit of this table stores a checkpoint, or why it must drop what it names of one.
    pub(crate) fn takes_checkpoint(&self, table: &BlockTable) -> Result<bool, Cause> {
        let Some(checkpoints) = self.checkpoints.as_ref().filter(|it| it.is_any_named(table))
        else {
            return Ok(false);
        };
        let slots = table.keys.len() as u64 + u64::from(checkpoints.piece_count(table.tokens.end));
        match checkpoints.is_whole_in(table) {
            false => Err(Cause::StateMissing),
            true if slots > self.capacity => Err(Cause::StoreFull),
            true => Ok(true),
        }
    }

    pub(crate) fn has_checkpoints(&self) -> bool {
        self.checkpoints.is_some()
    }

    /// Counts `missed` keys as misses. The result also has the tiers' occupancy.
    pub(crate) fn book_misses(&self, missed: usize) -> StoreStats {
        let mut stats = StoreStats { misses: missed as u64, ..StoreStats::default() };
        self.lock().book(&mut stats);
        stats
    }

    /// Adds what a session has `moved` to its own `stats`, and to the totals. It takes no lock.
    pub(crate) fn book(&self, stats: &mut StoreStats, path: Path, moved: Traffic) {
        stats.record(path, moved);
        self.queue(Update::Book(path, moved));
    }

    pub(crate) fn totals(&self) -> StoreStats {
        let mut state = self.lock();
        state.book(&mut StoreStats::default());
        state.totals
    }

    /// Ends every job and thread, which frees the memory and the disk's folder. It waits for that,
    /// unless this is the engine's loop, where a pool's owner may drop the engine.
    pub(crate) fn close(self: &Arc<Self>) {
        self.run(|store| {
            let mut state = store.lock();
            let (media, jobs): (_, Vec<_>) =
                (state.media.take(), state.jobs.keys().copied().collect());
            drop((state, media));
            jobs.into_iter().for_each(|id| store.cancel(id, Cause::Shutdown));
            store.work.notify_all();
            store.changed.notify_all();
        });
        self.calls.close();
        if Blocking::is_allowed() {
            drop(
                self.left.wait_timeout_while(self.lock(), CLOSE_TIMEOUT, |state| state.threads > 0),
            );
        }
    }

    fn cancel(&self, id: u64, cause: Cause) {
        let mut state = self.lock();
        if let Some(job) = state.jobs.get_mut(&id).filter(|job| !job.cancelled) {
            let first_undone = job.done.iter().take_while(|done| done.is_some()).count();
            job.fail(first_undone, cause);
            job.cancelled = true;
        }
        let completion = state.settle(id);
        drop(state);
        completion.send();
    }

    fn enter_pool(&self, id: u64) -> Option<PoolAccess<'_>> {
        self.lock().jobs.get_mut(&id).filter(|job| !job.cancelled)?.in_pool += 1;
        Some(PoolAccess(self, id))
    }

    /// Tells the workers and the readers of events that the index has changed.
    fn unlock_and_wake(&self, state: MutexGuard<'_, State>) {
        self.unlock_and_wake_for(state, |_| true);
    }

    fn unlock_and_wake_for(&self, state: MutexGuard<'_, State>, has_work: fn(&State) -> bool) {
        let wakes_worker = state.idle_workers > 0 && has_work(&state);
        self.notify_watchers(&state, false);
        drop(state);
        if wakes_worker {
            self.work.notify_one();
        }
    }

    fn notify_watchers(&self, state: &State, of_the_disk: bool) {
        if state.waiting_readers > 0 {
            self.changed.notify_all();
        }
        if of_the_disk {
            self.left.notify_all();
        }
    }

    /// Queues an update, which the next holder of the lock applies.
    fn queue(&self, update: Update) {
        // The receiver is a part of the store, so this cannot fail.
        let _ = self.updates.send(update);
    }

    #[cfg(test)]
    pub(crate) fn hold_lock(&self) -> impl Sized {
        self.lock()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // A session that is unwinding must still wait for its copies (S3, S4).
        debug_assert!(
            Blocking::is_allowed() || thread::panicking(),
            "the engine's loop must not wait for the store's lock"
        );
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.apply_updates();
        state
    }
}

impl Drop for PoolAccess<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        let Some(job) = state.jobs.get_mut(&self.1) else { return };
        job.in_pool -= 1;
        if job.cancelled {
            let completion = state.settle(self.1);
            drop(state);
            self.0.left.notify_all();
            completion.send();
        }
    }
}
