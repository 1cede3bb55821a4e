//! The target's actor: it feeds [`TargetMachine`], and carries out what comes back.

mod chunks;
mod conclusion;
mod search;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, ActorContext, ActorFutureExt, Handler, WrapFuture};
use kvferry_transports::Link;
use kvferry_transports::memory::cuda::Mark;
use kvferry_transports::memory::{Stores, Strided};
use kvferry_transports::reads::Chunk;
use smallvec::SmallVec;

use super::join::Join;
use super::responder::{QuarantineGuard, Responder};
use super::table::{GRACE, LONG_BYTES, Registration, SessionTable};
use crate::actor::{Actors, Context, LocalActor, Mailbox, Spawner};
use crate::formatter::{BlockTable, Cost, Extent, Plan, Side};
use crate::lanes::{Gpu, Gpus, Receiver};
use crate::ledger::Point;
use crate::peers::{
    Connection, FromSource, Hint, Inbox, Route, Router, Routes, Routing, Source, WriteProof,
};
use crate::pool::Lease;
use crate::protocol::{Candidate, LegTerms, TargetAction, TargetMachine, Verdict};
use crate::settings::Settings;
use crate::store::{Entered, Report};
use crate::trace::{Counterpart, Event};
use crate::wire::{Message, RequestInfo, SessionId, WriteDone};
use crate::{Cause, Lane};
use search::Search;

/// The services that deliveries use.
pub(crate) struct TargetContext {
    pub(crate) settings: Arc<Settings>,
    pub(crate) spawner: Rc<Spawner<TargetSession>>,
    pub(crate) actors: Rc<Actors>,
    pub(crate) incarnation: u64,
    pub(crate) sessions: Rc<SessionTable>,
    pub(crate) router: Rc<Router>,
    pub(crate) proof: WriteProof,
    pub(crate) gpus: Rc<Gpus>,
    /// The list that every delivery uses for its current chunk.
    pub(crate) boxes: RefCell<Vec<Strided<1>>>,
}

pub(crate) struct Delivery {
    /// With `None`, the keys of `table` are looked up in the directory, if there is one.
    pub(crate) sources: Option<Arc<Hint>>,
    /// What is asked of the sources.
    pub(crate) table: Arc<BlockTable>,
    /// It is dropped before the lease, since the store may be writing to the slots.
    pub(crate) join: Option<Box<Join>>,
    pub(crate) lease: Lease,
    pub(crate) responder: Responder,
}

impl Delivery {
    /// Drops a delivery that will not run. Its slots and its outcome wait for the store's workers (S3).
    pub(crate) fn discard(mut self) {
        if let Some(job) = self.join.as_mut().and_then(|join| join.take_job()) {
            job.cancel_keeping(self);
        }
    }
}

pub(crate) enum TargetInput {
    Located(Vec<Candidate>),
    /// The directory, or a holder that had sent this many bytes, has had its time.
    Stalled(Option<u64>),
    /// The attempts so far have brought this many blocks.
    NextAttempt(u32),
    RequestInfo(Result<Routes, Cause>),
    Format,
    Preprocess,
    /// The number is that of the source's leg.
    Source(usize, FromSource),
    /// Other threads have begun to read a chunk of this leg.
    Reading(usize, Arc<Chunk>),
    ChunkRead(usize),
    ReadsStopped(usize),
    Copied(Box<Report>),
    Postprocess(Verdict),
    Entered(Option<Box<Entered>>, Verdict),
    LiftQuarantine,
    Stop(Cause),
    GraceOver,
    Summed(Option<Cause>),
    Scattered(Option<Cause>),
    Overdue(Cause),
}

impl actix::Message for TargetInput {
    type Result = ();
}

pub(crate) struct TargetSession {
    services: Rc<TargetContext>,
    id: SessionId,
    machine: TargetMachine,
    table: Arc<BlockTable>,
    extent: Extent,
    /// It is kept while its sources are being connected to.
    hint: Option<Arc<Hint>>,
    turn: u32,
    legs: SmallVec<[Leg; 1]>,
    /// How to write chunks. They are taken only while this is set, from preprocess to the verdict (S3).
    stores: Option<Stores>,
    /// Replicas that were told of the request and send nothing. The machine numbers them after `legs`.
    silent: Vec<Rc<Connection>>,
    /// The payload of the highest source rank that sent one.
    payload: (u32, Vec<u8>),
    /// With this, `table`, `extent` and `machine` are of the peers' part alone.
    join: Option<Box<Join>>,
    /// With this, `id`, `table`, `extent`, `machine` and the legs are of the latest attempt.
    search: Option<Box<Search>>,
    /// It is present for a pool on a device, until every chunk that was placed has reached it.
    gpu: Option<Rc<Gpu>>,
    /// Where this delivery's chunks begin in that GPU's work.
    since: Mark,
    /// What the sources have said since a checksum that waits for the GPU, which comes first.
    postponed: Vec<(usize, FromSource)>,
    /// The sources' verdict, while the store or the GPU is still writing.
    deferred: Option<Verdict>,
    /// Whether the store is entering the blocks that a fetch has received.
    entering: bool,
    lease: Option<Lease>,
    quarantine: Option<QuarantineGuard>,
    responder: Responder,
    registration: Registration,
}

struct Leg {
    source: Source,
    plan: Option<Rc<Plan<1>>>,
    cost: Cost,
    /// The lane that the source took, which may be packed or staged where another was allowed.
    lane: Lane,
    receiver: Receiver,
    /// Blocks and bytes that the source has reported, and when it last did.
    reported: (u32, u64, Option<Instant>),
}

impl TargetSession {
    /// A delivery that is `stopped` from the start asks nothing of its sources.
    pub(crate) fn launch(services: &Rc<TargetContext>, delivery: Delivery, stopped: Option<Cause>) {
        let Delivery { sources, table, mut join, lease, mut responder } = delivery;
        let (pool, context) = (lease.pool(), services.spawner.context());
        stopped.into_iter().for_each(|cause| context.notify(TargetInput::Stop(cause)));
        let registration =
            services.sessions.add_request(&responder, context.address(), sources.as_deref());
        let (extent, copying) =
            (table.extent(pool.block_tokens()), join.as_mut().and_then(|join| join.take_pending()));
        let (event, gpu) = (responder.after.take(), services.gpus.of(&pool.region));
        let locator = services.settings.locator.as_ref();
        let locator = locator.filter(|_| sources.is_none() && !table.keys.is_empty());
        let mut session = Self {
            search: locator.map(|locator| Search::new(locator, &table)),
            services: Rc::clone(services),
            id: SessionId { incarnation: services.incarnation, counter: responder.id() },
            machine: TargetMachine::new(extent.blocks()),
            extent,
            table,
            hint: None,
            turn: 0,
            legs: SmallVec::new(),
            stores: None,
            silent: Vec::new(),
            payload: (0, Vec::new()),
            join,
            since: gpu.as_ref().map(|gpu| gpu.scatter_queue.borrow().mark()).unwrap_or_default(),
            gpu,
            postponed: Vec::new(),
            deferred: None,
            entering: false,
            lease: Some(lease),
            quarantine: None,
            responder,
            registration,
        };
        if event.is_none() {
            session.route(sources, &context);
        } else {
            context.spawn(services.gpus.after(event).into_actor(&session).map(
                |happened, session, context| match happened {
                    Ok(()) => {
                        session.join.iter().for_each(|join| join.proceed());
                        session.route(sources, context);
                    }
                    Err(cause) => context.notify(TargetInput::Stop(cause)),
                },
            ));
        }
        if let Some(copying) = copying {
            context.notify_after(copying.report(), |report| TargetInput::Copied(Box::new(report)));
        }
        context.run(session);
    }

    fn route(&mut self, sources: Option<Arc<Hint>>, context: &Context<Self>) {
        let Some(pool) = self.lease.as_ref().map(Lease::pool) else { return };
        if let Some(search) = self.search.as_ref().filter(|_| sources.is_none()) {
            return self.locate(search, context);
        }
        match self.services.router.route(sources.as_ref(), pool) {
            Routing::Known(routes) => context.notify(TargetInput::RequestInfo(Ok(routes))),
            Routing::Pending(routing) => {
                self.hint = sources;
                context.notify_after(routing, TargetInput::RequestInfo);
            }
        }
    }

    fn request_info(&mut self, routes: Result<Routes, Cause>, context: &Context<Self>) {
        self.hint = None;
        let Routes { turn, sources } = match routes {
            Ok(routes) => routes,
            Err(cause) => return self.machine.abort(cause),
        };
        let Some(lease) = self.lease.as_ref().filter(|_| self.machine.is_routing()) else { return };
        if let Some(lost) = sources.iter().find(|source| !source.connection.link.is_open()) {
            return self.machine.abort(lost.connection.closed());
        }
        if let Some(stranger) = self.search.as_ref().and_then(|it| it.stranger(&sources)) {
            return self.machine.abort(Cause::StaleRoute(stranger.address));
        }
        let is_old = |source: &Source| !source.connection.peer.has_version_2();
        if self.table.windows_from > 0 && sources.iter().any(is_old) {
            let reason = "a source of wire version 1 sends only whole windows; upgrade it, or \
                          leave out `Blocks::windows_from`";
            return self.machine.abort(Cause::Refused(reason.into()));
        }
        // A request may be 32 MiB, so a burst of them must not pile up unsent (S8).
        let mut links = sources.iter().map(|source| &source.connection.link);
        if let Some(room) = links.find(|link| link.is_congested()).map(Link::uncongested) {
            let retry = move |()| TargetInput::RequestInfo(Ok(Routes { turn, sources }));
            return context.notify_after(room, retry);
        }
        self.machine.requested(sources.iter().map(|Source { connection, share, lane, .. }| {
            let owes_state = self.table.wants_state(&self.services.settings.model, share);
            LegTerms::new(*lane, connection.peer.has_version_2(), owes_state, share.is_silent())
        }));
        for (leg, source) in sources.iter().cloned().enumerate() {
            let lane = source.lane_now();
            source.connection.send(&Message::RequestInfo(RequestInfo {
                session: self.id,
                request_id: self.responder.request_id.as_str().into(),
                pool: lease.pool().id,
                table: Arc::clone(&self.table),
                turn,
                lane,
                priority: self.responder.priority,
                timeout: self.responder.deadline.saturating_duration_since(Instant::now()),
                trace: self.responder.context.clone(),
                stored: self.responder.stored,
                avoids_ring: matches!(lane, Lane::Put | Lane::Staged)
                    && source.connection.inbox.is_exhausted(&lease.pool().region),
            }));
            self.add_route(&source.connection, leg, context);
            if source.share.is_silent() {
                self.silent.push(source.connection);
                continue;
            }
            let (incarnation, session) =
                (source.connection.peer.incarnation, [self.id.incarnation, self.id.counter]);
            self.responder.trace(|trace_record| {
                trace_record.counterparts.push(Counterpart { incarnation, session, context: None })
            });
            let (layers, checksums) = (&source.share.layers, source.connection.peer.checksums);
            let receiver = Receiver::new(layers, self.extent.blocks(), checksums);
            let (plan, cost, reported) = Default::default();
            self.legs.push(Leg { source, plan, cost, lane, receiver, reported });
        }
        self.turn = turn;
        self.responder.record.stamp(Point::RequestInfo);
    }

    fn add_route(&self, connection: &Connection, leg: usize, context: &Context<Self>) {
        let route = Route::new(context.address(), leg);
        connection.deliveries.borrow_mut().insert(self.id, route);
    }

    /// The connection of each leg, in the machine's order.
    fn connections(&self) -> impl Iterator<Item = &Rc<Connection>> {
        self.legs.iter().map(|leg| &leg.source.connection).chain(&self.silent)
    }

    fn remove_routes(&self) {
        for connection in self.connections() {
            let route = connection.deliveries.borrow_mut().remove(&self.id);
            if route.is_some_and(|route| route.owes_confirmation) {
                connection.send(&Message::Confirm { session: self.id });
            }
        }
        self.legs.iter().filter_map(|leg| leg.receiver.gate()).for_each(|gate| _ = gate.close());
    }

    fn send(&self, leg: usize, message: &Message) {
        self.connections().nth(leg).inspect(|connection| connection.send(message));
    }

    fn format(&mut self) {
        let Some(pool) = self.lease.as_ref().map(Lease::pool) else { return };
        #[cfg(test)]
        assert_ne!(self.responder.request_id, "panic at the target");
        self.responder.record.stamp(Point::FormatterStart);
        let own = Side { shard: &self.services.settings.shard, layout: &pool.layout };
        for Leg { source, plan, cost, .. } in &mut self.legs {
            let make = || Plan::unpacking(&pool.model, &source.share, own);
            let unpacking =
                plan.insert(source.connection.unpacking.get_or((pool.id, self.turn), make));
            *cost = unpacking.cost(&self.extent, &self.table.slots);
        }
        self.responder.record.stamp(Point::FormatterEnd);
        self.machine.formatted();
    }

    /// No chunk can arrive before this, since it runs in the turn that sent the requests.
    fn preprocess(&mut self) {
        let bytes = self.cost().bytes(&self.extent, u32::MAX, true);
        self.stores = Some(Stores::for_transfer(bytes));
        if let Some(lease) = self.lease.as_ref().filter(|_| bytes >= LONG_BYTES) {
            self.registration.set_waits_long(true);
            for leg in &self.legs {
                self.services
                    .router
                    .explain_slow_lane((&leg.source, leg.lane), &lease.pool().region);
            }
        }
        self.responder.record.stamp(Point::Ready);
        self.machine.preprocessed();
    }

    fn receive(&mut self, leg: usize, event: FromSource, context: &Context<Self>) {
        if self.postponed.is_empty() {
            let summing = matches!(event, FromSource::Checksum(..)).then(|| self.summing(leg));
            let Some(summing) = summing.flatten() else { return self.take_event(leg, event) };
            context.notify_after(summing.passed(), |it| {
                TargetInput::Summed(it.err().map(Cause::from))
            });
        }
        self.postponed.push((leg, event));
    }

    fn summed(&mut self, failure: Option<Cause>, context: &Context<Self>) {
        failure.into_iter().for_each(|cause| self.machine.abort(cause));
        let mut events = std::mem::take(&mut self.postponed).into_iter();
        events.next().into_iter().for_each(|(leg, checksum)| self.take_event(leg, checksum));
        events.for_each(|(leg, event)| self.receive(leg, event, context));
    }

    fn take_event(&mut self, leg: usize, event: FromSource) {
        match event {
            FromSource::Matched => self.connections().nth(leg).map_or((), |it| self.confirm(it)),
            FromSource::NoOffer => self.machine.no_offer(leg),
            FromSource::ReadyToWrite => self.machine.ready_to_write(leg),
            FromSource::Checksum(slice, sum) => self.check(leg, &slice, sum),
            FromSource::WriteDone(done) => self.write_done(leg, done),
            FromSource::Lost(cause) => self.machine.peer_lost(leg, cause),
        }
    }

    fn confirm(&self, connection: &Connection) {
        let mut deliveries = connection.deliveries.borrow_mut();
        if deliveries.get_mut(&self.id).is_some_and(|it| std::mem::take(&mut it.owes_confirmation))
        {
            connection.send(&Message::Confirm { session: self.id });
        }
    }

    fn write_done(&mut self, index: usize, done: WriteDone) {
        let Some(Leg { source, lane, receiver, reported, .. }) = self.legs.get_mut(index) else {
            self.machine.write_done(index, &done, None);
            return;
        };
        let now = Instant::now();
        *lane =
            done.lane.filter(|taken| matches!(taken, Lane::Packed | Lane::Staged)).unwrap_or(*lane);
        // These bytes moved even if their blocks do not count (S7).
        reported.1 = done.bytes.max(reported.1);
        let seen = receiver.seen(matches!(lane, Lane::Mapped | Lane::Put));
        if !self.machine.write_done(index, &done, seen) {
            return;
        }
        let (peer, blocks, last) = (index, done.completed_count, done.last.is_some());
        self.responder.note(|| Event::WriteDoneReceived { peer, blocks, last });
        (reported.0, reported.2) = (done.completed_count.max(reported.0), Some(now));
        if let Some(burst) = done.burst {
            // The source times its sending, and only this end sees how long arriving took.
            let arriving = receiver.end_burst(now);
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

    fn seek_proof(&self, leg: usize, context: &mut Context<Self>) {
        let source = &self.legs[leg].source;
        let seeking =
            self.services.proof.clone().seek(source.address, Rc::clone(&source.connection));
        context.spawn(seeking.into_actor(self).map(move |reconnected, session, context| {
            if let Some(connection) = reconnected {
                session.add_route(&connection, leg, context);
                session.legs[leg].source.connection = connection;
                session.send(leg, &Message::Probe { session: session.id, cause: Cause::Cancelled });
            } else {
                session.machine.source_stopped(leg, session.legs[leg].source.connection.closed());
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
                TargetAction::Format => context.notify(TargetInput::Format),
                TargetAction::Preprocess => context.notify(TargetInput::Preprocess),
                TargetAction::Postprocess(verdict) => {
                    context.notify(TargetInput::Postprocess(verdict))
                }
                TargetAction::LiftQuarantine => context.notify(TargetInput::LiftQuarantine),
                TargetAction::Grant(leg) => self.send(leg, &Message::Grant { session: self.id }),
                TargetAction::Probe(leg, cause) => {
                    self.send(leg, &Message::Probe { session: self.id, cause })
                }
                TargetAction::StopReading(leg) => self.stop_reading(leg, context),
                TargetAction::SeekProof(leg) => self.seek_proof(leg, context),
                TargetAction::StartGrace => {
                    context.notify_later(TargetInput::GraceOver, GRACE);
                }
            }
        }
    }
}

impl Inbox<Cause> for Mailbox<TargetSession> {
    fn tell(&self, cause: Cause) {
        self.send(TargetInput::Stop(cause));
    }
}

impl Actor for TargetSession {
    type Context = Context<Self>;
}

impl LocalActor for TargetSession {
    type Input = TargetInput;
}

impl Handler<TargetInput> for TargetSession {
    type Result = ();

    fn handle(&mut self, input: TargetInput, context: &mut Context<Self>) {
        let step = || match input {
            TargetInput::Located(found) => self.located(found, context),
            TargetInput::Stalled(since) => self.check_progress(since, context),
            TargetInput::NextAttempt(received) => self.next_attempt(received, context),
            TargetInput::RequestInfo(routes) => self.request_info(routes, context),
            TargetInput::Format => self.format(),
            TargetInput::Preprocess => self.preprocess(),
            TargetInput::Source(leg, event) => self.receive(leg, event, context),
            TargetInput::Summed(failure) => self.summed(failure, context),
            TargetInput::Reading(leg, chunk) => {
                context.notify_after(chunk.finished(), move |()| TargetInput::ChunkRead(leg));
            }
            TargetInput::ChunkRead(leg) => self.chunk_read(leg),
            TargetInput::ReadsStopped(leg) => self.machine.reads_stopped(leg),
            TargetInput::Postprocess(verdict) => self.postprocess(verdict, context),
            TargetInput::Entered(entered, verdict) => {
                self.entered(entered.map(|it| *it), verdict, context)
            }
            TargetInput::LiftQuarantine => self.settle(context),
            TargetInput::Scattered(failure) => self.scattered(failure, context),
            TargetInput::Overdue(cause) => self.give_up(cause),
            TargetInput::Stop(cause) => self.abort(cause, context),
            TargetInput::Copied(report) => self.copied(*report, context),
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
