//! What goes into the matcher, and what comes out.
//!
//! `P` is whatever the caller needs to serve a request and answer its target. `O` is its handle on
//! an offer's session.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use crate::formatter::BlockTable;
use crate::wire::{Message, RequestInfo, SessionId};
use crate::{Cause, Shard};

/// Names one attempt on one link (S5).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct RequestKey {
    pub(crate) link: u64,
    pub(crate) session: SessionId,
}

/// A checked request from one target rank.
#[derive(Debug)]
pub(crate) struct Request<P> {
    pub(crate) link: u64,
    pub(crate) info: RequestInfo,
    pub(crate) target: Rc<Shard>,
    /// How many ranks of the target's group will ask this rank.
    pub(crate) target_ranks: usize,
    /// Another replica sends the bytes, so the request only releases this rank's offer.
    pub(crate) silent: bool,
    /// Whether the target's wire version can confirm a match.
    pub(crate) confirms: bool,
    pub(crate) arrived: Instant,
    pub(crate) peer: P,
}

impl<P> Request<P> {
    pub(crate) fn key(&self) -> RequestKey {
        RequestKey { link: self.link, session: self.info.session }
    }
}

/// A request that no offer matches.
#[derive(Debug)]
pub struct PinQuery {
    /// Names the query in its answer.
    pub id: u64,
    /// The target's request id.
    pub request_id: String,
    /// What the target asked for.
    pub table: Arc<BlockTable>,
}

/// An answer to a [`PinQuery`] that pins nothing.
#[derive(Debug)]
pub enum PinAnswer {
    /// Fail the request, for this reason.
    Refuse(String),
    /// Let it wait for an offer.
    Defer,
}

/// What a source's machine is told. Legs are numbered in the order of [`MatchAction::Serve`].
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum OfferEvent {
    /// Every rank that was going to ask has asked.
    AllClaimed,
    Leg(usize, LegEvent),
    Stop(Cause),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum LegEvent {
    /// The target has placed the oldest burst that it had not acknowledged.
    Received,
    /// The target has given the right to write.
    Granted,
    /// The target has read the leg's first chunks, this many of them.
    Read(u64),
    Stop(Cause),
    /// The request was a leftover of an earlier attempt. Its leg stops, and the offer goes on.
    Discard(Cause),
}

#[derive(Debug)]
pub(crate) enum MatchAction<P, O> {
    /// Give the request to the offer's session. Unless it is silent, it becomes the next leg.
    Serve(O, Request<P>),
    Tell(O, OfferEvent),
    Send(P, Message),
    /// Tell the target that nothing was written for the request, and that nothing will be.
    Refuse(Request<P>, Cause),
    /// Answer with `answer_pin`, or with an offer that names the query. With `true`, the store is
    /// asked first: defer a request that it has whole, and otherwise call `note_stored`.
    AskProvider(PinQuery, bool),
    /// Start a session for this request alone and call `add_dedicated_offer`, or refuse it.
    ServeFromStore(Request<P>),
}
