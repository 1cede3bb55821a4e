//! Matches a source's offers with its targets' requests, whichever comes first.
//!
//! They meet by request id, which callers may reuse (S5). These rules keep attempts apart:
//! - Among several candidates, one that holds the request's first key goes before the oldest.
//! - An offer takes no request from the moment when it is stopped.
//! - A request that is given up before every rank has asked leaves its place to the retry.
//! - A request that is older than its offer may be the leftover of an attempt that has ended. It is
//!   served at once, but it uses the offer up only when its target confirms the match.

mod offer;
mod types;
mod waiting;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::expiring::Expiring;
use crate::formatter::BlockTable;
use crate::wire::Message;
use crate::{Cause, RequestId, limits};
use offer::{Match, MatchState, Offer};
pub(crate) use types::{LegEvent, MatchAction, OfferEvent, Request, RequestKey};
pub use types::{PinAnswer, PinQuery};
use waiting::{Waiting, WaitingRequests};

/// An offer as its session begins. `id` names it in later calls.
pub(crate) struct NewOffer<O> {
    pub(crate) id: u64,
    pub(crate) handle: O,
    pub(crate) request_id: RequestId,
    pub(crate) table: Arc<BlockTable>,
}

pub(crate) struct Matcher<P, O> {
    /// Every offer whose session is running.
    offers: HashMap<u64, Offer<P, O>>,
    /// Each list is in the order in which the offers were made.
    offers_by_id: HashMap<RequestId, SmallVec<[u64; 2]>>,
    /// The offer of each matched request, and the index of its match there.
    matched: HashMap<RequestKey, (u64, usize)>,
    waiting: WaitingRequests<P>,
    /// Each aborted id has the time until which it is refused.
    aborted: Expiring<Instant>,
    timeout: Duration,
    has_provider: bool,
    queries: u64,
    is_draining: bool,
    closed: bool,
    actions: VecDeque<MatchAction<P, O>>,
}

impl<P: Clone, O: Clone> Matcher<P, O> {
    /// Up to `limit` requests may wait, and an aborted id is remembered for `timeout`.
    pub(crate) fn new(limit: usize, timeout: Duration) -> Self {
        Self {
            offers: HashMap::default(),
            offers_by_id: HashMap::default(),
            matched: HashMap::default(),
            waiting: WaitingRequests::new(limit),
            aborted: Expiring::new(timeout, limits::REMEMBERED_IDS),
            timeout: timeout.min(limits::TIMEOUT),
            has_provider: false,
            queries: 0,
            is_draining: false,
            closed: false,
            actions: VecDeque::new(),
        }
    }

    pub(crate) fn next_action(&mut self) -> Option<MatchAction<P, O>> {
        self.actions.pop_front()
    }

    pub(crate) fn waiting_requests(&self) -> usize {
        self.waiting.len()
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.offers.len() + self.offers_by_id.len() + self.matched.len() + self.waiting.len() == 0
    }

    /// The running offers of a request.
    pub(crate) fn offers_of(&self, request_id: &str) -> &[u64] {
        self.offers_by_id.get(request_id).map_or(&[], SmallVec::as_slice)
    }

    pub(crate) fn handle_of(&self, id: u64) -> Option<&O> {
        self.offers.get(&id).map(|offer| &offer.handle)
    }

    /// Whether any id may still be refused.
    pub(crate) fn has_aborts(&self) -> bool {
        !self.aborted.is_empty()
    }

    /// The message that tells a peer of the request's abort, if it has been aborted.
    pub(crate) fn abort_of(&mut self, request_id: &str, now: Instant) -> Option<Message> {
        let remaining = self.aborted.get(request_id, now)?.checked_duration_since(now)?;
        Some(Message::Abort { request_id: request_id.into(), remaining })
    }

    /// Whether the request behind a query still waits for its answer.
    pub(crate) fn awaits(&self, query: u64) -> bool {
        self.waiting.queried(query).is_some()
    }

    pub(crate) fn install_provider(&mut self) {
        self.has_provider = true;
    }

    /// The store has the first `keys` of the request behind a query.
    pub(crate) fn note_stored(&mut self, query: u64, keys: usize) {
        self.waiting.queried_mut(query).into_iter().for_each(|it| it.stored_keys = keys);
    }

    /// An offer that answers a pin `query` serves that request alone, unless the store has more.
    pub(crate) fn add_offer(&mut self, new: NewOffer<O>, query: Option<u64>, now: Instant) {
        let is_shorter = |it: &mut Waiting<P>| {
            it.stored_keys > 0 && new.table.prefix_of(&it.request.info.table) < it.stored_keys
        };
        if let Some(query) =
            query.filter(|&it| self.waiting.queried_mut(it).is_some_and(is_shorter))
        {
            self.answer_pin(query, PinAnswer::Defer);
        }
        if let Some(request) = query.and_then(|query| self.take_queried(query)) {
            return self.add_dedicated_offer(new, request);
        }
        let (id, is_aborted) = (new.id, self.abort_of(&new.request_id, now).is_some());
        self.insert_offer(new);
        match (is_aborted, query) {
            (true, _) => self.stop_offer(id, Cause::Aborted),
            (false, Some(_)) => self.stop_offer(id, Cause::Cancelled),
            (false, None) => self.take_waiting(id),
        }
    }

    /// Adds an offer that the pin provider or the store has made for one request.
    pub(crate) fn add_dedicated_offer(&mut self, new: NewOffer<O>, request: Request<P>) {
        let (id, session) = (new.id, request.info.session);
        self.insert_offer(new);
        self.actions
            .push_back(MatchAction::Send(request.peer.clone(), Message::NoOffer { session }));
        self.serve(id, Request { target_ranks: 1, ..request }, false);
    }

    /// A streamed offer has more keys.
    pub(crate) fn update_offer(&mut self, id: u64, table: &Arc<BlockTable>) {
        self.offers.entry(id).and_modify(|offer| offer.table = Arc::clone(table));
    }

    /// Keeps an offer from further requests, and tells its session to stop.
    pub(crate) fn stop_offer(&mut self, id: u64, cause: Cause) {
        self.close_offer(id);
        self.tell(id, OfferEvent::Stop(cause));
    }

    /// Keeps an offer from further requests, for a session that is stopping by itself.
    pub(crate) fn close_offer(&mut self, id: u64) {
        self.offers.entry(id).and_modify(|offer| offer.open = false);
    }

    /// Forgets an offer whose session has ended.
    pub(crate) fn remove_offer(&mut self, id: u64) {
        let Some(offer) = self.offers.remove(&id) else { return };
        offer.matches.iter().for_each(|taken| _ = self.matched.remove(&taken.key));
        if let Entry::Occupied(mut same_id) = self.offers_by_id.entry(offer.request_id.clone()) {
            same_id.get_mut().retain(|other| *other != id);
            if same_id.get().is_empty() {
                same_id.remove();
            }
        }
        if self.is_draining {
            let waiting = self.waiting.with_id(&offer.request_id).map(|it| &it.request);
            let keys = waiting.filter(|it| self.waits_in_vain(it)).map(Request::key).collect();
            self.refuse_each(keys, &Cause::Shutdown);
        }
    }

    /// The request's leg has sent its last `write_done`.
    pub(crate) fn leg_ended(&mut self, key: RequestKey) {
        self.match_of(key).into_iter().for_each(|(_, taken)| taken.ended = true);
    }

    pub(crate) fn add_request(&mut self, request: Request<P>) {
        if self.matched.contains_key(&request.key()) || self.waiting.contains(request.key()) {
            return;
        }
        if self.closed {
            return self.refuse(request, Cause::Shutdown);
        }
        if let Some(abort) = self.abort_of(&request.info.request_id, request.arrived) {
            self.actions.push_back(MatchAction::Send(request.peer.clone(), abort));
            return self.refuse(request, Cause::Aborted);
        }
        self.place(request, false);
    }

    pub(crate) fn answer_pin(&mut self, query: u64, answer: PinAnswer) {
        let is_stored = self.waiting.queried_mut(query).is_some_and(|it| it.stored_keys > 0);
        match (self.take_queried(query), if is_stored { PinAnswer::Defer } else { answer }) {
            (Some(request), PinAnswer::Defer) => self.place(request, true),
            (Some(request), PinAnswer::Refuse(why)) => self.refuse(request, Cause::PinFailed(why)),
            (None, _) => {}
        }
    }

    /// The target had not given the request up when it heard of the match.
    pub(crate) fn confirm(&mut self, key: RequestKey) {
        if let Some((id, taken)) = self.match_of(key)
            && taken.state == MatchState::Unconfirmed
        {
            taken.state = MatchState::Confirmed;
            self.close_if_claimed(id);
        }
    }

    /// Passes what a target has said on to the request's leg, if that is still running.
    pub(crate) fn tell_leg(&mut self, key: RequestKey, event: LegEvent) {
        if let Some((id, &mut Match { leg: Some(leg), .. })) = self.match_of(key) {
            self.tell(id, OfferEvent::Leg(leg, event));
        }
    }

    /// The target has given the request up, and needs a last `write_done`. Returns true if no leg
    /// or refusal will send that, so the caller must vouch for the session's writes (S3).
    #[must_use]
    pub(crate) fn probe(&mut self, key: RequestKey, cause: Cause) -> bool {
        if let Some(request) = self.waiting.remove(key) {
            self.refuse(request, cause);
            return false;
        }
        self.withdraw(key, cause, true);
        self.match_of(key).is_none_or(|(_, taken)| taken.ended || taken.leg.is_none())
    }

    pub(crate) fn link_lost(&mut self, link: u64, cause: &Cause) {
        self.refuse_waiting(|request| request.link == link, cause);
        let mut keys: Vec<_> =
            self.matched.keys().copied().filter(|key| key.link == link).collect();
        keys.sort_unstable();
        keys.into_iter().for_each(|key| self.withdraw(key, cause.clone(), false));
    }

    /// Ends a request for good, tells its targets, and refuses its id for the time that is
    /// `remaining`, or the timeout if that is shorter. Returns the message for its sources, unless
    /// the abort was known already.
    pub(crate) fn abort(
        &mut self,
        request_id: &str,
        remaining: Duration,
        now: Instant,
    ) -> Option<Message> {
        let (known, until) =
            (self.aborted.get(request_id, now).copied(), now + remaining.min(self.timeout));
        self.aborted.insert(request_id.into(), known.map_or(until, |known| known.max(until)), now);
        let abort =
            self.abort_of(request_id, now).filter(|_| known.is_none_or(|known| known < now))?;
        let (waiting, offers) =
            (self.waiting.with_id(request_id), self.offers_of(request_id).to_vec());
        let (keys, mut targets): (Vec<_>, Vec<_>) =
            waiting.map(|it| (it.request.key(), it.request.peer.clone())).unzip();
        targets.extend(
            offers.iter().flat_map(|id| &self.offers[id].matches).filter_map(|it| it.peer.clone()),
        );
        self.actions
            .extend(targets.into_iter().map(|target| MatchAction::Send(target, abort.clone())));
        self.refuse_each(keys, &Cause::Aborted);
        offers.into_iter().for_each(|id| self.stop_offer(id, Cause::Aborted));
        Some(abort)
    }

    /// Refuses the waiting requests whose timeouts have run out.
    pub(crate) fn expire(&mut self, now: Instant) {
        self.refuse_waiting(|it| now - it.arrived > it.info.timeout, &Cause::Deadline);
    }

    /// No more offers will come. So from now on a request is refused, unless one with its id is there.
    pub(crate) fn drain(&mut self) {
        self.is_draining = true;
        self.refuse_each(self.waiting.select(|it| self.waits_in_vain(it)), &Cause::Shutdown);
    }

    /// Refuses every request that waits, and all that come later.
    pub(crate) fn close(&mut self) {
        self.closed = true;
        self.refuse_waiting(|_| true, &Cause::Shutdown);
    }

    fn insert_offer(&mut self, NewOffer { id, handle, request_id, table }: NewOffer<O>) {
        self.offers_by_id.entry(request_id.clone()).or_default().push(id);
        let matches = SmallVec::new();
        self.offers
            .insert(id, Offer { handle, request_id, table, open: true, target_ranks: 1, matches });
    }

    /// A silent request may wait, since its refusal would end a delivery that a replica serves.
    fn waits_in_vain(&self, request: &Request<P>) -> bool {
        let has_offer = !self.offers_of(&request.info.request_id).is_empty();
        self.is_draining && !request.silent && (request.info.stored || !has_offer)
    }

    /// Finds a request its offer, or else its store, its provider or a place to wait.
    fn place(&mut self, request: Request<P>, deferred: bool) {
        let offers = self.offers_of(&request.info.request_id).iter().copied();
        let candidates = offers.filter(|id| self.offers[id].has_room_for(&request));
        let is_unlike = |id: u64| !self.offers[&id].holds_first_key_of(&request);
        if let Some(id) = candidates.min_by(|&a, &b| is_unlike(a).cmp(&is_unlike(b))) {
            return self.serve(id, request, deferred);
        }
        if self.waits_in_vain(&request) {
            return self.refuse(request, Cause::Shutdown);
        }
        let asks_provider = self.has_provider && !deferred && !request.silent && !self.is_draining;
        if request.info.stored && request.silent {
            return self.refuse(request, Cause::NotFound);
        }
        if request.info.stored && !asks_provider {
            return self.actions.push_back(MatchAction::ServeFromStore(request));
        }
        if let Some(cause) = self.waiting.refusal(&request) {
            return self.refuse(request, cause);
        }
        if asks_provider {
            self.queries += 1;
            let (request_id, table) =
                (request.info.request_id.to_string(), Arc::clone(&request.info.table));
            let query = PinQuery { id: self.queries, request_id, table };
            self.actions.push_back(MatchAction::AskProvider(query, request.info.stored));
        }
        self.waiting.insert(request, asks_provider.then_some(self.queries));
    }

    /// Gives an offer the waiting requests that it has room for.
    fn take_waiting(&mut self, id: u64) {
        while let Some(request) = self.best_waiting(id).and_then(|key| self.waiting.remove(key)) {
            self.serve(id, request, true);
        }
    }

    fn best_waiting(&self, id: u64) -> Option<RequestKey> {
        let offer = self.offers.get(&id)?;
        let fits = |Waiting { request, query, .. }: &&Waiting<P>| {
            // A silent request can outlast a delivery that a provider has served.
            let may_be_stale = request.silent && self.has_provider;
            query.is_none()
                && offer.has_room_for(request)
                && (!may_be_stale || offer.holds_first_key_of(request))
        };
        // The request of a retry goes before a silent one that its first attempt has left.
        let rank = |it: &&Waiting<P>| (!offer.holds_first_key_of(&it.request), it.request.silent);
        Some(self.waiting.with_id(&offer.request_id).filter(fits).min_by_key(rank)?.request.key())
    }

    fn serve(&mut self, id: u64, request: Request<P>, has_waited: bool) {
        let Some(offer) = self.offers.get_mut(&id) else { return };
        let (key, peer, mut state) = (request.key(), request.peer.clone(), MatchState::Confirmed);
        if has_waited && request.confirms {
            state = MatchState::Unconfirmed;
            let message = Message::Matched { session: key.session };
            self.actions.push_back(MatchAction::Send(peer.clone(), message));
        }
        let legs = offer.matches.iter().filter(|taken| taken.leg.is_some()).count();
        let (leg, target) = ((!request.silent).then_some(legs), Rc::clone(&request.target));
        self.matched.insert(key, (id, offer.matches.len()));
        let (peer, confirms) = (leg.map(|_| peer), request.confirms);
        offer.matches.push(Match { key, peer, target, state, confirms, leg, ended: false });
        offer.target_ranks = request.target_ranks;
        self.actions.push_back(MatchAction::Serve(offer.handle.clone(), request));
        self.close_if_claimed(id);
    }

    /// Stops a matched request, which was `probed` or else has lost its link.
    fn withdraw(&mut self, key: RequestKey, cause: Cause, probed: bool) {
        let Some(&(id, index)) = self.matched.get(&key) else { return };
        if self.offers.get_mut(&id).is_some_and(|offer| offer.discard(index, probed)) {
            self.tell_leg(key, LegEvent::Discard(cause));
            self.take_waiting(id);
        } else {
            self.tell_leg(key, LegEvent::Stop(cause));
            self.confirm(key);
        }
    }

    fn close_if_claimed(&mut self, id: u64) {
        if self.offers.get_mut(&id).is_some_and(Offer::close_if_claimed) {
            self.tell(id, OfferEvent::AllClaimed);
        }
    }

    fn tell(&mut self, id: u64, event: OfferEvent) {
        let handle = self.handle_of(id).cloned();
        self.actions.extend(handle.map(|handle| MatchAction::Tell(handle, event)));
    }

    fn match_of(&mut self, key: RequestKey) -> Option<(u64, &mut Match<P>)> {
        let &(id, index) = self.matched.get(&key)?;
        Some((id, self.offers.get_mut(&id)?.matches.get_mut(index)?))
    }

    fn take_queried(&mut self, query: u64) -> Option<Request<P>> {
        self.waiting.remove(self.waiting.queried(query)?)
    }

    fn refuse_waiting(&mut self, wanted: impl Fn(&Request<P>) -> bool, cause: &Cause) {
        self.refuse_each(self.waiting.select(wanted), cause);
    }

    fn refuse_each(&mut self, keys: Vec<RequestKey>, cause: &Cause) {
        for key in keys {
            self.waiting.remove(key).into_iter().for_each(|it| self.refuse(it, cause.clone()));
        }
    }

    fn refuse(&mut self, request: Request<P>, cause: Cause) {
        self.actions.push_back(MatchAction::Refuse(request, cause));
    }
}
