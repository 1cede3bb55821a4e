//! The calls on a [`Handle`] that make up a request's life. They check it on the caller's thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::command::Command;
use super::handle::Handle;
use super::submitted::Submitted;
use crate::errors::check_limit;
use crate::formatter::BlockTable;
use crate::peers::Hint;
use crate::pool::{Access, Lease, PoolCore};
use crate::protocol::{PinAnswer, PinQuery};
use crate::sessions::{Delivery, Join, Offer, OfferUpdate, RequestOptions, Responder};
use crate::store::Leased;
use crate::trace::Event;
use crate::{Address, Error, Role, limits};

impl Handle {
    /// Notes where a request's keys live, and connects to the ranks that this one deals with.
    pub fn hint(&self, request_id: &str, sources: Arc<[Address]>) -> Result<(), Error> {
        if sources.is_empty() {
            return Err(Error::NoHint(request_id.into()));
        }
        check_request_id(request_id)?;
        check_limit("sources in a hint", sources.len(), limits::RANKS)?;
        let hint = Arc::new(Hint::new(sources, Instant::now()));
        self.shared.accounting.admission().add_hint(
            request_id,
            Arc::clone(&hint),
            hint.submitted,
        )?;
        let limit = self.settings().max_sessions.saturating_add(limits::QUEUED_HINTS);
        let one_more = |queued| (queued < limit).then_some(queued + 1);
        if self.shared.queued_hints.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
            self.shared.send(Command::Connect(request_id.into(), hint));
        }
        Ok(())
    }

    /// Forgets an unused hint.
    pub fn drop_hint(&self, request_id: &str) {
        self.shared.accounting.admission().take_hint(request_id, Instant::now());
    }

    /// Starts a delivery, from the store as far as it has the keys and otherwise from hinted sources.
    pub fn deliver(
        &self,
        options: RequestOptions,
        pool: &Arc<PoolCore>,
        table: BlockTable,
    ) -> Result<Submitted, Error> {
        let started = Instant::now();
        self.check(&options, pool)?;
        let any_store = self.shared.store.get();
        let store = any_store.filter(|store| store.block_tokens == table.key_tokens);
        let (accounting, needs_hint) =
            (&self.shared.accounting, store.is_none() && self.settings().locator.is_none());
        let admitted = match pool.lease_table(&table, None, Access::Deliver) {
            Ok(lease) => {
                Responder::admit_hinted(accounting, (Role::Target, needs_hint), options, started)
                    .map(|it| (lease, it))
            }
            // A repeated call also finds its slots busy, but the missing hint is the true cause.
            Err(error) => {
                let hint_of = needs_hint.then_some(&*options.request_id);
                accounting.admission().check(hint_of, started).and(Err(error))
            }
        };
        let (lease, (mut responder, sources)) =
            admitted.map_err(|error| match (error, any_store) {
                (Error::NoHint(_), Some(store)) => Error::Blocks(format!(
                    "the store's keys name {} tokens each; say so with `Blocks::key_tokens`",
                    store.block_tokens
                )),
                (error, _) => error,
            })?;
        responder.requested_blocks = table.extent(pool.block_tokens()).blocks();
        let has_peers = self.begin_search(&mut responder, sources.is_some()) || sources.is_some();
        let submitted = self.submitted(&responder);
        let mut delivery =
            Delivery { sources, table: Arc::new(table), join: None, lease, responder };
        if let Some(store) = store {
            let Delivery { sources, table, join, responder, .. } = &mut delivery;
            let leased = Leased { pool: Arc::clone(pool), table: Arc::clone(table) };
            let (begun, remote) = Join::deliver(store, leased, has_peers, responder);
            // Even an empty request releases an offer and brings its payload.
            sources.take_if(|_| responder.stored && remote.keys.is_empty());
            (*join, *table) = (Some(begun), Arc::new(remote));
        }
        self.shared.send(Command::Deliver(delivery));
        Ok(submitted)
    }

    /// Checks a source's table and pins its slots, apart from those of an `earlier` table.
    pub fn pin(
        pool: &Arc<PoolCore>,
        table: &BlockTable,
        earlier: Option<&BlockTable>,
    ) -> Result<Arc<Lease>, Error> {
        if table.key_tokens != pool.block_tokens() {
            return Err(Error::Blocks("a source's keys name its own pool's blocks".into()));
        }
        if earlier.is_some_and(|earlier| !table.extends(earlier)) {
            return Err(Error::Blocks(
                "a stream's blocks must repeat its earlier ones first".into(),
            ));
        }
        pool.lease_table(table, earlier, Access::Read).map(Arc::new)
    }

    /// Starts an offer, or answers a pin `query`. Without a `payload`, the offer is streamed.
    pub fn offer(
        &self,
        options: RequestOptions,
        query: Option<u64>,
        (table, pins): (Arc<BlockTable>, Arc<Lease>),
        mut payload: Option<Vec<u8>>,
    ) -> Result<Submitted, Error> {
        self.check(&options, pins.pool())?;
        let mut responder =
            Responder::admit(&self.shared.accounting, Role::Source, options, Instant::now())?;
        responder.note(|| Event::PinTaken);
        let (submitted, event) = (self.submitted(&responder), responder.after.take());
        // Until its event, a whole offer is a stream of which nothing is ready.
        let finish = payload.take_if(|_| event.is_some()).map(OfferUpdate::Finished);
        self.shared.send(Command::Offer(Offer { table, pins, payload, responder }, query));
        event.map(OfferUpdate::After).into_iter().chain(finish).for_each(|it| submitted.update(it));
        Ok(submitted)
    }

    /// Ends a request for good, here and at its peers.
    pub fn abort(&self, request_id: &str) -> Result<(), Error> {
        check_request_id(request_id)?;
        let hint = self.shared.accounting.abort_hint(request_id);
        self.shared.send(Command::Abort(request_id.into(), hint));
        Ok(())
    }

    /// Restarts the timeouts of a request's offers, here and at its sources, and that of its hint.
    pub fn renew(&self, request_id: &str) -> Result<(), Error> {
        check_request_id(request_id)?;
        let hint = self.shared.accounting.admission().renew_hint(request_id, Instant::now());
        self.shared.send(Command::Renew(request_id.into(), hint));
        Ok(())
    }

    /// Names who is asked about requests that no offer matches. It must not block.
    pub fn install_provider(&self, provider: impl Fn(PinQuery) + Send + 'static) {
        self.shared.send(Command::InstallProvider(Box::new(provider)));
    }

    /// Answers a query without pinning anything.
    pub fn answer_pin(&self, query: u64, answer: PinAnswer) {
        self.shared.send(Command::AnswerPin(query, answer));
    }

    pub(super) fn check(&self, options: &RequestOptions, pool: &PoolCore) -> Result<(), Error> {
        if self.shared.accounting.is_stopping() {
            return Err(Error::Shutdown);
        }
        if pool.owner != self.shared.incarnation {
            return Err(Error::Pool("it belongs to another engine".into()));
        }
        check_request_id(&options.request_id)
    }

    /// Returns whether the session will ask a directory's holders, which never wait for an offer.
    pub(super) fn begin_search(&self, responder: &mut Responder, has_hint: bool) -> bool {
        let searches = !has_hint && self.settings().locator.is_some();
        responder.stored |= searches;
        searches
    }

    pub(super) fn submitted(&self, responder: &Responder) -> Submitted {
        Submitted { engine: Arc::clone(&self.driver), completion: responder.completion.clone() }
    }
}

fn check_request_id(request_id: &str) -> Result<(), Error> {
    check_limit("bytes in a request id", request_id.len(), limits::REQUEST_ID_BYTES)
}
