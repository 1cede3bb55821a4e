//! The target's actor, around the real [`TargetMachine`], with its landings and its search for
//! proof.

use std::collections::VecDeque;

use super::Situation;
use super::memory::{Content, cells};
use super::network::{Body, Frame, lost};
use super::world::{SOURCE, TARGET, World};
use crate::formatter::Slice;
use crate::protocol::{TargetAction, TargetMachine, Verdict, Watermarks, can_vouch};
use crate::wire::{SessionId, WriteDone};
use crate::{Cause, Lane};

#[derive(Debug)]
pub(super) enum TargetInput {
    Routed,
    WriteDone(usize, WriteDone),
    PeerLost(usize),
    Seek(usize),
    Abort(Cause),
    GraceOver,
}

pub(super) struct Delivery {
    pub(super) process: usize,
    pub(super) prompt: usize,
    pub(super) session: SessionId,
    pub(super) machine: TargetMachine,
    pub(super) mailbox: VecDeque<TargetInput>,
    /// One for each block, then one for any state.
    pub(super) slots: Vec<usize>,
    /// One for each source rank.
    pub(super) legs: Vec<Leg>,
    pub(super) deadline_set: bool,
    pub(super) grace_set: bool,
    pub(super) outcome: Option<Verdict>,
    pub(super) stopped: bool,
}

pub(super) struct Leg {
    /// The incarnation that was asked.
    pub(super) source: usize,
    pub(super) connection: usize,
    pub(super) lane: Lane,
    pub(super) reported: (u32, u64),
    /// The bytes in the first last `write_done`, if that came from the source's own leg.
    pub(super) last_bytes: Option<u64>,
    search: Option<Search>,
}

#[derive(Debug, Clone, Copy)]
enum Search {
    Dialing,
    /// Another engine has the address, so only the source's death can be proof.
    Displaced,
    /// These two wait for this end of the old link to be gone.
    Reconnected(usize),
    Stopped,
}

pub(super) struct Route {
    pub(super) session: SessionId,
    pub(super) delivery: usize,
    pub(super) leg: usize,
    /// What is placed, and how many cells of the slice after that.
    landing: Option<(Watermarks, usize)>,
}

impl World {
    pub(super) fn deliver(&mut self, process: usize, prompt: usize) {
        let (blocks, state) = (self.prompts[prompt].blocks, self.prompts[prompt].wants_state);
        let slots = self.lease(process, self.deliveries.len(), blocks + u32::from(state));
        self.processes[process].sessions += 1;
        let counter = self.processes[process].sessions;
        self.deliveries.push(Delivery {
            process,
            prompt,
            session: SessionId { incarnation: process as u64, counter },
            machine: TargetMachine::new(blocks),
            mailbox: VecDeque::new(),
            slots,
            legs: Vec::new(),
            deadline_set: true,
            grace_set: false,
            outcome: None,
            stopped: false,
        });
    }

    /// `notify` runs before any other actor does, so the actions are carried out in the same step.
    pub(super) fn run_target(&mut self, delivery: usize, input: TargetInput) {
        self.trace("  target", &input);
        let machine = &mut self.deliveries[delivery].machine;
        match input {
            TargetInput::Routed => self.request(delivery),
            TargetInput::WriteDone(leg, done) => self.write_done(delivery, leg, &done),
            TargetInput::PeerLost(leg) => machine.peer_lost(leg, lost()),
            TargetInput::Seek(leg) => self.seek(delivery, leg),
            TargetInput::Abort(cause) => machine.abort(cause),
            TargetInput::GraceOver => machine.grace_over(),
        }
        while let Some(action) = self.deliveries[delivery].machine.next_action() {
            self.trace("   ", &action);
            let state = &mut self.deliveries[delivery];
            match action {
                TargetAction::Format => state.machine.formatted(),
                TargetAction::Preprocess => state.machine.preprocessed(),
                TargetAction::Probe(leg, cause) => self.tell(delivery, leg, Body::Probe(cause)),
                TargetAction::SeekProof(leg) => state.legs[leg].search = Some(Search::Dialing),
                TargetAction::StartGrace => state.grace_set = true,
                TargetAction::Postprocess(verdict) => self.postprocess(delivery, verdict),
                TargetAction::LiftQuarantine => {
                    self.note(Situation::QuarantineLifted, true);
                    self.stop(delivery);
                }
            }
        }
    }

    pub(super) fn place(&mut self, connection: usize, frame: &Frame, slice: &Slice, it: Content) {
        let blocks = self.prompts[self.deliveries[frame.about].prompt].blocks;
        let source = self.connections[connection].ends[SOURCE].process;
        let cells = cells(slice, &self.layers_of(self.processes[source].rank), blocks);
        let Some(Route { landing: Some((placed, cursor)), delivery, .. }) =
            self.route_of(connection, frame)
        else {
            return self.note(Situation::ChunkOfEndedSession, true);
        };
        assert!(placed.admits(slice), "S6: an honest source's chunk was refused");
        let (delivery, cell) = (*delivery, cells[*cursor]);
        *cursor = (*cursor + 1) % cells.len();
        if *cursor == 0 {
            placed.record(slice);
        }
        self.write(delivery, cell, it);
    }

    pub(super) fn can_seek(&self, target: usize, leg: &Leg) -> bool {
        let source = &self.processes[leg.source];
        match leg.search {
            None => false,
            Some(Search::Dialing) => {
                source.known_dead
                    || self.runs(self.ranks[SOURCE][source.rank])
                    || self.known(target, source.rank).is_some()
            }
            Some(Search::Displaced) => source.known_dead,
            Some(Search::Reconnected(_) | Search::Stopped) => self.closes_finished(target, TARGET),
        }
    }

    fn seek(&mut self, delivery: usize, leg: usize) {
        let Delivery { process, session, ref legs, .. } = self.deliveries[delivery];
        let (source, search) = (legs[leg].source, legs[leg].search);
        self.deliveries[delivery].legs[leg].search = match search {
            Some(Search::Stopped) => {
                self.note(Situation::ProofByDeath, true);
                self.deliveries[delivery].machine.source_stopped(leg, lost());
                None
            }
            Some(Search::Reconnected(new)) if !self.connections[new].is_open(TARGET) => {
                self.note(Situation::LostAgainBeforeProof, true);
                Some(Search::Dialing)
            }
            Some(Search::Reconnected(new)) => {
                self.note(Situation::ProofByReconnection, true);
                self.connections[new].routes.push(Route { session, delivery, leg, landing: None });
                self.deliveries[delivery].legs[leg].connection = new;
                self.tell(delivery, leg, Body::Probe(Cause::Cancelled));
                None
            }
            _ if self.processes[source].known_dead => Some(Search::Stopped),
            _ => self.connect(process, leg).map(|new| {
                let answering = self.connections[new].ends[SOURCE].process;
                self.note(Situation::StrangerAtOldAddress, answering != source);
                let same = can_vouch(source as u64, answering as u64);
                if same { Search::Reconnected(new) } else { Search::Displaced }
            }),
        };
    }

    fn request(&mut self, delivery: usize) {
        let Delivery { process, session, prompt, .. } = self.deliveries[delivery];
        let (blocks, wants_state) = (self.prompts[prompt].blocks, self.prompts[prompt].wants_state);
        let connections = (0..self.lanes.len()).map(|rank| self.connect(process, rank));
        let Some(connections) = connections.collect::<Option<Vec<_>>>() else {
            return self.deliveries[delivery].machine.abort(lost());
        };
        let lanes = self.lanes.iter().map(|&lane| (lane, wants_state));
        self.deliveries[delivery].machine.requested(lanes);
        for (leg, connection) in connections.into_iter().enumerate() {
            let (lane, layers) = (self.lanes[leg], self.layers_of(leg));
            let landing = (lane != Lane::Mapped).then(|| (Watermarks::new(&layers, blocks), 0));
            self.connections[connection].routes.push(Route { session, delivery, leg, landing });
            let source = self.connections[connection].ends[SOURCE].process;
            let (reported, last_bytes, search) = Default::default();
            let legs = &mut self.deliveries[delivery].legs;
            legs.push(Leg { source, connection, lane, reported, last_bytes, search });
            self.tell(delivery, leg, Body::Request);
        }
    }

    fn write_done(&mut self, delivery: usize, index: usize, done: &WriteDone) {
        let Delivery { legs, machine, session, .. } = &mut self.deliveries[delivery];
        let leg = &mut legs[index];
        leg.lane = done.lane.filter(|&taken| taken == Lane::Packed).unwrap_or(leg.lane);
        let route =
            self.connections[leg.connection].routes.iter().find(|it| it.session == *session);
        let (landing, nothing) =
            (route.and_then(|it| it.landing.as_ref()), Watermarks::new(&(0..0), 0));
        let placed = landing.map_or(&nothing, |(placed, _)| placed);
        leg.reported.1 = done.bytes.max(leg.reported.1);
        if done.last.is_some() && done.lane.is_some() {
            leg.last_bytes.get_or_insert(done.bytes);
        }
        if machine.write_done(index, done, (leg.lane == Lane::Packed).then_some(placed)) {
            leg.reported.0 = done.completed_count.max(leg.reported.0);
        }
    }

    fn postprocess(&mut self, delivery: usize, verdict: Verdict) {
        self.check_commit(delivery, &verdict);
        for leg in &self.deliveries[delivery].legs {
            let routes = self.connections[leg.connection].routes.iter_mut();
            routes.filter(|it| it.delivery == delivery).for_each(|it| it.landing = None);
        }
        self.give_back(delivery, verdict.blocks as usize);
        if !verdict.quarantine {
            self.stop(delivery);
        }
        if verdict.cause.is_some() && self.retries > 0 && self.rng.u32(..3) == 0 {
            self.retries -= 1;
            self.submit(self.deliveries[delivery].prompt);
        }
        self.deliveries[delivery].outcome = Some(verdict);
    }

    fn stop(&mut self, delivery: usize) {
        self.give_back(delivery, usize::MAX);
        self.deliveries[delivery].stopped = true;
        for leg in &self.deliveries[delivery].legs {
            self.connections[leg.connection].routes.retain(|route| route.delivery != delivery);
        }
    }

    fn tell(&mut self, delivery: usize, leg: usize, body: Body) {
        let Delivery { session, ref legs, .. } = self.deliveries[delivery];
        self.send(legs[leg].connection, SOURCE, Frame { about: delivery, session, body });
    }
}
