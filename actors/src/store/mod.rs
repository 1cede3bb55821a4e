//! A block store: tiers, eviction, and the threads that move blocks between tiers and pools.
//!
//! A session claims its keys, and hands the store a job. Workers take a job's blocks a batch at a
//! time: they plan the batch under the lock, copy without it, and record the result under it again.
//! The engine's loop never takes that lock: see [`control`].

mod config;
mod control;
mod disk;
mod hold;
mod index;
mod job;
mod media;
#[cfg(test)]
mod reference;
mod state;
mod worker;

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use kvferry_transports::memory::Region;
use kvferry_transports::memory::cuda::{CopyOptions, Device};
use tokio::sync::oneshot;

use crate::blocking::Blocking;
use crate::formatter::layout::PoolLayout;
use crate::ledger::{Path, StoreStats, Traffic};
use crate::pool::PoolCore;
use crate::settings::Settings;
use crate::{Cause, Error, Tier};
pub use config::StoreConfig;

use control::ControlQueue;
use disk::Disk;
pub use hold::Claim;
use hold::Update;
pub(crate) use hold::{Block, Entered, Hold};
use index::Index;
use job::Job;
pub(crate) use job::{Done, Leased, Operation, Report};
use media::{Media, Scratch};
use state::State;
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
    host: Weak<PoolCore>,
    workers: usize,
    state: Mutex<State>,
    updates: mpsc::Sender<Update>,
    calls: ControlQueue,
    work: Condvar,
    /// Fires when a worker leaves a cancelled job's pool, and when a thread ends.
    left: Condvar,
}

/// A job. Dropping this cancels it.
///
/// If the job has a pool and has not reported, dropping also waits for its copies (S3, S4). So the
/// engine's loop awaits the report, or calls [`cancel_keeping`](Self::cancel_keeping).
#[derive(Debug)]
pub(crate) struct Running {
    store: Arc<Store>,
    id: u64,
    priority: i8,
    has_pool: bool,
    /// Set once the job has reported or `cancel_keeping` was called. Dropping then does nothing.
    ended: Arc<AtomicBool>,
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
        let bounces = in_host..in_host + if on_disk > 0 { workers as u32 } else { 0 };
        let staged = (STAGING_BYTES / block.slot_bytes).max(MIN_STAGING_SLOTS) as u32;
        let staging = bounces.end..bounces.end + staged.min(in_device + on_disk);
        let region = allocate(block.slot_bytes * u64::from(staging.end))?;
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
            host: pool(block.pool(staging.end), region),
            device,
            block,
            shard,
            disk,
        });
        let ((updates, queued_updates), (calls, serve_calls)) =
            (mpsc::channel(), ControlQueue::new());
        let state = Mutex::new(State {
            index: Index::new(capacities, stored.into_iter().flatten()),
            staging: staging.collect(),
            jobs: Default::default(),
            queue: Default::default(),
            jobs_started: 0,
            totals: StoreStats::default(),
            media: Some(Arc::clone(&media)),
            updates: queued_updates,
            threads: 0,
            idle_workers: 0,
        });
        let (work, left) = Default::default();
        let host = Arc::downgrade(&media.host);
        let store = Arc::new(Self {
            block_tokens,
            block_bytes,
            host,
            workers,
            state,
            updates,
            calls,
            work,
            left,
        });
        store.spawn("kvferry-control", serve_calls)?;
        for bounce in (bounces.start..).take(workers) {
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

    /// The bytes that one token takes in a copy between the store and these slots.
    pub(crate) fn token_bytes(&self, leased: &Leased) -> u64 {
        let media = self.lock().media.clone();
        media.map_or(0, |media| media.token_bytes(leased))
    }

    /// The fastest tier that has each key. A query claims nothing, and does not delay eviction.
    pub(crate) fn query<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Vec<Option<Tier>> {
        let digests: Vec<_> = keys.map(hold::digest).collect();
        let state = self.lock();
        digests.iter().map(|digest| Some(state.index.entry(digest).home_of(1)?.tier)).collect()
    }

    /// Claims a chain's keys, and says which are stored. A `used` chain is evicted last.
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

    /// Starts `operation` on `blocks`, which `hold` has claimed.
    pub(crate) fn start(
        hold: Hold,
        blocks: Vec<Block>,
        operation: Operation,
        priority: i8,
    ) -> (Running, Pending) {
        let (job, pending) = Self::prepare(hold, blocks, operation, priority);
        job.proceed();
        (job, pending)
    }

    /// As `start`, but the job waits for [`Running::proceed`].
    pub(crate) fn prepare(
        hold: Hold,
        blocks: Vec<Block>,
        operation: Operation,
        priority: i8,
    ) -> (Running, Pending) {
        let (store, (reply, report)) = (Arc::clone(&hold.store), oneshot::channel());
        let has_pool = matches!(operation, Operation::Deposit(_) | Operation::Deliver(_));
        let ended = Arc::default();
        let job = Job {
            operation: Arc::new(operation),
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
            ended: Arc::clone(&ended),
            kept: None,
        };
        let mut state = store.lock();
        state.jobs_started += 1;
        let (id, closed) = (state.jobs_started, state.media.is_none());
        state.jobs.insert(id, job);
        drop(state);
        let running = Running { store, id, priority, has_pool, ended };
        if closed {
            running.cancel(Cause::Shutdown);
        }
        (running, Pending(report))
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

impl Running {
    /// Queues the job for the workers. Call this once.
    pub(crate) fn proceed(&self) {
        let (id, priority) = (self.id, self.priority);
        self.store.run(move |store| {
            store.lock().enqueue(priority, id);
            store.work.notify_one();
        });
    }

    /// Cancels the job. Its report follows as soon as no worker is in the job's pool.
    pub(crate) fn cancel(&self, cause: Cause) {
        let id = self.id;
        self.store.run(move |store| store.cancel(id, cause));
    }

    /// Cancels the job without waiting. The store drops `kept` once no worker is in the job's pool,
    /// so the leases on the job's slots belong in it (S3, S4).
    pub(crate) fn cancel_keeping(self, kept: impl Any + Send) {
        let id = self.id;
        self.ended.store(true, Release);
        self.store.run(move |store| {
            let mut state = store.lock();
            if let Some(job) = state.jobs.get_mut(&id) {
                job.kept = Some(Box::new(kept));
            }
            drop(state);
            store.cancel(id, Cause::Cancelled);
        });
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.ended.load(Acquire) {
            return;
        }
        if !self.has_pool {
            return self.cancel(Cause::Cancelled);
        }
        self.store.cancel(self.id, Cause::Cancelled);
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
