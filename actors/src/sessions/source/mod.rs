//! The source's actor: it feeds [`SourceMachine`], and carries out what comes back.

mod handle;
mod leg;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, ActorContext, ActorFutureExt, Handler, WrapFuture};
use smallvec::SmallVec;

use super::offer::{Offer, OfferUpdate};
use super::responder::Responder;
use super::scheduling::Scheduling;
use super::store_source::StoreSource;
use super::table::{LONG_BYTES, Registration, SessionTable};
use crate::actor::{Context, LocalActor, Spawner};
use crate::formatter::{BlockTable, Slice};
use crate::lanes::{Gpus, Outbound, Pairing, Scratch};
use crate::ledger::{Ledger, Point};
use crate::peers::{PeerRequest, Requester};
use crate::pool::{Lease, PoolCore};
use crate::protocol::{ByLayer, Demand, LegEvent, Matcher, NewOffer, OfferEvent};
use crate::protocol::{SourceAction, SourceMachine, Supply, Turn};
use crate::settings::Settings;
use crate::trace::Event;
use crate::wire::{Message, WriteDone};
use crate::{Cause, Lane, Status, limits};
use handle::{OfferHandle, SourceInput};
use leg::Leg;
pub(super) use leg::{counterpart, refuse};

/// A longer payload waits until its link has room. With shorter ones, even as many sessions as an
/// engine takes by default fill only a quarter of what a peer may leave unread.
const PROMPT_PAYLOAD_BYTES: usize = 4 << 10;

/// The most spares that are kept.
const SPARES: usize = 256;

pub(crate) type SourceMatcher = Matcher<Requester, Rc<OfferHandle>>;

/// The services that source sessions use.
pub(crate) struct SourceContext {
    pub(crate) settings: Arc<Settings>,
    pub(crate) spawner: Rc<Spawner<SourceSession>>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) sessions: Rc<SessionTable>,
    pub(crate) matcher: RefCell<SourceMatcher>,
    pub(crate) scheduling: Rc<Scheduling>,
    pub(crate) gpus: Rc<Gpus>,
    pub(crate) scratch: RefCell<Scratch>,
    pub(crate) spares: RefCell<Vec<Spare>>,
}

/// The memory of a session that has ended, which is still in the cache when the next needs it.
pub(crate) struct Spare(Vec<Leg>, SourceMachine);

pub(crate) struct SourceSession {
    services: Rc<SourceContext>,
    handle: Rc<OfferHandle>,
    machine: SourceMachine,
    legs: Vec<Leg>,
    pool: Option<Arc<PoolCore>>,
    table: Arc<BlockTable>,
    /// For a streamed offer, the token up to which each of the model's layers is written.
    ready: Vec<u32>,
    /// Steps that wait for an event. That event's own step comes first.
    postponed: VecDeque<OfferUpdate>,
    /// It is `None` until the offer is finished.
    payload: Option<Vec<u8>>,
    pins: SmallVec<[Arc<Lease>; 2]>,
    /// It takes the place of the pins where the blocks are the store's.
    store_source: Option<StoreSource>,
    responder: Responder,
    registration: Registration,
}

impl SourceSession {
    /// Starts the session, and returns what the matcher needs to know of it.
    pub(super) fn launch(
        services: &Rc<SourceContext>,
        Offer { table, pins, payload, responder }: Offer,
        store_source: Option<StoreSource>,
    ) -> NewOffer<Rc<OfferHandle>> {
        let context = services.spawner.context();
        let handle = context.address();
        let (id, request_id) = (responder.id(), responder.request_id.as_str().into());
        let streamed_layers = if payload.is_some() { 0 } else { services.settings.model.layers() };
        let mut session = Self {
            services: Rc::clone(services),
            handle: Rc::clone(&handle),
            machine: SourceMachine::default(),
            legs: Vec::new(),
            pool: Some(Arc::clone(pins.pool())),
            table: Arc::clone(&table),
            ready: vec![0; streamed_layers as usize],
            postponed: VecDeque::new(),
            payload,
            pins: SmallVec::new(),
            store_source,
            registration: services.sessions.add(&responder, None),
            responder,
        };
        session.pin(pins);
        context.run(session);
        NewOffer { id, handle, request_id, table }
    }

    fn request_info(&mut self, request: PeerRequest) {
        self.responder.record.started_by(request.arrived);
        self.responder.record.stamp(Point::RequestInfo);
        self.responder.trace(|record| record.counterparts.push(counterpart(&request)));
        let spare = self.legs.is_empty().then(|| self.services.spares.borrow_mut().pop());
        if let Some(Spare(legs, machine)) = spare.flatten() {
            self.legs = legs;
            self.machine.reuse(machine);
        }
        self.legs.reserve_exact(usize::from(self.legs.is_empty()));
        self.legs.push(Leg::new(request));
        let (index, leg) = (self.legs.len() - 1, &self.legs[self.legs.len() - 1]);
        let info = &leg.request.info;
        self.machine.add_leg(Demand {
            layers: leg.share.layers.clone(),
            blocks: leg.extent.blocks(),
            state: info.table.wants_state(&self.services.settings.model, &leg.share),
            needs_grant: info.lane == Lane::Put && leg.request.peer.peer.has_version_2(),
        });
        let (ours, theirs) = (self.table.key_tokens, info.table.key_tokens);
        if ours != theirs && !info.table.keys.is_empty() {
            let reason = format!(
                "the source's keys name {ours} tokens each, not {theirs}; say so with \
                 `Blocks::key_tokens` at the target"
            );
            self.machine.stop_leg(index, Cause::Refused(reason));
        }
    }

    fn format(&mut self, leg: usize, context: &mut Context<Self>) {
        let Leg { request, share, target: Some(target), .. } = &self.legs[leg] else { return };
        let (Some(source), connection) = (&self.pool, &request.peer) else { return };
        let shards = [&self.services.settings.shard, &connection.peer.shard];
        let gpu = self.services.gpus.of(&source.region);
        let (request, channel, has_checksums) =
            (&request.info, &connection.reads, connection.peer.checksums);
        let outbox = &connection.outbox;
        let pairing =
            Pairing { shards, source, gpu, target, share, request, channel, outbox, has_checksums };
        if let Some(mapping) = Outbound::mapping(&pairing) {
            return context.notify_after(mapping, move |_| SourceInput::Format(leg));
        }
        #[cfg(test)]
        assert_ne!(self.responder.request_id, "panic at the source");
        self.responder.record.stamp(Point::FormatterStart);
        let outbound = Outbound::open(&pairing);
        self.responder.record.stamp(Point::FormatterEnd);
        match outbound {
            Ok(outbound) => {
                self.machine.formatted(leg, outbound.rules());
                (self.legs[leg].lane, self.legs[leg].outbound) = (outbound.lane(), Some(outbound));
                let is_read = |leg: &Leg| {
                    leg.outbound
                        .as_ref()
                        .is_some_and(|it| it.rules() == Lane::Read && it.bytes() >= LONG_BYTES)
                };
                self.registration.set_waits_long(self.legs.iter().all(is_read));
            }
            Err(cause) => self.machine.stop_leg(leg, cause),
        }
    }

    /// Works out how much of the leg's request is there, now or after a streamed offer has grown.
    fn preprocess(&mut self, leg: usize) {
        let Leg { request, share, outbound: Some(outbound), found, .. } = &mut self.legs[leg]
        else {
            return;
        };
        let model = &self.services.settings.model;
        let found = found.get_or_insert_with(|| self.table.find(&request.info.table, model, share));
        let (finished, layers, mut last) = (self.payload.is_some(), share.layers.len(), None);
        let mut blocks_before = |ready: u32| {
            last.take_if(|&mut (tokens, _)| tokens != ready);
            last.get_or_insert_with(|| (ready, found.blocks(&self.table, &outbound.extent, ready)))
                .1
        };
        let blocks = match finished {
            true => ByLayer::same(layers, blocks_before(u32::MAX)),
            false => {
                share.layers.clone().map(|it| blocks_before(self.ready[it as usize])).collect()
            }
        };
        let (state, largest_slice) = (found.state, outbound.largest_slice(layers));
        let needs_room = self.payload.as_ref().is_some_and(|it| it.len() > PROMPT_PAYLOAD_BYTES);
        self.machine.supply(leg, Supply { blocks, state, finished, largest_slice, needs_room });
    }

    fn transmit(&mut self, index: usize, context: &Context<Self>) {
        if self.store_source.as_ref().is_some_and(StoreSource::is_cleared) {
            return self.machine.stop_leg(index, Cause::NotFound);
        }
        let Leg { request, outbound: Some(outbound), found: Some(found), .. } =
            &mut self.legs[index]
        else {
            return;
        };
        let (Some(slice), Some(pool)) = (self.machine.slice(index), &self.pool) else { return };
        self.services.scheduling.wake_loop();
        // A slice's first turn is short, which spares a small request from reading the clock.
        let is_alone = outbound.has_begun() && self.services.scheduling.is_quiet();
        let (scratch, to) = (&self.services.scratch, (&request.peer.link, &request.info));
        let turn = outbound.take_turn(
            &mut scratch.borrow_mut(),
            (pool, &found.slots),
            to,
            (slice, is_alone),
        );
        if let Some(failure) = outbound.failure.take() {
            context.spawn(failure.into_actor(self).map(move |failure, _, context| {
                failure.into_iter().for_each(|cause| context.notify(stop_leg(index, cause)));
            }));
        }
        match turn {
            #[cfg(test)]
            Ok(_) if self.responder.request_id == "panic in mid-transfer" => panic!("as asked"),
            Ok((bytes, over)) => self.machine.transmitted(index, bytes as u64, over),
            Err(error) => self.machine.stop_leg(index, self.legs[index].cause_of(error)),
        }
        self.count_unread(index);
    }

    fn count_unread(&mut self, leg: usize) {
        self.legs[leg].outbound.iter_mut().for_each(|it| it.set_unread(self.machine.unread(leg)));
    }

    fn postprocess(&mut self) {
        let (ready, machine) = (self.responder.record.end_transmission(), &self.machine);
        let legs = self.legs.iter().enumerate();
        let transmissions: Vec<_> =
            legs.clone().map(|(at, leg)| leg.transmission(machine.written(at), ready)).collect();
        let counted = legs.filter(|&(at, _)| machine.counts(at));
        let written = counted.clone().map(|(at, _)| machine.written(at).0);
        let (shortest, longest) = (written.clone().min().unwrap_or(0), written.max().unwrap_or(0));
        self.responder.requested_blocks =
            counted.map(|(_, leg)| leg.extent.blocks()).max().unwrap_or(0);
        self.release_pins();
        self.responder.answer(shortest, self.machine.cause().cloned(), |outcome| {
            outcome.status = Status::of(longest, outcome.cause.as_ref());
            outcome.bytes = transmissions.iter().map(|sent| sent.bytes).sum();
            outcome.transmissions = transmissions;
        });
    }

    fn update(&mut self, update: OfferUpdate, context: &mut Context<Self>) {
        if !self.postponed.is_empty() && !matches!(update, OfferUpdate::Blocks(..)) {
            return self.postponed.push_back(update);
        }
        match update {
            OfferUpdate::After(event) => {
                self.postponed.push_back(OfferUpdate::After(event.clone()));
                self.services.scheduling.wake_loop();
                let failed = |cause| SourceInput::Event(OfferEvent::Stop(cause));
                context.notify_after(self.services.gpus.after(Some(event)), move |happened| {
                    happened.map_or_else(failed, |()| SourceInput::EventHappened)
                });
                return;
            }
            OfferUpdate::Blocks(table, pins) => {
                self.services.matcher.borrow_mut().update_offer(self.responder.id(), &table);
                self.table = table;
                self.pin(pins);
                self.legs.iter_mut().for_each(|leg| leg.found = None);
            }
            OfferUpdate::Ready(layers, tokens) => {
                let layers =
                    self.ready.iter_mut().take(layers.end as usize).skip(layers.start as usize);
                layers.for_each(|ready| *ready = tokens.max(*ready));
            }
            OfferUpdate::Finished(payload) => self.payload = Some(payload),
        }
        (0..self.legs.len()).for_each(|leg| self.preprocess(leg));
    }

    fn take_event(&mut self, event: OfferEvent) {
        if let OfferEvent::Stop(cause) | OfferEvent::Leg(_, LegEvent::Stop(cause)) = &event {
            self.responder.note(|| Event::Stopped(cause.clone()));
        }
        if let OfferEvent::Stop(_) = event {
            // A failed CUDA event stops the offer without the matcher.
            self.services.matcher.borrow_mut().close_offer(self.responder.id());
        }
        let read =
            if let OfferEvent::Leg(leg, LegEvent::Read(_)) = event { Some(leg) } else { None };
        self.machine.handle(event);
        read.into_iter().for_each(|leg| self.count_unread(leg));
    }

    fn pin(&mut self, pins: Arc<Lease>) {
        self.services.ledger.stats().pinned_slots += pins.len();
        self.pins.push(pins);
    }

    fn release_pins(&mut self) {
        // A leg that was stopped, or cut short by a panic, may have chunks that are still unread.
        if !self.machine.has_ended_cleanly() {
            for leg in &mut self.legs {
                leg.request.peer.link.stop_reading();
                leg.outbound.iter_mut().for_each(Outbound::stop);
            }
        }
        let slots: usize = self.pins.drain(..).map(|pins| pins.len()).sum();
        if slots > 0 {
            self.services.ledger.stats().pinned_slots -= slots;
        }
        self.responder.store = self.store_source.take().and_then(StoreSource::finish);
        self.pool = None;
    }

    fn await_room(&mut self, leg: usize, context: &mut Context<Self>) {
        let link = &self.legs[leg].request.peer.link;
        if link.is_congested() {
            return context
                .notify_after(link.uncongested(), move |()| SourceInput::Uncongested(leg));
        }
        self.machine.has_room(leg);
    }

    fn await_turn(&mut self, index: usize, context: &mut Context<Self>) {
        let leg = &mut self.legs[index];
        let starting = !std::mem::replace(&mut leg.bursting, true);
        if starting {
            self.responder.record.stamp(Point::Ready);
            leg.bursts.push(Instant::now());
            leg.began = leg.began.or(leg.bursts.last().copied());
            leg.bursts.last().inspect(|&&now| self.services.scheduling.note_burst(now));
        }
        if let Some(fence) = leg.outbound.as_mut().and_then(|it| it.blocked_until.take()) {
            context.spawn(fence.passed().into_actor(self).map(move |passed, session, context| {
                match passed {
                    Ok(()) => session.queue_for_turn(index),
                    Err(error) => context.notify(stop_leg(index, error.into())),
                }
            }));
        } else if starting && self.services.scheduling.is_idle() {
            context.notify(SourceInput::Transmit(index));
        } else {
            self.queue_for_turn(index);
        }
    }

    fn queue_for_turn(&self, leg: usize) {
        let Leg { request, share, outbound: Some(outbound), .. } = &self.legs[leg] else { return };
        let (is_read, is_alone) =
            (outbound.rules() == Lane::Read, self.services.scheduling.is_quiet());
        let theirs = request.arrived + request.info.timeout.min(limits::TIMEOUT);
        let ours = self.services.sessions.deadline(self.responder.id());
        let posted = self.machine.written(leg).1 + self.machine.unread(leg).1;
        let bytes_left = outbound.bytes().saturating_sub(posted);
        let turn = Turn {
            leg: (Rc::clone(&self.handle) as _, leg),
            priority: request.info.priority.saturating_add(self.responder.priority),
            arrived: request.arrived,
            deadline: ours.map_or(theirs, |ours| ours.min(theirs)),
            bytes_left,
            bytes_ahead: if is_read { request.peer.reads.unread() } else { 0 },
            bytes: bytes_left.min(outbound.turn_bytes(
                self.machine.slice(leg),
                share.layers.len(),
                is_alone,
            )),
        };
        self.services.scheduling.queue(&(Rc::clone(&request.peer), is_read), turn);
    }

    fn flush(&self, leg: usize, context: &mut Context<Self>) {
        let Leg { request, outbound: Some(outbound), .. } = &self.legs[leg] else { return };
        let flush = outbound.flush(&request.peer.link).into_actor(self);
        context.spawn(flush.map(move |landed, session, context| {
            let failed = |error| stop_leg(leg, session.legs[leg].cause_of(error));
            context.notify(landed.map_or_else(failed, |()| SourceInput::Flushed(leg)));
        }));
    }

    /// Sends the slice's checksum, and lets the store have back what has left its memory.
    fn written(&mut self, index: usize, slice: Slice) {
        let leg = &mut self.legs[index];
        let Some(outbound) = &mut leg.outbound else { return };
        if let Some(sum) = outbound.take_checksum() {
            leg.request.peer.send(&Message::Checksum {
                session: leg.request.info.session,
                slice,
                sum,
            });
        }
        if let Some((store, began)) = self.store_source.as_ref().zip(leg.began) {
            let sent = outbound.extent.tokens_of(0..self.machine.written(index).0);
            store.sent_until(sent.end, &outbound.cost, began);
        }
    }

    fn act(&mut self, action: SourceAction, context: &mut Context<Self>) {
        match action {
            SourceAction::Format(leg) => context.notify(SourceInput::Format(leg)),
            SourceAction::Preprocess(leg) => context.notify(SourceInput::Preprocess(leg)),
            SourceAction::AskForGrant(leg) => {
                let session = self.legs[leg].request.info.session;
                self.legs[leg].send(&Message::ReadyToWrite { session });
            }
            SourceAction::Transmit(leg) => self.await_turn(leg, context),
            SourceAction::Flush(leg) => self.flush(leg, context),
            SourceAction::AwaitRoom(leg) => self.await_room(leg, context),
            SourceAction::Written(leg, slice) => self.written(leg, slice),
            SourceAction::Report { leg: index, completed_count, bytes, ends_burst, last } => {
                let leg = &mut self.legs[index];
                if last.is_some() {
                    leg.outbound.iter_mut().for_each(Outbound::stop);
                    self.services.matcher.borrow_mut().leg_ended(leg.request.key());
                    self.responder.note(|| Event::WriteFinished { peer: index });
                }
                leg.bursting &= !ends_burst;
                let burst = leg.bursts.last().filter(|_| ends_burst).map(Instant::elapsed);
                let whole = last.as_ref().is_some_and(|last| last.cause.is_none());
                let payload = self.payload.as_ref().filter(|_| whole).cloned().unwrap_or_default();
                let (session, lane) =
                    (leg.request.info.session, leg.outbound.as_ref().map(Outbound::lane));
                let done =
                    WriteDone { session, lane, completed_count, bytes, burst, last, payload };
                leg.send(&Message::WriteDone(done));
            }
            SourceAction::BurstOver(leg) => {
                let (leg, now) = (&mut self.legs[leg], Instant::now());
                self.responder
                    .record
                    .moved(leg.bursts.drain(..leg.bursts.len().min(1)).next().unwrap_or(now)..now);
                leg.ended = Some(now);
            }
            SourceAction::Postprocess => {
                self.services.scheduling.finish(Rc::clone(&self.handle) as _)
            }
        }
    }
}

fn stop_leg(leg: usize, cause: Cause) -> SourceInput {
    SourceInput::Event(OfferEvent::Leg(leg, LegEvent::Stop(cause)))
}

impl Actor for SourceSession {
    type Context = Context<Self>;
}

impl LocalActor for SourceSession {
    type Input = SourceInput;
}

impl Handler<SourceInput> for SourceSession {
    type Result = ();

    fn handle(&mut self, input: SourceInput, context: &mut Context<Self>) {
        let discarded = match input {
            SourceInput::Event(OfferEvent::Leg(leg, LegEvent::Discard(_))) => Some(leg),
            _ => None,
        };
        match input {
            SourceInput::Postprocess => {
                self.postprocess();
                context.stop();
            }
            _ if self.machine.has_ended() => {}
            SourceInput::RequestInfo(request) => self.request_info(request),
            SourceInput::Format(leg) => self.format(leg, context),
            SourceInput::Preprocess(leg) => self.preprocess(leg),
            SourceInput::Transmit(leg) => self.transmit(leg, context),
            SourceInput::Flushed(leg) => self.machine.flushed(leg),
            SourceInput::Uncongested(leg) => self.await_room(leg, context),
            SourceInput::IdleReplica(trace) => {
                self.responder.trace(|it| it.bystander = Some(trace))
            }
            SourceInput::Update(update) => self.update(update, context),
            SourceInput::EventHappened => {
                let steps = std::mem::take(&mut self.postponed).into_iter().skip(1);
                steps.for_each(|step| self.update(step, context));
            }
            SourceInput::Event(event) => self.take_event(event),
        }
        while let Some(action) = self.machine.next_action() {
            self.act(action, context);
        }
        if let Some(leg) = discarded.map(|leg| &mut self.legs[leg]) {
            (leg.target, leg.outbound, leg.found) = (None, None, None);
        }
    }
}

impl Drop for SourceSession {
    fn drop(&mut self) {
        self.services.matcher.borrow_mut().remove_offer(self.responder.id());
        self.release_pins();
        if !self.machine.has_ended() {
            // Only a panic gets here.
            for input in self.handle.take_unhandled() {
                if let SourceInput::RequestInfo(request) = input {
                    self.legs.push(Leg::new(request));
                }
            }
            for Leg { request, .. } in &self.legs {
                let cause = Cause::Internal("the source's session panicked".into());
                refuse(&request.peer, request.info.session, cause, false);
            }
        }
        self.legs.clear();
        let mut spares = self.services.spares.borrow_mut();
        if spares.len() < SPARES && (1..=8).contains(&self.legs.capacity()) {
            spares.push(Spare(std::mem::take(&mut self.legs), std::mem::take(&mut self.machine)));
        }
    }
}
