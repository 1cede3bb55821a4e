//! When each request may start, and in which slots.
//!
//! Both ranks admit requests in the same order, so the oldest unfinished one always has slots at
//! both ends, and neither can wait for the other for ever.

use std::thread;
use std::time::{Duration, Instant};

use kvferry::{Blocks, Cause, Group, Outcome, Pool, TransferSet};

use super::job::Job;
use super::line::Key;
use super::requests::TracedRequest;
use crate::Failure;

/// Requests under way at once in an open loop. Later ones queue, and their latency shows it.
const MAX_IN_FLIGHT: usize = 256;

pub(super) struct Schedule<'a> {
    job: &'a Job<'a>,
    pool: &'a Pool,
    group: &'a mut Group,
    waiting: &'a [TracedRequest],
    in_flight: usize,
    /// Every free slot is poisoned.
    free_slots: Vec<u32>,
    /// The same moment on both ranks.
    origin: Instant,
}

/// A request that has its slots.
pub(super) struct Admitted<'a> {
    request: &'a TracedRequest,
    slots: Vec<u32>,
    /// When it was due, which is before it was admitted if it had to queue.
    pub(super) arrival: Instant,
}

impl<'a> Schedule<'a> {
    pub(super) fn start(
        job: &'a Job<'a>,
        pool: &'a Pool,
        group: &'a mut Group,
    ) -> Result<Self, Failure> {
        (0..job.slots).try_for_each(|slot| job.poison(pool, slot))?;
        let now = Instant::now();
        let own = group.clock().at(now);
        let latest = group.all_gather(&own)?.into_iter().fold(own, Ord::max);
        let origin = now + latest.duration_since(own).unwrap_or_default();
        let free_slots = (0..job.slots).collect();
        Ok(Self { job, pool, group, waiting: &job.requests, in_flight: 0, free_slots, origin })
    }

    pub(super) fn is_over(&self) -> bool {
        self.waiting.is_empty() && self.in_flight == 0
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.origin.elapsed()
    }

    /// The next request, if it is due and within the limits on slots and requests.
    pub(super) fn admit(&mut self) -> Result<Option<Admitted<'a>>, Failure> {
        let Some(mut arrival) = self.next_start().filter(|start| *start <= Instant::now()) else {
            return Ok(None);
        };
        if self.job.args.speed.is_none() {
            // The request arrives once both ranks have finished the previous one.
            self.group.barrier()?;
            arrival = Instant::now();
        }
        let request = &self.waiting[0];
        (self.waiting, self.in_flight) = (&self.waiting[1..], self.in_flight + 1);
        let slots = self.free_slots.split_off(self.free_slots.len() - request.keys.len());
        Ok(Some(Admitted { request, slots, arrival }))
    }

    /// Blocks until some of `transfers` end, or the next request can be admitted.
    pub(super) fn wait<T>(&self, transfers: &mut TransferSet<T>) -> Vec<(T, Outcome)> {
        let until_next = self.next_start().map(|at| at.saturating_duration_since(Instant::now()));
        if transfers.is_empty() {
            thread::sleep(until_next.unwrap_or_default());
        }
        transfers.wait(until_next.unwrap_or(self.job.timeout()))
    }

    pub(super) fn release(&mut self, done: Admitted<'_>) -> Result<(), Failure> {
        done.slots.iter().try_for_each(|&slot| self.job.poison(self.pool, slot))?;
        self.free_slots.extend(done.slots);
        self.in_flight -= 1;
        Ok(())
    }

    /// When the next request is due, if there is one and it is within the limits.
    fn next_start(&self) -> Option<Instant> {
        let most = if self.job.args.speed.is_some() { MAX_IN_FLIGHT } else { 1 };
        let next = self.waiting.first()?;
        let has_room = self.in_flight < most && next.keys.len() <= self.free_slots.len();
        has_room.then(|| self.origin + next.arrival)
    }
}

impl Admitted<'_> {
    pub(super) fn id(&self) -> String {
        self.request.line.to_string()
    }

    pub(super) fn blocks(&self, pool: &Pool) -> Blocks {
        Blocks::new(pool, &self.request.keys, self.slots.iter().copied())
    }

    pub(super) fn placed_keys(&self) -> impl Iterator<Item = (u32, &Key)> {
        self.slots.iter().copied().zip(&self.request.keys)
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
