//! Feeds the [`Matcher`](crate::protocol::Matcher), and carries out what comes back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvferry_transports::tasks;
use tokio::task::spawn_blocking;

use super::accounting::Accounting;
use super::host_slots::in_host_slots;
use super::offer::{Offer, OfferUpdate};
use super::responder::{RequestOptions, Responder};
use super::source::{SourceContext, SourceMatcher, SourceSession, counterpart, refuse};
use super::store_source::{StagingTurn, StoreSource};
use crate::ledger::Point;
use crate::peers::{Connection, FromTarget, Inbox, PeerRequest, WriteProof};
use crate::protocol::{MatchAction, OfferEvent, PinAnswer, PinQuery, RequestKey};
use crate::store::Store;
use crate::trace::Event;
use crate::wire::Message;
use crate::{Cause, Role};

pub(crate) type Provider = Box<dyn Fn(PinQuery) + Send>;

pub(crate) struct Matching {
    sources: Rc<SourceContext>,
    accounting: Arc<Accounting>,
    proof: WriteProof,
    store: Arc<OnceLock<Arc<Store>>>,
    provider: RefCell<Option<Provider>>,
    staging_turn: StagingTurn,
    /// The count of waiting requests that the ledger was last given.
    reported: Cell<usize>,
}

impl Matching {
    pub(crate) fn new(
        sources: SourceContext,
        accounting: Arc<Accounting>,
        proof: WriteProof,
        store: Arc<OnceLock<Arc<Store>>>,
    ) -> Self {
        let (provider, staging_turn, reported) = Default::default();
        Self {
            sources: Rc::new(sources),
            accounting,
            proof,
            store,
            provider,
            staging_turn,
            reported,
        }
    }

    pub(crate) fn install_provider(self: &Rc<Self>, provider: Provider) {
        self.provider.replace(Some(provider));
        self.feed(SourceMatcher::install_provider);
    }

    /// An offer that answers a pin `query` serves that request alone.
    pub(crate) fn offer(self: &Rc<Self>, offer: Offer, query: Option<u64>) {
        let made = offer.responder.record.started();
        let new = SourceSession::launch(&self.sources, offer, None);
        // A stage without layers has no counterparts.
        if self.accounting.settings.shard.layers().is_empty() {
            new.handle.tell(OfferEvent::AllClaimed);
        }
        self.feed(|matcher| matcher.add_offer(new, query, made));
    }

    pub(crate) fn update(&self, id: u64, update: OfferUpdate) {
        if let Some(handle) = self.sources.matcher.borrow().handle_of(id) {
            handle.tell(update);
        }
    }

    /// Does nothing unless `id` is that of a running offer.
    pub(crate) fn stop(self: &Rc<Self>, id: u64, cause: Cause) {
        self.feed(|matcher| matcher.stop_offer(id, cause));
    }

    pub(crate) fn renew(&self, request_id: &str) {
        let matcher = self.sources.matcher.borrow();
        matcher.offers_of(request_id).iter().for_each(|&id| self.sources.sessions.renew(id));
    }

    /// Returns the message for the request's sources, unless the abort was known already.
    pub(crate) fn abort(self: &Rc<Self>, request_id: &str, remaining: Duration) -> Option<Message> {
        self.feed(|matcher| matcher.abort(request_id, remaining, Instant::now()))
    }

    pub(crate) fn abort_of(&self, request_id: &str) -> Option<Message> {
        let mut matcher = self.sources.matcher.borrow_mut();
        matcher.has_aborts().then(|| matcher.abort_of(request_id, Instant::now()))?
    }

    pub(crate) fn answer_pin(self: &Rc<Self>, query: u64, answer: PinAnswer) {
        self.feed(|matcher| matcher.answer_pin(query, answer));
    }

    /// Targets withdraw their own requests on time, so this is only a backstop.
    pub(crate) fn expire(self: &Rc<Self>) {
        self.feed(|matcher| matcher.expire(Instant::now()));
    }

    pub(crate) fn drain(self: &Rc<Self>) {
        self.feed(SourceMatcher::drain);
    }

    pub(crate) fn close(self: &Rc<Self>) {
        self.feed(SourceMatcher::close);
    }

    pub(crate) fn receive(self: &Rc<Self>, connection: &Rc<Connection>, event: FromTarget) {
        let key = |session| RequestKey { link: connection.id, session };
        match event {
            FromTarget::Request(request) => self.feed(|matcher| matcher.add_request(request)),
            FromTarget::Confirm(session) => self.feed(|matcher| matcher.confirm(key(session))),
            FromTarget::Leg(session, event) => self.feed(|it| it.tell_leg(key(session), event)),
            FromTarget::Probe(session, cause) => {
                if self.feed(|matcher| matcher.probe(key(session), cause.clone())) {
                    tasks::spawn(self.proof.clone().vouch(Rc::clone(connection), session, cause));
                }
            }
            FromTarget::Renew(request_id) => match self.abort_of(&request_id) {
                Some(abort) => connection.send(&abort),
                None => self.renew(&request_id),
            },
            FromTarget::Lost(cause) => {
                self.feed(|matcher| matcher.link_lost(connection.id, &cause))
            }
        }
    }

    fn feed<T>(self: &Rc<Self>, input: impl FnOnce(&mut SourceMatcher) -> T) -> T {
        let matcher = &self.sources.matcher;
        let result = input(&mut matcher.borrow_mut());
        let waiting = matcher.borrow().waiting_requests();
        if self.reported.replace(waiting) != waiting {
            self.accounting.ledger.stats().waiting_requests = waiting;
        }
        std::iter::from_fn(|| matcher.borrow_mut().next_action()).for_each(|action| match action {
            MatchAction::Serve(offer, request) => offer.serve(request),
            MatchAction::Tell(offer, event) => offer.tell(event),
            MatchAction::Send(target, message) => target.connection.send(&message),
            MatchAction::Refuse(request, cause) => self.fail(&request, cause),
            MatchAction::AskProvider(query, false) => self.ask_provider(query),
            MatchAction::AskProvider(query, true) => self.ask_store_then_provider(query),
            MatchAction::ServeFromStore(request) => self.serve_from_store(request),
        });
        result
    }

    fn ask_provider(&self, query: PinQuery) {
        let is_wanted = self.sources.matcher.borrow().awaits(query.id);
        if let Some(provider) = self.provider.borrow().as_ref().filter(|_| is_wanted) {
            provider(query);
        }
    }

    fn ask_store_then_provider(self: &Rc<Self>, query: PinQuery) {
        let Some(store) = self.store_for(query.table.key_tokens) else {
            return self.ask_provider(query);
        };
        let (matching, table) = (Rc::clone(self), Arc::clone(&query.table));
        let store = Arc::clone(store);
        // Hashing many keys would hold up the store's control thread.
        let found = spawn_blocking(move || {
            let found = store.lookup(&table);
            let has_state = !store.is_state_wanted(&table)
                || found.checkpoints.last() == Some(&table.tokens.end);
            (found.blocks as usize, has_state)
        });
        tasks::spawn(async move {
            match found.await.unwrap_or_default() {
                // A deferred request goes to a late offer, or else to the store.
                (keys @ 1.., true) if keys == query.table.keys.len() => {
                    matching.answer_pin(query.id, PinAnswer::Defer)
                }
                (keys, _) => {
                    matching.feed(|matcher| matcher.note_stored(query.id, keys));
                    matching.ask_provider(query);
                }
            }
        });
    }

    fn store_for(&self, key_tokens: u32) -> Option<&Arc<Store>> {
        self.store.get().filter(|store| store.block_tokens == key_tokens)
    }

    fn serve_from_store(&self, request: PeerRequest) {
        let (info, accounting) = (&request.info, &self.accounting);
        let store = self.store_for(info.table.key_tokens);
        let no_pins = store.and_then(|store| store.host_pool()?.lease_nothing().ok());
        let Some((store, no_pins)) = store.zip(no_pins.map(Arc::new)) else {
            return self.fail(&request, Cause::NotFound);
        };
        let (request_id, timeout) = (info.request_id.to_string(), Some(info.timeout));
        let options = RequestOptions { request_id, timeout, ..RequestOptions::default() };
        let Ok(mut responder) =
            Responder::admit(accounting, Role::Source, options, request.arrived)
        else {
            let limit = accounting.settings.max_sessions;
            let reason = format!("the source already has {limit} sessions; raise `max_sessions`");
            return self.fail(&request, Cause::Refused(reason));
        };
        responder.note(|| Event::PinTaken);
        let blocks = StoreSource::new(store, &info.table, request.peer.pool.layout.block_tokens);
        let start =
            blocks.feeder(Arc::clone(&no_pins), Rc::clone(&self.staging_turn), info.priority);
        let table = Arc::new(in_host_slots(&info.table, no_pins.pool(), &[]));
        let offer = Offer { table, pins: no_pins, payload: None, responder };
        let new = SourceSession::launch(&self.sources, offer, Some(blocks));
        start(Rc::clone(&new.handle) as _);
        self.sources.matcher.borrow_mut().add_dedicated_offer(new, request);
    }

    /// Ends a request that never met an offer. Unless it is silent, it gets a record of its own.
    fn fail(&self, request: &PeerRequest, cause: Cause) {
        refuse(&request.peer.connection, request.info.session, cause.clone(), true);
        if request.silent {
            return;
        }
        let (info, target) = (&request.info, &request.peer);
        let options =
            RequestOptions { request_id: info.request_id.to_string(), ..RequestOptions::default() };
        let mut responder =
            Responder::uncounted(&self.accounting, Role::Source, options, request.arrived);
        responder.requested_blocks = info.table.extent(target.pool.layout.block_tokens).blocks();
        responder.trace(|record| record.counterparts.push(counterpart(request)));
        responder.record.stamp(Point::RequestInfo);
        responder.note(|| Event::Stopped(cause.clone()));
        responder.note(|| Event::WriteFinished { peer: 0 });
        let nothing = target.connection.transmission(info.lane);
        responder.answer(0, Some(cause), |outcome| outcome.transmissions.push(nothing));
    }
}
