//! Picks what happens next. Anything that can happen may be put off.

use super::Situation;
use super::faults::FAULTS;
use super::state::{
    Health, LinkState, SOURCE, SourceInput, TARGET, TIMEOUT, TargetInput, World, lost,
};
use crate::protocol::{LegEvent, OfferEvent};

/// Each step has the index of the call, process, connection, offer, delivery or chunk, and of its side or leg.
#[derive(Debug, Clone, Copy)]
enum Step {
    Call(usize),
    DeathKnown(usize),
    Arrive(usize, usize),
    Peer(usize, usize),
    NoticeLoss(usize, usize),
    FinishClosing(usize, usize),
    Land(usize),
    Vouch(usize),
    Source(usize),
    Produce(usize),
    Answer(usize),
    Turn(usize),
    Flush(usize, usize),
    Route(usize),
    Target(usize),
    Seek(usize, usize),
    Read(usize, usize),
    ReadsStopped(usize, usize),
    Grace(usize),
    LandInRing,
    AnswerBuffer(usize),
    ReplaceRing(usize),
}

/// How eager each kind of step is in this run, so that some runs starve puts, others mailboxes.
struct Pace([u32; 10]);

impl Pace {
    fn of(&self, step: Step) -> u32 {
        self.0[match step {
            Step::Call(_) | Step::Produce(_) | Step::Answer(_) => 0,
            Step::Arrive(_, side) => 1 + side,
            Step::Peer(..) => 3,
            Step::NoticeLoss(_, side) => 4 + side,
            Step::FinishClosing(..) | Step::DeathKnown(_) | Step::ReplaceRing(_) => 6,
            Step::Land(_) | Step::Read(..) | Step::ReadsStopped(..) | Step::LandInRing => 7,
            Step::Source(_)
            | Step::Turn(..)
            | Step::Flush(..)
            | Step::Vouch(_)
            | Step::AnswerBuffer(_) => 8,
            Step::Route(_) | Step::Target(_) | Step::Seek(..) | Step::Grace(_) => 9,
        }]
    }
}

impl World {
    pub(super) fn run(&mut self) {
        let pace = Pace(std::array::from_fn(|_| [1, 8, 32, 32][self.rng.usize(..4)]));
        let mut possible = Vec::new();
        if !self.calm {
            // Leaving some kinds of fault out lets the others get further.
            let faults: Vec<_> = FAULTS.into_iter().filter(|_| self.rng.bool()).collect();
            let rarity = [4, 10, 30][self.rng.usize(..3)];
            for _ in 0..self.rng.u32(10..250) {
                let idle = !self.step(&pace, &mut possible);
                if (idle || self.rng.u32(..rarity) == 0)
                    && let Some(&fault) = self.rng.choice(&faults)
                {
                    self.inject(fault);
                    self.check_step();
                }
            }
            if self.rng.bool() {
                self.settle(&pace, &mut possible);
                self.check_idle();
            }
        }
        self.trace("heal", ());
        self.resume_all();
        self.settle(&pace, &mut possible);
        self.kill_displaced();
        self.settle(&pace, &mut possible);
        self.check_healed();
    }

    /// Deadlines pass only when nothing else can happen, so that they hide no hang in a calm run.
    fn settle(&mut self, pace: &Pace, possible: &mut Vec<Step>) {
        loop {
            while self.step(pace, possible) {}
            self.check_aborts();
            let expired = (0..self.deliveries.len())
                .find_map(|delivery| self.expire_delivery(delivery))
                .or_else(|| (0..self.offers.len()).find_map(|offer| self.expire_offer(offer)))
                .or_else(|| self.expire_requests());
            if expired.is_none() {
                return;
            }
            assert!(!self.calm, "S8: a session hung with no fault");
            self.check_step();
        }
    }

    fn expire_requests(&mut self) -> Option<()> {
        let waits =
            |&at: &usize| self.runs(at) && self.processes[at].matcher.waiting_requests() > 0;
        let (process, later) = ((0..self.processes.len()).find(waits)?, self.now() + 2 * TIMEOUT);
        self.feed(process, |matcher| matcher.expire(later));
        Some(())
    }

    /// Returns false if nothing can happen.
    fn step(&mut self, pace: &Pace, possible: &mut Vec<Step>) -> bool {
        possible.clear();
        self.list(possible);
        let total: u32 = possible.iter().map(|&step| pace.of(step)).sum();
        let Some(mut draw) = self.rng.choice(0..total) else { return false };
        for &step in &*possible {
            let Some(rest) = draw.checked_sub(pace.of(step)) else {
                self.steps += 1;
                self.trace("step", step);
                self.take(step);
                break;
            };
            draw = rest;
        }
        self.check_step();
        true
    }

    fn list(&self, possible: &mut Vec<Step>) {
        let mut allow = |holds: bool, step| {
            if holds {
                possible.push(step);
            }
        };
        for (index, call) in self.calls.iter().enumerate() {
            allow(self.runs(self.ranks[call.side][call.rank]), Step::Call(index));
        }
        for (index, process) in self.processes.iter().enumerate() {
            allow(process.health == Health::Dead && !process.known_dead, Step::DeathKnown(index));
            allow(self.runs(index) && !process.queries.is_empty(), Step::Answer(index));
            allow(self.runs(index) && !process.scheduler.is_empty(), Step::Turn(index));
            allow(
                self.runs(index) && process.ring.replacement_due().is_some(),
                Step::ReplaceRing(index),
            );
        }
        allow(!self.ring_puts.is_empty(), Step::LandInRing);
        (0..self.staged.len())
            .for_each(|chunk| allow(self.can_answer(chunk), Step::AnswerBuffer(chunk)));
        for (index, it) in self.connections.iter().enumerate() {
            for (side, end) in it.ends.iter().enumerate().filter(|(_, end)| self.runs(end.process))
            {
                allow(!end.inbound.is_empty(), Step::Arrive(index, side));
                allow(!end.mailbox.is_empty(), Step::Peer(index, side));
                allow(it.broken && end.state == LinkState::Open, Step::NoticeLoss(index, side));
                allow(end.state == LinkState::Closing, Step::FinishClosing(index, side));
            }
            // The hardware lands a put, whatever state either process is in.
            allow(
                !it.puts.is_empty() && it.ends[TARGET].state != LinkState::Gone,
                Step::Land(index),
            );
            if let (Some(&(puts, _)), source) = (it.vouchers.first(), it.ends[SOURCE].process) {
                let quiet = self.closes_finished(source, SOURCE) && it.flushed(puts).is_some();
                allow(quiet && self.runs(source), Step::Vouch(index));
            }
        }
        for (index, it) in self.offers.iter().enumerate() {
            if it.releases > 0 || !self.runs(it.process) {
                continue;
            }
            allow(!it.mailbox.is_empty(), Step::Source(index));
            allow(it.streaming, Step::Produce(index));
            for (leg, state) in it.legs.iter().enumerate() {
                let connection = &self.connections[state.asker.connection];
                let flushed = state.flush.and_then(|puts| connection.flushed(puts));
                allow(flushed.is_some(), Step::Flush(index, leg));
            }
        }
        for (index, it) in self.deliveries.iter().enumerate() {
            for (leg, state) in it.legs.iter().enumerate().filter(|_| self.runs(it.process)) {
                allow(
                    state.reads.front().is_some_and(|read| self.is_filled(read)),
                    Step::Read(index, leg),
                );
                allow(
                    state.is_stopping_reads && state.reads.is_empty(),
                    Step::ReadsStopped(index, leg),
                );
            }
            if it.stopped || !self.runs(it.process) {
                continue;
            }
            let answers = |(rank, &source): (usize, &usize)| {
                self.processes[source].health != Health::Stalled
                    || self.known(it.process, rank).is_some()
            };
            let mut sources = self.ranks[SOURCE].iter().enumerate();
            allow(it.machine.is_routing() && sources.all(answers), Step::Route(index));
            allow(!it.mailbox.is_empty(), Step::Target(index));
            allow(it.grace_set, Step::Grace(index));
            for (leg, state) in it.legs.iter().enumerate() {
                allow(self.can_seek(it.process, state), Step::Seek(index, leg));
            }
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Call(index) => {
                let call = self.calls.swap_remove(index);
                self.trace("  call", call);
                self.call(call);
            }
            Step::Answer(process) => self.answer_query(process),
            Step::DeathKnown(process) => self.processes[process].known_dead = true,
            Step::Arrive(connection, side) => self.arrive(connection, side),
            Step::Peer(connection, side) => self.run_peer(connection, side),
            Step::NoticeLoss(connection, side) => self.close(connection, side),
            Step::FinishClosing(connection, side) => {
                self.connections[connection].ends[side].state = LinkState::Gone;
                let is_cut = side == TARGET && !self.connections[connection].puts.is_empty();
                self.note(Situation::PutDiesWithConnection, is_cut);
            }
            Step::Land(connection) => self.land(connection),
            Step::Vouch(connection) => {
                // A flush fails only on a closed link, which sends nothing.
                let (_, answer) = self.connections[connection].vouchers.remove(0);
                self.send(connection, TARGET, &answer);
            }
            Step::Source(offer) => {
                let input = self.offers[offer].mailbox.pop_front().expect("it was listed");
                self.run_source(offer, input);
            }
            Step::Produce(offer) => self.produce(offer),
            Step::Turn(process) => {
                let (now, has_ended) =
                    (self.now(), |&(offer, _): &(usize, _)| self.offers[offer].releases > 0);
                if let Some(turn) = self.processes[process].scheduler.pop(now, |_| true, has_ended)
                {
                    self.offers[turn.leg.0].mailbox.push_back(SourceInput::Transmit(turn.leg.1));
                }
            }
            Step::Flush(offer, leg) => {
                let state = &mut self.offers[offer];
                state.legs[leg].flush = None;
                let landed = self.connections[state.legs[leg].asker.connection].is_open(SOURCE);
                let failed = SourceInput::Event(OfferEvent::Leg(leg, LegEvent::Stop(lost())));
                self.run_source(offer, if landed { SourceInput::Flushed(leg) } else { failed });
            }
            Step::Route(delivery) => self.run_target(delivery, TargetInput::Routed),
            Step::Target(delivery) => {
                let input = self.deliveries[delivery].mailbox.pop_front().expect("it was listed");
                self.run_target(delivery, input);
            }
            Step::Seek(delivery, leg) => self.run_target(delivery, TargetInput::Seek(leg)),
            Step::Read(delivery, leg) => self.read_cell(delivery, leg),
            Step::ReadsStopped(delivery, leg) => {
                self.deliveries[delivery].legs[leg].is_stopping_reads = false;
                self.run_target(delivery, TargetInput::ReadsStopped(leg));
            }
            Step::LandInRing => self.land_in_ring(),
            Step::AnswerBuffer(chunk) => self.answer(chunk),
            Step::ReplaceRing(target) => self.replace_ring(target),
            Step::Grace(delivery) => {
                self.deliveries[delivery].grace_set = false;
                self.run_target(delivery, TargetInput::GraceOver);
            }
        }
    }
}
