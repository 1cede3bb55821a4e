//! Where a source's offers and requests meet by request id, and where probes are answered.

use super::Situation;
use super::network::{Body, Frame};
use super::source::{Offer, SourceInput};
use super::world::{SOURCE, TARGET, World};
use crate::Cause;
use crate::wire::{SessionId, WriteDone};

#[derive(Debug, Clone, Copy)]
pub(super) struct Claim {
    pub(super) connection: usize,
    pub(super) session: SessionId,
    /// Stands for the rest of the request: its id, keys and slots.
    pub(super) delivery: usize,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Serving {
    Waiting(usize),
    Leg { offer: usize, leg: usize, ended: bool },
}

impl Claim {
    pub(super) fn frame(&self, body: Body) -> Frame {
        Frame { about: self.delivery, session: self.session, body }
    }
}

impl World {
    pub(super) fn offer(&mut self, process: usize, prompt: usize) {
        let offer = self.offers.len();
        self.offers.push(Offer::new(process, prompt, self.rng.u32(..3) == 0));
        for by_key in [true, false] {
            while let Some(index) = self.waiting.iter().position(|claim| {
                self.has_room(offer, claim) && (!by_key || self.matches(offer, claim))
            }) {
                let claim = self.waiting.remove(index);
                self.note(Situation::RequestBeforeOffer, true);
                self.admit(offer, claim);
            }
        }
    }

    pub(super) fn claim(&mut self, connection: usize, frame: &Frame) {
        if self.serving(connection, frame).is_some() {
            return;
        }
        let claim = Claim { connection, session: frame.session, delivery: frame.about };
        let candidates = (0..self.offers.len()).filter(|&offer| self.has_room(offer, &claim));
        if let Some(offer) = candidates.min_by_key(|&offer| !self.matches(offer, &claim)) {
            return self.admit(offer, claim);
        }
        self.set_serving(&claim, Some(Serving::Waiting(claim.delivery)));
        self.waiting.push(claim);
    }

    pub(super) fn probe(&mut self, connection: usize, frame: &Frame, cause: &Cause) {
        match self.serving(connection, frame) {
            Some(Serving::Waiting(delivery)) => {
                self.note(Situation::RequestWithdrawn, true);
                let named = |it: &Claim| it.delivery == delivery && it.connection == connection;
                return self.turn_away(named, cause);
            }
            Some(Serving::Leg { offer, leg, ended }) => {
                self.offers[offer].mailbox.push_back(SourceInput::Stop(leg, cause.clone()));
                if !ended {
                    return;
                }
            }
            None => {}
        }
        let body = Body::WriteDone(WriteDone::nothing(frame.session, cause.clone()));
        let connection = &mut self.connections[connection];
        connection.vouchers.push((connection.puts_posted, Frame { body, ..*frame }));
    }

    pub(super) fn turn_away(&mut self, doomed: impl Fn(&Claim) -> bool, cause: &Cause) {
        while let Some(index) = self.waiting.iter().position(&doomed) {
            let claim = self.waiting.remove(index);
            self.set_serving(&claim, None);
            let done = WriteDone::nothing(claim.session, cause.clone());
            self.send(claim.connection, TARGET, claim.frame(Body::WriteDone(done)));
        }
    }

    pub(super) fn serving(&self, connection: usize, frame: &Frame) -> Option<Serving> {
        let claims = &self.connections[connection].claims;
        let &(_, serving) = claims.iter().find(|(session, _)| *session == frame.session)?;
        let delivery = match serving {
            Serving::Waiting(delivery) => delivery,
            Serving::Leg { offer, leg, .. } => self.offers[offer].claims[leg].delivery,
        };
        assert_eq!(delivery, frame.about, "S5: a message reached another attempt");
        Some(serving)
    }

    pub(super) fn set_serving(&mut self, claim: &Claim, serving: Option<Serving>) {
        let claims = &mut self.connections[claim.connection].claims;
        claims.retain(|(session, _)| *session != claim.session);
        claims.extend(serving.map(|serving| (claim.session, serving)));
    }

    pub(super) fn matches(&self, offer: usize, claim: &Claim) -> bool {
        self.offers[offer].prompt == self.deliveries[claim.delivery].prompt
    }

    fn has_room(&self, offer: usize, claim: &Claim) -> bool {
        let (offer, asking) = (&self.offers[offer], &self.deliveries[claim.delivery]);
        let position = |claim: &Claim| self.processes[self.deliveries[claim.delivery].process].rank;
        offer.open
            && offer.process == self.connections[claim.connection].ends[SOURCE].process
            && self.prompts[offer.prompt].request_id == self.prompts[asking.prompt].request_id
            && offer.claims.iter().all(|other| position(other) != position(claim))
    }

    fn admit(&mut self, offer: usize, claim: Claim) {
        self.note(Situation::OfferOfAnotherPrompt, !self.matches(offer, &claim));
        let leg = self.offers[offer].claims.len();
        self.set_serving(&claim, Some(Serving::Leg { offer, leg, ended: false }));
        let offer = &mut self.offers[offer];
        offer.claims.push(claim);
        offer.mailbox.push_back(SourceInput::RequestInfo);
        if offer.claims.len() == self.ranks[TARGET].len() {
            offer.open = false;
            offer.mailbox.push_back(SourceInput::AllClaimed);
        }
    }
}
