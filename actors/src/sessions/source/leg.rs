//! One target rank's part of a source session.

use std::rc::Rc;
use std::time::Instant;

use kvferry_transports::TransportError;
use smallvec::SmallVec;

use crate::formatter::{Extent, Found, Share};
use crate::lanes::{Outbound, RemotePool};
use crate::peers::{Connection, PeerRequest, Requester};
use crate::protocol::Request;
use crate::trace::Counterpart;
use crate::wire::{Message, SessionId, WriteDone};
use crate::{Cause, Lane, Transmission};

pub(super) struct Leg {
    pub(super) request: Request<Rc<Connection>>,
    pub(super) share: Rc<Share>,
    /// It is `None` once the leg has been discarded, so that the target's pool can be unmapped.
    pub(super) target: Option<Rc<RemotePool>>,
    pub(super) extent: Extent,
    /// The lane that the target has allowed, and after the formatter the one that was taken.
    pub(super) lane: Lane,
    /// It is set by the formatter.
    pub(super) outbound: Option<Outbound>,
    /// Where the offer has the request's keys. It is set by preprocess.
    pub(super) found: Option<Found>,
    /// When each burst that has not reached the target yet began. The last may still be running.
    pub(super) bursts: SmallVec<[Instant; 1]>,
    pub(super) bursting: bool,
    pub(super) began: Option<Instant>,
    pub(super) ended: Option<Instant>,
}

impl Leg {
    pub(super) fn new(request: PeerRequest) -> Self {
        let Request { link, info, target, target_ranks, silent, confirms, arrived, peer } = request;
        let (Requester { connection: peer, pool, share }, lane) = (peer, info.lane);
        let extent = info.table.extent(pool.layout.block_tokens);
        let request = Request { link, info, target, target_ranks, silent, confirms, arrived, peer };
        let (outbound, found, bursts, bursting, began, ended) = Default::default();
        Self {
            request,
            share,
            target: Some(pool),
            extent,
            lane,
            outbound,
            found,
            bursts,
            bursting,
            began,
            ended,
        }
    }

    pub(super) fn send(&self, message: &Message) {
        self.request.peer.send(message);
    }

    pub(super) fn cause_of(&self, error: TransportError) -> Cause {
        let connection = &self.request.peer;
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
        Transmission { blocks, bytes, delay, duration, ..self.request.peer.transmission(self.lane) }
    }
}

pub(crate) fn counterpart(request: &PeerRequest) -> Counterpart {
    let SessionId { incarnation, counter } = request.info.session;
    Counterpart {
        incarnation,
        session: [incarnation, counter],
        context: request.info.trace.clone(),
    }
}

/// Tells the target that nothing more will be written. Unless `quiesced`, it asks again.
pub(crate) fn refuse(connection: &Connection, session: SessionId, cause: Cause, quiesced: bool) {
    let mut done = WriteDone::nothing(session, cause);
    done.last.iter_mut().for_each(|last| last.quiesced = quiesced);
    connection.send(&Message::WriteDone(done));
}
