//! S1 to S8, judged by what is really in memory and on the network.
//!
//! Rules that concern a single write or message are asserted where that happens.

use super::Situation;
use super::memory::STATE_BYTES;
use super::state::{Asker, Cell, LinkState, SOURCE, TARGET, TargetLeg, World};
use crate::protocol::Verdict;
use crate::{Cause, Lane};

/// Far above what these few sessions need, so only a loop of messages gets here.
const QUEUE_LIMIT: usize = 256;
const STEP_LIMIT: u64 = 20_000;

impl World {
    pub(super) fn check_step(&self) {
        assert!(self.steps < STEP_LIMIT, "S8: the engines never go idle");
        for connection in &self.connections {
            if connection.ends[TARGET].state != LinkState::Gone {
                let safe = connection.puts.iter().all(|put| self.holds(put.delivery, put.cell));
                assert!(safe, "S3: a slot was returned while a put can still land in it");
            }
            let queued = connection.ends.iter().map(|end| end.inbound.len() + end.mailbox.len());
            assert!(queued.sum::<usize>() < QUEUE_LIMIT, "S8: a queue keeps growing");
        }
        for offer in self.offers.iter().filter(|offer| offer.releases > 0) {
            let once = offer.releases == 1 && offer.machine.has_ended();
            assert!(once, "S4: pins are released once, by a session that has ended");
            let done = offer.requests.is_empty() && offer.legs.iter().all(|leg| leg.said_last);
            assert!(done, "S4: pins were released under a running leg");
        }
    }

    /// Returns `admitted`, which must be whether the process had room for another session.
    pub(super) fn check_admission(&mut self, process: usize, admitted: bool) -> bool {
        let offers = self.offers.iter().filter(|it| it.process == process && it.releases == 0);
        let deliveries =
            self.deliveries.iter().filter(|it| it.process == process && it.outcome.is_none());
        let has_room = offers.count() + deliveries.count() < self.max_sessions;
        assert_eq!(admitted, has_room, "S8: admission disagrees with `max_sessions`");
        self.note(Situation::SessionOverLimit, !admitted);
        admitted
    }

    /// An offer is used up only by attempts that had not been given up before it was made. A target
    /// that gave one up must have waited for its outcome, or its request must have been waiting.
    pub(super) fn check_claimed(&self, offer: usize) {
        let offer = &self.offers[offer];
        let is_leftover = |asker: &&Asker| {
            let it = &self.deliveries[asker.delivery];
            let failed = it.machine.cause().is_some_and(|cause| !cause.is_shortfall());
            // A target does not wait for replicas of wire version 1, which would not answer.
            let heard = !it.unheard && (self.version > 1 || self.replicas == 1);
            let ended = it.outcome.as_ref().is_some_and(|(at, _)| *at < offer.made) && heard;
            let waited =
                asker.arrived < offer.made && it.cancelled.is_some_and(|at| at < offer.made);
            failed && (ended || (waited && self.version > 1))
        };
        let current = offer.served.iter().filter(|asker| !is_leftover(asker)).count();
        let is_sound = offer.is_dedicated || current >= self.ranks[TARGET].len();
        assert!(is_sound, "S5: an earlier attempt used up a later one's offer");
    }

    /// When nothing else can happen, no session may still wait for a request that is known to be over.
    pub(super) fn check_aborts(&self) {
        for offer in self.offers.iter().filter(|it| it.releases == 0 && self.runs(it.process)) {
            assert!(!self.has_aborted(offer.process, offer.prompt), "an aborted offer goes on");
        }
        for it in self.deliveries.iter().filter(|it| it.outcome.is_none() && self.runs(it.process))
        {
            assert!(!self.has_aborted(it.process, it.prompt), "an aborted delivery goes on");
            for leg in it.legs.iter().take(self.lanes.len()).filter(|leg| leg.last_bytes.is_none())
            {
                let is_told =
                    self.connections[leg.connection].is_open(SOURCE) && self.runs(leg.source);
                assert!(
                    !is_told || !self.has_aborted(leg.source, it.prompt),
                    "a target missed an abort"
                );
            }
        }
    }

    pub(super) fn check_commit(&mut self, delivery: usize, verdict: &Verdict) {
        let (state, Verdict { blocks, cause, quarantine }) = (&self.deliveries[delivery], verdict);
        let (prompt, layers) =
            (&self.prompts[state.prompt], self.layers_of(self.lanes.len()).start);
        assert!(state.outcome.is_none(), "S1: a delivery committed twice");
        assert!(*blocks <= prompt.blocks, "S6: more blocks were committed than requested");
        assert!(cause.is_some() || (*blocks == prompt.blocks && !quarantine), "S1: false success");
        let with_state = cause.is_none() && prompt.wants_state;
        for block in 0..blocks + u32::from(with_state) {
            for layer in 0..layers {
                let cell = Cell { block, layer };
                let Some(content) = self.slot(delivery, block).layers[layer as usize] else {
                    panic!("S1, S2: {cell:?} was committed, but is not in its slot");
                };
                assert_eq!((content.prompt, content.cell), (state.prompt, cell), "S1: wrong bytes");
                assert!(content.pinned, "S4: {cell:?} was read after its pin was released");
            }
        }
        let legs = &state.legs[..state.legs.len().min(self.lanes.len())];
        let may_write = |leg: &TargetLeg| {
            self.lanes[self.stage_of(leg.source)] == Lane::Mapped
                || self.version == 1
                || leg.was_ready_to_write
                || leg.is_stopping_reads
        };
        assert!(
            !quarantine || legs.iter().any(may_write),
            "a source with nothing to write held slots"
        );
        let confirmed = legs.iter().map(|leg| leg.reported.0);
        assert_eq!(*blocks, confirmed.clone().min().unwrap_or(0), "S1: progress was lost");
        let uneven = confirmed.max().is_some_and(|most| most > *blocks);
        if self.calm {
            let held = prompt.held.iter().map(|held| held.0).min();
            let has_state = !prompt.wants_state || prompt.held.iter().all(|held| held.1);
            let whole = *blocks == prompt.blocks && has_state;
            assert_eq!((Some(*blocks), cause.is_none()), (held, whole), "S1: short with no fault");
        }

        let committed =
            u64::from(layers) * (u64::from(*blocks) + u64::from(with_state) * STATE_BYTES);
        let written: u64 = legs.iter().map(|leg| leg.reported.1).sum();
        assert!(committed <= written, "S7: more bytes were committed than moved");
        assert!(cause.is_some() || committed == written, "S7: a success discarded bytes");
        let sent: Option<u64> = legs.iter().map(|leg| leg.last_bytes).sum();
        assert!(sent.is_none_or(|sent| sent == written), "S7: the two ends disagree");

        let used = |lane| *blocks > 0 && legs.iter().any(|leg| leg.lane == lane);
        let fault = cause.as_ref().is_some_and(|cause| !cause.is_shortfall());
        let reached = [
            (Situation::PackedCommit, used(Lane::Packed)),
            (Situation::MappedCommit, used(Lane::Mapped)),
            (Situation::PutCommit, used(Lane::Put)),
            (Situation::ReadCommit, used(Lane::Read)),
            (Situation::StagedCommit, used(Lane::Staged)),
            (Situation::QuarantineOfRead, legs.iter().any(|leg| leg.is_stopping_reads)),
            (Situation::StateCommit, with_state),
            (Situation::Shortfall, *cause == Some(Cause::NotFound) && *blocks > 0),
            (Situation::StateMissing, *cause == Some(Cause::StateMissing)),
            (Situation::UnevenSources, uneven),
            (Situation::PrefixSurvivesFault, fault && *blocks > 0),
            (Situation::ForgeryRefused, matches!(cause, Some(Cause::Internal(_)))),
            (Situation::Quarantine, *quarantine),
            (Situation::LedgersCompared, sent.is_some() && committed < written),
        ];
        reached.into_iter().for_each(|(situation, holds)| self.note(situation, holds));
    }

    /// Once its timers have fired, an engine is done with its callers whatever its peers do.
    pub(super) fn check_idle(&self) {
        for (index, delivery) in self.deliveries.iter().enumerate() {
            let ended = delivery.outcome.is_some() || !self.runs(delivery.process);
            assert!(ended, "S8: delivery {index} never ends");
        }
        for (index, offer) in self.offers.iter().enumerate() {
            assert!(offer.releases == 1 || !self.runs(offer.process), "S4: offer {index} leaks");
        }
    }

    pub(super) fn check_healed(&self) {
        self.check_idle();
        for (index, delivery) in self.deliveries.iter().enumerate() {
            let stopped = delivery.stopped || self.is_dead(delivery.process);
            assert!(stopped, "S8: the quarantine of delivery {index} is never lifted");
        }
        let forgotten = self.connections.iter().all(|it| it.broken || it.routes.is_empty());
        assert!(forgotten, "S8: a connection remembers a session that has ended");
        let mut living = self.processes.iter().enumerate().filter(|&(at, _)| !self.is_dead(at));
        assert!(living.all(|(_, it)| it.matcher.is_empty()), "S8: a matcher remembers a session");
    }
}
