//! The read lane, and the last step of the staged one: a target's threads read a source's chunks as late as they can.

use super::Situation;
use super::memory::cells;
use super::state::{Read, SOURCE, TargetInput, World};
use crate::formatter::Slice;
use crate::wire::{Message, SessionId};

impl World {
    /// The target's peer actor has been told to read a chunk.
    pub(super) fn begin_read(&mut self, connection: usize, session: SessionId, read: Read) {
        let Some((delivery, leg)) =
            self.route_of(connection, session).map(|it| (it.delivery, it.leg))
        else {
            return self.note(Situation::ChunkOfEndedSession, true);
        };
        let state = &mut self.deliveries[delivery];
        if state.machine.begin_reading(leg) {
            let staged = read.staged;
            state.legs[leg].reads.push_back(read);
            staged.into_iter().for_each(|chunk| self.want_buffer(chunk));
        }
    }

    /// A thread reads the next cell of a leg's oldest chunk, whatever its session is doing.
    pub(super) fn read_cell(&mut self, delivery: usize, leg: usize) {
        let state = &mut self.deliveries[delivery].legs[leg];
        let (source, mut read) = (state.source, state.reads.pop_front().expect("it was listed"));
        if self.is_dead(source) && read.staged.is_none() {
            self.deliveries[delivery].legs[leg].reads.clear();
            return self.note(Situation::ReadOfDeadSource, true);
        }
        if let Some(index) = read.cells.next() {
            let blocks = self.prompts[self.deliveries[delivery].prompt].blocks;
            let cell = cells(&read.slice, &self.layers_of(self.stage_of(source)), blocks)[index];
            let content = match read.staged {
                Some(chunk) => self.scattered(chunk, read.cells.len()),
                None => self.read(read.offer, cell),
            };
            self.note(Situation::ReadOfReleasedPin, !content.pinned);
            self.write(delivery, cell, content);
            return self.deliveries[delivery].legs[leg].reads.push_front(read);
        }
        read.staged.into_iter().for_each(|chunk| self.free_buffer(chunk));
        let ended = read.ends_slice.then_some(read.slice);
        self.deliveries[delivery].mailbox.push_back(TargetInput::ChunkRead(leg, ended));
    }

    pub(super) fn chunk_read(&mut self, delivery: usize, leg: usize, ended: Option<Slice>) {
        let (session, state) = (self.session(delivery), &mut self.deliveries[delivery].legs[leg]);
        state.chunks_read += 1;
        let (connection, chunks) = (state.connection, state.chunks_read);
        let placed = self.route_of(connection, session).and_then(|route| route.receiver.as_mut());
        placed.zip(ended).into_iter().for_each(|((placed, _), slice)| placed.record(&slice));
        if self.deliveries[delivery].machine.may_read(leg) {
            self.send(connection, SOURCE, &Message::Read { session, chunks });
        }
    }

    /// The gate closes. A thread that is inside goes on with its chunk.
    pub(super) fn stop_reading(&mut self, delivery: usize, leg: usize) {
        let front = self.deliveries[delivery].legs[leg].reads.front();
        let inside = usize::from(front.is_some_and(|read| self.is_filled(read)) && self.rng.bool());
        let state = &mut self.deliveries[delivery].legs[leg];
        state.is_stopping_reads = true;
        let dropped = state.reads.split_off(inside).into_iter().filter_map(|read| read.staged);
        dropped.for_each(|chunk| self.free_buffer(chunk));
    }
}
