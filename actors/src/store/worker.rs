//! The threads that do a store's copies and disk I/O.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use kvferry_transports::memory::Stores;

use super::Store;
use super::index::{Location, Move};
use super::job::{Operation, Task};
use super::media::{Direction, Media, Scratch};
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
        for task in tasks {
            for (demotion, took) in &mut task.demotions {
                *took = timed(|| self.media.move_block(*demotion, &mut self.scratch)).ok();
            }
            if let Err(cause) =
                self.promote(task).and_then(|()| self.pool_copy(*job, operation, task, stores))
            {
                task.result = Err(cause);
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
        operation: &Operation,
        task: &mut Task,
        stores: Stores,
    ) -> Result<(), Cause> {
        let (leased, direction, (location, took)) = match (operation, &mut task.pool_copy) {
            (Operation::Deposit(leased), Some(pool_copy)) => {
                (leased, Direction::IntoStore, pool_copy)
            }
            (Operation::Deliver(leased), Some(pool_copy)) => {
                (leased, Direction::IntoPool, pool_copy)
            }
            _ => return Ok(()),
        };
        let Self { store, media, scratch } = self;
        let (on_disk, tag, bounce) = (location.tier == Tier::Disk, task.tag, scratch.bounce);
        let in_memory: Location = if on_disk { bounce } else { *location };
        *took = Some(timed(|| {
            if on_disk && direction == Direction::IntoPool {
                media.move_block(Move { tag, from: *location, to: bounce }, scratch)?;
            }
            let inside = store.enter_pool(job).ok_or(Cause::Cancelled)?;
            media.pool_copy((leased, task.key), (in_memory, direction, stores), scratch)?;
            drop(inside);
            if on_disk && direction == Direction::IntoStore {
                media.move_block(Move { tag, from: bounce, to: *location }, scratch)?;
            }
            Ok(())
        })?);
        Ok(())
    }
}

/// A panic fails the one block, which would otherwise stay busy for ever (S8).
fn timed(copy: impl FnOnce() -> Result<(), Cause>) -> Result<Duration, Cause> {
    let (started, panicked) = (Instant::now(), |_| Cause::Internal("the store panicked".into()));
    catch_unwind(AssertUnwindSafe(copy)).map_err(panicked)?.map(|()| started.elapsed())
}
