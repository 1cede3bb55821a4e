//! What goes wrong, and how it heals.

use super::state::{Frame, Health, LinkState, SOURCE, TARGET, TIMEOUT, TargetInput, World};
use crate::wire::{Message, WriteDone};
use crate::{Cause, Lane};

#[derive(Debug, Clone, Copy)]
pub(super) enum Fault {
    Cut,
    Stall,
    Resume,
    Crash,
    /// A new engine takes an address. The old one is dead, or cut off and still alive.
    Restart,
    CancelOffer,
    CancelDelivery,
    /// The caller cancels a delivery, and at once submits its prompt again.
    Retry,
    Abort,
    Drain,
    OfferDeadline,
    DeliveryDeadline,
    Duplicate,
    Forge,
}

pub(super) const FAULTS: [Fault; 16] = [
    Fault::Cut,
    Fault::Cut,
    Fault::Cut,
    Fault::Stall,
    Fault::Resume,
    Fault::Crash,
    Fault::Restart,
    Fault::CancelOffer,
    Fault::CancelDelivery,
    Fault::Retry,
    Fault::Abort,
    Fault::Drain,
    Fault::OfferDeadline,
    Fault::DeliveryDeadline,
    Fault::Duplicate,
    Fault::Forge,
];

impl World {
    /// Does nothing if the fault finds no victim.
    pub(super) fn inject(&mut self, fault: Fault) -> Option<()> {
        let victims = match fault {
            Fault::Cut | Fault::Duplicate => self.connections.len(),
            Fault::Stall
            | Fault::Resume
            | Fault::Crash
            | Fault::Restart
            | Fault::Abort
            | Fault::Drain => self.processes.len(),
            Fault::CancelOffer | Fault::OfferDeadline => self.offers.len(),
            Fault::CancelDelivery | Fault::Retry | Fault::DeliveryDeadline | Fault::Forge => {
                self.deliveries.len()
            }
        };
        let victim = self.rng.choice(0..victims)?;
        self.trace("fault", (fault, victim));
        match fault {
            Fault::Cut => self.connections[victim].broken = true,
            Fault::Stall if self.runs(victim) => self.processes[victim].health = Health::Stalled,
            Fault::Resume if !self.is_dead(victim) => {
                self.processes[victim].health = Health::Running
            }
            Fault::Stall | Fault::Resume => {}
            Fault::Crash => self.crash(victim),
            Fault::Restart => self.restart(victim),
            Fault::CancelOffer => {
                self.runs(self.offers[victim].process)
                    .then(|| self.stop_offer(victim, Cause::Cancelled))?;
            }
            Fault::CancelDelivery | Fault::Retry => {
                self.deliveries[victim].cancelled.get_or_insert(self.steps);
                self.deliveries[victim].mailbox.push_back(TargetInput::Stop(Cause::Cancelled));
                if matches!(fault, Fault::Retry) && self.retries > 0 {
                    self.retries -= 1;
                    self.submit(self.deliveries[victim].prompt);
                }
            }
            Fault::Abort => {
                let request_id = self.rng.choice(&self.prompts)?.request_id.clone();
                self.runs(victim).then(|| self.abort(victim, &request_id, TIMEOUT))?;
            }
            Fault::Drain => self.runs(victim).then(|| self.feed(victim, |it| it.drain()))?,
            Fault::OfferDeadline => self.expire_offer(victim)?,
            Fault::DeliveryDeadline => self.expire_delivery(victim)?,
            Fault::Duplicate => self.duplicate(victim)?,
            Fault::Forge => self.forge(victim)?,
        }
        Some(())
    }

    pub(super) fn expire_offer(&mut self, offer: usize) -> Option<()> {
        let state = &self.offers[offer];
        let due = self.runs(state.process) && !state.stopped && !state.machine.has_ended();
        due.then(|| self.stop_offer(offer, Cause::Deadline))
    }

    pub(super) fn expire_delivery(&mut self, delivery: usize) -> Option<()> {
        let state = &self.deliveries[delivery];
        (self.runs(state.process) && state.deadline_set && !state.stopped).then(|| {
            self.deliveries[delivery].deadline_set = false;
            self.run_target(delivery, TargetInput::Stop(Cause::Deadline));
        })
    }

    pub(super) fn resume_all(&mut self) {
        let stalled = self.processes.iter_mut().filter(|it| it.health == Health::Stalled);
        stalled.for_each(|process| process.health = Health::Running);
    }

    /// Nobody can reach an engine that has lost its address, so in the end it has to die.
    pub(super) fn kill_displaced(&mut self) {
        for process in 0..self.processes.len() {
            if !self.ranks.iter().flatten().any(|&listening| listening == process) {
                self.crash(process);
            }
        }
    }

    fn crash(&mut self, process: usize) {
        self.processes[process].health = Health::Dead;
        for index in 0..self.connections.len() {
            for side in [SOURCE, TARGET] {
                if self.connections[index].ends[side].process == process {
                    self.drain(index);
                    self.connections[index].broken = true;
                    self.connections[index].ends[side].state = LinkState::Gone;
                }
            }
        }
    }

    fn restart(&mut self, old: usize) {
        let rank = self.processes[old].rank;
        let listens = |&side: &usize| self.ranks[side].get(rank) == Some(&old);
        let Some(side) = [SOURCE, TARGET].into_iter().find(listens) else { return };
        if self.rng.bool() {
            self.crash(old);
        }
        let theirs = self.connections.iter_mut().filter(|it| it.ends[side].process == old);
        theirs.for_each(|connection| connection.broken = true);
        self.ranks[side][rank] = self.spawn(rank);
    }

    /// Repeats a message behind those sent since. A request is served again if it comes after its
    /// session has ended, so for requests the protocol does rely on the link.
    fn duplicate(&mut self, connection: usize) -> Option<()> {
        let side = self.rng.usize(..2);
        let (frame, _) = self.rng.choice(&self.connections[connection].ends[side].inbound)?;
        let frame = frame.clone();
        let repeatable = !matches!(
            frame,
            Frame::Message(Message::RequestInfo(_) | Message::Buffer { .. })
                | Frame::Chunk(..)
                | Frame::Readable(..)
        );
        repeatable.then(|| self.send_frame(connection, side, frame))
    }

    /// A count that the target is able to see through: it sees what it has placed or read,
    /// and otherwise knows only what it asked for.
    fn forge(&mut self, delivery: usize) -> Option<()> {
        let state = &self.deliveries[delivery];
        let (leg, session) =
            (state.legs.get(self.rng.usize(..self.lanes.len()))?, self.session(delivery));
        let blocks = self.prompts[state.prompt].blocks;
        let lacks_blocks = self.prompts[state.prompt].held[self.stage_of(leg.source)].0 < blocks;
        let completed_count =
            blocks + u32::from(matches!(leg.lane, Lane::Mapped | Lane::Put) || !lacks_blocks);
        let done = WriteDone::nothing(session, Cause::Cancelled);
        let forged = Message::WriteDone(WriteDone { completed_count, last: None, ..done });
        self.send(leg.connection, TARGET, &forged);
        Some(())
    }
}
