//! One offer, and the requests that it has been matched with.

use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use super::types::{Request, RequestKey};
use crate::formatter::BlockTable;
use crate::{RequestId, Shard};

/// An offer keeps a record of each leftover, so it outlasts only this many for each rank (S8).
const DISCARDS_A_RANK: usize = 8;

pub(super) struct Offer<P, O> {
    pub(super) handle: O,
    pub(super) request_id: RequestId,
    pub(super) table: Arc<BlockTable>,
    /// It is false once the offer has been stopped, or every rank's match is confirmed.
    pub(super) open: bool,
    /// How many ranks must ask, as the latest request says.
    pub(super) target_ranks: usize,
    pub(super) matches: SmallVec<[Match<P>; 1]>,
}

pub(super) struct Match<P> {
    pub(super) key: RequestKey,
    /// It is kept only for a leg that counts, since it keeps the target's pool mapped.
    pub(super) peer: Option<P>,
    pub(super) target: Rc<Shard>,
    pub(super) state: MatchState,
    /// Whether the target's wire version can confirm a match.
    pub(super) confirms: bool,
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

    /// Frees the place of a match whose attempt has ended. Returns false if that match counts.
    pub(super) fn discard(&mut self, index: usize, probed: bool) -> bool {
        let has_room = self.matches.len() < (1 + DISCARDS_A_RANK) * self.target_ranks;
        let taken = &mut self.matches[index];
        // A target that has all that it asked for may close its connection.
        let has_failed = probed || (taken.leg.is_some() && !taken.ended);
        let is_leftover = match taken.state {
            MatchState::Unconfirmed => true,
            MatchState::Confirmed => self.open && taken.confirms && has_failed,
            MatchState::Discarded => false,
        };
        if is_leftover && has_room {
            (taken.state, taken.peer) = (MatchState::Discarded, None);
        }
        is_leftover && has_room
    }

    /// Closes the offer if every rank has a confirmed match, and returns whether this call did.
    pub(super) fn close_if_claimed(&mut self) -> bool {
        let confirmed = self.matches.iter().filter(|it| it.state == MatchState::Confirmed);
        confirmed.count() >= self.target_ranks && std::mem::take(&mut self.open)
    }
}
