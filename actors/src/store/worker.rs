//! The threads that do a store's copies and disk I/O.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use kvferry_transports::memory::Stores;

use super::Store;
use super::index::{Move, Spot};
use super::job::{Operation, Task};
use super::media::{Direction, Hands, Media};
use super::state::Batch;
use crate::{Cause, Tier};

pub(super) struct Worker {
    pub(super) store: Arc<Store>,
    pub(super) media: Arc<Media>,
    pub(super) hands: Hands,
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
            let farewell = state.finish(&self.media, batch);
            if !farewell.is_empty() {
                drop(state);
                farewell.say();
                state = store.lock();
            }
        }
        drop(state);
        // The last to let go of the media closes the disk tier's files, which needs no lock.
        drop(self);
    }

    /// Demotions are carried out even for a cancelled job, since the index already shows them.
    fn perform(&mut self, Batch { job, operation, blocks, tasks, .. }: &mut Batch) {
        let stores = Stores::for_transfer(*blocks as u64 * self.media.block.bytes);
        for task in tasks {
            for (demotion, took) in &mut task.demotions {
                *took = timed(|| self.media.shift(*demotion, &mut self.hands)).ok();
            }
            if let Err(cause) =
                self.promote(task).and_then(|()| self.exchange(*job, operation, task, stores))
            {
                task.result = Err(cause);
            }
        }
    }

    fn promote(&mut self, task: &mut Task) -> Result<(), Cause> {
        let Some((promotion, took)) = &mut task.promotion else { return Ok(()) };
        *took = Some(timed(|| self.media.shift(*promotion, &mut self.hands))?);
        Ok(())
    }

    fn exchange(
        &mut self,
        job: u64,
        operation: &Operation,
        task: &mut Task,
        stores: Stores,
    ) -> Result<(), Cause> {
        let (leased, direction, (spot, took)) = match (operation, &mut task.exchange) {
            (Operation::Deposit(leased), Some(exchange)) => {
                (leased, Direction::IntoStore, exchange)
            }
            (Operation::Deliver(leased), Some(exchange)) => (leased, Direction::IntoPool, exchange),
            _ => return Ok(()),
        };
        let Self { store, media, hands } = self;
        let (on_disk, tag, bounce) = (spot.tier == Tier::Disk, task.tag, hands.bounce);
        let in_memory: Spot = if on_disk { bounce } else { *spot };
        *took = Some(timed(|| {
            if on_disk && direction == Direction::IntoPool {
                media.shift(Move { tag, from: *spot, to: bounce }, hands)?;
            }
            let inside = store.enter_pool(job).ok_or(Cause::Cancelled)?;
            media.exchange((leased, task.key), (in_memory, direction, stores), hands)?;
            drop(inside);
            if on_disk && direction == Direction::IntoStore {
                media.shift(Move { tag, from: bounce, to: *spot }, hands)?;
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
