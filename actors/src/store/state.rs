//! All that a store's lock guards: the index, and the jobs that take turns at it.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::hold::{Held, Part, Update};
use super::index::{Index, Location, Move};
use super::job::{Buffers, Job, Operation, Report, StateCopy};
use super::media::Media;
use super::planner::{Done, Planner, Task};
use super::upkeep::{DiskWork, Upkeep};
use crate::ledger::{Path, StoreStats, Traffic};
use crate::{Cause, Tier};

/// A worker takes about this much of a job at once, so that workers share a large one and a small
/// one soon gets its turn.
const BATCH_BYTES: u64 = 512 << 10;
/// With a pool on a GPU, one launch copies a batch, and this much is worth a launch.
const DEVICE_BATCH_BYTES: u64 = 8 << 20;
const BATCH_BLOCKS: u64 = 128;

#[derive(Debug)]
pub(super) struct State {
    pub(super) index: Index,
    /// Free slots of host memory past the host tier, from which other tiers' blocks are served.
    pub(super) staging: Vec<u32>,
    pub(super) buffers: Buffers,
    /// Buffers from this one on are for peers.
    pub(super) first_peer_buffer: u32,
    pub(super) upkeep: Upkeep,
    pub(super) disk_work: DiskWork,
    pub(super) jobs: HashMap<u64, Job>,
    /// Jobs with blocks still to plan, by falling priority.
    pub(super) queue: VecDeque<(i8, u64)>,
    pub(super) jobs_started: u64,
    pub(super) totals: StoreStats,
    /// `None` once the store is closed.
    pub(super) media: Option<Arc<Media>>,
    pub(super) updates: mpsc::Receiver<Update>,
    /// How many threads are running, counting the workers and the control thread.
    pub(super) threads: usize,
    pub(super) idle_workers: usize,
    pub(super) waiting_readers: usize,
}

pub(super) struct Batch {
    pub(super) job: u64,
    pub(super) operation: Arc<Operation>,
    /// How many blocks the whole job has.
    pub(super) blocks: usize,
    pub(super) tasks: Vec<Task>,
    /// The buffer of the job's checkpoint.
    pub(super) buffer: Option<u32>,
    /// It is present if the batch is the copy of the windows and state, and then has its result.
    pub(super) state_copy: Option<Result<(), Cause>>,
    /// The batch's number among the disk's work, if it has any.
    pub(super) disk_work: Option<u64>,
    pub(super) stats: StoreStats,
}

/// What is left to do for a job once the lock is released, since dropping a job may free a pool.
#[must_use]
#[derive(Default)]
pub(super) struct Completion {
    reply: Option<(oneshot::Sender<Report>, Report)>,
    job: Option<Job>,
    kept: Option<Box<dyn Any + Send>>,
}

impl State {
    pub(super) fn apply_updates(&mut self) {
        while let Ok(update) = self.updates.try_recv() {
            match update {
                Update::Claim(ids) => ids.into_iter().for_each(|id| self.index.claim_again(id)),
                Update::Release(held) => self.release(held),
                Update::Book(path, moved) => self.totals.record(path, moved),
            }
        }
    }

    fn release(&mut self, Held { blocks, slots, buffer }: Held) {
        for block in blocks {
            if block.is_loading {
                self.index.set_loading(block.id, false);
            }
            self.index.release(block.id);
        }
        slots.into_iter().for_each(|slot| self.free_host_slot(slot));
        let Buffers { for_pools, for_peers } = &mut self.buffers;
        if let Some(buffer) = buffer {
            if buffer < self.first_peer_buffer { for_pools } else { for_peers }.push(buffer);
        }
    }

    pub(super) fn enqueue(&mut self, priority: i8, job: u64) {
        let after_equals = self.queue.partition_point(|&(other, _)| other >= priority);
        self.queue.insert(after_equals, (priority, job));
    }

    /// Plans a batch of the first job that need not wait. If that job has just failed, it is empty.
    pub(super) fn next_batch(&mut self, block_bytes: u64) -> Option<Batch> {
        let mut turn = 0;
        while let Some(&(priority, id)) = self.queue.get(turn) {
            let Some(job) = self.jobs.get_mut(&id) else {
                self.queue.remove(turn);
                continue;
            };
            let on_device = job.operation.pool_copy().is_some_and(|(it, _)| it.is_on_device());
            let bytes = if on_device { DEVICE_BATCH_BYTES } else { BATCH_BYTES };
            let most = (bytes / block_bytes).clamp(1, BATCH_BLOCKS) as usize;
            let mut stats = StoreStats::default();
            let planner = &mut Planner {
                index: &mut self.index,
                staging: &mut self.staging,
                stats: &mut stats,
            };
            let buffers = &mut self.buffers;
            let state_copy = job.begin_state_copy(planner.index, buffers).then_some(Ok(()));
            let tasks = std::iter::from_fn(|| job.next_task(planner, buffers));
            let tasks: Vec<_> = tasks.take(if state_copy.is_some() { 0 } else { most }).collect();
            if tasks.is_empty() && state_copy.is_none() && job.has_more() {
                turn += 1;
                continue;
            }
            job.batches_out += 1;
            let (operation, blocks, has_more) =
                (Arc::clone(&job.operation), job.blocks.len(), job.has_more());
            let buffer = job.hold.held.buffer;
            let disk_work = tasks.iter().any(Task::uses_disk).then(|| self.disk_work.begin());
            self.queue.remove(turn);
            if has_more {
                self.enqueue(priority, id);
            }
            return Some(Batch {
                job: id,
                operation,
                blocks,
                tasks,
                buffer,
                state_copy,
                disk_work,
                stats,
            });
        }
        None
    }

    /// Records what a worker has done, and undoes in the index what it could not do.
    pub(super) fn finish(
        &mut self,
        media: &Media,
        Batch { job: id, operation, tasks, state_copy, disk_work, mut stats, .. }: Batch,
    ) -> Completion {
        disk_work.into_iter().for_each(|number| self.disk_work.end(number));
        for task in &tasks {
            for (demotion, took) in &task.demotions {
                self.finish_move(demotion, took.map(|it| media.moved(demotion, it)), &mut stats);
                self.index.end_move(demotion.id);
            }
            if let Some((promotion, took)) = &task.promotion {
                self.finish_move(promotion, took.map(|it| media.moved(promotion, it)), &mut stats);
            }
            self.finish_copy(media, &operation, task, &mut stats);
            if task.exclusive {
                self.index.end_move(task.id);
            }
            match (&*operation, task.part, &task.result) {
                (Operation::Fetch { .. }, _, Ok(Done::InHeldSlot(_))) => stats.misses += 1,
                // It was planned as a hit, and reading it has shown it to be damaged.
                (_, Part::Key(_), Err(Cause::NotFound)) => {
                    let on_disk = &mut stats.tiers[Tier::Disk as usize];
                    on_disk.hits = on_disk.hits.saturating_sub(1);
                    stats.misses += 1;
                }
                _ => {}
            }
        }
        self.book(&mut stats);
        if let Some(job) = self.jobs.get_mut(&id) {
            job.stats.absorb(&stats);
            job.batches_out -= 1;
            for task in tasks {
                match task.result {
                    Ok(done) => job.done[task.position] = Some(done),
                    Err(cause) => job.fail(task.position, cause),
                }
            }
            match state_copy {
                Some(Ok(())) => job.state_copy = StateCopy::Over,
                Some(Err(cause)) => job.fail(job.keys, cause),
                None => {}
            }
        }
        self.settle(id)
    }

    /// Records the writes of a chore, each with its time if it succeeded.
    pub(super) fn finish_writes(&mut self, media: &Media, writes: Vec<(Move, Option<Duration>)>) {
        for (write, took) in writes {
            let path = Path::WriteBehind(write.from.tier);
            took.into_iter().for_each(|time| self.totals.record(path, media.moved(&write, time)));
            self.index.end_write(write, took.is_some());
        }
    }

    fn finish_move(
        &mut self,
        &Move { id, from, to, .. }: &Move,
        moved: Option<Traffic>,
        stats: &mut StoreStats,
    ) {
        let staged = to.slot >= self.index.capacity(to.tier);
        match moved {
            Some(moved) if staged => stats.record(Path::Delivery(from.tier), moved),
            Some(moved) => stats.record(Path::Between(from.tier, to.tier), moved),
            None => {
                if !staged {
                    self.index.discard(id, to.tier);
                }
                // A copy in memory is sound, and others may be reading it.
                if from.tier == Tier::Disk {
                    self.index.discard(id, from.tier);
                }
                let lost = !self.index.entry(id).is_stored();
                stats.tiers[from.tier.max(to.tier) as usize].lost += u64::from(lost);
            }
        }
    }

    fn finish_copy(
        &mut self,
        media: &Media,
        operation: &Operation,
        task: &Task,
        stats: &mut StoreStats,
    ) {
        let Some((Location { tier, .. }, took)) = task.copy else { return };
        match (operation, task.part, took, &task.result) {
            (Operation::Deposit(leased), Part::Key(key), Some(time), _) => {
                stats.record(Path::Deposit(tier), media.part_of_block(leased, key, time));
            }
            (Operation::Deliver(leased), Part::Key(key), Some(time), _) => {
                stats.record(Path::Delivery(tier), media.part_of_block(leased, key, time));
            }
            (Operation::Deposit(_), _, Some(time), _) => {
                stats.record(Path::CheckpointDeposit(tier), media.piece(time));
            }
            (_, _, Some(time), _) => {
                stats.record(Path::CheckpointDelivery(tier), media.piece(time))
            }
            (Operation::Deposit(_), _, None, result) => {
                self.index.discard(task.id, tier);
                stats.tiers[tier as usize].lost +=
                    u64::from(matches!(result, Err(Cause::Storage(_))));
            }
            (.., None, Err(Cause::NotFound)) if tier == Tier::Disk => {
                self.index.discard(task.id, tier);
                stats.tiers[tier as usize].lost += 1;
            }
            _ => {}
        }
    }

    /// Reports a job that has ended, or that is cancelled and has left its pool. A job is removed
    /// only once no worker has it, so a hung disk holds up its claims and not its outcome (S8).
    pub(super) fn settle(&mut self, id: u64) -> Completion {
        let Some(job) = self.jobs.get_mut(&id) else { return Completion::default() };
        let over = job.batches_out == 0 && !job.has_more();
        let ended = over || (job.cancelled && job.in_pool == 0);
        let kept = job.kept.take_if(|_| ended);
        let reply = job.reply.take_if(|_| ended).map(|reply| {
            job.ended.store(true, Release);
            let ((done, cause), during) = (job.result(), job.started..Instant::now());
            (reply, Report { done, cause, stats: job.stats, during, hold: None })
        });
        Completion { reply, job: over.then(|| self.jobs.remove(&id)).flatten(), kept }
    }

    /// Notes the occupancy in `stats`, and adds them to the totals.
    pub(super) fn book(&mut self, stats: &mut StoreStats) {
        for (tier, stats) in Tier::ALL.into_iter().zip(&mut stats.tiers) {
            stats.capacity_blocks = self.index.capacity(tier).into();
            stats.checkpoint_blocks = self.index.pieces_in(tier).into();
            stats.blocks = self.index.occupancy(tier).into();
        }
        self.totals.absorb(stats);
    }

    fn free_host_slot(&mut self, slot: u32) {
        if slot < self.index.capacity(Tier::Host) {
            self.index.free(Location { tier: Tier::Host, slot });
        } else {
            self.staging.push(slot);
        }
    }
}

impl Completion {
    pub(super) fn is_empty(&self) -> bool {
        self.reply.is_none() && self.job.is_none() && self.kept.is_none()
    }

    /// Sends the report. Unneeded claims go first, so that the caller's next call sees them gone.
    pub(super) fn send(self) {
        let hands_over = |job: &Job| {
            !job.cancelled && matches!(*job.operation, Operation::Fetch { .. } | Operation::Serve)
        };
        let hold = self.job.filter(hands_over).map(|job| job.hold);
        drop(self.kept);
        if let Some((reply, report)) = self.reply {
            let _ = reply.send(Report { hold, ..report });
        }
    }
}
