//! The target's state machine: one delivery, and a leg for each source rank that feeds it.

use smallvec::SmallVec;

use super::watermarks::Watermarks;
use crate::wire::WriteDone;
use crate::{Cause, Lane};

/// When a source can write to the delivery's slots without this end's help (S3).
#[derive(Debug, Clone, Copy, PartialEq)]
enum Exposure {
    Never,
    OnceGranted,
    Now,
}

/// What is asked of one source.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LegTerms {
    exposure: Exposure,
    /// Whether it must send windows or recurrent state.
    owes_state: bool,
    /// Another replica sends the bytes, so the request only releases this one's offer.
    silent: bool,
    /// In wire version 1, a source does not answer the probe of a silent request that waits.
    answers_probes: bool,
}

impl LegTerms {
    pub(crate) fn new(lane: Lane, has_version_2: bool, owes_state: bool, silent: bool) -> Self {
        let exposure = match lane {
            _ if silent => Exposure::Never,
            Lane::Packed | Lane::Read | Lane::Staged => Exposure::Never,
            Lane::Put if has_version_2 => Exposure::OnceGranted,
            Lane::Put | Lane::Mapped => Exposure::Now,
        };
        Self { exposure, owes_state, silent, answers_probes: has_version_2 || !silent }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum TargetAction {
    /// Plan the legs, then call `formatted`.
    Format,
    /// Get ready to place chunks, then call `preprocessed`.
    Preprocess,
    /// Give the leg's source the right to write.
    Grant(usize),
    /// Tell the leg's source to stop, and to say when its writes have landed.
    Probe(usize, Cause),
    /// Close the leg's gate, and call `reads_stopped` once no thread of ours is inside.
    StopReading(usize),
    /// The leg's source is unreachable and may still write: watch for its exit, or reconnect.
    SeekProof(usize),
    /// Call `grace_over` soon, unless the delivery has ended by then.
    StartGrace,
    /// Stop placing chunks, then commit. This comes exactly once.
    Postprocess(Verdict),
    /// No write can land any more: give back the quarantined slots.
    LiftQuarantine,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Verdict {
    /// The prefix to commit (S1).
    pub(crate) blocks: u32,
    /// With a cause, the windows and state do not commit.
    pub(crate) cause: Option<Cause>,
    /// Whether a source may still write to the slots that are not committed (S3).
    pub(crate) quarantine: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    RequestInfo,
    Formatter,
    Preprocess,
    Transmission,
    /// Stopping, and waiting a moment for sources to say that they have.
    Draining,
    Quarantined,
    Ended,
}

#[derive(Debug)]
struct Leg {
    terms: LegTerms,
    completed: u32,
    /// No more progress will be reported.
    ended: bool,
    /// The source can write to our slots without our help, and is not known to have stopped.
    exposed: bool,
    /// The request may still wait at its source, where it could take a later attempt's offer (S5).
    unanswered: bool,
    /// The pin provider or the store serves the request.
    no_offer: bool,
    reading: Reading,
}

/// Whether this end's own threads can be writing a source's chunks to the slots (S3).
#[derive(Debug, Clone, Copy, PartialEq)]
enum Reading {
    No,
    Yes,
    Stopping,
}

impl Leg {
    fn can_write(&self) -> bool {
        self.exposed || self.reading != Reading::No
    }
}

#[derive(Debug)]
pub(crate) struct TargetMachine {
    requested: u32,
    stage: Stage,
    /// `None` until the requests are sent.
    legs: Option<SmallVec<[Leg; 1]>>,
    cause: Option<Cause>,
    actions: SmallVec<[TargetAction; 1]>,
}

impl TargetMachine {
    pub(crate) fn new(requested: u32) -> Self {
        Self {
            requested,
            stage: Stage::RequestInfo,
            legs: None,
            cause: None,
            actions: SmallVec::new(),
        }
    }

    pub(crate) fn next_action(&mut self) -> Option<TargetAction> {
        (!self.actions.is_empty()).then(|| self.actions.remove(0))
    }

    /// Whether requests may still be sent.
    pub(crate) fn is_routing(&self) -> bool {
        self.stage == Stage::RequestInfo
    }

    /// The requests are going out. Legs are numbered in this order.
    pub(crate) fn requested(&mut self, legs: impl IntoIterator<Item = LegTerms>) {
        let leg = |terms: LegTerms| Leg {
            terms,
            completed: if terms.silent { self.requested } else { 0 },
            ended: terms.silent,
            exposed: terms.exposure == Exposure::Now,
            unanswered: true,
            no_offer: false,
            reading: Reading::No,
        };
        self.legs = Some(legs.into_iter().map(leg).collect());
        self.step(Stage::RequestInfo, Stage::Formatter, Some(TargetAction::Format));
    }

    pub(crate) fn formatted(&mut self) {
        self.step(Stage::Formatter, Stage::Preprocess, Some(TargetAction::Preprocess));
    }

    pub(crate) fn preprocessed(&mut self) {
        self.step(Stage::Preprocess, Stage::Transmission, None);
        self.settle();
    }

    /// The leg's source has something to write. A delivery that is stopping grants nothing.
    pub(crate) fn ready_to_write(&mut self, leg: usize) {
        let (is_running, state) = (self.stage == Stage::Transmission, self.leg(leg));
        if is_running && !state.ended && state.terms.exposure == Exposure::OnceGranted {
            state.exposed = true;
            self.actions.push(TargetAction::Grant(leg));
        }
    }

    /// Whether the leg still takes chunks to read.
    pub(crate) fn may_read(&self, leg: usize) -> bool {
        let leg = self.legs.as_ref().and_then(|legs| legs.get(leg));
        self.stage == Stage::Transmission && leg.is_some_and(|leg| !leg.ended)
    }

    /// The leg's source has announced a chunk. Returns whether to read it.
    #[must_use]
    pub(crate) fn begin_reading(&mut self, leg: usize) -> bool {
        self.may_read(leg).then(|| self.leg(leg).reading = Reading::Yes).is_some()
    }

    pub(crate) fn reads_stopped(&mut self, leg: usize) {
        self.leg(leg).reading = Reading::No;
        self.settle();
    }

    pub(crate) fn no_offer(&mut self, leg: usize) {
        self.leg(leg).no_offer = true;
    }

    /// `placed` is what this end has itself placed or checked, where it does either (S2). Returns
    /// whether the message counts towards the outcome.
    pub(crate) fn write_done(
        &mut self,
        leg: usize,
        done: &WriteDone,
        placed: Option<&Watermarks>,
    ) -> bool {
        let (count, requested) = (done.completed_count, self.requested);
        let open = !matches!(self.stage, Stage::Quarantined | Stage::Ended);
        let state = self.leg(leg);
        let counts = open && !state.ended;
        let with_state = done.last.as_ref().is_some_and(|last| last.state);
        let quiesced = done.last.as_ref().is_some_and(|last| last.quiesced);
        let claims_all = done.last.as_ref().is_some_and(|last| last.cause.is_none());
        let credible = count <= requested
            && (!claims_all
                || (count == requested && with_state == state.terms.owes_state && quiesced))
            && placed
                .is_none_or(|seen| count <= seen.completed() && (seen.has_state() || !with_state));
        if counts && credible {
            state.completed = state.completed.max(count);
        }
        state.ended |= done.last.is_some() || !credible;
        state.exposed &= !quiesced;
        state.unanswered &= !credible;
        // A source that stops with puts in flight cannot vouch for them yet.
        let unproven = state.exposed && done.last.is_some();
        if unproven && matches!(self.stage, Stage::Draining | Stage::Quarantined) {
            let cause = self.cause.clone().unwrap_or(Cause::Cancelled);
            self.actions.push(TargetAction::Probe(leg, cause));
        }
        match done.last.as_ref().and_then(|last| last.cause.clone()).filter(|_| counts) {
            _ if counts && !credible => {
                self.abort(Cause::Internal(
                    "a source confirmed blocks that it had not sent".into(),
                ));
            }
            Some(cause) if cause.is_shortfall() && !unproven => {
                self.cause.get_or_insert(cause);
            }
            Some(cause) => self.abort(cause),
            None => {}
        }
        self.settle();
        counts && credible
    }

    /// The connection to the leg's source has ended, which proves nothing about its writes (S3).
    pub(crate) fn peer_lost(&mut self, leg: usize, cause: Cause) {
        let state = self.leg(leg);
        let (was_running, exposed) = (!std::mem::replace(&mut state.ended, true), state.exposed);
        state.unanswered = false;
        if exposed {
            self.actions.push(TargetAction::SeekProof(leg));
        }
        if was_running {
            self.abort(cause);
        }
        self.settle();
    }

    /// The leg's source will never write again, and nothing that it wrote is still on its way.
    pub(crate) fn source_stopped(&mut self, leg: usize, cause: Cause) {
        self.leg(leg).exposed = false;
        self.peer_lost(leg, cause);
    }

    pub(crate) fn abort(&mut self, cause: Cause) {
        if matches!(self.stage, Stage::Draining | Stage::Quarantined | Stage::Ended) {
            return;
        }
        self.stage = Stage::Draining;
        for (index, leg) in self.legs.iter().flatten().enumerate() {
            if !leg.ended || leg.exposed || leg.unanswered {
                self.actions.push(TargetAction::Probe(index, cause.clone()));
            }
        }
        self.cause = Some(cause);
        if self.awaits_a_source() {
            self.actions.push(TargetAction::StartGrace);
        }
        self.settle();
    }

    pub(crate) fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }

    pub(crate) fn grace_over(&mut self) {
        if self.stage == Stage::Draining {
            self.conclude();
        }
    }

    /// Whether a write could still land in the delivery's slots without this session's help.
    pub(crate) fn is_exposed(&self) -> bool {
        self.legs.iter().flatten().any(Leg::can_write)
    }

    fn awaits_a_source(&self) -> bool {
        self.legs
            .iter()
            .flatten()
            .any(|leg| leg.can_write() || (leg.unanswered && leg.terms.answers_probes))
    }

    fn leg(&mut self, leg: usize) -> &mut Leg {
        &mut self.legs.get_or_insert_default()[leg]
    }

    fn step(&mut self, from: Stage, to: Stage, action: Option<TargetAction>) {
        if self.stage == from {
            self.stage = to;
            self.actions.extend(action);
        }
    }

    fn settle(&mut self) {
        for (index, leg) in self.legs.iter_mut().flatten().enumerate() {
            if leg.reading == Reading::Yes && (leg.ended || self.stage != Stage::Transmission) {
                leg.reading = Reading::Stopping;
                self.actions.push(TargetAction::StopReading(index));
            }
        }
        let all_ended =
            self.legs.iter().flatten().all(|leg| leg.ended && leg.reading == Reading::No);
        match (self.stage, self.is_exposed()) {
            (Stage::Transmission, _) if all_ended => self.conclude(),
            (Stage::Draining, _) if !self.awaits_a_source() => self.conclude(),
            (Stage::Quarantined, false) => {
                self.step(Stage::Quarantined, Stage::Ended, Some(TargetAction::LiftQuarantine));
            }
            _ => {}
        }
    }

    /// Where no offer was made, the replicas' requests would wait for a later attempt's (S5).
    fn withdraw_from_replicas(&mut self) {
        let legs = self.legs.iter().flatten();
        if legs.clone().all(|leg| leg.no_offer || leg.terms.silent) {
            let waiting = legs.enumerate().filter(|(_, leg)| leg.unanswered);
            self.actions.extend(waiting.map(|(leg, _)| TargetAction::Probe(leg, Cause::Cancelled)));
        }
    }

    fn conclude(&mut self) {
        if self.stage == Stage::Transmission {
            self.withdraw_from_replicas();
        }
        let shortest =
            |legs: &[Leg]| legs.iter().map(|leg| leg.completed).fold(self.requested, u32::min);
        let blocks = self.legs.as_deref().map_or(0, shortest);
        let (cause, quarantine) = (self.cause.clone(), self.is_exposed());
        self.stage = if quarantine { Stage::Quarantined } else { Stage::Ended };
        self.actions.push(TargetAction::Postprocess(Verdict { blocks, cause, quarantine }));
    }
}
