//! The target's actor: it feeds [`TargetMachine`], and carries out what comes back.

mod conclusion;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use kvferry_transports::Link;
use kvferry_transports::memory::Stores;
use kvferry_transports::memory::cuda::Mark;

use super::join::Join;
use super::responder::Responder;
use super::table::{Mailbox, Session};
use crate::engine::Hint;
use crate::engine::command::Delivery;
use crate::engine::event_loop::Core;
use crate::formatter::{BlockTable, Cost, Extent, Plan, Side, Slice};
use crate::lanes::checksum;
use crate::lanes::gpus::Gpu;
use crate::lanes::packed::PackedReceiver;
use crate::ledger::Point;
use crate::peers::connection::{Connection, Route};
use crate::peers::proof::{self, Proof};
use crate::peers::routing::{self, Routes, Routing, Source};
use crate::pool::Lease;
use crate::protocol::{TargetAction, TargetMachine, Verdict, Watermarks};
use crate::store::{Entered, Report};
use crate::trace::{Counterpart, Event};
use crate::wire::{Message, RequestInfo, SessionId, WriteDone};
use crate::{Cause, Lane};

/// How long a stopping delivery waits for proof, before it reports its slots as quarantined. A
/// healthy source answers far sooner, so an ordinary cancel leaves no quarantine.
pub(crate) const GRACE: Duration = Duration::from_millis(250);

pub(crate) enum TargetInput {
    RequestInfo,
    Format,
    Preprocess,
    WriteDone(usize, WriteDone),
    Copied(Box<Report>),
    Postprocess(Verdict),
    Entered(Option<Box<Entered>>, Verdict),
    LiftQuarantine,
    Checksum(usize, Slice, u32),
    PeerLost(usize, Cause),
    Abort(Cause),
    GraceOver,
    Scattered(Option<Cause>),
    Overdue(Cause),
}

impl actix::Message for TargetInput {
    type Result = ();
}

pub(crate) struct TargetSession {
    core: Rc<Core>,
    id: SessionId,
    mailbox: Mailbox<Self>,
    machine: TargetMachine,
    table: Arc<BlockTable>,
    extent: Extent,
    /// On their way through the mailbox, whose messages must be `Send`.
    routes: Option<Result<Routes, Cause>>,
    /// Kept while its sources are being connected to.
    hint: Option<Arc<Hint>>,
    turn: u32,
    legs: Vec<Leg>,
    /// Replicas that were told of the request, and send nothing.
    silent: Vec<Rc<Connection>>,
    /// The payload of the highest source rank that sent one.
    payload: (u32, Vec<u8>),
    /// With this, `table`, `extent` and `machine` are of the peers' part alone.
    join: Option<Box<Join>>,
    /// Present for a pool on a device, until every chunk that was placed has reached it.
    gpu: Option<Rc<Gpu>>,
    /// Where this delivery's chunks begin in that GPU's work.
    since: Mark,
    /// The sources' verdict, while the store or the GPU is still writing.
    deferred: Option<Verdict>,
    /// Whether the store is entering the blocks that a fetch has received.
    entering: bool,
    lease: Option<Lease>,
    responder: Responder,
}

struct Leg {
    source: Source,
    plan: Option<Rc<Plan<1>>>,
    cost: Cost,
    /// The lane that the source took, which may be packed where another was allowed.
    lane: Lane,
    /// What has passed its checksum, if the connection uses them.
    checked: Option<Watermarks>,
    /// Blocks and bytes that the source has reported, and when it last did.
    reported: (u32, u64, Option<Instant>),
}

impl TargetSession {
    pub(crate) fn launch(
        core: &Rc<Core>,
        Delivery { sources, table, mut join, lease, mut responder }: Delivery,
    ) {
        let (id, pool, mut context) = (responder.id, Arc::clone(lease.pool()), Context::new());
        let mailbox = Rc::new(context.address());
        core.sessions.add(id, Session::Target(Rc::clone(&mailbox)), responder.deadline);
        let (extent, copying) =
            (table.extent(pool.block_tokens()), join.as_mut().and_then(|join| join.take_pending()));
        let (event, gpu) = (responder.after.take(), core.gpus.of(&pool.region));
        let mut session = Self {
            core: Rc::clone(core),
            mailbox,
            id: SessionId { incarnation: core.shared.incarnation, counter: id },
            machine: TargetMachine::new(extent.blocks()),
            extent,
            table,
            routes: None,
            hint: None,
            turn: 0,
            legs: Vec::with_capacity(1),
            silent: Vec::new(),
            payload: (0, Vec::new()),
            join,
            since: gpu.as_ref().map(|gpu| gpu.scatter_queue.borrow().mark()).unwrap_or_default(),
            gpu,
            deferred: None,
            entering: false,
            lease: Some(lease),
            responder,
        };
        if event.is_none() {
            session.route(sources, &mut context);
        } else {
            context.spawn(core.after(event).into_actor(&session).map(
                |happened, session, context| match happened {
                    Ok(()) => {
                        session.join.iter().for_each(|join| join.proceed());
                        session.route(sources, context);
                    }
                    Err(cause) => context.notify(TargetInput::Abort(cause)),
                },
            ));
        }
        if let Some(copying) = copying {
            let copied = |report, _: &mut Self, context: &mut Context<Self>| {
                context.notify(TargetInput::Copied(Box::new(report)))
            };
            context.spawn(copying.report().into_actor(&session).map(copied));
        }
        context.run(session);
    }

    fn route(&mut self, sources: Option<Arc<Hint>>, context: &mut Context<Self>) {
        let Some(pool) = self.lease.as_ref().map(Lease::pool) else { return };
        match routing::route(&self.core, sources.as_ref(), pool) {
            Routing::Known(routes) => self.take_routes(Ok(routes)),
            Routing::Pending(routing) => {
                self.hint = sources;
                context.spawn(
                    routing.into_actor(self).map(|routes, session, _| session.take_routes(routes)),
                );
            }
        }
    }

    fn take_routes(&mut self, routes: Result<Routes, Cause>) {
        (self.routes, self.hint) = (Some(routes), None);
        self.mailbox.do_send(TargetInput::RequestInfo);
    }

    fn request_info(&mut self, context: &mut Context<Self>) {
        let Routes { turn, sources } = match self.routes.take() {
            Some(Ok(routes)) => routes,
            Some(Err(cause)) => return self.machine.abort(cause),
            None => return,
        };
        let Some(lease) = self.lease.as_ref().filter(|_| self.machine.is_routing()) else { return };
        if let Some(lost) = sources.iter().find(|source| !source.connection.link.is_open()) {
            return self.machine.abort(lost.connection.closed());
        }
        // A request may be 32 MiB, so a burst of them must not pile up unsent (S8).
        let mut links = sources.iter().map(|source| &source.connection.link);
        if let Some(room) = links.find(|link| link.is_congested()).map(Link::uncongested) {
            let retry = move |(), session: &mut Self, _: &mut _| {
                session.take_routes(Ok(Routes { turn, sources }));
            };
            context.spawn(room.into_actor(self).map(retry));
            return;
        }
        let speaking = sources.iter().filter(|source| !source.share.is_silent());
        let model = &self.core.settings().model;
        self.machine.requested(speaking.map(|s| (s.lane, self.table.wants_state(model, &s.share))));
        for source in sources.iter().cloned() {
            source.connection.send(&Message::RequestInfo(RequestInfo {
                session: self.id,
                request_id: self.responder.request_id.clone(),
                pool: lease.pool().id,
                table: Arc::clone(&self.table),
                turn,
                lane: source.lane,
                priority: self.responder.priority,
                timeout: self.responder.time_left(),
                trace: self.responder.context,
                stored: self.responder.stored,
            }));
            if source.share.is_silent() {
                self.silent.push(source.connection);
                continue;
            }
            let (incarnation, session) =
                (source.connection.peer.incarnation, [self.id.incarnation, self.id.counter]);
            self.responder.trace(|trace_record| {
                trace_record.counterparts.push(Counterpart { incarnation, session, context: None })
            });
            let route =
                Route { session: Rc::clone(&self.mailbox), leg: self.legs.len(), landing: None };
            source.connection.deliveries.borrow_mut().insert(self.id, route);
            let unchecked = || Watermarks::new(&source.share.layers, self.extent.blocks());
            let (lane, checked) = (source.lane, source.connection.peer.checksums.then(unchecked));
            let (plan, cost, reported) = Default::default();
            self.legs.push(Leg { source, plan, cost, lane, checked, reported });
        }
        self.turn = turn;
        self.responder.record.stamp(Point::RequestInfo);
    }

    fn format(&mut self) {
        let Some(pool) = self.lease.as_ref().map(Lease::pool) else { return };
        #[cfg(test)]
        assert_ne!(self.responder.request_id, "panic at the target");
        self.responder.record.stamp(Point::FormatterStart);
        let own = Side { shard: &self.core.settings().shard, layout: &pool.layout };
        for Leg { source, plan, cost, .. } in &mut self.legs {
            let make = || Plan::unpacking(&pool.model, &source.share, own);
            let unpacking =
                plan.insert(source.connection.unpacking.get_or((pool.id, self.turn), make));
            *cost = unpacking.cost(&self.extent, &self.table.slots);
        }
        self.responder.record.stamp(Point::FormatterEnd);
        self.machine.formatted();
    }

    /// No chunk can arrive before this, since actix empties the mailbox in the poll that sent the requests.
    fn preprocess(&mut self) {
        let Some(pool) = self.lease.as_ref().map(Lease::pool) else { return };
        let stores = Stores::for_transfer(self.bytes(u32::MAX, true));
        // Whatever lane was agreed, a source may find that its pool needs the packed one.
        for leg in &self.legs {
            let landing = leg.plan.clone().map(|plan| PackedReceiver {
                plan,
                extent: self.extent.clone(),
                table: Arc::clone(&self.table),
                region: Arc::clone(&pool.region),
                stores,
                gpu: self.gpu.clone(),
                placed: Watermarks::new(&leg.source.share.layers, self.extent.blocks()),
                cursor: None,
                burst: None,
            });
            let mut deliveries = leg.source.connection.deliveries.borrow_mut();
            deliveries.entry(self.id).and_modify(|route| route.landing = landing);
        }
        self.responder.record.stamp(Point::Ready);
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
        self.responder.note(|| Event::WriteDoneReceived { peer, blocks, last });
        (reported.0, reported.2) = (done.completed_count.max(reported.0), Some(now));
        if let Some(burst) = done.burst {
            // The source times its sending, and only this end sees how long arriving took.
            let arriving =
                landing.and_then(|landing| landing.burst.take()).map(|it| it.duration(now));
            let moving = burst.max(arriving.unwrap_or_default());
            self.responder
                .record
                .moved(now - moving.min(now - self.responder.record.started())..now);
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
        let Some(lease) = self.lease.as_ref().filter(|_| self.responder.quarantine.is_none())
        else {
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

    fn seek_proof(&self, leg: usize, context: &mut Context<Self>) {
        let source = &self.legs[leg].source;
        let seeking =
            proof::seek(Rc::clone(&self.core), source.address, Rc::clone(&source.connection));
        context.spawn(seeking.into_actor(self).map(move |proof, session, context| {
            let (source, id) = (&mut session.legs[leg].source, session.id);
            match proof {
                Proof::Stopped => session.machine.source_stopped(leg, source.connection.closed()),
                Proof::Reconnected(connection) => {
                    let route = Route { session: Rc::clone(&session.mailbox), leg, landing: None };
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
            self.responder.note(|| Event::Stopped(cause.clone()));
        }
        while let Some(action) = self.machine.next_action() {
            match action {
                TargetAction::Format => self.mailbox.do_send(TargetInput::Format),
                TargetAction::Preprocess => self.mailbox.do_send(TargetInput::Preprocess),
                TargetAction::Postprocess(verdict) => {
                    self.mailbox.do_send(TargetInput::Postprocess(verdict))
                }
                TargetAction::LiftQuarantine => self.mailbox.do_send(TargetInput::LiftQuarantine),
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
            TargetInput::RequestInfo => self.request_info(context),
            TargetInput::Format => self.format(),
            TargetInput::Preprocess => self.preprocess(),
            TargetInput::WriteDone(leg, done) => self.write_done(leg, done),
            TargetInput::Postprocess(verdict) => self.postprocess(verdict, context),
            TargetInput::Entered(entered, verdict) => self.entered(entered.map(|it| *it), verdict),
            TargetInput::LiftQuarantine => self.settle(),
            TargetInput::Scattered(failure) => self.scattered(failure),
            TargetInput::Overdue(cause) => self.give_up(cause),
            TargetInput::Checksum(leg, slice, sum) => self.checksum(leg, &slice, sum),
            TargetInput::PeerLost(leg, cause) => self.machine.peer_lost(leg, cause),
            TargetInput::Abort(cause) => self.abort(cause, context),
            TargetInput::Copied(report) => self.copied(*report),
            TargetInput::GraceOver => self.machine.grace_over(),
        };
        // The session outlives a panic, since only it can get proof and give its slots back (S3).
        if catch_unwind(AssertUnwindSafe(step)).is_err() {
            self.abort(Cause::Internal("the session panicked".into()), context);
        }
        self.act(context);
        if self.lease.is_none() {
            context.stop();
        }
    }
}
