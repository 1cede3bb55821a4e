//! Connections, and the peer actor at each of their ends.

use super::Situation;
use super::state::{Connection, Content, End, Frame, LinkState, Payload, Route, SOURCE, TARGET};
use super::state::{TargetInput, World, lost};
use crate::Lane;
use crate::protocol::{LegEvent, RequestKey};
use crate::wire::{Message, SessionId, WriteDone};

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
            end.state = LinkState::Closing;
            end.inbound.clear();
            end.mailbox.push_back(None);
        }
    }

    pub(super) fn closes_finished(&self, process: usize, side: usize) -> bool {
        let mut ends = self.connections.iter().map(|it| &it.ends[side]);
        ends.all(|end| end.process != process || end.state != LinkState::Closing)
    }

    /// A message passes through the real encoding, which leaves out what the version lacks.
    pub(super) fn send(&mut self, connection: usize, to: usize, message: &Message) {
        let mut bytes = Vec::new();
        if message.encode(self.version, &mut bytes) {
            let decoded = Message::decode(self.version, &bytes).ok().flatten().expect("it decodes");
            self.send_frame(connection, to, Frame::Message(decoded));
        }
    }

    pub(super) fn send_frame(&mut self, connection: usize, to: usize, frame: Frame) {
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
            match frame {
                Frame::Chunk(session, slice, payload) => {
                    let content = self.content_of(payload);
                    self.place(connection, session, &slice, content);
                }
                other => self.connections[connection].ends[side].mailbox.push_back(Some(other)),
            }
        }
    }

    /// Reads every queued chunk out of its pool.
    pub(super) fn drain(&mut self, connection: usize) {
        let mut inbound = std::mem::take(&mut self.connections[connection].ends[TARGET].inbound);
        for (frame, _) in &mut inbound {
            if let Frame::Chunk(_, _, payload) = frame {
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
        let message = match input {
            Some(Frame::Message(message)) => message,
            Some(Frame::Readable(session, read)) => {
                return self.begin_read(connection, session, read);
            }
            _ => return self.peer_dropped(connection, side),
        };
        let process = self.connections[connection].ends[side].process;
        let key = |session| RequestKey { link: connection as u64, session };
        match message {
            Message::RequestInfo(info) => self.add_request(connection, info),
            Message::Confirm { session } => self.feed(process, |it| it.confirm(key(session))),
            Message::Grant { session } => {
                self.feed(process, |it| it.tell_leg(key(session), LegEvent::Granted))
            }
            Message::Received { session } => {
                self.feed(process, |it| it.tell_leg(key(session), LegEvent::Received))
            }
            Message::Read { session, chunks } => {
                self.feed(process, |it| it.tell_leg(key(session), LegEvent::Read(chunks)))
            }
            Message::Buffer { chunk, ring, offset } => self.fill(chunk as usize, (ring, offset)),
            Message::Filled { chunk, filled } => self.take_back(chunk as usize, filled),
            Message::Probe { session, cause } => {
                if self.feed(process, |matcher| matcher.probe(key(session), cause.clone())) {
                    let (answer, link) =
                        (WriteDone::nothing(session, cause), &mut self.connections[connection]);
                    link.vouchers.push((link.puts_posted, Message::WriteDone(answer)));
                }
            }
            Message::Abort { request_id, remaining } => self.abort(process, &request_id, remaining),
            Message::Matched { session } => {
                match self.route_of(connection, session) {
                    Some(route) => route.owes_confirmation = true,
                    None => self.send(connection, SOURCE, &Message::Confirm { session }),
                }
                self.tell_delivery(connection, session, message);
            }
            Message::WriteDone(WriteDone { session, burst, lane, .. }) => {
                if burst.is_some() && lane == Some(Lane::Packed) {
                    self.send(connection, SOURCE, &Message::Received { session });
                }
                self.tell_delivery(connection, session, message);
            }
            Message::NoOffer { session } | Message::ReadyToWrite { session } => {
                self.tell_delivery(connection, session, message);
            }
            other => unreachable!("{other:?} is not simulated"),
        }
    }

    pub(super) fn route_of(&mut self, connection: usize, session: SessionId) -> Option<&mut Route> {
        let routes = &mut self.connections[connection].routes;
        routes.iter_mut().find(|route| route.delivery as u64 == session.counter)
    }

    fn tell_delivery(&mut self, connection: usize, session: SessionId, message: Message) {
        let route = self.route_of(connection, session).map(|route| (route.delivery, route.leg));
        let Some((delivery, leg)) = route else {
            return self.note(Situation::MessageOfEndedSession, true);
        };
        let (from, state) =
            (self.connections[connection].ends[SOURCE].process, &mut self.deliveries[delivery]);
        assert_eq!(from, state.legs[leg].source, "S5: another incarnation was heard");
        state.mailbox.push_back(TargetInput::Message(leg, message));
    }

    fn content_of(&mut self, payload: Payload) -> Content {
        match payload {
            Payload::Unread(offer, cell) => self.read(offer, cell),
            Payload::Read(content) => content,
        }
    }

    fn peer_dropped(&mut self, connection: usize, side: usize) {
        let Connection { routes, ends, .. } = &self.connections[connection];
        if side == SOURCE {
            return self
                .feed(ends[side].process, |matcher| matcher.link_lost(connection as u64, &lost()));
        }
        for route in routes {
            self.deliveries[route.delivery].mailbox.push_back(TargetInput::PeerLost(route.leg));
        }
        self.withhold_buffers(connection);
    }
}
