//! The target's actor, around the real `TargetMachine` and the real search for proof.

use std::collections::VecDeque;

use super::Situation;
use super::matching::table_of;
use super::memory::cells;
use super::state::{Content, Delivery, Origin, Route, SOURCE, TARGET, TIMEOUT};
use super::state::{TargetInput, TargetLeg, World, lost};
use crate::formatter::Slice;
use crate::protocol::{
    LegTerms, ProofEvent, ProofStep, TargetAction, TargetMachine, Verdict, Watermarks,
};
use crate::wire::{Message, RequestInfo, SessionId, WriteDone};
use crate::{Cause, Lane};

impl World {
    pub(super) fn deliver(&mut self, process: usize, prompt: usize) {
        let (blocks, state) = (self.prompts[prompt].blocks, self.prompts[prompt].wants_state);
        let slots = self.lease(process, self.deliveries.len(), blocks + u32::from(state));
        self.deliveries.push(Delivery {
            process,
            prompt,
            machine: TargetMachine::new(blocks),
            mailbox: VecDeque::new(),
            slots,
            legs: Vec::new(),
            deadline_set: true,
            grace_set: false,
            unheard: false,
            cancelled: None,
            outcome: None,
            stopped: false,
        });
        let (id, now) = (&self.prompts[prompt].request_id, self.now());
        if self.processes[process].matcher.abort_of(id, now).is_some() {
            self.run_target(self.deliveries.len() - 1, TargetInput::Stop(Cause::Aborted));
        }
    }

    /// `notify` runs before any other actor does, so the actions are carried out in the same step.
    pub(super) fn run_target(&mut self, delivery: usize, input: TargetInput) {
        self.trace("  target", &input);
        let session = self.session(delivery);
        let Delivery { machine, legs, unheard, .. } = &mut self.deliveries[delivery];
        *unheard |= matches!(input, TargetInput::PeerLost(_) | TargetInput::GraceOver);
        match input {
            TargetInput::Routed => self.request(delivery),
            TargetInput::Message(leg, Message::WriteDone(done)) => {
                self.write_done(delivery, leg, &done)
            }
            TargetInput::Message(leg, Message::NoOffer { .. }) => machine.no_offer(leg),
            TargetInput::Message(leg, Message::ReadyToWrite { .. }) => {
                legs[leg].was_ready_to_write = true;
                machine.ready_to_write(leg);
            }
            TargetInput::Message(leg, _) => self.confirm(delivery, leg),
            TargetInput::PeerLost(leg) => machine.peer_lost(leg, lost()),
            TargetInput::Seek(leg) => self.seek(delivery, leg),
            TargetInput::ChunkRead(leg, ended) => self.chunk_read(delivery, leg, ended),
            TargetInput::ReadsStopped(leg) => machine.reads_stopped(leg),
            TargetInput::Stop(cause) => machine.abort(cause),
            TargetInput::GraceOver => machine.grace_over(),
        }
        while let Some(action) = self.deliveries[delivery].machine.next_action() {
            self.trace("   ", &action);
            let state = &mut self.deliveries[delivery];
            match action {
                TargetAction::Format => state.machine.formatted(),
                TargetAction::Preprocess => state.machine.preprocessed(),
                TargetAction::Probe(leg, cause) => {
                    self.tell(delivery, leg, &Message::Probe { session, cause })
                }
                TargetAction::Grant(leg) => self.tell(delivery, leg, &Message::Grant { session }),
                TargetAction::SeekProof(leg) => state.legs[leg].search = Some(ProofStep::Dial),
                TargetAction::StopReading(leg) => self.stop_reading(delivery, leg),
                TargetAction::StartGrace => state.grace_set = true,
                TargetAction::Postprocess(verdict) => self.postprocess(delivery, verdict),
                TargetAction::LiftQuarantine => {
                    self.note(Situation::QuarantineLifted, true);
                    self.stop(delivery);
                }
            }
        }
    }

    pub(super) fn place(
        &mut self,
        connection: usize,
        session: SessionId,
        slice: &Slice,
        it: Content,
    ) {
        let blocks = self.prompts[self.deliveries[session.counter as usize].prompt].blocks;
        let source = self.connections[connection].ends[SOURCE].process;
        let cells = cells(slice, &self.layers_of(self.stage_of(source)), blocks);
        let Some(Route { receiver: Some((placed, cursor)), delivery, .. }) =
            self.route_of(connection, session)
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

    pub(super) fn can_seek(&self, target: usize, leg: &TargetLeg) -> bool {
        let source = &self.processes[leg.source];
        let answers = || {
            self.runs(self.ranks[SOURCE][source.rank]) || self.known(target, source.rank).is_some()
        };
        match leg.search {
            Some(ProofStep::Dial) => source.known_dead || answers(),
            Some(ProofStep::AwaitDeath) => source.known_dead,
            Some(ProofStep::AwaitClose(_)) => self.closes_finished(target, TARGET),
            _ => false,
        }
    }

    fn seek(&mut self, delivery: usize, leg: usize) {
        let (target, state) =
            (self.deliveries[delivery].process, &mut self.deliveries[delivery].legs[leg]);
        let (source, step) = (state.source, state.search.take().expect("it was listed"));
        let was_closing = matches!(step, ProofStep::AwaitClose(_));
        let event = match step {
            ProofStep::AwaitClose(_) => ProofEvent::Closed,
            _ if self.processes[source].known_dead => ProofEvent::SourceDead,
            _ => self
                .connect(target, self.processes[source].rank)
                .map_or(ProofEvent::DialFailed, |new| {
                    ProofEvent::Connected(new, self.connections[new].ends[SOURCE].process as u64)
                }),
        };
        match step.after(event, source as u64, |&new| self.connections[new].is_open(TARGET)) {
            ProofStep::Stopped => {
                self.note(Situation::ProofByDeath, true);
                self.deliveries[delivery].machine.source_stopped(leg, lost());
            }
            ProofStep::Probe(new) => {
                self.note(Situation::ProofByReconnection, true);
                let route = Route { delivery, leg, receiver: None, owes_confirmation: false };
                self.connections[new].routes.push(route);
                self.deliveries[delivery].legs[leg].connection = new;
                self.tell(
                    delivery,
                    leg,
                    &Message::Probe { session: self.session(delivery), cause: Cause::Cancelled },
                );
            }
            step => {
                self.note(Situation::StrangerAtOldAddress, step == ProofStep::AwaitDeath);
                self.note(Situation::LostAgainBeforeProof, was_closing);
                self.deliveries[delivery].legs[leg].search = Some(step);
            }
        }
    }

    fn request(&mut self, delivery: usize) {
        let (Delivery { process, prompt, .. }, turn) =
            (&self.deliveries[delivery], self.rng.usize(..self.replicas));
        let (process, prompt, mut ranks) =
            (*process, *prompt, Vec::from_iter(0..self.ranks[SOURCE].len()));
        ranks.sort_by_key(|rank| rank % self.replicas != turn);
        let connections: Option<Vec<_>> =
            ranks.iter().map(|&rank| self.connect(process, rank)).collect();
        let Some(connections) = connections else {
            return self.deliveries[delivery].machine.abort(lost());
        };
        let (blocks, wants_state) = (self.prompts[prompt].blocks, self.prompts[prompt].wants_state);
        let mut terms = Vec::new();
        for (leg, connection) in connections.into_iter().enumerate() {
            let source = self.connections[connection].ends[SOURCE].process;
            let (lane, layers) =
                (self.lanes[self.stage_of(source)], self.layers_of(self.stage_of(source)));
            terms.push(LegTerms::new(lane, self.version > 1, wants_state, leg >= self.lanes.len()));
            let receiver = Some((Watermarks::new(&layers, blocks), 0));
            self.connections[connection].routes.push(Route {
                delivery,
                leg,
                receiver,
                owes_confirmation: false,
            });
            let (
                reported,
                last_bytes,
                was_ready_to_write,
                search,
                reads,
                chunks_read,
                is_stopping_reads,
            ) = Default::default();
            let state = TargetLeg {
                source,
                connection,
                lane,
                reported,
                last_bytes,
                was_ready_to_write,
                search,
                reads,
                chunks_read,
                is_stopping_reads,
            };
            self.deliveries[delivery].legs.push(state);
            let request = RequestInfo {
                request_id: self.prompts[prompt].request_id.as_str().into(),
                table: table_of(prompt),
                turn: turn as u32,
                timeout: TIMEOUT,
                stored: self.prompts[prompt].origin == Origin::Store,
                ..RequestInfo::sample(self.session(delivery), Default::default(), lane)
            };
            self.tell(delivery, leg, &Message::RequestInfo(request));
        }
        self.deliveries[delivery].machine.requested(terms);
    }

    fn confirm(&mut self, delivery: usize, leg: usize) {
        let (connection, session) =
            (self.deliveries[delivery].legs[leg].connection, self.session(delivery));
        if self
            .route_of(connection, session)
            .is_some_and(|it| std::mem::take(&mut it.owes_confirmation))
        {
            self.tell(delivery, leg, &Message::Confirm { session });
        }
    }

    fn write_done(&mut self, delivery: usize, index: usize, done: &WriteDone) {
        let Delivery { legs, machine, .. } = &mut self.deliveries[delivery];
        let leg = &mut legs[index];
        leg.lane = done
            .lane
            .filter(|taken| matches!(taken, Lane::Packed | Lane::Staged))
            .unwrap_or(leg.lane);
        let route =
            self.connections[leg.connection].routes.iter().find(|it| it.delivery == delivery);
        let (receiver, nothing) =
            (route.and_then(|it| it.receiver.as_ref()), Watermarks::new(&(0..0), 0));
        let placed = receiver.map_or(&nothing, |(placed, _)| placed);
        leg.reported.1 = done.bytes.max(leg.reported.1);
        if done.last.is_some() && done.lane.is_some() {
            leg.last_bytes.get_or_insert(done.bytes);
        }
        if machine.write_done(
            index,
            done,
            matches!(leg.lane, Lane::Packed | Lane::Read | Lane::Staged).then_some(placed),
        ) {
            leg.reported.0 = done.completed_count.max(leg.reported.0);
        }
    }

    fn postprocess(&mut self, delivery: usize, verdict: Verdict) {
        self.check_commit(delivery, &verdict);
        for leg in &self.deliveries[delivery].legs {
            let routes = self.connections[leg.connection].routes.iter_mut();
            routes.filter(|it| it.delivery == delivery).for_each(|it| it.receiver = None);
        }
        self.give_back(delivery, verdict.blocks as usize);
        if !verdict.quarantine {
            self.stop(delivery);
        }
        self.processes[self.deliveries[delivery].process].admission.close_session();
        if verdict.cause.is_some() && self.retries > 0 && self.rng.u32(..3) == 0 {
            self.retries -= 1;
            self.submit(self.deliveries[delivery].prompt);
        }
        self.deliveries[delivery].outcome = Some((self.steps, verdict));
    }

    fn stop(&mut self, delivery: usize) {
        self.give_back(delivery, usize::MAX);
        self.deliveries[delivery].stopped = true;
        for leg in 0..self.deliveries[delivery].legs.len() {
            self.confirm(delivery, leg);
            let connection = self.deliveries[delivery].legs[leg].connection;
            self.connections[connection].routes.retain(|route| route.delivery != delivery);
        }
    }

    fn tell(&mut self, delivery: usize, leg: usize, message: &Message) {
        self.send(self.deliveries[delivery].legs[leg].connection, SOURCE, message);
    }
}
