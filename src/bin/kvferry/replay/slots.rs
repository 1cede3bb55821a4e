//! Deals a pool's slots out to the requests that are under way.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use kvferry::{Blocks, Cause, Outcome, Pool};

use super::block::Key;
use super::job::Job;
use super::requests::TracedRequest;
use crate::Failure;

pub(super) struct Slots<'a> {
    job: &'a Job<'a>,
    pool: &'a Pool,
    /// The free slots, all poisoned, and the free sets of slots for windows and state.
    free: Mutex<(Vec<u32>, Vec<u32>)>,
}

/// A request that has its slots.
pub(super) struct Admitted<'a> {
    /// Its place among the requests that are played.
    pub(super) index: usize,
    pub(super) request: &'a TracedRequest,
    slots: Vec<u32>,
    pub(super) state_set: u32,
    /// When it was due, which is before it was admitted if it had to queue.
    pub(super) arrival: Instant,
}

impl<'a> Slots<'a> {
    pub(super) fn new(job: &'a Job<'a>, pool: &'a Pool) -> Result<Self, Failure> {
        (0..job.slots).try_for_each(|slot| job.poison(pool, slot))?;
        let free = Mutex::new(((0..job.slots).collect(), (0..job.most_in_flight).collect()));
        Ok(Self { job, pool, free })
    }

    pub(super) fn has_room_for(&self, index: usize) -> bool {
        let (slots, sets) = &*self.free();
        self.job.requests[index].keys.len() <= slots.len() && !sets.is_empty()
    }

    /// `None` if there is no such request, or no room for it.
    pub(super) fn admit(&self, index: usize, arrival: Instant) -> Option<Admitted<'a>> {
        let (request, (slots, sets)) = (self.job.requests.get(index)?, &mut *self.free());
        let (kept, state_set) = (slots.len().checked_sub(request.keys.len())?, sets.pop()?);
        Some(Admitted { index, request, slots: slots.split_off(kept), state_set, arrival })
    }

    pub(super) fn release(&self, done: Admitted<'_>) -> Result<(), Failure> {
        done.poison(self.job, self.pool)?;
        let (slots, sets) = &mut *self.free();
        slots.extend(done.slots);
        sets.push(done.state_set);
        Ok(())
    }

    fn free(&self) -> MutexGuard<'_, (Vec<u32>, Vec<u32>)> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Admitted<'_> {
    pub(super) fn id(&self) -> String {
        self.request.line.to_string()
    }

    pub(super) fn len(&self) -> u32 {
        self.slots.len() as u32
    }

    pub(super) fn first_blocks(&self, pool: &Pool, blocks: u32) -> Blocks {
        let (keys, slots) = (&self.request.keys[..blocks as usize], &self.slots[..blocks as usize]);
        Blocks::new(pool, keys, slots.iter().copied())
    }

    /// Each block's slot, with its place in the prompt and its key.
    pub(super) fn placed_keys(&self) -> impl Iterator<Item = (u32, (u32, &Key))> {
        self.slots.iter().copied().zip((0..).zip(&self.request.keys))
    }

    pub(super) fn poison(&self, job: &Job<'_>, pool: &Pool) -> Result<(), Failure> {
        Ok(self.slots.iter().try_for_each(|&slot| job.poison(pool, slot))?)
    }

    pub(super) fn describe(&self, fault: Option<String>) -> Option<String> {
        fault.map(|fault| format!("the request on line {}: {fault}", self.request.line))
    }

    /// Fails unless `outcome` is whole, or ended for a cause that is `expected` of this step.
    pub(super) fn check(
        &self,
        step: &str,
        outcome: &Outcome,
        expected: impl Fn(&Cause) -> bool,
    ) -> Result<(), Failure> {
        outcome.cause.as_ref().filter(|cause| !expected(cause)).map_or(Ok(()), |cause| {
            let line = self.request.line;
            Err(Failure::Transfer(format!(
                "the {step} of the request on line {line} failed: {cause}"
            )))
        })
    }
}
