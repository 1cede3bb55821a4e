//! The staged lane, around the real `RingBuffers`. Its puts may land at any time, even after both
//! ends of their connection have gone, as on connectionless RDMA.

use super::Situation;
use super::memory::cells;
use super::state::{Content, Read, RingPut, SOURCE, StagedChunk, StagedState, TARGET, World};
use crate::wire::Message;

impl World {
    /// Returns the number of a chunk that a source's leg is about to announce.
    pub(super) fn stage(&mut self, (offer, leg): (usize, usize), read: &Read) -> usize {
        let asker = self.offers[offer].legs[leg].asker;
        let blocks = self.prompts[self.deliveries[asker.delivery].prompt].blocks;
        let share = self.layers_of(self.stage_of(self.offers[offer].process));
        self.staged.push(StagedChunk {
            connection: asker.connection,
            delivery: asker.delivery,
            source_leg: (offer, leg),
            cells: cells(&read.slice, &share, blocks)[read.cells.clone()].to_vec(),
            state: StagedState::Waiting,
            is_flushing: false,
        });
        self.staged.len() - 1
    }

    pub(super) fn want_buffer(&mut self, chunk: usize) {
        let (target, holder) = (self.target_of(chunk), self.staged[chunk].connection as u64);
        self.processes[target].ring.want(holder, chunk);
        self.lend(target);
    }

    pub(super) fn replace_ring(&mut self, target: usize) {
        self.note(Situation::RingReplaced, true);
        self.processes[target].ring.replace();
        self.lend(target);
    }

    /// The source has been lent a buffer.
    pub(super) fn fill(&mut self, chunk: usize, (generation, index): (u64, usize)) {
        let StagedChunk { connection, source_leg: (offer, leg), .. } = self.staged[chunk];
        if self.offers[offer].legs[leg].said_last {
            self.note(Situation::BufferLeftEmpty, true);
            return self.send(
                connection,
                TARGET,
                &Message::Filled { chunk: chunk as u64, filled: false },
            );
        }
        for (position, cell) in self.staged[chunk].cells.clone().into_iter().enumerate() {
            let content = self.read(offer, cell);
            self.ring_puts.push(RingPut { chunk, place: (generation, index, position), content });
        }
        self.staged[chunk].is_flushing = true;
    }

    pub(super) fn land_in_ring(&mut self) {
        let RingPut { chunk, place, content } =
            self.ring_puts.swap_remove(self.rng.usize(..self.ring_puts.len()));
        let (target, state) = (self.target_of(chunk), self.staged[chunk].state);
        let is_safe = matches!(state, StagedState::Lent(_) | StagedState::Withheld);
        assert!(is_safe, "S2, S3: a put landed in a buffer that its source had answered for");
        let shares_it = |(other, it): (usize, &StagedChunk)| match it.state {
            StagedState::Lent(buffer) | StagedState::Filled(buffer) => {
                other != chunk
                    && self.target_of(other) == target
                    && (buffer.generation, buffer.index) == (place.0, place.1)
            }
            _ => false,
        };
        assert!(
            !self.staged.iter().enumerate().any(shares_it),
            "S3: a put landed in another chunk's buffer"
        );
        self.note(Situation::PutIntoWithheldBuffer, state == StagedState::Withheld);
        self.processes[target].ring_memory.insert(place, content);
    }

    pub(super) fn can_answer(&self, chunk: usize) -> bool {
        let StagedChunk { connection, is_flushing, .. } = self.staged[chunk];
        is_flushing
            && self.runs(self.connections[connection].ends[SOURCE].process)
            && self.ring_puts.iter().all(|put| put.chunk != chunk)
    }

    pub(super) fn answer(&mut self, chunk: usize) {
        self.staged[chunk].is_flushing = false;
        self.send(
            self.staged[chunk].connection,
            TARGET,
            &Message::Filled { chunk: chunk as u64, filled: true },
        );
    }

    /// The target has heard that the source is done with a buffer.
    pub(super) fn take_back(&mut self, chunk: usize, is_filled: bool) {
        let StagedState::Lent(buffer) = self.staged[chunk].state else { return };
        self.staged[chunk].state = StagedState::Filled(buffer);
        if !(is_filled && self.is_wanted(chunk)) {
            self.free_buffer(chunk);
        }
    }

    /// What the target finds in the buffer, for the cell that has this many after it.
    pub(super) fn scattered(&self, chunk: usize, cells_left: usize) -> Content {
        let StagedChunk { state: StagedState::Filled(buffer), cells, .. } = &self.staged[chunk]
        else {
            panic!("S2: a chunk was scattered before it was filled");
        };
        let place = (buffer.generation, buffer.index, cells.len() - 1 - cells_left);
        self.processes[self.target_of(chunk)].ring_memory[&place]
    }

    pub(super) fn is_filled(&self, read: &Read) -> bool {
        read.staged.is_none_or(|chunk| matches!(self.staged[chunk].state, StagedState::Filled(_)))
    }

    /// A buffer that is still with the source comes back when that answers.
    pub(super) fn free_buffer(&mut self, chunk: usize) {
        let (target, StagedState::Filled(buffer)) =
            (self.target_of(chunk), self.staged[chunk].state)
        else {
            return;
        };
        self.staged[chunk].state = StagedState::Done;
        self.processes[target].ring.give_back(buffer);
        self.lend(target);
    }

    /// The target's end of a connection has closed.
    pub(super) fn withhold_buffers(&mut self, connection: usize) {
        let target = self.connections[connection].ends[TARGET].process;
        for chunk in self.staged.iter_mut().filter(|chunk| chunk.connection == connection) {
            if let StagedState::Lent(buffer) = chunk.state {
                chunk.state = StagedState::Withheld;
                self.processes[target].ring.withhold(buffer);
            }
        }
        self.lend(target);
    }

    fn lend(&mut self, target: usize) {
        let now = self.now();
        while let Some((buffer, chunk)) = self.processes[target].ring.next_loan(now, |_| false) {
            let connection = self.staged[chunk].connection;
            if !(self.is_wanted(chunk) && self.connections[connection].is_open(TARGET)) {
                self.processes[target].ring.give_back(buffer);
                continue;
            }
            self.staged[chunk].state = StagedState::Lent(buffer);
            let lent = Message::Buffer {
                chunk: chunk as u64,
                ring: buffer.generation,
                offset: buffer.index,
            };
            self.send(connection, SOURCE, &lent);
        }
    }

    fn is_wanted(&self, chunk: usize) -> bool {
        let legs = &self.deliveries[self.staged[chunk].delivery].legs;
        legs.iter().flat_map(|leg| &leg.reads).any(|read| read.staged == Some(chunk))
    }

    fn target_of(&self, chunk: usize) -> usize {
        self.deliveries[self.staged[chunk].delivery].process
    }
}
