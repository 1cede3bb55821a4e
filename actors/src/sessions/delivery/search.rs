//! A delivery with no hint, which asks the holders that a directory names, one after another.
//!
//! Each attempt is a request of its own, for the blocks that are still missing. The next begins only
//! when nothing of the last can write to the slots (S3).

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::{TargetInput, TargetSession};
use crate::actor::Context;
use crate::formatter::{BlockTable, Cost};
use crate::locator::Locator;
use crate::peers::{Hint, Source};
use crate::protocol::{Candidate, Candidates, TargetMachine, Verdict};
use crate::{Cause, Transmission};

pub(crate) struct Search {
    locator: Arc<dyn Locator>,
    /// All that is asked of peers.
    pub(super) table: Arc<BlockTable>,
    candidates: Candidates,
    /// The holder that is being asked, or is about to be.
    holder: Option<Candidate>,
    /// Whether another attempt follows the one that has just ended.
    pub(super) goes_on: bool,
    /// Why the delivery as a whole is to end.
    pub(super) stopped: Option<Cause>,
    pub(super) earlier: Earlier,
}

/// What the attempts before this one have brought.
#[derive(Default)]
pub(super) struct Earlier {
    pub(super) blocks: u32,
    pub(super) cost: Cost,
    pub(super) transmissions: Vec<Transmission>,
}

impl Search {
    pub(super) fn new(locator: &Arc<dyn Locator>, table: &Arc<BlockTable>) -> Box<Self> {
        let (candidates, holder, goes_on, stopped, earlier) = Default::default();
        let (locator, table) = (Arc::clone(locator), Arc::clone(table));
        Box::new(Self { locator, table, candidates, holder, goes_on, stopped, earlier })
    }

    /// A source that is not the engine that the directory spoke of, and so may be another tenant's.
    pub(super) fn stranger<'a>(&self, sources: &'a [Source]) -> Option<&'a Source> {
        let known = &self.holder.as_ref()?.incarnations;
        sources.iter().find(|source| !known.contains(&source.connection.peer.incarnation))
    }
}

impl TargetSession {
    pub(super) fn locate(&self, search: &Search, context: &Context<Self>) {
        let (reply, found) = oneshot::channel();
        search.locator.locate(Arc::clone(&search.table), reply);
        context.notify_after(found, |found| TargetInput::Located(found.unwrap_or_default()));
        context.notify_later(TargetInput::Stalled(None), search.locator.patience());
    }

    pub(super) fn located(&mut self, mut found: Vec<Candidate>, context: &Context<Self>) {
        let Some(search) = self.search.as_mut().filter(|_| self.machine.is_routing()) else {
            return;
        };
        found.retain(|holder| !self.services.router.is_any_draining(&holder.sources));
        let wants_state = search.table.names_state(&self.services.settings.model);
        search.candidates = Candidates::new(found, wants_state, self.id.incarnation);
        search.holder = search.candidates.next(0, search.table.keys.len() as u32);
        self.ask_holder(context);
    }

    fn ask_holder(&mut self, context: &Context<Self>) {
        let Some(search) = &self.search else { return };
        let holder = match (&search.stopped, &search.holder) {
            (Some(cause), _) => return self.abort(cause.clone(), context),
            (None, None) => return self.machine.abort(Cause::NotFound),
            (None, Some(holder)) => holder,
        };
        let hint = Hint::new(holder.sources.iter().map(|&it| it.into()).collect(), Instant::now());
        context
            .notify_later(TargetInput::Stalled(Some(self.progress())), search.locator.patience());
        self.route(Some(Arc::new(hint)), context);
    }

    /// Gives up on the directory, or on a holder that has got no further `since`.
    pub(super) fn check_progress(&mut self, since: Option<u64>, context: &Context<Self>) {
        let (Some(search), now) = (&self.search, self.progress()) else { return };
        match since {
            None if search.holder.is_some() => {}
            Some(since) if since != now => {
                context.notify_later(TargetInput::Stalled(Some(now)), search.locator.patience());
            }
            _ => self.machine.abort(Cause::Deadline),
        }
    }

    /// The bytes that the attempt's sources have reported.
    fn progress(&self) -> u64 {
        self.legs.iter().fold(0, |sum, leg| leg.reported.1.saturating_add(sum))
    }

    /// Turns an attempt's verdict into that of all attempts so far, and chooses whether to go on.
    pub(super) fn end_attempt(&mut self, mut verdict: Verdict) -> Verdict {
        let Some(search) = &mut self.search else { return verdict };
        verdict.blocks += search.earlier.blocks;
        let Some(cause) = verdict.cause.take() else { return verdict };
        let failed = search.holder.take().filter(|_| search.stopped.is_none());
        let is_own_fault = matches!(cause, Cause::Device(_) | Cause::Internal(_));
        if let Some(failed) = failed.filter(|_| !cause.is_shortfall() && !is_own_fault) {
            search.locator.note_failure(failed, cause.clone());
        }
        if search.stopped.is_none() && !self.machine.is_exposed() {
            let (extent, keys) =
                (search.table.extent(self.extent.target_block), search.table.keys.len());
            let end = extent.tokens_of(0..verdict.blocks).end;
            let received = (0..keys as u32).take_while(|&it| extent.tokens_of_key(it).end <= end);
            search.holder = search.candidates.next(received.count() as u32, keys as u32);
            search.goes_on = search.holder.is_some();
        }
        // The caller named no peer, so one that fails is only a miss.
        let is_miss = !is_own_fault && cause != Cause::StateMissing;
        let cause = search.stopped.clone().unwrap_or(if is_miss { Cause::NotFound } else { cause });
        Verdict { cause: Some(cause), ..verdict }
    }

    /// Stops listening to the attempt that has ended. What it has left in the mailbox comes before
    /// the next one begins.
    pub(super) fn leave_attempt(&mut self, verdict: &Verdict, context: &Context<Self>) {
        self.remove_routes();
        context.notify(TargetInput::NextAttempt(verdict.blocks));
    }

    pub(super) fn next_attempt(&mut self, received: u32, context: &Context<Self>) {
        let (transmissions, cost) = (self.transmissions().collect::<Vec<_>>(), self.cost());
        let (Some(search), Some(lease)) = (&mut self.search, &self.lease) else { return };
        context.cancel_futures();
        // Windows and state come with the last block, so that is asked for again.
        let (block, model) = (self.extent.target_block, &self.services.settings.model);
        let blocks = received.min(search.table.extent(block).blocks() - 1);
        (search.earlier.blocks, search.earlier.cost, search.goes_on) = (blocks, cost, false);
        search.earlier.transmissions = transmissions;
        self.table = Arc::new(search.table.without_first(blocks, block, model));
        self.extent = self.table.extent(block);
        self.machine = TargetMachine::new(self.extent.blocks());
        self.id.counter = self.responder.next_id();
        (self.legs, self.silent, self.postponed, self.hint) = Default::default();
        self.gpu = self.services.gpus.of(&lease.pool().region);
        self.gpu.iter().for_each(|gpu| self.since = gpu.scatter_queue.borrow().mark());
        self.ask_holder(context);
    }
}
