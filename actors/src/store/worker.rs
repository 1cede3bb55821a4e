//! The threads that do a store's copies and disk I/O.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use kvferry_transports::memory::Stores;

use super::Store;
use super::index::Move;
use super::job::{Direction, Leased, Task};
use super::media::{Media, Scratch};
use super::state::Batch;
use crate::{Cause, Tier};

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
            let Some(mut batch) = state.next_batch(self.media.block.slot_bytes) else {
                state.idle_workers += 1;
                state = store.work.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.idle_workers -= 1;
                continue;
            };
            let wake_another = !state.queue.is_empty() && state.idle_workers > 0;
            drop(state);
            if wake_another {
                store.work.notify_one();
            }
            self.perform(&mut batch);
            state = store.lock();
            let completion = state.finish(&self.media, batch);
            if !completion.is_empty() {
                drop(state);
                completion.send();
                state = store.lock();
            }
        }
        drop(state);
        // The last owner of the media closes the disk tier's files, which needs no lock.
        drop(self);
    }

    /// Demotions are carried out even for a cancelled job, since the index already shows them.
    fn perform(&mut self, Batch { job, operation, blocks, tasks, .. }: &mut Batch) {
        let stores = Stores::for_transfer(*blocks as u64 * self.media.block.bytes);
        let copy = operation.pool_copy();
        // A launch costs as much as copying many blocks. On the host, a block that has just been
        // promoted is still in the cache.
        let together = if copy.is_some_and(|(it, _)| it.is_on_device()) { tasks.len() } else { 1 };
        for tasks in tasks.chunks_mut(together.max(1)) {
            for task in &mut *tasks {
                for (demotion, took) in &mut task.demotions {
                    *took = timed(|| self.media.move_block(*demotion, &mut self.scratch)).ok();
                }
                self.promote(task).unwrap_or_else(|cause| task.result = Err(cause));
            }
            // Blocks on the disk pass through the worker's one slot.
            let tier = |task: &Task| Some(task.pool_copy.filter(|_| task.result.is_ok())?.0.tier);
            for tasks in
                tasks.chunk_by_mut(|a, b| tier(a) == tier(b) && tier(a) != Some(Tier::Disk))
            {
                let Some((copy, tier)) = copy.zip(tier(&tasks[0])) else { continue };
                let took = timed(|| self.pool_copy(*job, copy, (tier, tasks), stores));
                let took = took.map(|time| time / tasks.len() as u32);
                for task in tasks {
                    task.pool_copy
                        .iter_mut()
                        .for_each(|(_, time)| *time = took.as_ref().ok().copied());
                    took.clone().err().into_iter().for_each(|cause| task.result = Err(cause));
                }
            }
        }
    }

    fn promote(&mut self, task: &mut Task) -> Result<(), Cause> {
        let Some((promotion, took)) = &mut task.promotion else { return Ok(()) };
        *took = Some(timed(|| self.media.move_block(*promotion, &mut self.scratch))?);
        Ok(())
    }

    fn pool_copy(
        &mut self,
        job: u64,
        (leased, direction): (&Leased, Direction),
        (tier, tasks): (Tier, &[Task]),
        stores: Stores,
    ) -> Result<(), Cause> {
        let Self { store, media, scratch } = self;
        let (tag, bounce) = (tasks[0].tag, scratch.bounce);
        let on_disk =
            tasks[0].pool_copy.map(|(location, _)| location).filter(|_| tier == Tier::Disk);
        if let Some(from) = on_disk.filter(|_| direction == Direction::IntoPool) {
            media.move_block(Move { tag, from, to: bounce }, scratch)?;
        }
        let slot =
            |task: &Task| Some(if on_disk.is_some() { bounce } else { task.pool_copy?.0 }.slot);
        let keys = tasks.iter().filter_map(|task| Some((task.key, slot(task)?)));
        let inside = store.enter_pool(job).ok_or(Cause::Cancelled)?;
        media.pool_copy(
            (leased, direction),
            (on_disk.map_or(tier, |_| bounce.tier), keys),
            (scratch, stores),
        )?;
        drop(inside);
        if let Some(to) = on_disk.filter(|_| direction == Direction::IntoStore) {
            media.move_block(Move { tag, from: bounce, to }, scratch)?;
        }
        Ok(())
    }
}

/// A panic fails only its blocks, which would otherwise stay busy for ever (S8).
fn timed(copy: impl FnOnce() -> Result<(), Cause>) -> Result<Duration, Cause> {
    let (started, panicked) = (Instant::now(), |_| Cause::Internal("the store panicked".into()));
    catch_unwind(AssertUnwindSafe(copy)).map_err(panicked)?.map(|()| started.elapsed())
}
