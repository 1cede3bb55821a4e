//! The source's actor, around the real [`SourceMachine`].

use std::collections::VecDeque;
use std::time::Duration;

use super::Situation;
use super::matching::{Claim, Serving};
use super::memory::{STATE_BYTES, cells};
use super::network::{Body, Payload, Put, lost};
use super::world::{MAX_LAYERS, SOURCE, TARGET, World};
use crate::formatter::Slice;
use crate::protocol::{Demand, SourceAction, SourceMachine, Supply};
use crate::wire::WriteDone;
use crate::{Cause, Lane};

#[derive(Debug)]
pub(super) enum SourceInput {
    RequestInfo,
    Format(usize),
    Preprocess(usize),
    Transmit(usize),
    Flushed(usize),
    Uncongested(usize),
    Postprocess,
    AllClaimed,
    /// Prefill has written more: one layer up to a block, or else everything.
    Grow(Option<(u32, u32)>),
    Received(usize),
    Stop(usize, Cause),
    Abort(Cause),
}

#[derive(Default)]
pub(super) struct Offer {
    pub(super) process: usize,
    pub(super) prompt: usize,
    pub(super) machine: SourceMachine,
    pub(super) mailbox: VecDeque<SourceInput>,
    /// Whether the desk still seats claims with it.
    pub(super) open: bool,
    /// Those past the number of legs are admitted, but the session has not seen them.
    pub(super) claims: Vec<Claim>,
    pub(super) legs: Vec<Leg>,
    /// Blocks written in each layer of a streamed offer.
    pub(super) ready: [u32; MAX_LAYERS],
    pub(super) finished: bool,
    /// Whether the caller has more to add.
    pub(super) streaming: bool,
    pub(super) releases: u32,
}

#[derive(Default)]
pub(super) struct Leg {
    lane: Option<Lane>,
    /// Cells of the current slice that are posted.
    cursor: usize,
    bytes: u64,
    pub(super) wants_turn: bool,
    /// The number of puts that a flush in progress covers.
    pub(super) flush: Option<u64>,
    pub(super) said_last: bool,
}

impl Offer {
    pub(super) fn new(process: usize, prompt: usize, streaming: bool) -> Self {
        Self { process, prompt, open: true, finished: !streaming, streaming, ..Self::default() }
    }
}

impl World {
    pub(super) fn produce(&mut self, offer: usize) {
        let state = &self.offers[offer];
        let layer = self.rng.u32(self.layers_of(self.processes[state.process].rank));
        let blocks = self.rng.u32(1..=self.prompts[state.prompt].blocks);
        let growth = (self.rng.u32(..3) > 0).then_some((layer, blocks));
        self.offers[offer].streaming = growth.is_some();
        self.offers[offer].mailbox.push_back(SourceInput::Grow(growth));
    }

    pub(super) fn run_source(&mut self, offer: usize, input: SourceInput) {
        self.trace("  source", &input);
        let state = &mut self.offers[offer];
        match input {
            SourceInput::Postprocess => self.release(offer),
            _ if state.machine.has_ended() => {}
            SourceInput::RequestInfo => self.add_legs(offer),
            SourceInput::Format(leg) => {
                let allowed = self.lanes[self.processes[state.process].rank];
                let short_runs = allowed == Lane::Put && self.rng.u32(..6) == 0;
                let lane = if short_runs { Lane::Packed } else { allowed };
                state.machine.formatted(leg, lane);
                state.legs[leg].lane = Some(lane);
                self.note(Situation::PackedInPlaceOfPut, short_runs);
            }
            SourceInput::Preprocess(leg) => self.supply(offer, leg),
            SourceInput::Transmit(leg) => self.transmit(offer, leg),
            SourceInput::Flushed(leg) => state.machine.flushed(leg),
            SourceInput::Uncongested(leg) => state.machine.has_room(leg),
            SourceInput::AllClaimed => state.machine.all_claimed(),
            SourceInput::Grow(growth) => {
                match growth {
                    Some((layer, blocks)) => {
                        state.ready[layer as usize] = state.ready[layer as usize].max(blocks);
                    }
                    None => state.finished = true,
                }
                (0..state.legs.len()).for_each(|leg| self.supply(offer, leg));
            }
            SourceInput::Received(leg) => state.machine.received(leg),
            SourceInput::Stop(leg, cause) => state.machine.stop_leg(leg, cause),
            SourceInput::Abort(cause) => {
                state.open = false;
                self.add_legs(offer);
                self.offers[offer].machine.abort(cause);
            }
        }
        while let Some(action) = self.offers[offer].machine.next_action() {
            self.act(offer, action);
        }
    }

    fn add_legs(&mut self, offer: usize) {
        let layers = self.layers_of(self.processes[self.offers[offer].process].rank);
        let Offer { claims, legs, machine, .. } = &mut self.offers[offer];
        for claim in &claims[legs.len()..] {
            let wanted = &self.prompts[self.deliveries[claim.delivery].prompt];
            let (blocks, state) = (wanted.blocks, wanted.wants_state);
            machine.add_leg(Demand { layers: layers.clone(), blocks, state });
            legs.push(Leg::default());
        }
    }

    fn supply(&mut self, offer: usize, leg: usize) {
        let state = &self.offers[offer];
        if state.legs[leg].lane.is_none() {
            return;
        }
        let (rank, found) =
            (self.processes[state.process].rank, self.matches(offer, &state.claims[leg]));
        let (held, has_state) =
            if found { self.prompts[state.prompt].held[rank] } else { (0, false) };
        let ready =
            |layer| if state.finished { held } else { held.min(state.ready[layer as usize]) };
        let supply = Supply {
            blocks: self.layers_of(rank).map(ready).collect(),
            state: has_state,
            finished: state.finished,
            blocks_per_slice: self.rng.u32(1..=2),
            needs_room: self.rng.u32(..3) == 0,
        };
        self.offers[offer].machine.supply(leg, supply);
    }

    fn transmit(&mut self, offer: usize, leg: usize) {
        let state = &self.offers[offer];
        let Some(slice) = state.machine.slice(leg).cloned() else { return };
        let (claim, Leg { lane, cursor, .. }) = (state.claims[leg], &state.legs[leg]);
        let (Claim { connection, delivery, .. }, lane, start) = (claim, *lane, *cursor);
        if !self.connections[connection].is_open(SOURCE) {
            return self.offers[offer].machine.stop_leg(leg, lost());
        }
        let share = self.layers_of(self.processes[state.process].rank);
        let cells = cells(&slice, &share, self.prompts[self.deliveries[delivery].prompt].blocks);
        let end = cells.len().min(start + self.rng.usize(..=4));
        for &cell in &cells[start..end] {
            match lane {
                Some(Lane::Mapped) => {
                    let content = self.read(offer, cell);
                    self.write(delivery, cell, content);
                }
                Some(Lane::Put) => {
                    let link = &mut self.connections[connection];
                    link.puts.push(Put { number: link.puts_posted, offer, delivery, cell });
                    link.puts_posted += 1;
                }
                _ => {
                    let chunk = Body::Chunk(slice.clone(), Payload::Unread(offer, cell));
                    self.send(connection, TARGET, claim.frame(chunk));
                }
            }
        }
        let drained = lane != Some(Lane::Packed) || self.rng.u32(..3) > 0;
        if drained {
            self.drain(connection);
        }
        let over = end == cells.len() && drained;
        let bytes = (end - start) as u64 * if slice == Slice::State { STATE_BYTES } else { 1 };
        let state = &mut self.offers[offer];
        state.legs[leg].cursor = if over { 0 } else { end };
        state.legs[leg].bytes += bytes;
        state.machine.transmitted(leg, bytes, over);
    }

    fn release(&mut self, offer: usize) {
        self.offers[offer].releases += 1;
        for claim in self.offers[offer].claims.clone() {
            self.set_serving(&claim, None);
        }
    }

    fn act(&mut self, offer: usize, action: SourceAction) {
        self.trace("   ", &action);
        let state = &mut self.offers[offer];
        match action {
            SourceAction::Format(leg) => state.mailbox.push_back(SourceInput::Format(leg)),
            SourceAction::Preprocess(leg) => state.mailbox.push_back(SourceInput::Preprocess(leg)),
            SourceAction::AwaitRoom(leg) => state.mailbox.push_back(SourceInput::Uncongested(leg)),
            SourceAction::Postprocess => {
                let again = state.mailbox.iter().any(|it| matches!(it, SourceInput::Postprocess));
                assert!(!again, "S4: the machine asked twice for the pins to be released");
                state.mailbox.push_back(SourceInput::Postprocess);
            }
            SourceAction::Transmit(leg) => state.legs[leg].wants_turn = true,
            SourceAction::Flush(leg) => {
                let connection = &self.connections[state.claims[leg].connection];
                state.legs[leg].flush = Some(connection.puts_posted);
            }
            SourceAction::Written(..) | SourceAction::BurstOver(_) => {}
            SourceAction::Report { leg, completed_count, bytes, ends_burst, last } => {
                let (claim, own) = (state.claims[leg], &mut state.legs[leg]);
                assert!(!own.said_last, "S3: a leg went on after its last write_done");
                assert_eq!(bytes, own.bytes, "S7: the source's count is not what it moved");
                own.said_last = last.is_some();
                let (session, lane) = (claim.session, own.lane);
                if last.is_some() {
                    self.set_serving(&claim, Some(Serving::Leg { offer, leg, ended: true }));
                }
                self.note(Situation::StreamedBurst, ends_burst && last.is_none());
                let (burst, payload) = (ends_burst.then_some(Duration::ZERO), Vec::new());
                let done =
                    WriteDone { session, lane, completed_count, bytes, burst, last, payload };
                self.send(claim.connection, TARGET, claim.frame(Body::WriteDone(done)));
            }
        }
    }
}
