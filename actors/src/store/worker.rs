//! The threads that do a store's copies and disk I/O.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kvferry_transports::memory::Stores;

use super::Store;
use super::hold::Part;
use super::job::{Direction, Leased, Operation};
use super::media::{Media, Scratch, Spot};
use super::planner::Task;
use super::state::{Batch, State};
use super::upkeep::{BATCH_RECORDS, Chore};
use crate::{Cause, Tier};

type Locked<'a> = MutexGuard<'a, State>;

pub(super) struct Worker {
    pub(super) store: Arc<Store>,
    pub(super) media: Arc<Media>,
    pub(super) scratch: Scratch,
}

impl Worker {
    pub(super) fn run(mut self) {
        let store = Arc::clone(&self.store);
        let mut state = store.lock();
        while state.media.is_some() {
            state = match state.next_batch(self.media.block.slot_bytes) {
                Some(batch) => self.run_batch(&store, state, batch),
                None => {
                    let State { upkeep, index, disk_work, .. } = &mut *state;
                    match upkeep.next(index, disk_work.is_idle()) {
                        Ok(chore) => self.run_chore(&store, state, chore),
                        Err(until) => sleep(&store, state, until),
                    }
                }
            };
        }
        drop(state);
        // The last owner of the media closes the disk tier's files, which needs no lock.
        drop(self);
    }

    fn run_batch<'a>(
        &mut self,
        store: &'a Store,
        state: Locked<'a>,
        mut batch: Batch,
    ) -> Locked<'a> {
        store.unlock_and_wake_for(state, |state| !state.queue.is_empty());
        self.perform(&mut batch);
        let (mut state, used_disk) = (store.lock(), batch.disk_work.is_some());
        let completion = state.finish(&self.media, batch);
        store.notify_watchers(&state, used_disk);
        if completion.is_empty() {
            return state;
        }
        drop(state);
        completion.send();
        store.lock()
    }

    fn run_chore<'a>(
        &mut self,
        store: &'a Store,
        mut state: Locked<'a>,
        chore: Chore,
    ) -> Locked<'a> {
        let number = matches!(chore, Chore::Write(_)).then(|| state.disk_work.begin());
        state.upkeep.chores_out += 1;
        drop(state);
        let mut writes = Vec::new();
        match (chore, &self.media.disk) {
            (Chore::Write(moves), _) => {
                for write in moves {
                    let took = timed(|| self.media.carry_out(&write, &mut self.scratch));
                    writes.push((write, took.ok()));
                }
            }
            (Chore::Records, Some(disk)) => {
                if let Err(error) = store.change_records(disk, Vec::new(), BATCH_RECORDS) {
                    tracing::warn!(%error, "the disk tier's index could not be updated");
                }
            }
            (Chore::Records, None) => {}
        }
        let mut state = store.lock();
        state.finish_writes(&self.media, writes);
        number.into_iter().for_each(|number| state.disk_work.end(number));
        state.upkeep.chores_out -= 1;
        store.notify_watchers(&state, true);
        state
    }

    /// Demotions are carried out even for a cancelled job, since the index already shows them.
    fn perform(&mut self, batch: &mut Batch) {
        let Batch { job, operation, blocks, tasks, buffer, state_copy, .. } = batch;
        let stores = Stores::for_transfer(*blocks as u64 * self.media.block.bytes);
        let copy = operation.pool_copy();
        if let Some((result, copy)) = state_copy.as_mut().zip(copy) {
            *result = timed(|| self.state_copy(*job, copy, *buffer)).map(drop);
        }
        // A launch costs as much as copying many blocks. On the host, a block that has just been
        // promoted is still in the cache.
        let together = if copy.is_some_and(|(it, _)| it.is_on_device()) { tasks.len() } else { 1 };
        for tasks in tasks.chunks_mut(together.max(1)) {
            for task in &mut *tasks {
                self.make_moves(task).unwrap_or_else(|cause| task.result = Err(cause));
            }
            // Blocks on the disk pass through the worker's one slot.
            let tier = |task: &Task| Some(task.copy.filter(|_| task.result.is_ok())?.0.tier);
            let joins = |it: &Task| {
                tier(it).filter(|&tier| tier != Tier::Disk && matches!(it.part, Part::Key(_)))
            };
            for tasks in tasks.chunk_by_mut(|a, b| joins(a).is_some() && joins(a) == joins(b)) {
                let Some(tier) = tier(&tasks[0]) else { continue };
                let took = timed(|| match (tasks[0].part, copy) {
                    (Part::Key(_), Some(copy)) => self.pool_copy(*job, copy, (tier, tasks), stores),
                    _ => self.piece_copy(&tasks[0], copy.map(|(_, direction)| direction), *buffer),
                });
                let took = took.map(|time| time / tasks.len() as u32);
                for task in tasks {
                    task.copy.iter_mut().for_each(|(_, time)| *time = took.as_ref().ok().copied());
                    took.clone().err().into_iter().for_each(|cause| task.result = Err(cause));
                }
            }
        }
        for task in tasks.iter().filter(|task| task.result.is_err()) {
            let unwritten = task.copy.filter(|_| matches!(**operation, Operation::Deposit(_)));
            let unread =
                task.promotion.as_ref().filter(|(_, took)| took.is_none() && !task.is_swap);
            let freed = unwritten.map(|(to, _)| to).or(unread.map(|(it, _)| it.from));
            freed.into_iter().for_each(|location| self.media.abandon(location));
        }
    }

    fn make_moves(&mut self, task: &mut Task) -> Result<(), Cause> {
        let (Self { media, scratch, .. }, mut lifted) = (self, Ok(Duration::ZERO));
        let ends =
            task.promotion.as_ref().map(|(it, _)| [it.from, it.to].map(|end| media.spot(end)));
        let swap = media.spot(scratch.swap);
        if let Some([from, _]) = ends.filter(|_| task.is_swap) {
            lifted = timed(|| media.move_block(&task.tag, [from, swap], scratch));
        }
        for (demotion, took) in &mut task.demotions {
            *took = timed(|| media.carry_out(demotion, scratch)).ok();
        }
        let Some(([from, to], (_, took))) = ends.zip(task.promotion.as_mut()) else {
            return Ok(());
        };
        let (lifted, from) = (lifted?, if task.is_swap { swap } else { from });
        *took = Some(lifted + timed(|| media.move_block(&task.tag, [from, to], scratch))?);
        Ok(())
    }

    fn state_copy(
        &mut self,
        job: u64,
        copy: (&Leased, Direction),
        buffer: Option<u32>,
    ) -> Result<(), Cause> {
        let buffer = self.store.checkpoints.as_ref().zip(buffer).ok_or(Cause::StateMissing)?;
        let _inside = self.store.enter_pool(job).ok_or(Cause::Cancelled)?;
        self.media.state_copy(copy, buffer, &mut self.scratch)
    }

    /// Copies a piece between its slot and the checkpoint's buffer.
    fn piece_copy(
        &mut self,
        task: &Task,
        direction: Option<Direction>,
        buffer: Option<u32>,
    ) -> Result<(), Cause> {
        let (Part::Piece(piece), Some((slot, _)), Some(checkpoints), Some(buffer)) =
            (task.part, task.copy, &self.store.checkpoints, buffer)
        else {
            return Err(Cause::StateMissing);
        };
        let ends = [Spot(Tier::Host, checkpoints.offset(buffer, piece)), self.media.spot(slot)];
        let ends = direction.unwrap_or(Direction::IntoPool).order(ends);
        self.media.move_block(&task.tag, ends, &mut self.scratch)
    }

    fn pool_copy(
        &mut self,
        job: u64,
        (leased, direction): (&Leased, Direction),
        (tier, tasks): (Tier, &[Task]),
        stores: Stores,
    ) -> Result<(), Cause> {
        let Self { store, media, scratch } = self;
        let (tag, bounce) = (&tasks[0].tag, scratch.bounce);
        let on_disk = tasks[0].copy.map(|(location, _)| location).filter(|_| tier == Tier::Disk);
        let ends = on_disk.map(|it| direction.order([bounce, it].map(|end| media.spot(end))));
        if let Some(ends) = ends.filter(|_| direction == Direction::IntoPool) {
            media.move_block(tag, ends, scratch)?;
        }
        let keys = tasks.iter().filter_map(|task| match (task.part, task.copy?) {
            (Part::Key(key), (own, _)) => Some((key, on_disk.map_or(own, |_| bounce).slot)),
            _ => None,
        });
        let inside = store.enter_pool(job).ok_or(Cause::Cancelled)?;
        media.pool_copy(
            (leased, direction),
            (on_disk.map_or(tier, |_| bounce.tier), keys),
            (scratch, stores),
        )?;
        drop(inside);
        if let Some(ends) = ends.filter(|_| direction == Direction::IntoStore) {
            media.move_block(tag, ends, scratch)?;
        }
        Ok(())
    }
}

/// Waits for work. One idle worker also wakes when the next chore is due.
fn sleep<'a>(store: &Store, mut state: Locked<'a>, until: Option<Instant>) -> Locked<'a> {
    let until = until.filter(|&until| state.upkeep.timer.is_none_or(|set| until < set));
    state.upkeep.timer = until.or(state.upkeep.timer);
    state.idle_workers += 1;
    // A shutdown waits for the backlog to empty, which it can do without a chore.
    if state.upkeep.closing_until.is_some() {
        store.left.notify_all();
    }
    let mut state = match until {
        Some(until) => {
            let waited =
                store.work.wait_timeout(state, until.saturating_duration_since(Instant::now()));
            waited.unwrap_or_else(PoisonError::into_inner).0
        }
        None => store.work.wait(state).unwrap_or_else(PoisonError::into_inner),
    };
    state.idle_workers -= 1;
    state.upkeep.timer.take_if(|set| Some(*set) == until);
    state.apply_updates();
    state
}

/// A panic fails only its blocks, which would otherwise stay busy for ever (S8).
fn timed(copy: impl FnOnce() -> Result<(), Cause>) -> Result<Duration, Cause> {
    let (started, panicked) = (Instant::now(), |_| Cause::Internal("the store panicked".into()));
    catch_unwind(AssertUnwindSafe(copy)).map_err(panicked)?.map(|()| started.elapsed())
}
