//! The peer actor: checks what one peer says (S6), and hands it to the sessions.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Instant;

use actix::{
    Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, SpawnHandle,
    WrapFuture,
};
use foldhash::HashMap;
use kvferry_transports::memory::Strided;
use kvferry_transports::{Receiver, TransportError};
use tokio::sync::watch;

use super::connection::{Connection, Serving};
use super::warnings::Fallback;
use crate::engine::event_loop::Core;
use crate::formatter::{Share, counterparts, turns};
use crate::lanes::remote_pool::{Announced, Means, RemotePool};
use crate::sessions::delivery::TargetInput;
use crate::sessions::matching::Claim;
use crate::sessions::source::SourceInput;
use crate::wire::{ChunkHeader, Message, RequestInfo, SessionId, WriteDone};
use crate::{Cause, Lane, limits};

pub(crate) struct Peer {
    core: Rc<Core>,
    connection: Rc<Connection>,
    reason: TransportError,
    /// The pools that the peer has announced and not retired.
    pools: HashMap<u64, AnnouncedPool>,
}

struct AnnouncedPool {
    /// The search for its lane, which may be over.
    search: SpawnHandle,
    /// Closed once no device here maps it.
    witnesses: watch::Sender<()>,
}

pub(crate) enum PeerInput {
    Message(Option<Message>),
    Closed(TransportError),
}

impl actix::Message for PeerInput {
    type Result = ();
}

/// Chunks skip the mailbox, since they last only as long as the transport's call.
struct Arrivals {
    peer: Addr<Peer>,
    connection: Weak<Connection>,
    boxes: RefCell<Vec<Strided<1>>>,
}

impl Receiver for Arrivals {
    fn message(&self, bytes: &[u8]) {
        self.peer.do_send(PeerInput::Message(Message::decode(1, bytes).ok().flatten()));
    }

    fn data(&self, header: &[u8], body: &[u8]) {
        let Some(connection) = self.connection.upgrade() else { return };
        let placed = ChunkHeader::decode(header).is_some_and(|ChunkHeader { session, slice }| {
            let mut deliveries = connection.deliveries.borrow_mut();
            let landing = deliveries.get_mut(&session).and_then(|route| route.landing.as_mut());
            landing.is_none_or(|landing| {
                landing.place(&connection.link, slice, body, &mut self.boxes.borrow_mut())
            })
        });
        if !placed {
            connection
                .link
                .close(TransportError::Malformed("a chunk that does not fit its request"));
        }
    }

    fn closed(&self, reason: TransportError) {
        self.peer.do_send(PeerInput::Closed(reason));
    }
}

impl Peer {
    pub(crate) fn launch(core: &Rc<Core>, connection: &Rc<Connection>) {
        let peer = Self {
            core: Rc::clone(core),
            connection: Rc::clone(connection),
            reason: TransportError::Malformed("a message that could not be handled"),
            pools: HashMap::default(),
        };
        connection.link.deliver_to(Arrivals {
            peer: peer.start(),
            connection: Rc::downgrade(connection),
            boxes: RefCell::default(),
        });
    }

    fn dispatch(&mut self, message: Message, context: &mut Context<Self>) {
        let connection = &self.connection;
        match message {
            Message::Pool { id, layout, lanes, exports, on_device } => {
                let pool = Announced { layout, lanes, exports, on_device };
                if let Err(cause) = self.learn_pool(id, pool, context) {
                    self.connection.send(&Message::PoolLane { id, lane: Err(cause) });
                }
            }
            Message::PoolLane { id, lane } => {
                // Only the first answer counts: sessions rely on it to know if they are exposed.
                let announced = connection.announced.borrow();
                if let Some(answer) = announced.get(&id).filter(|answer| answer.borrow().is_none())
                {
                    answer.send_replace(Some(lane));
                }
            }
            Message::PoolRetired { id } => self.forget_pool(id, context),
            Message::PoolUnmapped { id } => drop(connection.lent.borrow_mut().remove(&id)),
            Message::RequestInfo(request) => {
                let session = request.session;
                // An offer that was made before this request was sent must be seen first.
                self.core.take_commands(usize::MAX);
                match self.check_request(request) {
                    Ok(Some(claim)) => self.core.matching.claim(&self.core, claim),
                    Ok(None) => {}
                    Err(cause) => {
                        connection.send(&Message::WriteDone(WriteDone::nothing(session, cause)))
                    }
                }
            }
            Message::WriteDone(done) => self.write_done(done),
            Message::Received { session } => {
                if let Some(Serving::Leg { source, leg, .. }) =
                    connection.claims.borrow().get(&session)
                {
                    source.do_send(SourceInput::Received(*leg));
                }
            }
            Message::Probe { session, cause } => self.probe(session, cause),
            Message::Checksum { session, slice, sum } => {
                if let Some(route) = connection.deliveries.borrow().get(&session) {
                    route.session.do_send(TargetInput::Checksum(route.leg, slice, sum));
                }
            }
            Message::Goodbye => {
                connection.said_goodbye.set(true);
                connection.link.close(TransportError::Closed);
            }
            _ => {}
        }
    }

    /// Mapping the pool may take long, so the peer is answered later. Other messages go on meanwhile.
    fn learn_pool(
        &mut self,
        id: u64,
        pool: Announced,
        context: &mut Context<Self>,
    ) -> Result<(), Cause> {
        let (settings, connection) = (self.core.settings(), Rc::clone(&self.connection));
        pool.layout.check(&settings.model, &connection.peer.shard).map_err(refused)?;
        crate::errors::check_limit("pools a peer", self.pools.len() + 1, limits::POOLS)
            .map_err(refused)?;
        if self.pools.contains_key(&id) {
            return Err(refused("its pool was announced twice"));
        }
        // A device that has just been given a pool must be known by now.
        self.core.take_commands(usize::MAX);
        let (forced, permit, devices) = (settings.lane, settings.permit, self.core.gpus.devices());
        let witnesses = watch::Sender::new(());
        let kept = witnesses.clone();
        let search = async move {
            let (link, peer) = (&*connection.link, &connection.peer);
            RemotePool::reach(pool, Means { link, peer, forced, devices, permit, witnesses }).await
        };
        let search = context.spawn(search.into_actor(self).map(move |pool, peer, context| {
            // actix may poll a cancelled future once more, and a retired pool must not come back.
            if peer.pools.get(&id).is_none_or(|known| known.search != context.handle()) {
                return;
            }
            let lane = pool.as_ref().map(RemotePool::lane).map_err(Cause::clone);
            peer.connection.remote_pools.borrow_mut().extend(pool.map(|pool| (id, Rc::new(pool))));
            peer.connection.send(&Message::PoolLane { id, lane });
        }));
        self.pools.insert(id, AnnouncedPool { search, witnesses: kept });
        Ok(())
    }

    fn forget_pool(&mut self, id: u64, context: &mut Context<Self>) {
        let (connection, pool) = (Rc::clone(&self.connection), self.pools.remove(&id));
        pool.iter().for_each(|pool| _ = context.cancel_future(pool.search));
        connection.remote_pools.borrow_mut().remove(&id);
        debug_assert!(
            connection.remote_pools.borrow().len() <= self.pools.len(),
            "a retired pool is still known"
        );
        tokio::task::spawn_local(async move {
            if let Some(pool) = pool {
                pool.witnesses.closed().await;
            }
            connection.send(&Message::PoolUnmapped { id });
        });
    }

    /// `None` for a request that is already being served.
    fn check_request(&self, request: RequestInfo) -> Result<Option<Claim>, Cause> {
        let (settings, connection) = (self.core.settings(), &self.connection);
        let (model, own, target) = (&settings.model, &settings.shard, &connection.peer.shard);
        if connection.claims.borrow().contains_key(&request.session) {
            return Ok(None);
        }
        if self.core.closing.get() {
            return Err(Cause::Shutdown);
        }
        let pool = connection.remote_pools.borrow().get(&request.pool).cloned();
        let pool = pool.ok_or_else(|| refused("its pool was never announced"))?;
        request.table.check_bounds(model, &pool.layout).map_err(refused)?;
        let expected = counterparts(own, target.parallelism());
        let in_order = request.session.incarnation == connection.peer.incarnation
            && request.request_id.len() <= limits::REQUEST_ID_BYTES
            && request.turn < turns(target, own.parallelism())
            && expected.contains(&target.position());
        if !in_order {
            return Err(refused("it is not one that this peer can make of this rank"));
        }
        // Only a request shows that the pool was not simply gone when it was to be mapped.
        if let Some(reason) = &pool.unmapped_because {
            self.core.warnings.warn_once(&connection.peer, Fallback::Lane, reason);
        }
        let share = connection
            .shares_out
            .get_or(request.turn, || Share::new(model, own, target, request.turn));
        let (connection, arrived) = (Rc::clone(connection), Instant::now());
        Ok(Some(Claim { connection, request, pool, share, claimants: expected.len(), arrived }))
    }

    fn write_done(&self, done: WriteDone) {
        let mut deliveries = self.connection.deliveries.borrow_mut();
        let route = deliveries.get_mut(&done.session);
        if done.burst.is_some() && done.lane == Some(Lane::Packed) {
            self.connection.send(&Message::Received { session: done.session });
        }
        if let Some(route) = route {
            route.session.do_send(TargetInput::WriteDone(route.leg, done));
        }
    }

    fn probe(&self, session: SessionId, cause: Cause) {
        let claims = self.connection.claims.borrow();
        match claims.get(&session) {
            Some(Serving::Leg { source, leg, ended }) => {
                source.do_send(SourceInput::Stop(*leg, cause.clone()));
                if *ended {
                    self.vouch_once_quiet(session, cause);
                }
            }
            Some(Serving::Waiting(request_id)) => {
                let request_id = request_id.clone();
                drop(claims);
                self.core.matching.withdraw(&self.core, &request_id, session, &cause);
            }
            None => self.vouch_once_quiet(session, cause),
        }
    }

    /// The session's leg has ended, or belonged to a link that is closed, so it starts no more
    /// writes. Those that it did start must have landed or died with their link (S3).
    fn vouch_once_quiet(&self, session: SessionId, cause: Cause) {
        let (core, connection) = (Rc::clone(&self.core), Rc::clone(&self.connection));
        tokio::task::spawn_local(async move {
            core.gpus.writes_finished().await;
            core.network.closes_finished().await;
            if connection.flush().await {
                connection.send(&Message::WriteDone(WriteDone::nothing(session, cause)));
            }
        });
    }
}

/// Whether the link closed or the actor panicked, every session that used the peer hears of it.
impl Drop for Peer {
    fn drop(&mut self) {
        let connection = &self.connection;
        connection.link.close(TransportError::Closed);
        let left = connection.said_goodbye.get();
        let reason = if left { "it shut down".into() } else { self.reason.to_string() };
        let cause = Cause::PeerLost(format!("{}: {reason}", connection.peer.address));
        self.core.connections.remove(&self.core, connection);
        for route in connection.deliveries.borrow().values() {
            route.session.do_send(TargetInput::PeerLost(route.leg, cause.clone()));
        }
        for serving in connection.claims.borrow().values() {
            if let Serving::Leg { source, leg, .. } = serving {
                source.do_send(SourceInput::Stop(*leg, cause.clone()));
            }
        }
        let ours = |claim: &Claim| Rc::ptr_eq(&claim.connection, connection).then(|| cause.clone());
        self.core.matching.fail_waiting(&self.core, ours);
        connection.announced.take();
        connection.lent.take();
        connection.remote_pools.take();
    }
}

impl Actor for Peer {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        // A forked child can keep a dead peer's socket open, so its exit is watched too.
        let Some(exit) = self.connection.peer.exit.clone() else { return };
        let (core, link) = (Rc::clone(&self.core), Rc::clone(&self.connection.link));
        let watch = async move {
            exit.exited().await;
            core.network.drain();
            link.close(TransportError::Closed);
        };
        context.spawn(watch.into_actor(self));
    }
}

impl Handler<PeerInput> for Peer {
    type Result = ();

    fn handle(&mut self, input: PeerInput, context: &mut Context<Self>) {
        // actix drains the mailbox of an actor that is unwinding, and a second panic would abort.
        if std::thread::panicking() {
            return;
        }
        match input {
            PeerInput::Message(Some(message)) => self.dispatch(message, context),
            PeerInput::Message(None) => {
                self.connection
                    .link
                    .close(TransportError::Malformed("a message that does not decode"));
            }
            PeerInput::Closed(reason) => {
                self.reason = reason;
                context.stop();
            }
        }
    }
}

fn refused(reason: impl ToString) -> Cause {
    Cause::Refused(reason.to_string())
}
