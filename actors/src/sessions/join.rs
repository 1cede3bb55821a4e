//! The store's side of a delivery or a fetch, and how it and the peers' make one prefix (S1).

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::responder::Responder;
use crate::Cause;
use crate::formatter::{BlockTable, Cost, Split};
use crate::ledger::{StoreStats, Traffic};
use crate::pool::PoolCore;
use crate::protocol::Verdict;
use crate::store::{
    Claim, Claimed, Clearing, Entered, Hold, Leased, Operation, Pending, Report, Running, Store,
    WithCheckpoint,
};

pub(crate) struct Join {
    split: Split,
    /// The whole request.
    pub(crate) table: Arc<BlockTable>,
    /// The blocks that nothing is known to stand in the way of, and what does after those.
    reach: (u32, Option<Cause>),
    stats: StoreStats,
    copying: Option<Range<Instant>>,
    clearing: Clearing,
    /// Whether the store delivers the windows and state.
    has_state: bool,
    part: Part,
}

enum Part {
    Deliver {
        job: Option<Running>,
        pending: Option<Pending>,
        cost: Cost,
    },
    /// `keys` are those that the peers write into the hold's slots, until they are entered.
    Fetch {
        hold: Hold,
        keys: Vec<u32>,
        claim: Option<Claim>,
    },
}

/// A verdict on the whole request.
pub(crate) struct Joined {
    pub(crate) verdict: Verdict,
    /// How many of its blocks came from peers.
    pub(crate) remote_blocks: u32,
}

impl Join {
    /// Starts the store's part of a delivery into leased slots. Returns the request for the peers.
    pub(crate) fn deliver(
        store: &Arc<Store>,
        Leased { pool, table }: Leased,
        has_peers: bool,
        responder: &Responder,
    ) -> (Box<Self>, BlockTable) {
        let (extent, wants_state) =
            (table.extent(pool.block_tokens()), store.is_state_wanted(&table));
        let Claimed { hold, held, has_state } =
            store.claim(&table, WithCheckpoint::if_stored(wants_state));
        let (split, remote, reach) = if has_peers {
            let (split, remote) =
                Split::mixed(&pool.model, (&table, pool.block_tokens()), (&held, has_state));
            (split, remote, (extent.blocks(), None))
        } else {
            let split = Split::local(extent.clone(), &held);
            let lacking = match split.local_keys.len() < held.len() {
                true => Some(Cause::NotFound),
                false => (!has_state).then_some(Cause::StateMissing),
            };
            let reach = (split.blocks_before(split.local_keys.len() as u32), lacking);
            (split, table.emptied(), reach)
        };
        let stats = store.book_misses(held.len() - split.local_keys.len());
        let (leased, local) = (Leased { pool, table: Arc::clone(&table) }, split.local_keys.iter());
        let (cost, clearing) = (store.cost(&leased), hold.watch_clearing());
        let pieces = if reach.1.is_none() { &hold.blocks()[held.len()..] } else { &[] };
        let local = local.map(|&key| hold.blocks()[key as usize]).chain(pieces.iter().copied());
        let (local, has_state) = (local.collect(), !pieces.is_empty());
        let (job, pending) =
            Running::prepare(hold, local, Operation::Deliver(leased), responder.priority);
        if responder.after.is_none() {
            job.proceed();
        }
        let part = Part::Deliver { job: Some(job), pending: Some(pending), cost };
        (
            Box::new(Self { split, table, reach, stats, copying: None, clearing, has_state, part }),
            remote,
        )
    }

    /// Joins a fetch whose store has done its part. `table` is the prefix that the store has room
    /// for, and `vacant` its keys that are still to come. Returns the request for the peers.
    pub(crate) fn fetch(
        (pool, table): (&PoolCore, BlockTable),
        vacant: &[bool],
        (report, hold): (Report, Hold),
        claim: Claim,
    ) -> (Box<Self>, BlockTable) {
        let held: Vec<_> = vacant.iter().map(|&vacant| !vacant).collect();
        let (split, remote) =
            Split::mixed(&pool.model, (&table, pool.block_tokens()), (&held, false));
        let keys = (0..).zip(vacant).filter(|&(_, &vacant)| vacant).map(|(key, _)| key).collect();
        let join = Self {
            split,
            table: Arc::new(table),
            reach: (vacant.len() as u32, report.cause),
            stats: report.stats,
            copying: None,
            clearing: hold.watch_clearing(),
            has_state: false,
            part: Part::Fetch { hold, keys, claim: Some(claim) },
        };
        (Box::new(join), remote)
    }

    pub(crate) fn take_pending(&mut self) -> Option<Pending> {
        if let Part::Deliver { pending, .. } = &mut self.part { pending.take() } else { None }
    }

    pub(crate) fn take_job(&mut self) -> Option<Running> {
        if let Part::Deliver { job, .. } = &mut self.part { job.take() } else { None }
    }

    pub(crate) fn is_fetch(&self) -> bool {
        matches!(self.part, Part::Fetch { .. })
    }

    /// Whether the store may still write to the slots (S3).
    pub(crate) fn is_copying(&self) -> bool {
        matches!(self.part, Part::Deliver { job: Some(_), .. })
    }

    /// The delivery's event has happened.
    pub(crate) fn proceed(&self) {
        if let Part::Deliver { job: Some(job), .. } = &self.part {
            job.proceed();
        }
    }

    pub(crate) fn cancel(&self, cause: &Cause) {
        if let Part::Deliver { job: Some(job), .. } = &self.part {
            job.cancel(cause.clone());
        }
    }

    pub(crate) fn copied(&mut self, report: Report) {
        if let Part::Deliver { job, .. } = &mut self.part {
            *job = None;
        }
        if report.cause.is_some() {
            self.reach = (self.split.reach_of_store(report.done.len()), report.cause);
        }
        self.stats.absorb(&report.stats);
        self.copying = (report.stats.delivery.blocks > 0).then_some(report.during);
    }

    /// Whether the prefix is known to end before the peers' first block.
    pub(crate) fn makes_peers_needless(&self) -> bool {
        self.reach.0 < self.split.reach_of_peers(0)
    }

    /// Stops the store if the peers' part has ended the prefix before its first key.
    pub(crate) fn stop_if_needless(&self, remote: &Verdict) {
        if let Some(cause) = &remote.cause
            && self.split.reach_of_peers(remote.blocks) < self.split.reach_of_store(0)
        {
            self.cancel(cause);
        }
    }

    /// Starts to enter the blocks that peers brought for a fetch, if there are any. The result goes
    /// to [`entered`](Self::entered).
    pub(crate) fn enter(
        &mut self,
        remote: &Verdict,
    ) -> Option<impl Future<Output = Option<Entered>> + use<>> {
        let Part::Fetch { hold, keys, .. } = &mut self.part else { return None };
        keys.truncate(remote.blocks as usize);
        (!keys.is_empty()).then(|| hold.enter_fetched(&std::mem::take(keys)))
    }

    /// Cuts the peers' verdict down to the blocks that the store took.
    pub(crate) fn entered(&mut self, entered: Option<Entered>, remote: &mut Verdict) {
        let (Some(entered), Part::Fetch { hold, .. }) = (entered, &mut self.part) else {
            (remote.blocks, remote.cause) = (0, Some(Cause::Internal("the store panicked".into())));
            return;
        };
        hold.take_slots(entered.unused);
        self.stats.absorb(&entered.stats);
        if entered.blocks < remote.blocks {
            (remote.blocks, remote.cause) = (entered.blocks, entered.cause);
        }
    }

    /// The prefix ends where the first part does, for that part's cause.
    pub(crate) fn join(&self, remote: Verdict) -> Joined {
        let of_peers = (self.split.reach_of_peers(remote.blocks), remote.cause);
        let of_store = self.reach_after_clearing().unwrap_or_else(|| self.reach.clone());
        let store_ends_it = of_store.1.is_some() && of_store.0 <= of_peers.0;
        let (blocks, cause) = if store_ends_it { of_store } else { of_peers };
        let verdict = Verdict { blocks, cause, quarantine: remote.quarantine };
        Joined { verdict, remote_blocks: self.split.remote_among(blocks) }
    }

    /// Nothing counts that came from, or went into, a store that has been cleared since.
    fn reach_after_clearing(&self) -> Option<(u32, Option<Cause>)> {
        let (blocks, cause) = match self.split.local_keys.is_empty() {
            _ if !self.clearing.has_happened() => return None,
            _ if self.is_fetch() => (0, Cause::NotFound),
            false => (self.split.reach_of_store(0), Cause::NotFound),
            true if self.has_state => (self.reach.0, Cause::StateMissing),
            true => return None,
        };
        Some((blocks, Some(cause)))
    }

    /// Books the committed `blocks`, with all their `tokens` and those that peers gave. A fetch hands
    /// its claims to the caller. Returns the store's bytes.
    pub(crate) fn commit(
        &mut self,
        responder: &mut Responder,
        (blocks, tokens, is_whole): (u32, [Range<u32>; 2], bool),
        (remote_blocks, bytes): (u32, u64),
    ) -> u64 {
        let remote =
            Traffic { blocks: remote_blocks.into(), bytes, time: responder.record.moving_time() };
        let local = match &mut self.part {
            Part::Deliver { cost, .. } => {
                let state_bytes = if is_whole && self.has_state { cost.state_bytes } else { 0 };
                let [all, of_peers] = tokens.map(|tokens| cost.of_tokens(tokens));
                all - of_peers + state_bytes
            }
            Part::Fetch { hold, claim, .. } => {
                let kept = hold.commit_fetch(blocks, remote, &mut self.stats);
                // A quarantine keeps the hold, but needs only its slots.
                hold.keep_first(0);
                if let Some(claim) = claim.take() {
                    claim.fill(kept);
                }
                0
            }
        };
        self.copying.take().into_iter().for_each(|during| responder.record.moved(during));
        responder.trace(|record| record.local_bytes = local);
        (responder.store, responder.remote) = (Some(Box::new(self.stats)), Some(remote));
        local
    }
}
