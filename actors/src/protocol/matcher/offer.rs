//! One offer, and the requests that it has been matched with.

use std::rc::Rc;
use std::sync::Arc;

use super::types::{Request, RequestKey};
use crate::Shard;
use crate::formatter::BlockTable;

pub(super) struct Offer<P, O> {
    pub(super) handle: O,
    pub(super) request_id: Rc<str>,
    pub(super) table: Arc<BlockTable>,
    /// It is false once the offer has been stopped, or every rank's match is confirmed.
    pub(super) open: bool,
    /// How many ranks must ask, as the latest request says.
    pub(super) target_ranks: usize,
    pub(super) matches: Vec<Match<P>>,
}

pub(super) struct Match<P> {
    pub(super) key: RequestKey,
    pub(super) peer: P,
    pub(super) target: Rc<Shard>,
    pub(super) state: MatchState,
    /// A silent request has no leg.
    pub(super) leg: Option<usize>,
    /// The leg has sent its last `write_done`, so it will not answer a probe.
    pub(super) ended: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum MatchState {
    /// The request is older than the offer, and its attempt may have ended meanwhile.
    Unconfirmed,
    Confirmed,
    /// The attempt had ended, so another request may take its place.
    Discarded,
}

impl<P, O> Offer<P, O> {
    /// An offer serves each rank of one target group once.
    pub(super) fn has_room_for(&self, request: &Request<P>) -> bool {
        let fits = |taken: &Match<P>| {
            taken.state == MatchState::Discarded
                || (taken.target.parallelism() == request.target.parallelism()
                    && taken.target.position() != request.target.position())
        };
        self.open && self.matches.iter().all(fits)
    }

    pub(super) fn holds_first_key_of(&self, request: &Request<P>) -> bool {
        self.table.holds_first_key_of(&request.info.table)
    }

    /// Closes the offer if every rank has a confirmed match, and returns whether this call did.
    pub(super) fn close_if_claimed(&mut self) -> bool {
        let confirmed = self.matches.iter().filter(|it| it.state == MatchState::Confirmed);
        confirmed.count() >= self.target_ranks && std::mem::take(&mut self.open)
    }
}
