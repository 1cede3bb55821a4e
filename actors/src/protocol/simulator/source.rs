//! The source's actor, around the real `SourceMachine`.

use std::time::Duration;

use super::Situation;
use super::memory::{STATE_BYTES, cells};
use super::state::{
    Asker, Frame, Payload, Put, Read, SOURCE, SourceInput, SourceLeg, TARGET, TIMEOUT, World, lost,
};
use crate::Lane;
use crate::formatter::Slice;
use crate::protocol::{Demand, SourceAction, Supply, Turn};
use crate::wire::{Message, WriteDone};

impl World {
    pub(super) fn produce(&mut self, offer: usize) {
        let state = &self.offers[offer];
        let layer = self.rng.u32(self.layers_of(self.stage_of(state.process)));
        let blocks = self.rng.u32(1..=self.prompts[state.prompt].blocks);
        let update = (self.rng.u32(..3) > 0).then_some((layer, blocks));
        self.offers[offer].streaming = update.is_some();
        self.offers[offer].mailbox.push_back(SourceInput::Update(update));
    }

    pub(super) fn run_source(&mut self, offer: usize, input: SourceInput) {
        self.trace("  source", &input);
        let (stage, state) = (self.stage_of(self.offers[offer].process), &mut self.offers[offer]);
        match input {
            SourceInput::Postprocess => self.release(offer),
            _ if state.machine.has_ended() => {}
            SourceInput::RequestInfo => self.add_legs(offer),
            SourceInput::Format(leg) => {
                let allowed = self.lanes[stage];
                let lane = match (allowed, self.rng.u32(..6)) {
                    (Lane::Put | Lane::Read | Lane::Staged, 0) => Lane::Packed,
                    (Lane::Put, 1) if self.version > 1 => Lane::Staged,
                    _ => allowed,
                };
                state.machine.formatted(leg, if lane == Lane::Staged { Lane::Read } else { lane });
                state.legs[leg].lane = Some(lane);
                self.note(
                    Situation::PackedInPlaceOfAnother,
                    lane == Lane::Packed && lane != allowed,
                );
            }
            SourceInput::Preprocess(leg) => self.supply(offer, leg),
            SourceInput::Transmit(leg) => self.transmit(offer, leg),
            SourceInput::Flushed(leg) => state.machine.flushed(leg),
            SourceInput::Uncongested(leg) => state.machine.has_room(leg),
            SourceInput::Update(update) => {
                match update {
                    Some((layer, blocks)) => {
                        state.ready[layer as usize] = state.ready[layer as usize].max(blocks);
                    }
                    None => state.finished = true,
                }
                (0..state.legs.len()).for_each(|leg| self.supply(offer, leg));
            }
            SourceInput::Event(event) => state.machine.handle(event),
        }
        while let Some(action) = self.offers[offer].machine.next_action() {
            self.act(offer, action);
        }
    }

    fn add_legs(&mut self, offer: usize) {
        let stage = self.stage_of(self.offers[offer].process);
        let needs_grant = self.lanes[stage] == Lane::Put && self.version > 1;
        for (key, asker) in std::mem::take(&mut self.offers[offer].requests) {
            let wanted = &self.prompts[self.deliveries[asker.delivery].prompt];
            let (layers, blocks, state) =
                (self.layers_of(stage), wanted.blocks, wanted.wants_state);
            self.offers[offer].machine.add_leg(Demand { layers, blocks, state, needs_grant });
            let (lane, cursor, bytes, flush, said_last) = Default::default();
            self.offers[offer].legs.push(SourceLeg {
                key,
                asker,
                lane,
                cursor,
                bytes,
                flush,
                said_last,
            });
        }
    }

    fn supply(&mut self, offer: usize, leg: usize) {
        let state = &self.offers[offer];
        if state.legs[leg].lane.is_none() {
            return;
        }
        let stage = self.stage_of(state.process);
        let found = state.prompt == self.deliveries[state.legs[leg].asker.delivery].prompt;
        let (held, has_state) =
            if found { self.prompts[state.prompt].held[stage] } else { (0, false) };
        let ready =
            |layer| if state.finished { held } else { held.min(state.ready[layer as usize]) };
        let supply = Supply {
            blocks: self.layers_of(stage).map(ready).collect(),
            state: has_state,
            finished: state.finished,
            largest_slice: [self.rng.u32(1..=2), self.rng.u32(1..=4)],
            needs_room: self.rng.u32(..3) == 0,
        };
        self.offers[offer].machine.supply(leg, supply);
    }

    fn transmit(&mut self, offer: usize, leg: usize) {
        let state = &self.offers[offer];
        let Some(slice) = state.machine.slice(leg).cloned() else { return };
        let SourceLeg {
            key, asker: Asker { connection, delivery, .. }, lane, cursor: start, ..
        } = state.legs[leg];
        if !self.connections[connection].is_open(SOURCE) {
            return self.offers[offer].machine.stop_leg(leg, lost());
        }
        let share = self.layers_of(self.stage_of(state.process));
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
                Some(Lane::Read | Lane::Staged) => {}
                _ => {
                    let chunk =
                        Frame::Chunk(key.session, slice.clone(), Payload::Unread(offer, cell));
                    self.send_frame(connection, TARGET, chunk);
                }
            }
        }
        let drained = lane != Some(Lane::Packed) || self.rng.u32(..3) > 0;
        if drained {
            self.drain(connection);
        }
        let over = end == cells.len() && drained;
        if matches!(lane, Some(Lane::Read | Lane::Staged)) && end > start {
            let mut read = Read {
                offer,
                slice: slice.clone(),
                cells: start..end,
                ends_slice: over,
                staged: None,
            };
            read.staged = (lane == Some(Lane::Staged)).then(|| self.stage((offer, leg), &read));
            self.send_frame(connection, TARGET, Frame::Readable(key.session, read));
        }
        let bytes = (end - start) as u64 * if slice == Slice::State { STATE_BYTES } else { 1 };
        let state = &mut self.offers[offer];
        state.legs[leg].cursor = if over { 0 } else { end };
        state.legs[leg].bytes += bytes;
        state.machine.transmitted(leg, bytes, over);
    }

    fn release(&mut self, offer: usize) {
        self.offers[offer].releases += 1;
        let process = &mut self.processes[self.offers[offer].process];
        process.matcher.remove_offer(offer as u64);
        process.admission.close_session();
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
            SourceAction::AskForGrant(leg) => {
                let SourceLeg { key, asker, .. } = state.legs[leg];
                self.send(
                    asker.connection,
                    TARGET,
                    &Message::ReadyToWrite { session: key.session },
                );
            }
            SourceAction::Transmit(leg) => {
                let Asker { connection, arrived, .. } = state.legs[leg].asker;
                let arrived = self.epoch + Duration::from_micros(arrived);
                let (priority, deadline, bytes) =
                    (self.rng.i8(0..2), arrived + TIMEOUT, self.rng.u64(1..64));
                let turn = Turn {
                    bytes_ahead: 0,
                    leg: (offer, leg),
                    priority,
                    arrived,
                    deadline,
                    bytes_left: bytes,
                    bytes,
                };
                self.processes[state.process].scheduler.push(&connection, turn);
            }
            SourceAction::Flush(leg) => {
                let connection = &self.connections[state.legs[leg].asker.connection];
                state.legs[leg].flush = Some(connection.puts_posted);
            }
            SourceAction::Written(..) | SourceAction::BurstOver(_) => {}
            SourceAction::Report { leg, completed_count, bytes, ends_burst, last } => {
                let own = &mut state.legs[leg];
                assert!(!own.said_last, "S3: a leg went on after its last write_done");
                let may_be_unread = matches!(own.lane, Some(Lane::Read | Lane::Staged));
                let is_exact = bytes == own.bytes || (may_be_unread && bytes < own.bytes);
                assert!(is_exact, "S7: the source's count is not what it moved");
                own.said_last = last.is_some();
                let (session, lane, connection) = (own.key.session, own.lane, own.asker.connection);
                if last.is_some() {
                    self.processes[state.process].matcher.leg_ended(own.key);
                }
                self.note(Situation::StreamedBurst, ends_burst && last.is_none());
                let (burst, payload) = (ends_burst.then_some(Duration::ZERO), Vec::new());
                let done =
                    WriteDone { session, lane, completed_count, bytes, burst, last, payload };
                self.send(connection, TARGET, &Message::WriteDone(done));
            }
        }
    }
}
