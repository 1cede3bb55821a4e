//! The source's actor: it feeds [`SourceMachine`], and carries out what comes back.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};

use kvferry_transports::TransportError;

use super::matching::{Admitted, Claim};
use super::responder::Responder;
use super::scheduling::Turn;
use super::store_source::StoreSource;
use super::table::{Mailbox, Session};
use crate::engine::OfferUpdate;
use crate::engine::command::Offer;
use crate::engine::event_loop::Core;
use crate::formatter::{BlockTable, Found, Slice};
use crate::lanes::sender::Sender;
use crate::ledger::Point;
use crate::pool::{Lease, PoolCore};
use crate::protocol::{Demand, SourceAction, SourceMachine, Supply};
use crate::trace::{Event, TraceContext};
use crate::wire::{Message, WriteDone};
use crate::{Cause, Status, Transmission};

/// A longer payload waits until its link has room. With shorter ones, even as many sessions as an
/// engine takes by default fill only a quarter of what a peer may leave unread.
const PROMPT_PAYLOAD_BYTES: usize = 4 << 10;

pub(crate) enum SourceInput {
    /// Takes in the admitted claims. With `true`, no more will come.
    RequestInfo(bool),
    Format(usize),
    Preprocess(usize),
    Transmit(usize),
    Flushed(usize),
    /// The leg's link may have room for the payload.
    Uncongested(usize),
    Postprocess,
    /// A delivery has asked, and another replica will serve it.
    IdleReplica(TraceContext),
    Grow(OfferUpdate),
    EventHappened,
    Received(usize),
    Stop(usize, Cause),
    Abort(Cause),
}

impl actix::Message for SourceInput {
    type Result = ();
}

pub(crate) struct SourceSession {
    core: Rc<Core>,
    mailbox: Mailbox<Self>,
    machine: SourceMachine,
    admitted: Admitted,
    legs: Vec<Leg>,
    pool: Option<Arc<PoolCore>>,
    table: Arc<BlockTable>,
    /// For a streamed offer, the token up to which each of the model's layers is written.
    ready: Vec<u32>,
    /// Steps that wait for an event, and that event's step first.
    postponed: VecDeque<OfferUpdate>,
    /// `None` until the offer is finished.
    payload: Option<Vec<u8>>,
    pins: Vec<Arc<Lease>>,
    /// Stands for the pins where the blocks are the store's.
    store_source: Option<StoreSource>,
    responder: Responder,
}

struct Leg {
    claim: Claim,
    sender: Option<Sender>,
    found: Option<Found>,
    /// When each burst that has not reached the target yet began. The last may still be running.
    bursts: VecDeque<Instant>,
    bursting: bool,
    began: Option<Instant>,
    ended: Option<Instant>,
}

impl SourceSession {
    pub(crate) fn launch(
        core: &Rc<Core>,
        offer: Offer,
        store_source: Option<StoreSource>,
    ) -> (Mailbox<Self>, Admitted) {
        let Offer { table, pins, payload, responder, .. } = offer;
        let (context, admitted) = (Context::new(), Admitted::default());
        let mailbox = Rc::new(context.address());
        core.sessions.add(responder.id, Session::Source(Rc::clone(&mailbox)), responder.deadline);
        let streamed_layers = if payload.is_some() { 0 } else { core.settings().model.layers() };
        let mut session = Self {
            core: Rc::clone(core),
            mailbox: Rc::clone(&mailbox),
            machine: SourceMachine::default(),
            admitted: Rc::clone(&admitted),
            legs: Vec::with_capacity(1),
            pool: Some(Arc::clone(pins.pool())),
            table,
            ready: vec![0; streamed_layers as usize],
            postponed: VecDeque::new(),
            payload,
            pins: Vec::new(),
            store_source,
            responder,
        };
        session.pin(pins);
        context.run(session);
        (mailbox, admitted)
    }

    fn request_info(&mut self) {
        for claim in self.admitted.take() {
            self.responder.record.started_by(claim.arrived);
            self.responder.record.stamp(Point::RequestInfo);
            self.responder
                .trace(|trace_record| trace_record.counterparts.push(claim.counterpart()));
            let (wanted, leg) = (&claim.request.table, self.legs.len());
            self.machine.add_leg(Demand {
                layers: claim.share.layers.clone(),
                blocks: claim.extent().blocks(),
                state: wanted.wants_state(&self.core.settings().model, &claim.share),
            });
            let (ours, theirs) = (self.table.key_tokens, wanted.key_tokens);
            if ours != theirs && !wanted.keys.is_empty() {
                let reason = format!(
                    "the source's keys name {ours} tokens each, not {theirs}; say so with \
                     `Blocks::key_tokens` at the target"
                );
                self.machine.stop_leg(leg, Cause::Refused(reason));
            }
            let (sender, found, bursts, bursting, began, ended) = Default::default();
            self.legs.push(Leg { claim, sender, found, bursts, bursting, began, ended });
        }
    }

    fn format(&mut self, leg: usize, context: &mut Context<Self>) {
        let Some(pool) = &self.pool else { return };
        if let Some(mapping) = Sender::mapping(&self.core, pool, &self.legs[leg].claim) {
            return self.tell_after(mapping, SourceInput::Format(leg), context);
        }
        #[cfg(test)]
        assert_ne!(self.responder.request_id, "panic at the source");
        self.responder.record.stamp(Point::FormatterStart);
        let sender = Sender::plan(&self.core, pool, &self.legs[leg].claim);
        self.responder.record.stamp(Point::FormatterEnd);
        match sender {
            Ok(sender) => {
                self.machine.formatted(leg, self.legs[leg].sender.insert(sender).discipline())
            }
            Err(cause) => self.machine.stop_leg(leg, cause),
        }
    }

    /// Works out how much of the leg's request is there, now or after a streamed offer has grown.
    fn preprocess(&mut self, leg: usize) {
        let Leg { claim, sender: Some(sender), found, .. } = &mut self.legs[leg] else { return };
        let model = &self.core.settings().model;
        let found =
            found.get_or_insert_with(|| self.table.find(&claim.request.table, model, &claim.share));
        let (finished, mut last) = (self.payload.is_some(), None);
        let blocks = claim.share.layers.clone().map(|layer| {
            let ready = if finished { u32::MAX } else { self.ready[layer as usize] };
            last.take_if(|&mut (tokens, _)| tokens != ready);
            last.get_or_insert_with(|| (ready, found.blocks(&self.table, &sender.extent, ready))).1
        });
        let blocks_per_slice = sender.blocks_per_slice();
        let needs_room = self.payload.as_ref().is_some_and(|it| it.len() > PROMPT_PAYLOAD_BYTES);
        let (blocks, state) = (blocks.collect(), found.state);
        let supply = Supply { blocks, state, finished, blocks_per_slice, needs_room };
        self.machine.supply(leg, supply);
    }

    fn grow(&mut self, update: OfferUpdate, context: &mut Context<Self>) {
        if !self.postponed.is_empty() && !matches!(update, OfferUpdate::Blocks(..)) {
            return self.postponed.push_back(update);
        }
        match update {
            OfferUpdate::After(event) => {
                self.postponed.push_back(OfferUpdate::After(event.clone()));
                context.spawn(self.core.after(Some(event)).into_actor(self).map(
                    |happened, _, context| {
                        context.notify(
                            happened
                                .map_or_else(SourceInput::Abort, |()| SourceInput::EventHappened),
                        );
                    },
                ));
                return;
            }
            OfferUpdate::Blocks(table, pins) => {
                self.core.matching.update_offer(
                    &self.responder.request_id,
                    self.responder.id,
                    &table,
                );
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

    fn transmit(&mut self, leg: usize) {
        let Leg { claim, sender: Some(sender), found: Some(found), .. } = &mut self.legs[leg]
        else {
            return;
        };
        let (Some(slice), Some(pool)) = (self.machine.slice(leg), &self.pool) else { return };
        self.core.network.activity().note();
        let scratch = &mut self.core.scratch.borrow_mut();
        match sender.take_turn(scratch, (pool, &found.slots), claim, slice) {
            #[cfg(test)]
            Ok(_) if self.responder.request_id == "panic in mid-transfer" => panic!("as asked"),
            Ok((bytes, over)) => self.machine.transmitted(leg, bytes as u64, over),
            Err(_) if !claim.connection.link.is_open() => {
                self.machine.stop_leg(leg, claim.connection.closed())
            }
            Err(TransportError::Cuda(error)) => self.machine.stop_leg(leg, error.into()),
            Err(error) => self.machine.stop_leg(leg, Cause::Internal(error.to_string())),
        }
    }

    fn await_room(&mut self, leg: usize, context: &mut Context<Self>) {
        let link = &self.legs[leg].claim.connection.link;
        if link.is_congested() {
            return self.tell_after(link.uncongested(), SourceInput::Uncongested(leg), context);
        }
        self.machine.has_room(leg);
    }

    fn tell_after(
        &self,
        event: impl Future + 'static,
        input: SourceInput,
        context: &mut Context<Self>,
    ) {
        context.spawn(event.into_actor(self).map(|_, _, context| context.notify(input)));
    }

    fn send_checksum(&self, leg: usize, slice: Slice) {
        let Leg { claim, sender: Some(sender), found: Some(found), .. } = &self.legs[leg] else {
            return;
        };
        let sum = self.pool.as_ref().and_then(|pool| sender.checksum((pool, &found.slots), &slice));
        if let Some(sum) = sum {
            claim.connection.send(&Message::Checksum {
                session: claim.request.session,
                slice,
                sum,
            });
        }
    }

    fn release_sent(&self, leg: usize) {
        if let (Some(store_source), Leg { sender: Some(sender), began: Some(began), .. }) =
            (&self.store_source, &self.legs[leg])
        {
            let sent = sender.extent.tokens_of(0..self.machine.written(leg).0);
            store_source.sent_until(sent.end, sender.cost.token_bytes, *began);
        }
    }

    fn pin(&mut self, pins: Arc<Lease>) {
        self.core.shared.ledger.stats().pinned_slots += pins.len();
        self.pins.push(pins);
    }

    fn release_pins(&mut self) {
        // A leg that was stopped, or cut short by a panic, may have chunks that are still unread.
        if self.machine.cause().is_some() || !self.machine.has_ended() {
            self.legs.iter().for_each(|leg| leg.claim.connection.link.stop_reading());
        }
        let slots: usize = self.pins.drain(..).map(|pins| pins.len()).sum();
        self.core.shared.ledger.stats().pinned_slots -= slots;
        self.responder.store = self.store_source.take().and_then(StoreSource::finish);
        self.pool = None;
    }

    fn postprocess(&mut self) {
        let ready = self.responder.record.end_transmission();
        let transmissions = self.legs.iter().enumerate().map(|(index, leg)| {
            let (blocks, bytes) = self.machine.written(index);
            let between = |from: Option<Instant>, to: Option<Instant>| Some(to? - from?);
            let delay = between(ready, leg.began).unwrap_or_default();
            let duration = between(leg.began, leg.ended).unwrap_or_default();
            Transmission {
                blocks,
                bytes,
                delay,
                duration,
                ..leg
                    .claim
                    .connection
                    .transmission(leg.sender.as_ref().map_or(leg.claim.request.lane, Sender::lane))
            }
        });
        let transmissions: Vec<_> = transmissions.collect();
        let requested = self.legs.iter().map(|leg| leg.claim.extent().blocks());
        self.responder.requested_blocks = requested.max().unwrap_or(0);
        let (shortest, longest) = {
            let counts = transmissions.iter().map(|sent| sent.blocks);
            (counts.clone().min().unwrap_or(0), counts.max().unwrap_or(0))
        };
        self.release_pins();
        self.responder.answer(shortest, self.machine.cause().cloned(), |outcome| {
            outcome.status = Status::of(longest, outcome.cause.as_ref());
            outcome.bytes = transmissions.iter().map(|sent| sent.bytes).sum();
            outcome.transmissions = transmissions;
        });
    }

    fn abort(&mut self, cause: Cause) {
        self.core.matching.close_offer(&self.responder.request_id, self.responder.id);
        self.request_info();
        self.machine.abort(cause);
    }

    fn queue_for_turn(&self, leg: usize) {
        let Leg { claim, sender, .. } = &self.legs[leg];
        let (session, bytes) = (Rc::clone(&self.mailbox), sender.as_ref().map_or(0, Sender::bytes));
        let priority = claim.request.priority.saturating_add(self.responder.priority);
        self.core.turns.join(&claim.connection, priority, Turn { session, leg, bytes });
        self.core.network.activity().note();
    }

    fn act(&mut self, action: SourceAction, context: &mut Context<Self>) {
        match action {
            SourceAction::Format(leg) => self.mailbox.do_send(SourceInput::Format(leg)),
            SourceAction::Preprocess(leg) => self.mailbox.do_send(SourceInput::Preprocess(leg)),
            SourceAction::Postprocess => self.core.postprocess_soon(Rc::clone(&self.mailbox)),
            SourceAction::Transmit(index) => {
                let leg = &mut self.legs[index];
                let starting = !std::mem::replace(&mut leg.bursting, true);
                if starting {
                    self.responder.record.stamp(Point::Ready);
                    leg.bursts.push_back(Instant::now());
                    leg.began = leg.began.or(leg.bursts.back().copied());
                }
                if let Some(fence) = leg.sender.as_mut().and_then(|sender| sender.held_up.take()) {
                    context.spawn(fence.passed().into_actor(self).map(
                        move |passed, session, context| match passed {
                            Ok(()) => session.queue_for_turn(index),
                            Err(error) => context.notify(SourceInput::Stop(index, error.into())),
                        },
                    ));
                } else if starting && self.core.turns.is_empty() {
                    self.mailbox.do_send(SourceInput::Transmit(index));
                } else {
                    self.queue_for_turn(index);
                }
            }
            SourceAction::Flush(leg) => {
                let Leg { claim, sender: Some(sender), .. } = &self.legs[leg] else { return };
                context.spawn(sender.flush(claim).into_actor(self).map(
                    move |landed, _, context| {
                        let failed = |cause| SourceInput::Stop(leg, cause);
                        context.notify(landed.map_or_else(failed, |()| SourceInput::Flushed(leg)));
                    },
                ));
            }
            SourceAction::AwaitRoom(leg) => self.await_room(leg, context),
            SourceAction::Written(leg, slice) => {
                self.send_checksum(leg, slice);
                self.release_sent(leg);
            }
            SourceAction::Report { leg, completed_count, bytes, ends_burst, last } => {
                let Leg { claim, sender, bursts, bursting, .. } = &mut self.legs[leg];
                if last.is_some() {
                    sender.iter_mut().for_each(Sender::stop);
                    claim.mark_ended();
                    self.responder.note(|| Event::WriteFinished { peer: leg });
                }
                *bursting &= !ends_burst;
                let burst = bursts.back().filter(|_| ends_burst).map(Instant::elapsed);
                let whole = last.as_ref().is_some_and(|last| last.cause.is_none());
                let payload = self.payload.as_ref().filter(|_| whole).cloned().unwrap_or_default();
                let (session, lane) = (claim.request.session, sender.as_ref().map(Sender::lane));
                let done =
                    WriteDone { session, lane, completed_count, bytes, burst, last, payload };
                claim.connection.send(&Message::WriteDone(done));
            }
            SourceAction::BurstOver(leg) => {
                let (leg, now) = (&mut self.legs[leg], Instant::now());
                self.responder.record.moved(leg.bursts.pop_front().unwrap_or(now)..now);
                leg.ended = Some(now);
            }
        }
    }
}

impl Actor for SourceSession {
    type Context = Context<Self>;
}

impl Handler<SourceInput> for SourceSession {
    type Result = ();

    fn handle(&mut self, input: SourceInput, context: &mut Context<Self>) {
        // actix drains the mailbox of an actor that is unwinding, and a second panic would abort.
        if std::thread::panicking() {
            return;
        }
        if let SourceInput::Stop(_, cause) | SourceInput::Abort(cause) = &input {
            self.responder.note(|| Event::Stopped(cause.clone()));
        }
        match input {
            SourceInput::Postprocess => {
                self.postprocess();
                context.stop();
            }
            _ if self.machine.has_ended() => {}
            SourceInput::RequestInfo(last) => {
                self.request_info();
                if last {
                    self.machine.all_claimed();
                }
            }
            SourceInput::Format(leg) => self.format(leg, context),
            SourceInput::Preprocess(leg) => self.preprocess(leg),
            SourceInput::Transmit(leg) => self.transmit(leg),
            SourceInput::Flushed(leg) => self.machine.flushed(leg),
            SourceInput::Uncongested(leg) => self.await_room(leg, context),
            SourceInput::IdleReplica(context) => {
                self.responder.trace(|trace_record| trace_record.bystander = Some(context))
            }
            SourceInput::Grow(update) => self.grow(update, context),
            SourceInput::EventHappened => {
                std::mem::take(&mut self.postponed)
                    .into_iter()
                    .skip(1)
                    .for_each(|step| self.grow(step, context));
            }
            SourceInput::Received(leg) => self.machine.received(leg),
            SourceInput::Stop(leg, cause) => self.machine.stop_leg(leg, cause),
            SourceInput::Abort(cause) => self.abort(cause),
        }
        while let Some(action) = self.machine.next_action() {
            self.act(action, context);
        }
    }
}

impl Drop for SourceSession {
    fn drop(&mut self) {
        self.core.remove_session(self.responder.id);
        self.release_pins();
        if self.machine.has_ended() {
            return self.legs.iter().for_each(|leg| leg.claim.forget());
        }
        // Only a panic gets here.
        self.core.matching.close_offer(&self.responder.request_id, self.responder.id);
        let claims =
            self.admitted.take().into_iter().chain(self.legs.drain(..).map(|leg| leg.claim));
        claims.for_each(|claim| {
            claim.refuse(Cause::Internal("the source's session panicked".into()), false);
        });
    }
}
