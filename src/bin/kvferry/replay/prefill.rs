//! The prefill rank: finds each prompt's prefix in its store, makes the rest, stores and offers it.

use std::rc::Rc;
use std::time::Duration;

use kvferry::{Cause, Engine, Error, Pool, TransferSet};

use super::job::Job;
use super::schedule::{Admitted, Schedule};
use crate::Failure;

#[derive(Default)]
pub(super) struct Served {
    pub(super) hit_blocks: u64,
    pub(super) fully_cached_requests: u64,
    pub(super) lookups: Vec<Duration>,
    pub(super) deposits: Vec<Duration>,
}

#[derive(Clone, Copy)]
enum Step {
    Lookup,
    Deposit,
    Offer,
}

struct Prefill<'a> {
    job: &'a Job<'a>,
    engine: &'a Engine,
    pool: &'a Pool,
    /// A request keeps its slots until the last of its steps lets go of it.
    steps: TransferSet<(Step, Rc<Admitted<'a>>)>,
}

pub(super) fn serve<'a>(
    job: &'a Job<'a>,
    (engine, pool): (&'a Engine, &'a Pool),
    mut schedule: Schedule<'a>,
) -> Result<Served, Failure> {
    let mut prefill = Prefill { job, engine, pool, steps: TransferSet::new() };
    let mut served = Served::default();
    while !schedule.is_over() {
        if let Some(request) = schedule.admit()? {
            prefill.begin(Rc::new(request))?;
        }
        for ((step, request), outcome) in schedule.wait(&mut prefill.steps) {
            match step {
                Step::Lookup => {
                    request.check("lookup", &outcome, |cause| *cause == Cause::NotFound)?;
                    let hits = outcome.committed_blocks;
                    served.hit_blocks += u64::from(hits);
                    served.fully_cached_requests += u64::from(hits > 0 && outcome.cause.is_none());
                    served.lookups.push(outcome.duration);
                    prefill.compute_and_share(&request, hits)?;
                }
                Step::Deposit => {
                    request.check("deposit", &outcome, |cause| *cause == Cause::StoreFull)?;
                    served.deposits.push(outcome.duration);
                }
                Step::Offer => request.check("offer", &outcome, |_| false)?,
            }
            if let Some(request) = Rc::into_inner(request) {
                schedule.release(request)?;
            }
        }
    }
    Ok(served)
}

impl<'a> Prefill<'a> {
    fn begin(&mut self, request: Rc<Admitted<'a>>) -> Result<(), Error> {
        if !self.job.has_store() {
            return self.compute_and_share(&request, 0);
        }
        let lookup = self.engine.deliver(request.id(), request.blocks(self.pool))?;
        self.steps.insert((Step::Lookup, request), lookup);
        Ok(())
    }

    fn compute_and_share(&mut self, request: &Rc<Admitted<'a>>, hits: u32) -> Result<(), Error> {
        for (slot, key) in request.placed_keys().skip(hits as usize) {
            self.job.fill(self.pool, slot, key)?;
        }
        let offer = self.engine.offer(request.id(), request.blocks(self.pool))?;
        self.steps.insert((Step::Offer, Rc::clone(request)), offer);
        if self.job.has_store() {
            // The whole chain is deposited, so that the store evicts its tail before its head.
            let deposit = self.engine.deposit(request.id(), request.blocks(self.pool))?;
            self.steps.insert((Step::Deposit, Rc::clone(request)), deposit);
        }
        Ok(())
    }
}
