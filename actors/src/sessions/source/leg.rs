//! One target rank's part of a source session.

use std::collections::VecDeque;
use std::time::Instant;

use kvferry_transports::TransportError;

use crate::formatter::{Extent, Found};
use crate::lanes::Outbound;
use crate::peers::PeerRequest;
use crate::trace::Counterpart;
use crate::wire::{Message, SessionId, WriteDone};
use crate::{Cause, Transmission};

pub(super) struct Leg {
    pub(super) request: PeerRequest,
    /// It is set by the formatter.
    pub(super) outbound: Option<Outbound>,
    /// Where the offer has the request's keys. It is set by preprocess.
    pub(super) found: Option<Found>,
    /// When each burst that has not reached the target yet began. The last may still be running.
    pub(super) bursts: VecDeque<Instant>,
    pub(super) bursting: bool,
    pub(super) began: Option<Instant>,
    pub(super) ended: Option<Instant>,
}

impl Leg {
    pub(super) fn new(request: PeerRequest) -> Self {
        let (outbound, found, bursts, bursting, began, ended) = Default::default();
        Self { request, outbound, found, bursts, bursting, began, ended }
    }

    pub(super) fn extent(&self) -> Extent {
        self.request.info.table.extent(self.request.peer.pool.layout.block_tokens)
    }

    pub(super) fn send(&self, message: &Message) {
        self.request.peer.connection.send(message);
    }

    pub(super) fn cause_of(&self, error: TransportError) -> Cause {
        let connection = &self.request.peer.connection;
        match error {
            _ if !connection.link.is_open() => connection.closed(),
            TransportError::Cuda(error) => error.into(),
            error => Cause::Internal(error.to_string()),
        }
    }

    /// `ready` is when the session first had something to send.
    pub(super) fn transmission(
        &self,
        (blocks, bytes): (u32, u64),
        ready: Option<Instant>,
    ) -> Transmission {
        let between = |from: Option<Instant>, to: Option<Instant>| Some(to? - from?);
        let delay = between(ready, self.began).unwrap_or_default();
        let duration = between(self.began, self.ended).unwrap_or_default();
        let lane = self.outbound.as_ref().map_or(self.request.info.lane, Outbound::lane);
        Transmission {
            blocks,
            bytes,
            delay,
            duration,
            ..self.request.peer.connection.transmission(lane)
        }
    }
}

pub(crate) fn counterpart(request: &PeerRequest) -> Counterpart {
    let SessionId { incarnation, counter } = request.info.session;
    Counterpart { incarnation, session: [incarnation, counter], context: request.info.trace }
}

/// Tells the target that nothing more will be written. Unless `quiesced`, it asks again.
pub(crate) fn refuse(request: &PeerRequest, cause: Cause, quiesced: bool) {
    let mut done = WriteDone::nothing(request.info.session, cause);
    done.last.iter_mut().for_each(|last| last.quiesced = quiesced);
    request.peer.connection.send(&Message::WriteDone(done));
}
