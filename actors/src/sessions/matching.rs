//! Where offers and requests find each other, whichever comes first.
//!
//! They meet by request id. Callers may reuse an id (S5), so among several candidates one that
//! holds the request's first key goes before the oldest.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::deposit::in_host_slots;
use super::source::{SourceInput, SourceSession};
use super::store_source::{StagingTurn, StoreSource};
use super::table::Mailbox;
use crate::engine::PinAnswer;
use crate::engine::PinQuery;
use crate::engine::RequestOptions;
use crate::engine::command::{Offer, Provider};
use crate::engine::event_loop::Core;
use crate::formatter::{BlockTable, Extent, Share};
use crate::lanes::remote_pool::RemotePool;
use crate::ledger::Point;
use crate::peers::connection::{Connection, Serving};
use crate::store::Store;
use crate::trace::{Counterpart, Event};
use crate::wire::{Message, RequestInfo, SessionId, WriteDone};
use crate::{Cause, Parallelism, Role, limits};

/// Targets withdraw their own requests on time, so this is only a backstop.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A checked request from one target rank.
pub(crate) struct Claim {
    pub(crate) connection: Rc<Connection>,
    pub(crate) request: RequestInfo,
    pub(crate) pool: Rc<RemotePool>,
    pub(crate) share: Rc<Share>,
    /// How many ranks of the target's group will ask this rank.
    pub(crate) claimants: usize,
    pub(crate) arrived: Instant,
}

/// Claims on their way to a session. actix's messages must be `Send`, and a claim is not.
pub(crate) type Admitted = Rc<RefCell<Vec<Claim>>>;

/// An offer that some rank has yet to claim.
struct Open {
    id: u64,
    session: Mailbox<SourceSession>,
    admitted: Admitted,
    table: Arc<BlockTable>,
    /// The group that has begun to claim it, and its positions that have.
    claimed: Option<(Parallelism, Vec<usize>)>,
    legs: usize,
}

struct Waiting {
    claim: Claim,
    /// Set while the store or the pin provider is being asked about the request.
    query: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Matching {
    offers: RefCell<HashMap<String, Vec<Open>>>,
    waiting: RefCell<HashMap<String, Vec<Waiting>>>,
    /// Waiting requests that have a share, and those that are silent. Each kind has its own limits,
    /// since a silent one waits in vain for its whole timeout when a provider serves the others.
    counts: [Cell<usize>; 2],
    waiting_bytes: [Cell<usize>; 2],
    queries: RefCell<HashMap<u64, String>>,
    provider: RefCell<Option<Provider>>,
    sweeping: Cell<bool>,
    staging_turn: StagingTurn,
}

impl Matching {
    pub(crate) fn install_provider(&self, provider: Provider) {
        self.provider.replace(Some(provider));
    }

    pub(crate) fn offer(&self, core: &Rc<Core>, offer: Offer) {
        let (id, query, table) = (offer.responder.id, offer.query, Arc::clone(&offer.table));
        let request_id = offer.responder.request_id.clone();
        let (session, admitted) = SourceSession::launch(core, offer, None);
        let mut open = Open { id, session, admitted, table, claimed: None, legs: 0 };
        if let Some(query) = query {
            return match self.take_queried(core, query) {
                Some(claim) => drop(open.admit(Claim { claimants: 1, ..claim })),
                None => open.session.do_send(SourceInput::Abort(Cause::Cancelled)),
            };
        }
        // A stage without layers has no counterparts.
        if core.settings().shard.layers().is_empty() {
            return open.session.do_send(SourceInput::RequestInfo(true));
        }
        for by_key in [true, false] {
            let fits = |open: &Open, Waiting { claim, query }: &Waiting| {
                // Where providers serve, a silent request outlasts its delivery (S5).
                let maybe_stale = claim.share.is_silent() && self.provider.borrow().is_some();
                let keyed = (!by_key && !maybe_stale) || open.matches(claim);
                query.is_none() && open.has_room_for(claim) && keyed
            };
            while let Some(claim) =
                self.take_waiting(core, &request_id, |waiting| fits(&open, waiting))
            {
                if open.admit(claim) {
                    return;
                }
            }
        }
        self.offers.borrow_mut().entry(request_id).or_default().push(open);
    }

    /// A streamed offer has more keys.
    pub(crate) fn update_offer(&self, request_id: &str, id: u64, table: &Arc<BlockTable>) {
        let mut offers = self.offers.borrow_mut();
        let same = offers.get_mut(request_id).into_iter().flatten().filter(|open| open.id == id);
        same.for_each(|open| open.table = Arc::clone(table));
    }

    pub(crate) fn close_offer(&self, request_id: &str, id: u64) {
        take_from(&mut self.offers.borrow_mut(), request_id, |open| open.id == id);
    }

    pub(crate) fn claim(&self, core: &Rc<Core>, claim: Claim) {
        self.match_request(core, claim, true);
    }

    pub(crate) fn answer_pin(&self, core: &Rc<Core>, query: u64, answer: PinAnswer) {
        match (self.take_queried(core, query), answer) {
            (Some(claim), PinAnswer::Defer) => self.match_request(core, claim, false),
            (Some(claim), PinAnswer::Refuse(reason)) => claim.fail(core, Cause::PinFailed(reason)),
            (None, _) => {}
        }
    }

    pub(crate) fn withdraw(
        &self,
        core: &Core,
        request_id: &str,
        session: SessionId,
        cause: &Cause,
    ) {
        let named = |waiting: &Waiting| waiting.claim.request.session == session;
        if let Some(claim) = self.take_waiting(core, request_id, named) {
            claim.fail(core, cause.clone());
        }
    }

    /// Fails every waiting request for which `cause` gives one.
    pub(crate) fn fail_waiting(&self, core: &Core, cause: impl Fn(&Claim) -> Option<Cause>) {
        let waiting = self.waiting.borrow();
        let failed = waiting.values().flatten().filter_map(|Waiting { claim, .. }| {
            cause(claim)
                .map(|cause| (claim.request.request_id.clone(), claim.request.session, cause))
        });
        let failed: Vec<_> = failed.collect();
        drop(waiting);
        for (request_id, session, cause) in failed {
            self.withdraw(core, &request_id, session, &cause);
        }
    }

    fn match_request(&self, core: &Rc<Core>, claim: Claim, ask_provider: bool) {
        let mut offers = self.offers.borrow_mut();
        let request_id = claim.request.request_id.clone();
        let candidates = offers.get_mut(&request_id).into_iter().flatten();
        let best = candidates
            .filter(|open| open.has_room_for(&claim))
            .min_by_key(|open| !open.matches(&claim));
        if let Some(open) = best {
            let id = open.id;
            if open.admit(claim) {
                take_from(&mut offers, &request_id, |open| open.id == id);
            }
            return;
        }
        let no_provider = !ask_provider || self.provider.borrow().is_none();
        if claim.request.stored && (no_provider || claim.share.is_silent()) {
            return serve_from_store(core, claim);
        }
        let (silent, limit) = (claim.share.is_silent(), core.settings().max_sessions);
        let count = &self.counts[usize::from(silent)];
        if count.get() >= limit {
            let reason = format!("{limit} requests already wait for offers; raise `max_sessions`");
            return claim.fail(core, Cause::Refused(reason));
        }
        let waiting_bytes = &self.waiting_bytes[usize::from(silent)];
        let bytes = waiting_bytes.get() + claim.request.table.footprint();
        if bytes > limits::WAITING_BYTES {
            let reason = "256 MiB of requests already wait for offers; offer first, or ask later";
            return claim.fail(core, Cause::Refused(reason.into()));
        }
        waiting_bytes.set(bytes);
        count.update(|count| count + 1);
        core.shared.ledger.stats().waiting_requests += 1;
        let query = (!no_provider && !silent).then(|| self.ask(core, &claim));
        claim.set_serving(Serving::Waiting(request_id.clone()));
        self.waiting.borrow_mut().entry(request_id).or_default().push(Waiting { claim, query });
        if !self.sweeping.replace(true) {
            tokio::task::spawn_local(Self::sweep(Rc::clone(core)));
        }
    }

    /// Asks the pin provider about a request, unless it is for the store and the store has its first
    /// key. Returns the query's id.
    fn ask(&self, core: &Rc<Core>, claim: &Claim) -> u64 {
        let RequestInfo { request_id, table, stored, .. } = &claim.request;
        let id = core.shared.next_id();
        self.queries.borrow_mut().insert(id, request_id.clone());
        let query = PinQuery { id, request_id: request_id.clone(), table: Arc::clone(table) };
        let Some(store) = store_for(core, claim).filter(|_| *stored) else {
            self.ask_provider(query);
            return id;
        };
        let (core, table) = (Rc::clone(core), Arc::clone(table));
        let homes = store.call(move |store| store.query(table.keys.iter().take(1)));
        tokio::task::spawn_local(async move {
            match homes.await.as_deref() {
                // Without the provider, the request goes to a late offer or else to the store.
                Some([Some(_)]) => core.matching.answer_pin(&core, id, PinAnswer::Defer),
                _ => core.matching.ask_provider(query),
            }
        });
        id
    }

    /// Does nothing if the request has been withdrawn.
    fn ask_provider(&self, query: PinQuery) {
        let waits = self.queries.borrow().contains_key(&query.id);
        if let Some(provider) = self.provider.borrow().as_ref().filter(|_| waits) {
            provider(query);
        }
    }

    async fn sweep(core: Rc<Core>) {
        while !core.matching.waiting.borrow().is_empty() {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let late = |claim: &Claim| claim.arrived.elapsed() > claim.request.timeout;
            core.matching.fail_waiting(&core, |claim| late(claim).then_some(Cause::Deadline));
        }
        core.matching.sweeping.set(false);
    }

    fn take_queried(&self, core: &Core, query: u64) -> Option<Claim> {
        let request_id = self.queries.borrow().get(&query)?.clone();
        self.take_waiting(core, &request_id, |waiting| waiting.query == Some(query))
    }

    fn take_waiting(
        &self,
        core: &Core,
        request_id: &str,
        wanted: impl Fn(&Waiting) -> bool,
    ) -> Option<Claim> {
        let Waiting { claim, query } =
            take_from(&mut self.waiting.borrow_mut(), request_id, wanted)?;
        let kind = usize::from(claim.share.is_silent());
        self.counts[kind].update(|count| count - 1);
        self.waiting_bytes[kind].update(|bytes| bytes - claim.request.table.footprint());
        core.shared.ledger.stats().waiting_requests -= 1;
        query.inspect(|query| drop(self.queries.borrow_mut().remove(query)));
        Some(claim)
    }
}

impl Open {
    fn has_room_for(&self, claim: &Claim) -> bool {
        let target = &claim.connection.peer.shard;
        self.claimed.as_ref().is_none_or(|(group, positions)| {
            group == target.parallelism() && !positions.contains(&target.position())
        })
    }

    fn matches(&self, claim: &Claim) -> bool {
        self.table.holds_first_key_of(&claim.request.table)
    }

    /// Returns whether that was the last claim that the offer will get.
    fn admit(&mut self, claim: Claim) -> bool {
        let target = &claim.connection.peer.shard;
        let (_, positions) =
            self.claimed.get_or_insert_with(|| (target.parallelism().clone(), Vec::new()));
        positions.push(target.position());
        let last = positions.len() >= claim.claimants;
        if claim.share.is_silent() {
            claim.forget();
            claim
                .request
                .trace
                .inspect(|&context| self.session.do_send(SourceInput::IdleReplica(context)));
        } else {
            claim.set_serving(Serving::Leg {
                source: self.session.clone(),
                leg: self.legs,
                ended: false,
            });
            self.legs += 1;
            self.admitted.borrow_mut().push(claim);
        }
        self.session.do_send(SourceInput::RequestInfo(last));
        last
    }
}

impl Claim {
    pub(crate) fn extent(&self) -> Extent {
        self.request.table.extent(self.pool.layout.block_tokens)
    }

    pub(crate) fn counterpart(&self) -> Counterpart {
        let SessionId { incarnation, counter } = self.request.session;
        Counterpart { incarnation, session: [incarnation, counter], context: self.request.trace }
    }

    fn set_serving(&self, serving: Serving) {
        self.connection.claims.borrow_mut().insert(self.request.session, serving);
    }

    /// From now on a probe cannot count on the leg to answer it.
    pub(crate) fn mark_ended(&self) {
        let mut claims = self.connection.claims.borrow_mut();
        if let Some(Serving::Leg { ended, .. }) = claims.get_mut(&self.request.session) {
            *ended = true;
        }
    }

    pub(crate) fn forget(&self) {
        self.connection.claims.borrow_mut().remove(&self.request.session);
    }

    /// Tells the target that nothing more will be written. Unless `quiesced`, it asks again.
    pub(crate) fn refuse(&self, cause: Cause, quiesced: bool) {
        self.forget();
        let mut done = WriteDone::nothing(self.request.session, cause);
        done.last.iter_mut().for_each(|last| last.quiesced = quiesced);
        self.connection.send(&Message::WriteDone(done));
    }

    /// Ends a request that never met an offer. It is still a session, with a record of its own.
    fn fail(self, core: &Core, cause: Cause) {
        if self.share.is_silent() {
            return self.forget();
        }
        let options = RequestOptions {
            request_id: self.request.request_id.clone(),
            ..RequestOptions::default()
        };
        let (_, mut responder) = core.shared.open_session(Role::Source, options, self.arrived);
        responder.requested_blocks = self.extent().blocks();
        responder.trace(|trace_record| trace_record.counterparts.push(self.counterpart()));
        responder.record.stamp(Point::RequestInfo);
        responder.note(|| Event::Stopped(cause.clone()));
        responder.note(|| Event::WriteFinished { peer: 0 });
        self.refuse(cause.clone(), true);
        let nothing = self.connection.transmission(self.request.lane);
        responder.answer(0, Some(cause), |outcome| outcome.transmissions.push(nothing));
    }
}

fn store_for<'a>(core: &'a Core, claim: &Claim) -> Option<&'a Arc<Store>> {
    core.shared.store.get().filter(|store| store.block_tokens == claim.request.table.key_tokens)
}

/// Like a pin provider's grant, the session serves this one request.
fn serve_from_store(core: &Rc<Core>, claim: Claim) {
    let store = store_for(core, &claim).filter(|_| !claim.share.is_silent());
    let no_pins = store.and_then(|store| store.host_pool()?.lease_nothing().ok());
    let Some((store, no_pins)) = store.zip(no_pins.map(Arc::new)) else {
        return claim.fail(core, Cause::NotFound);
    };
    let limit = core.settings().max_sessions;
    if core.shared.ledger.stats().sessions >= limit {
        let reason = format!("the source already has {limit} sessions; raise `max_sessions`");
        return claim.fail(core, Cause::Refused(reason));
    }
    let RequestInfo { request_id, table, timeout, priority, .. } = &claim.request;
    let options = RequestOptions {
        request_id: request_id.clone(),
        timeout: Some(*timeout),
        ..RequestOptions::default()
    };
    let (_, mut responder) = core.shared.open_session(Role::Source, options, claim.arrived);
    responder.note(|| Event::PinTaken);
    let (id, store_source) =
        (responder.id, StoreSource::new(store, table, claim.pool.layout.block_tokens));
    let start_feeding = store_source.feeder(
        Arc::clone(&no_pins),
        Rc::clone(&core.matching.staging_turn),
        *priority,
    );
    let table = Arc::new(in_host_slots(table, no_pins.pool(), &[]));
    let offer =
        Offer { query: None, table: Arc::clone(&table), pins: no_pins, payload: None, responder };
    let (session, admitted) = SourceSession::launch(core, offer, Some(store_source));
    start_feeding(session.clone());
    Open { id, session, admitted, table, claimed: None, legs: 0 }
        .admit(Claim { claimants: 1, ..claim });
}

fn take_from<T>(
    lists: &mut HashMap<String, Vec<T>>,
    key: &str,
    wanted: impl Fn(&T) -> bool,
) -> Option<T> {
    let list = lists.get_mut(key)?;
    let taken = list.remove(list.iter().position(wanted)?);
    if list.is_empty() {
        lists.remove(key);
    }
    Some(taken)
}
