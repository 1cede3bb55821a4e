//! Takes what arrives on a link. Messages go to the peer's actor, and chunks into their slots.

use std::rc::{Rc, Weak};

use kvferry_transports::{Receiver, TransportError};

use super::connection::Connection;
use super::dispatcher::Dispatcher;
use super::events::Inbox;
use crate::wire::{ChunkHeader, Message};

pub(super) enum PeerInput {
    /// This many of the callers' commands must be carried out before it.
    Message(Message, u64),
    Malformed,
    Closed(TransportError),
}

impl actix::Message for PeerInput {
    type Result = ();
}

pub(super) struct Arrivals {
    pub(super) peer: Rc<dyn Inbox<PeerInput>>,
    pub(super) version: u16,
    pub(super) dispatcher: Weak<dyn Dispatcher>,
    pub(super) connection: Weak<Connection>,
}

impl Receiver for Arrivals {
    fn message(&self, bytes: &[u8]) {
        match Message::decode(self.version, bytes) {
            Ok(Some(message)) => {
                let engine = self.dispatcher.upgrade().filter(|_| depends_on_commands(&message));
                let after_commands = engine.map_or(0, |engine| engine.commands_sent());
                self.peer.tell(PeerInput::Message(message, after_commands));
            }
            // A later release may send kinds of message that this one can do without.
            Ok(None) => {}
            Err(_) => self.peer.tell(PeerInput::Malformed),
        }
    }

    fn data(&self, header: &[u8], body: &[u8]) {
        let Some(connection) = self.connection.upgrade() else { return };
        let placed = match ChunkHeader::decode(header) {
            Some(ChunkHeader { session, slice }) => (connection.route(session))
                .map_or(Ok(()), |it| it.session.place((it.leg, &connection), slice, body)),
            None => Err(TransportError::Malformed("a chunk that does not fit its request")),
        };
        placed.unwrap_or_else(|error| connection.link.close(error));
    }

    fn closed(&self, reason: TransportError) {
        self.peer.tell(PeerInput::Closed(reason));
    }
}

/// Whether what callers did before the message arrived decides how it is handled.
fn depends_on_commands(message: &Message) -> bool {
    match message {
        // An offer that was made or cancelled before the message was sent must be seen first.
        Message::RequestInfo(_) | Message::Renew { .. } => true,
        // A delivery that was cancelled before the offer was made must probe first (S5).
        Message::Matched { .. } => true,
        // A device that has just been given a pool must be known.
        Message::Pool { .. } | Message::Ring { .. } => true,
        _ => false,
    }
}
