//! Connections, and the peer actor at each of their ends.

use std::collections::VecDeque;

use super::Situation;
use super::matching::Serving;
use super::memory::{Cell, Content};
use super::source::SourceInput;
use super::target::{Route, TargetInput};
use super::world::{SOURCE, TARGET, World};
use crate::formatter::Slice;
use crate::wire::{SessionId, WriteDone};
use crate::{Cause, Lane};

#[derive(Debug, Clone)]
pub(super) struct Frame {
    /// The delivery that it is really about. Only the rules and the trace may go by this.
    pub(super) about: usize,
    pub(super) session: SessionId,
    pub(super) body: Body,
}

#[derive(Debug, Clone)]
pub(super) enum Body {
    Request,
    WriteDone(WriteDone),
    Received,
    Probe(Cause),
    Chunk(Slice, Payload),
}

/// A link reads a chunk out of the pool some time after it was queued (S4).
#[derive(Debug, Clone, Copy)]
pub(super) enum Payload {
    Unread(usize, Cell),
    Read(Content),
}

/// It reads the source's pool as late as it can: when it lands.
pub(super) struct Put {
    pub(super) number: u64,
    pub(super) offer: usize,
    pub(super) delivery: usize,
    pub(super) cell: Cell,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Open,
    /// It neither sends nor receives, but puts still land.
    Closing,
    Gone,
}

#[derive(Default)]
pub(super) struct End {
    pub(super) process: usize,
    pub(super) state: State,
    /// Frames on their way here, in order, and whether each has arrived.
    pub(super) inbound: VecDeque<(Frame, bool)>,
    /// The peer actor's mailbox. `None` says that the link has closed.
    pub(super) mailbox: VecDeque<Option<Frame>>,
}

#[derive(Default)]
pub(super) struct Connection {
    pub(super) ends: [End; 2],
    /// Nothing sent from now on arrives, and each end finds that out in its own time.
    pub(super) broken: bool,
    pub(super) puts: Vec<Put>,
    pub(super) puts_posted: u64,
    pub(super) routes: Vec<Route>,
    pub(super) claims: Vec<(SessionId, Serving)>,
    /// Answers to probes that wait until this many puts have landed.
    pub(super) vouchers: Vec<(u64, Frame)>,
}

impl Connection {
    pub(super) fn is_open(&self, side: usize) -> bool {
        self.ends[side].state == State::Open
    }

    /// How a flush of the first `puts` has ended, if it has.
    pub(super) fn flushed(&self, puts: u64) -> Option<bool> {
        let landed = self.puts.iter().all(|put| put.number >= puts);
        if self.is_open(SOURCE) { landed.then_some(true) } else { Some(false) }
    }
}

pub(super) fn lost() -> Cause {
    Cause::PeerLost(String::new())
}

impl World {
    /// The open connection from `target` to whoever it last found at a source rank's address.
    pub(super) fn known(&self, target: usize, rank: usize) -> Option<usize> {
        self.connections.iter().rposition(|it| {
            it.ends[TARGET].process == target
                && it.is_open(TARGET)
                && self.processes[it.ends[SOURCE].process].rank == rank
        })
    }

    pub(super) fn connect(&mut self, target: usize, rank: usize) -> Option<usize> {
        let (known, source) = (self.known(target, rank), self.ranks[SOURCE][rank]);
        if known.is_some() || !self.runs(source) {
            return known;
        }
        for old in 0..self.connections.len() {
            if self.connections[old].ends.each_ref().map(|end| end.process) == [source, target] {
                self.close(old, SOURCE);
            }
        }
        let ends = [source, target].map(|process| End { process, ..End::default() });
        self.connections.push(Connection { ends, ..Connection::default() });
        self.trace("  connect", (self.connections.len() - 1, source, target));
        Some(self.connections.len() - 1)
    }

    pub(super) fn close(&mut self, connection: usize, side: usize) {
        let connection = &mut self.connections[connection];
        if connection.is_open(side) {
            connection.broken = true;
            let end = &mut connection.ends[side];
            end.state = State::Closing;
            end.inbound.clear();
            end.mailbox.push_back(None);
        }
    }

    pub(super) fn closes_finished(&self, process: usize, side: usize) -> bool {
        let mut ends = self.connections.iter().map(|it| &it.ends[side]);
        ends.all(|end| end.process != process || end.state != State::Closing)
    }

    pub(super) fn send(&mut self, connection: usize, to: usize, frame: Frame) {
        let connection = &mut self.connections[connection];
        if !connection.broken {
            connection.ends[to].inbound.push_back((frame, false));
        }
    }

    /// Any frame may arrive next. The link hands them on in order.
    pub(super) fn arrive(&mut self, connection: usize, side: usize) {
        let inbound = &mut self.connections[connection].ends[side].inbound;
        let index = if self.rng.u32(..4) == 0 { self.rng.usize(..inbound.len()) } else { 0 };
        inbound[index].1 = true;
        self.note(Situation::FrameOutOfOrder, index > 0);
        while let Some((frame, _)) =
            self.connections[connection].ends[side].inbound.pop_front_if(|(_, arrived)| *arrived)
        {
            match frame.body {
                Body::Chunk(ref slice, payload) => {
                    let content = self.content_of(payload);
                    self.place(connection, &frame, slice, content);
                }
                _ => self.connections[connection].ends[side].mailbox.push_back(Some(frame)),
            }
        }
    }

    /// Reads every queued chunk out of its pool.
    pub(super) fn drain(&mut self, connection: usize) {
        let mut inbound = std::mem::take(&mut self.connections[connection].ends[TARGET].inbound);
        for (frame, _) in &mut inbound {
            if let Body::Chunk(_, payload) = &mut frame.body {
                *payload = Payload::Read(self.content_of(*payload));
            }
        }
        self.connections[connection].ends[TARGET].inbound = inbound;
    }

    pub(super) fn land(&mut self, connection: usize) {
        let Connection { puts, ends, .. } = &mut self.connections[connection];
        let (put, source) = (puts.swap_remove(self.rng.usize(..puts.len())), ends[SOURCE].process);
        self.note(Situation::PutOfDeadSource, self.is_dead(source));
        let content = self.read(put.offer, put.cell);
        self.write(put.delivery, put.cell, content);
    }

    pub(super) fn run_peer(&mut self, connection: usize, side: usize) {
        let input = self.connections[connection].ends[side].mailbox.pop_front().flatten();
        self.trace("  peer", &input);
        let Some(frame) = input else { return self.peer_dropped(connection, side) };
        match &frame.body {
            Body::Request => self.claim(connection, &frame),
            Body::Probe(cause) => self.probe(connection, &frame, cause),
            Body::Received => {
                if let Some(Serving::Leg { offer, leg, .. }) = self.serving(connection, &frame) {
                    self.offers[offer].mailbox.push_back(SourceInput::Received(leg));
                }
            }
            Body::WriteDone(done) => {
                if done.burst.is_some() && done.lane == Some(Lane::Packed) {
                    self.send(connection, SOURCE, Frame { body: Body::Received, ..frame });
                }
                let route = self.route_of(connection, &frame).map(|it| (it.delivery, it.leg));
                self.note(Situation::MessageOfEndedSession, route.is_none());
                if let Some((delivery, leg)) = route {
                    let from = self.connections[connection].ends[SOURCE].process;
                    let state = &mut self.deliveries[delivery];
                    assert_eq!(from, state.legs[leg].source, "S5: another incarnation was heard");
                    state.mailbox.push_back(TargetInput::WriteDone(leg, done.clone()));
                }
            }
            Body::Chunk(..) => unreachable!("chunks skip the mailbox"),
        }
    }

    pub(super) fn route_of(&mut self, connection: usize, frame: &Frame) -> Option<&mut Route> {
        let routes = &mut self.connections[connection].routes;
        let route = routes.iter_mut().find(|route| route.session == frame.session)?;
        assert_eq!(route.delivery, frame.about, "S5: a message reached another attempt");
        Some(route)
    }

    fn content_of(&mut self, payload: Payload) -> Content {
        match payload {
            Payload::Unread(offer, cell) => self.read(offer, cell),
            Payload::Read(content) => content,
        }
    }

    fn peer_dropped(&mut self, connection: usize, side: usize) {
        let Connection { routes, claims, .. } = &self.connections[connection];
        if side == TARGET {
            for route in routes {
                self.deliveries[route.delivery].mailbox.push_back(TargetInput::PeerLost(route.leg));
            }
            return;
        }
        for &(_, serving) in claims {
            if let Serving::Leg { offer, leg, .. } = serving {
                self.offers[offer].mailbox.push_back(SourceInput::Stop(leg, lost()));
            }
        }
        self.turn_away(|claim| claim.connection == connection, &lost());
    }
}
