//! Prefill's work on a request: it finds the prefix that is stored, makes the rest, stores and offers it.

use std::time::Duration;

use kvferry::{Cause, Directory, Engine, Outcome, Pool};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::slots::Admitted;
use super::state::State;
use crate::Failure;

/// What became of one request.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Served {
    /// The prefix that was found, and the part of it that did not have to be computed.
    pub(super) hit_blocks: u32,
    pub(super) usable_blocks: u32,
    pub(super) peer_blocks: u32,
    pub(super) is_fully_cached: bool,
    pub(super) checkpoints_stored: u32,
    pub(super) checkpoints_dropped: u32,
    pub(super) lookup: Option<Duration>,
    pub(super) deposit: Option<Duration>,
    /// The first place in a delivered checkpoint that held a wrong byte.
    pub(super) fault: Option<String>,
}

pub(super) struct Prefill<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) engine: &'a Engine,
    pub(super) pool: &'a Pool,
    /// A delivery asks the directory by itself, but one with a state must first know where to end.
    pub(super) directory: Option<Directory>,
}

impl Prefill<'_> {
    pub(super) fn serve(&self, request: &Admitted<'_>) -> Result<Served, Failure> {
        let Self { job, engine, pool, .. } = *self;
        let mut served = if job.has_store() { self.restore(request)? } else { Served::default() };
        for (slot, key) in request.placed_keys().skip(served.usable_blocks as usize) {
            job.fill(pool, slot, key)?;
        }
        let offer = engine.offer(request.id(), request.first_blocks(pool, request.len()))?;
        if job.has_store() {
            self.store(request, &mut served)?;
        }
        request.check("offer", &offer.wait(), |_| false)?;
        Ok(served)
    }

    fn restore(&self, request: &Admitted<'_>) -> Result<Served, Failure> {
        let (found, wanted) =
            if self.job.has_state() { self.look_up(request)? } else { (0, request.len()) };
        let (mut blocks, state) =
            (request.first_blocks(self.pool, wanted), self.state(request, wanted));
        if let Some(state) = &state {
            state.poison()?;
            blocks = state.add_to(blocks);
        }
        let transfer = self.engine.deliver(request.id(), blocks)?;
        let (release, outcome) = (transfer.release(), transfer.wait());
        request
            .check("lookup", &outcome, |it| matches!(it, Cause::NotFound | Cause::StateMissing))?;
        if !release.wait_timeout(self.job.timeout()) {
            return Err(Failure::Transfer(
                "a prefill process has stalled; let it run, or kill it".into(),
            ));
        }
        let usable_blocks = outcome.usable_tokens / self.job.args.block_tokens;
        let fault = state.filter(|_| usable_blocks > 0).map(|it| it.find_fault()).transpose()?;
        let from_peers: u32 = outcome.transmissions.iter().map(|it| it.blocks).sum();
        // A holder that has failed to deliver may not have had what the directory said.
        let hit_blocks =
            outcome.committed_blocks.max(if outcome.cause.is_none() { found } else { 0 });
        Ok(Served {
            hit_blocks,
            usable_blocks,
            peer_blocks: from_peers.min(usable_blocks),
            is_fully_cached: hit_blocks > 0 && hit_blocks == request.len(),
            lookup: Some(outcome.duration),
            fault: request.describe(fault.flatten()),
            ..Served::default()
        })
    }

    /// The longest prefix that is stored anywhere, and the longest that ends at a checkpoint.
    fn look_up(&self, request: &Admitted<'_>) -> Result<(u32, u32), Failure> {
        let keys = &request.request.keys;
        let own = self.engine.lookup(keys, 0..request.len() * self.job.args.block_tokens)?;
        let holders = self.directory.iter().flat_map(|it| it.lookup(keys).unwrap_or_default());
        let longest = |(found, usable): (u32, u32), it: kvferry::Holder| {
            (found.max(it.blocks), usable.max(it.usable_blocks))
        };
        Ok(holders.fold((own.blocks, own.usable_tokens / self.job.args.block_tokens), longest))
    }

    /// The whole chain is deposited, so that the store evicts its tail before its head.
    fn store(&self, request: &Admitted<'_>, served: &mut Served) -> Result<(), Failure> {
        let mut time = Duration::ZERO;
        let mut deposit = |blocks| -> Result<Outcome, Failure> {
            let outcome = self.engine.deposit(request.id(), blocks)?.wait();
            time += outcome.duration;
            request.check("deposit", &outcome, |cause| *cause == Cause::StoreFull).map(|()| outcome)
        };
        let is_due =
            |&end: &u32| self.job.checkpoints_at(end, request.len()) || end == served.hit_blocks;
        let ends: Vec<_> = (served.usable_blocks + 1..=request.len()).filter(is_due).collect();
        let states: Vec<_> = ends.into_iter().filter_map(|end| self.state(request, end)).collect();
        for state in &states {
            state.fill()?;
            let blocks = state.add_to(request.first_blocks(self.pool, state.keys.len() as u32));
            let is_stored = deposit(blocks)?.usable_tokens > 0;
            served.checkpoints_stored += u32::from(is_stored);
            served.checkpoints_dropped += u32::from(!is_stored);
        }
        if states.is_empty() {
            deposit(request.first_blocks(self.pool, request.len()))?;
        }
        served.deposit = Some(time);
        Ok(())
    }

    /// `None` for a model that has none, and before the first block.
    fn state<'a>(&'a self, request: &'a Admitted<'_>, blocks: u32) -> Option<State<'a>> {
        let (model, keys) = (&self.job.model, &request.request.keys[..blocks as usize]);
        (self.job.has_state() && blocks > 0).then_some(State {
            model,
            pool: self.pool,
            set: request.state_set,
            keys,
        })
    }
}
