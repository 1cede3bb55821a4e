//! The target's actor: it feeds [`TargetMachine`], and carries out what comes back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use kvferry_transports::memory::Stores;

use super::checksum;
use super::command::Delivery;
use super::connection::{Connection, Route};
use super::driver::{Core, Session};
use super::join::{Join, Joined};
use super::landing::Landing;
use super::proof::{self, Proof};
use super::routing::{self, Routes, Source};
use super::ticket::Ticket;
use crate::formatter::{BlockTable, Cost, Extent, Plan, Side, Slice};
use crate::ledger::Point;
use crate::pool::Lease;
use crate::protocol::{
    Message, RequestInfo, SessionId, TargetAction, TargetMachine, Verdict, Watermarks, WriteDone,
};
use crate::store::Report;
use crate::trace::{Counterpart, Event, Sequel};
use crate::{Cause, Lane, Quarantine, Transmission};

/// How long a stopping delivery waits for proof, before it reports its slots as quarantined. A
/// healthy source answers far sooner, so an ordinary cancel leaves no quarantine.
pub(super) const GRACE: Duration = Duration::from_millis(250);

pub(super) enum TargetInput {
    Format,
    Preprocess,
    WriteDone(usize, WriteDone),
    Copied(Box<Report>),
    Postprocess(Verdict),
    LiftQuarantine,
    Checksum(usize, Slice, u32),
    PeerLost(usize, Cause),
    Abort(Cause),
    GraceOver,
}

impl actix::Message for TargetInput {
    type Result = ();
}

pub(super) struct TargetSession {
    core: Rc<Core>,
    id: SessionId,
    machine: TargetMachine,
    table: Arc<BlockTable>,
    extent: Extent,
    turn: u32,
    legs: Vec<Leg>,
    /// Replicas that were told of the request, and send nothing.
    silent: Vec<Rc<Connection>>,
    /// The payload of the highest source rank that sent one.
    payload: (u32, Vec<u8>),
    /// With this, `table`, `extent` and `machine` are of the peers' part alone.
    join: Option<Box<Join>>,
    lease: Option<Lease>,
    ticket: Ticket,
}

struct Leg {
    source: Source,
    plan: Option<Rc<Plan<1>>>,
    cost: Cost,
    /// The lane that the source took, which may be packed where puts were allowed.
    lane: Lane,
    /// What has passed its checksum, if the connection uses them.
    checked: Option<Watermarks>,
    /// Blocks and bytes that the source has reported, and when it last did.
    reported: (u32, u64, Option<Instant>),
}

impl TargetSession {
    pub(super) fn launch(
        core: &Rc<Core>,
        Delivery { sources, table, mut join, lease, ticket }: Delivery,
    ) {
        let (id, pool) = (ticket.id, Arc::clone(lease.pool()));
        let (extent, copying) =
            (table.extent(pool.block_tokens()), join.as_mut().and_then(|join| join.take_pending()));
        let session = Self {
            core: Rc::clone(core),
            id: SessionId { incarnation: core.shared.incarnation, counter: id },
            machine: TargetMachine::new(extent.blocks()),
            extent,
            table,
            turn: 0,
            legs: Vec::new(),
            silent: Vec::new(),
            payload: (0, Vec::new()),
            join,
            lease: Some(lease),
            ticket,
        };
        let address = Self::create(|context| {
            let routing = routing::route(Rc::clone(core), sources, pool).into_actor(&session);
            context.spawn(routing.map(|routes, session, context| {
                match routes {
                    Ok(routes) => session.request_info(routes, context),
                    Err(cause) => session.machine.abort(cause),
                }
                session.act(context);
            }));
            if let Some(copying) = copying {
                let copying = copying.report().into_actor(&session);
                context.spawn(copying.map(|report, _, context| {
                    context.notify(TargetInput::Copied(Box::new(report)))
                }));
            }
            context.notify_later(TargetInput::Abort(Cause::Deadline), session.ticket.time_left());
            session
        });
        core.add_session(id, Session::Target(address));
    }

    fn request_info(&mut self, Routes { turn, sources }: Routes, context: &Context<Self>) {
        let Some(lease) = self.lease.as_ref().filter(|_| self.machine.is_routing()) else { return };
        if let Some(lost) = sources.iter().find(|source| !source.connection.link.is_open()) {
            return self.machine.abort(lost.connection.closed());
        }
        let speaking = sources.iter().filter(|source| !source.share.is_silent());
        let model = &self.core.settings().model;
        self.machine.requested(speaking.map(|s| (s.lane, self.table.wants_state(model, &s.share))));
        for source in sources {
            source.connection.send(&Message::RequestInfo(RequestInfo {
                session: self.id,
                request_id: self.ticket.request_id.clone(),
                pool: lease.pool().id,
                table: Arc::clone(&self.table),
                turn,
                lane: source.lane,
                priority: self.ticket.priority,
                timeout: self.ticket.time_left(),
                trace: self.ticket.context,
                stored: self.ticket.stored,
            }));
            if source.share.is_silent() {
                self.silent.push(source.connection);
                continue;
            }
            let (incarnation, session) =
                (source.connection.peer.incarnation, [self.id.incarnation, self.id.counter]);
            self.ticket.trace(|trail| {
                trail.counterparts.push(Counterpart { incarnation, session, context: None })
            });
            let route = Route { session: context.address(), leg: self.legs.len(), landing: None };
            source.connection.deliveries.borrow_mut().insert(self.id, route);
            let unchecked = || Watermarks::new(&source.share.layers, self.extent.blocks());
            let (lane, checked) = (source.lane, source.connection.peer.checksums.then(unchecked));
            let (plan, cost, reported) = Default::default();
            self.legs.push(Leg { source, plan, cost, lane, checked, reported });
        }
        self.turn = turn;
        self.ticket.record.stamp(Point::RequestInfo);
    }

    fn format(&mut self) {
        let Some(pool) = self.lease.as_ref().map(Lease::pool) else { return };
        #[cfg(test)]
        assert_ne!(self.ticket.request_id, "panic at the target");
        self.ticket.record.stamp(Point::FormatterStart);
        let own = Side { shard: &self.core.settings().shard, layout: &pool.layout };
        for Leg { source, plan, cost, .. } in &mut self.legs {
            let make = || Plan::unpacking(&pool.model, &source.share, own);
            let unpacking =
                plan.insert(source.connection.unpacking.get_or((pool.id, self.turn), make));
            *cost = unpacking.cost(&self.extent, &self.table.slots);
        }
        self.ticket.record.stamp(Point::FormatterEnd);
        self.machine.formatted();
    }

    /// No chunk can arrive before this, since actix handles `notify` in the poll that calls it.
    fn preprocess(&mut self) {
        let Some(pool) = self.lease.as_ref().map(Lease::pool) else { return };
        let stores = Stores::for_transfer(self.bytes(u32::MAX, true));
        for leg in self.legs.iter().filter(|leg| leg.source.lane != Lane::Mapped) {
            let landing = leg.plan.clone().map(|plan| Landing {
                plan,
                extent: self.extent.clone(),
                table: Arc::clone(&self.table),
                region: Arc::clone(&pool.region),
                stores,
                placed: Watermarks::new(&leg.source.share.layers, self.extent.blocks()),
                cursor: None,
                burst: None,
            });
            let mut deliveries = leg.source.connection.deliveries.borrow_mut();
            deliveries.entry(self.id).and_modify(|route| route.landing = landing);
        }
        self.ticket.record.stamp(Point::Ready);
        self.machine.preprocessed();
    }

    fn write_done(&mut self, index: usize, done: WriteDone) {
        let (Leg { source, lane, checked, reported, .. }, now) =
            (&mut self.legs[index], Instant::now());
        *lane = done.lane.filter(|&taken| taken == Lane::Packed).unwrap_or(*lane);
        let mut deliveries = source.connection.deliveries.borrow_mut();
        let landing = deliveries.get_mut(&self.id).and_then(|route| route.landing.as_mut());
        let nothing = Watermarks::new(&(0..0), 0);
        let placed = landing.as_ref().map_or(&nothing, |landing| &landing.placed);
        // These bytes moved even if their blocks do not count (S7).
        reported.1 = done.bytes.max(reported.1);
        let seen = checked.as_ref().or((*lane == Lane::Packed).then_some(placed));
        if !self.machine.write_done(index, &done, seen) {
            return;
        }
        let (peer, blocks, last) = (index, done.completed_count, done.last.is_some());
        self.ticket.note(|| Event::WriteDoneReceived { peer, blocks, last });
        (reported.0, reported.2) = (done.completed_count.max(reported.0), Some(now));
        if let Some(burst) = done.burst {
            // The source times its sending, and only this end sees how long arriving took.
            let arriving =
                landing.and_then(|landing| landing.burst.take()).map(|it| it.duration(now));
            let moving = burst.max(arriving.unwrap_or_default());
            self.ticket.record.moved(now - moving.min(now - self.ticket.record.started())..now);
        }
        let rank = source.connection.peer.shard.rank();
        if !done.payload.is_empty() && rank >= self.payload.0 {
            self.payload = (rank, done.payload);
        }
    }

    /// A slice that fails is never recorded, so no `write_done` can commit it or what follows.
    fn checksum(&mut self, leg: usize, slice: &Slice, expected: u32) {
        let Leg { plan: Some(plan), checked: Some(checked), .. } = &mut self.legs[leg] else {
            return;
        };
        // Once the delivery has its outcome, some of the slots are the caller's again.
        let Some(lease) = self.lease.as_ref().filter(|_| self.ticket.quarantine.is_none()) else {
            return;
        };
        let slots = (&*lease.pool().region, &self.table.slots);
        if checked.admits(slice) && checksum::of(plan, &self.extent, slots, slice) == Some(expected)
        {
            checked.record(slice);
        } else {
            self.machine.abort(Cause::Corrupt);
        }
    }

    fn copied(&mut self, report: Report) {
        let Some(join) = &mut self.join else { return };
        join.copied(report);
        if let Some(verdict) = join.deferred.take() {
            self.postprocess(verdict);
        }
    }

    fn abort(&mut self, cause: Cause) {
        self.join.iter().for_each(|join| join.cancel(&cause));
        self.machine.abort(cause);
    }

    fn postprocess(&mut self, remote: Verdict) {
        for leg in &self.legs {
            let mut deliveries = leg.source.connection.deliveries.borrow_mut();
            deliveries.entry(self.id).and_modify(|route| route.landing = None);
        }
        if let Some(join) = self.join.as_mut().filter(|join| join.is_copying()) {
            join.deferred = Some(remote);
            return;
        }
        let Some(mut lease) = self.lease.take() else { return };
        let ready = self.ticket.record.end_transmission();
        self.ticket.note(|| Event::JoinComplete);
        // Left waiting, the request could claim the offer of a later attempt with the same id (S5).
        if let Some(cause) = remote.cause.as_ref().filter(|cause| !cause.is_shortfall()) {
            let withdrawal = Message::Probe { session: self.id, cause: cause.clone() };
            self.silent.iter().for_each(|replica| replica.send(&withdrawal));
        }
        let Joined { verdict: Verdict { blocks, cause, quarantine }, remote_blocks } =
            match &self.join {
                Some(join) => join.join(remote),
                None => Joined { remote_blocks: remote.blocks, verdict: remote },
            };
        let (whole, is_fetch) =
            (cause.is_none(), self.join.as_ref().is_some_and(|join| join.is_fetch()));
        let table = self.join.as_ref().map_or(&self.table, |join| &join.table);
        let usable = !is_fetch && lease.pool().is_usable(table, whole);
        let tokens = table.extent(self.extent.target_block).tokens_of(0..blocks).len();
        if quarantine {
            // A fetch leases only the slots that peers write.
            lease.quarantine_after(if is_fetch { remote_blocks } else { blocks } as usize);
            self.report_quarantine(&lease);
            self.lease = Some(lease);
        } else {
            drop(lease);
        }
        let received = self.bytes(remote_blocks, whole);
        let local = self.join.as_mut().map_or(0, |join| {
            let remote_tokens = self.extent.tokens_of(0..remote_blocks).len();
            join.commit(
                &mut self.ticket,
                (blocks, tokens - remote_tokens),
                (remote_blocks, received),
            )
        });
        self.join.take_if(|_| !quarantine);
        self.ticket.answer(blocks, cause, |outcome| {
            outcome.transmissions.extend(self.legs.iter().map(|leg| {
                let (blocks, bytes, last) = leg.reported;
                let duration = last.zip(ready).map(|(end, start)| end - start).unwrap_or_default();
                Transmission {
                    blocks,
                    bytes,
                    duration,
                    ..leg.source.connection.transmission(leg.lane)
                }
            }));
            let written = self.legs.iter().fold(0, |sum, leg| leg.reported.1.saturating_add(sum));
            (outcome.bytes, outcome.discarded_bytes) =
                (received + local, written.saturating_sub(received));
            outcome.usable_tokens = if usable { tokens as u32 } else { 0 };
            outcome.payload = if whole { std::mem::take(&mut self.payload.1) } else { Vec::new() };
            // The store's slots are not the caller's to look after.
            outcome.quarantine.take_if(|_| is_fetch);
        });
    }

    fn bytes(&self, blocks: u32, with_state: bool) -> u64 {
        self.legs.iter().map(|leg| leg.cost.bytes(&self.extent, blocks, with_state)).sum()
    }

    fn report_quarantine(&mut self, lease: &Lease) {
        let quarantine = Quarantine { slots: lease.named_slots().into(), lifted: Arc::default() };
        self.core.shared.ledger.stats().quarantined_slots += quarantine.len();
        self.ticket.quarantine = Some(quarantine);
    }

    fn lift_quarantine(&mut self) {
        if let Some(verdict) = self.join.as_mut().and_then(|join| join.deferred.as_mut()) {
            verdict.quarantine = false;
            return;
        }
        (self.lease, self.join) = (None, None);
        self.ticket.end_quarantine(&self.core.shared, Sequel::Quiesced);
        if let Some(quarantine) = &self.ticket.quarantine {
            self.core.shared.ledger.stats().quarantined_slots -= quarantine.len();
            quarantine.lifted.keep(());
        }
    }

    fn seek_proof(&self, leg: usize, context: &mut Context<Self>) {
        let source = &self.legs[leg].source;
        let seeking =
            proof::seek(Rc::clone(&self.core), source.address, Rc::clone(&source.connection));
        context.spawn(seeking.into_actor(self).map(move |proof, session, context| {
            let (source, id) = (&mut session.legs[leg].source, session.id);
            match proof {
                Proof::Stopped => session.machine.source_stopped(leg, source.connection.closed()),
                Proof::Reconnected(connection) => {
                    let route = Route { session: context.address(), leg, landing: None };
                    connection.deliveries.borrow_mut().insert(id, route);
                    connection.send(&Message::Probe { session: id, cause: Cause::Cancelled });
                    source.connection = connection;
                }
            }
            session.act(context);
        }));
    }

    fn act(&mut self, context: &mut Context<Self>) {
        if let Some(cause) = self.machine.cause().filter(|cause| !cause.is_shortfall()) {
            self.ticket.note(|| Event::Stopped(cause.clone()));
        }
        while let Some(action) = self.machine.next_action() {
            match action {
                TargetAction::Format => context.notify(TargetInput::Format),
                TargetAction::Preprocess => context.notify(TargetInput::Preprocess),
                TargetAction::Postprocess(verdict) => {
                    context.notify(TargetInput::Postprocess(verdict))
                }
                TargetAction::LiftQuarantine => context.notify(TargetInput::LiftQuarantine),
                TargetAction::Probe(leg, cause) => {
                    self.legs[leg]
                        .source
                        .connection
                        .send(&Message::Probe { session: self.id, cause });
                }
                TargetAction::SeekProof(leg) => self.seek_proof(leg, context),
                TargetAction::StartGrace => {
                    context.notify_later(TargetInput::GraceOver, GRACE);
                }
            }
        }
    }
}

impl Actor for TargetSession {
    type Context = Context<Self>;
}

impl Handler<TargetInput> for TargetSession {
    type Result = ();

    fn handle(&mut self, input: TargetInput, context: &mut Context<Self>) {
        let step = || match input {
            TargetInput::Format => self.format(),
            TargetInput::Preprocess => self.preprocess(),
            TargetInput::WriteDone(leg, done) => self.write_done(leg, done),
            TargetInput::Postprocess(verdict) => self.postprocess(verdict),
            TargetInput::LiftQuarantine => self.lift_quarantine(),
            TargetInput::Checksum(leg, slice, sum) => self.checksum(leg, &slice, sum),
            TargetInput::PeerLost(leg, cause) => self.machine.peer_lost(leg, cause),
            TargetInput::Abort(cause) => self.abort(cause),
            TargetInput::Copied(report) => self.copied(*report),
            TargetInput::GraceOver => self.machine.grace_over(),
        };
        // The session outlives a panic, since only it can get proof and give its slots back (S3).
        if catch_unwind(AssertUnwindSafe(step)).is_err() {
            self.abort(Cause::Internal("the session panicked".into()));
        }
        self.act(context);
        if self.lease.is_none() {
            context.stop();
        }
    }
}

impl Drop for TargetSession {
    fn drop(&mut self) {
        self.core.remove_session(self.ticket.id);
        for leg in &self.legs {
            leg.source.connection.deliveries.borrow_mut().remove(&self.id);
            if self.lease.is_some() {
                leg.source
                    .connection
                    .send(&Message::Probe { session: self.id, cause: Cause::Cancelled });
            }
        }
        self.join.take_if(|join| join.is_copying());
        // A shutdown has cut the session short, and no proof can come any more. The
        // slots, and with them the pool's memory, are kept for ever (S3).
        if let Some(mut lease) = self.lease.take().filter(|_| self.machine.is_exposed()) {
            if self.ticket.quarantine.is_none() {
                lease.quarantine_after(0);
                self.report_quarantine(&lease);
            }
            self.ticket.end_quarantine(&self.core.shared, Sequel::Unresolved);
            std::mem::forget((lease, self.join.take()));
        }
    }
}
