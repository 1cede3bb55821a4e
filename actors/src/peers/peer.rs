//! The peer actor, which checks what one peer says (S6) and passes it on.

use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, ActorContext, ActorFutureExt, Handler, WrapFuture};
use foldhash::HashMap;
use kvferry_transports::reads::Streams;
use kvferry_transports::tasks::{self, AbortHandle};
use kvferry_transports::{Network, TransportError};
use tokio::sync::watch;

use super::arrivals::{Arrivals, PeerInput};
use super::connection::Connection;
use super::connections::Connections;
use super::data_streams::AwaitedStreams;
use super::dispatcher::{Dispatcher, FromTarget, PeerRequest, Requester};
use super::events::{FromSource, Inbox};
use super::warnings::PeerWarnings;
use crate::actor::{Actors, Context, LocalActor, Mailbox, Spawner};
use crate::formatter::{Share, counterparts, turns};
use crate::lanes::{Announced, Cache, Gpus, Parting, Reachability, RemotePool, RemoteRing, Rings};
use crate::ledger::Fallback;
use crate::protocol::{LegEvent, Request};
use crate::settings::Settings;
use crate::wire::{Message, RequestInfo, RingExport, SessionId, WriteDone};
use crate::{Cause, Lane, limits};

/// The parts of this engine that its end of every connection uses.
pub(crate) struct PeerContext {
    pub(crate) settings: Arc<Settings>,
    pub(crate) actors: Rc<Actors>,
    pub(crate) network: Rc<Network>,
    pub(crate) gpus: Rc<Gpus>,
    pub(crate) rings: Rc<Rings>,
    pub(crate) connections: Rc<Connections>,
    pub(crate) warnings: PeerWarnings,
    pub(crate) awaited_streams: AwaitedStreams,
    pub(crate) dispatcher: Weak<dyn Dispatcher>,
}

pub(super) struct Peer {
    local: Rc<PeerContext>,
    connection: Rc<Connection>,
    /// Why the connection ended, once it has.
    reason: TransportError,
    /// The pools and rings that the peer has announced and not retired.
    pools: HashMap<u64, AnnouncedPool>,
    /// What this rank sends to the peer, for each turn.
    shares: Cache<u32, Share>,
}

struct AnnouncedPool {
    /// The search for its lane, which may be over.
    search: AbortHandle,
    /// It closes once no device here maps the pool.
    mappings: watch::Sender<()>,
}

impl Peer {
    pub(super) fn launch(local: &Rc<PeerContext>, connection: &Rc<Connection>) {
        let peer = Self {
            local: Rc::clone(local),
            connection: Rc::clone(connection),
            reason: TransportError::Malformed("a message that could not be handled"),
            pools: HashMap::default(),
            shares: Cache::default(),
        };
        let context = Spawner::new(&local.actors).context();
        connection.link.deliver_to(Arrivals {
            dispatcher: Weak::clone(&local.dispatcher),
            peer: context.address(),
            version: connection.peer.version,
            connection: Rc::downgrade(connection),
        });
        // A forked child can keep a dead peer's socket open, so its exit is watched too.
        if let Some(exit) = connection.peer.exit.clone() {
            let (network, link) = (Rc::clone(&local.network), Rc::clone(&connection.link));
            let watch = async move {
                exit.exited().await;
                network.drain();
                link.close(TransportError::Closed);
            };
            context.spawn(watch.into_actor(&peer));
        }
        if let Some(failed) = connection.reads.with_streams(Streams::failed) {
            let (network, link) = (Rc::clone(&local.network), Rc::clone(&connection.link));
            let watch = async move {
                let error = failed.await;
                // The last `write_done` of another transfer may still be unread.
                network.drain();
                link.close(error);
            };
            context.spawn(watch.into_actor(&peer));
        }
        context.run(peer);
    }

    /// The session that a message or a command concerns runs before the next is taken, while its
    /// memory is in the core's cache.
    fn take(&mut self, message: Message, after_commands: u64, context: &mut Context<Self>) {
        let Some(engine) = self.local.dispatcher.upgrade() else { return };
        if engine.catch_up(after_commands) {
            return context.retry(PeerInput::Message(message, after_commands));
        }
        self.receive(&*engine, message, context);
        context.yield_now();
    }

    fn receive(&mut self, engine: &dyn Dispatcher, message: Message, context: &mut Context<Self>) {
        let connection = &self.connection;
        let dispatch = |event| engine.dispatch(connection, event);
        match message {
            Message::Pool { id, layout, lanes, exports, on_device } => {
                let pool = Announced { layout, lanes, exports, on_device, ring: None };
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
            Message::PoolRetired { id } => self.forget_pool(id),
            Message::PoolUnmapped { id } => {
                connection.exported.borrow_mut().remove(&id);
                connection.inbox.forget(id);
            }
            Message::Ring { id, export } => self.learn_ring(id, export),
            Message::Buffer { chunk, ring, offset } => {
                connection.outbox.fill(chunk, (ring, offset))
            }
            Message::Filled { chunk, filled } => connection.inbox.take_back(chunk, filled),
            Message::RequestInfo(info) => {
                let session = info.session;
                match self.check_request(info) {
                    Ok(request) => dispatch(FromTarget::Request(request)),
                    Err(cause) => {
                        connection.send(&Message::WriteDone(WriteDone::nothing(session, cause)))
                    }
                }
            }
            Message::Confirm { session } => dispatch(FromTarget::Confirm(session)),
            Message::Grant { session } => dispatch(FromTarget::Leg(session, LegEvent::Granted)),
            Message::Received { session } => dispatch(FromTarget::Leg(session, LegEvent::Received)),
            Message::Read { session, chunks } => {
                dispatch(FromTarget::Leg(session, LegEvent::Read(chunks)))
            }
            Message::Readable(chunk) => {
                let started = match connection.route(chunk.session) {
                    Some(route) => route.session.read((route.leg, connection), chunk),
                    None => connection.reads.discard(chunk.bytes),
                };
                started.unwrap_or_else(|error| connection.link.close(error));
            }
            Message::Probe { session, cause } => dispatch(FromTarget::Probe(session, cause)),
            Message::Renew { request_id } => dispatch(FromTarget::Renew(request_id)),
            Message::Abort { request_id, remaining } => engine.abort(&request_id, remaining),
            Message::Matched { session } => {
                match connection.deliveries.borrow_mut().get_mut(&session) {
                    Some(route) => route.owes_confirmation = true,
                    None => connection.send(&Message::Confirm { session }),
                }
                self.tell_delivery(session, FromSource::Matched);
            }
            Message::NoOffer { session } => self.tell_delivery(session, FromSource::NoOffer),
            Message::ReadyToWrite { session } => {
                self.tell_delivery(session, FromSource::ReadyToWrite)
            }
            Message::Checksum { session, slice, sum } => {
                self.tell_delivery(session, FromSource::Checksum(slice, sum));
            }
            Message::WriteDone(done) => {
                if done.burst.is_some() && done.lane == Some(Lane::Packed) {
                    connection.send(&Message::Received { session: done.session });
                }
                self.tell_delivery(done.session, FromSource::WriteDone(done));
            }
            Message::Draining => {
                if !connection.is_draining.replace(true) {
                    self.local.connections.list_draining();
                }
            }
            Message::Goodbye => {
                connection.said_goodbye.set(true);
                connection.link.close(TransportError::Closed);
            }
        }
    }

    fn tell_delivery(&self, session: SessionId, event: FromSource) {
        if let Some(route) = self.connection.deliveries.borrow().get(&session) {
            route.tell(event);
        }
    }

    /// Mapping the pool may take long, so the peer is answered later. Other messages go on meanwhile.
    fn learn_pool(
        &mut self,
        id: u64,
        mut pool: Announced,
        context: &mut Context<Self>,
    ) -> Result<(), Cause> {
        let (settings, connection) = (&self.local.settings, &self.connection);
        let ring = connection.outbox.latest_path();
        Arc::make_mut(&mut pool.layout).split = connection.peer.shard.parallelism().context;
        pool.layout.check(&settings.model, &connection.peer.shard).map_err(refused)?;
        self.check_announcement(id)?;
        let mappings = watch::Sender::new(());
        let (kept, own, ours) = (mappings.clone(), mappings.clone(), self.reachability(mappings));
        let search =
            async move { RemotePool::reach(Announced { ring: ring.await, ..pool }, ours).await };
        let search = context.spawn(search.into_actor(self).map(move |pool, peer, _| {
            // The mailbox is emptied just before this poll, and a retired pool must not come back.
            if peer.pools.get(&id).is_none_or(|known| !known.mappings.same_channel(&own)) {
                return;
            }
            let lane = pool.as_ref().map(RemotePool::lane).map_err(Cause::clone);
            peer.connection.remote_pools.borrow_mut().extend(pool.map(|pool| (id, Rc::new(pool))));
            peer.connection.send(&Message::PoolLane { id, lane });
        }));
        self.pools.insert(id, AnnouncedPool { search, mappings: kept });
        Ok(())
    }

    fn learn_ring(&mut self, id: u64, export: RingExport) {
        let Some(attachment) = self.connection.outbox.learn(id) else { return };
        if self.check_announcement(id).is_err() {
            return self.connection.outbox.forget(id);
        }
        let mappings = watch::Sender::new(());
        let ours = self.reachability(mappings.clone());
        let search = tasks::spawn(async move {
            attachment
                .send_replace(RemoteRing::reach(export, ours).await.map(|it| it.map(Rc::new)));
        });
        self.pools.insert(id, AnnouncedPool { search, mappings });
    }

    fn check_announcement(&self, id: u64) -> Result<(), Cause> {
        crate::errors::check_limit("pools a peer", self.pools.len() + 1, limits::POOLS)
            .map_err(refused)?;
        if self.pools.contains_key(&id) {
            Err(refused("its pool was announced twice"))
        } else {
            Ok(())
        }
    }

    fn reachability(&self, mappings: watch::Sender<()>) -> Reachability {
        let (settings, Connection { link, peer, .. }) = (&self.local.settings, &*self.connection);
        Reachability {
            link: Rc::clone(link),
            on_this_host: peer.on_this_host,
            pid: peer.pid,
            queue: Rc::clone(&peer.queue),
            forced: settings.lane,
            devices: self.local.gpus.devices(),
            expects_a_gpu: settings.serves_a_gpu,
            permit: settings.permit,
            mappings,
        }
    }

    fn forget_pool(&mut self, id: u64) {
        let (connection, pool) = (Rc::clone(&self.connection), self.pools.remove(&id));
        pool.iter().for_each(|pool| pool.search.abort());
        connection.remote_pools.borrow_mut().remove(&id);
        connection.outbox.forget(id);
        debug_assert!(
            connection.remote_pools.borrow().len() <= self.pools.len(),
            "a retired pool is still known"
        );
        tasks::spawn(async move {
            if let Some(pool) = pool {
                pool.mappings.closed().await;
            }
            connection.send(&Message::PoolUnmapped { id });
        });
    }

    fn check_request(&self, info: RequestInfo) -> Result<PeerRequest, Cause> {
        let (settings, connection) = (&self.local.settings, Rc::clone(&self.connection));
        let (model, own, target) = (&settings.model, &settings.shard, &self.connection.peer.shard);
        let pool = connection.remote_pools.borrow().get(&info.pool).cloned();
        let pool = pool.ok_or_else(|| refused("its pool was never announced"))?;
        info.table.check_bounds(model, &pool.layout).map_err(refused)?;
        let expected = counterparts(own, target.parallelism());
        let in_order = info.session.incarnation == connection.peer.incarnation
            && info.request_id.len() <= limits::REQUEST_ID_BYTES
            && info.turn < turns(target, own.parallelism())
            && expected.contains(&target.position());
        if !in_order {
            return Err(refused("it is not one that this peer can make of this rank"));
        }
        // Only a request shows that the pool was not simply gone when it was to be mapped.
        if let Some(reason) = &pool.unmapped_because {
            self.local.warnings.warn_once(&connection.peer, Fallback::Lane, reason);
        }
        let share = self.shares.get_or(info.turn, || Share::new(model, own, target, info.turn));
        Ok(Request {
            link: connection.id,
            info,
            target: Rc::clone(target),
            target_ranks: expected.len(),
            silent: share.is_silent(),
            confirms: connection.peer.has_version_2(),
            arrived: Instant::now(),
            peer: Requester { connection, pool, share },
        })
    }
}

/// Whether the link closed or the actor panicked, every session that used the peer hears of it.
impl Drop for Peer {
    fn drop(&mut self) {
        let connection = &self.connection;
        connection.link.close(TransportError::Closed);
        connection.reads.close();
        connection.outbox.close();
        let left = connection.said_goodbye.get();
        connection.inbox.close(if left { Parting::Goodbye } else { Parting::Lost });
        let reason = if left { "it shut down".into() } else { self.reason.to_string() };
        let cause = Cause::PeerLost(format!("{}: {reason}", connection.peer.address));
        self.local.connections.remove(connection);
        self.local.connections.count_parting(left || connection.is_draining.get());
        for route in connection.deliveries.borrow().values() {
            route.tell(FromSource::Lost(cause.clone()));
        }
        if let Some(engine) = self.local.dispatcher.upgrade() {
            engine.dispatch(connection, FromTarget::Lost(cause));
        }
        connection.announced.take();
        connection.exported.take();
        connection.remote_pools.take();
    }
}

impl Actor for Peer {
    type Context = Context<Self>;
}

impl LocalActor for Peer {
    type Input = PeerInput;
}

impl Inbox<PeerInput> for Mailbox<Peer> {
    fn tell(&self, input: PeerInput) {
        self.send(input);
    }
}

impl Handler<PeerInput> for Peer {
    type Result = ();

    fn handle(&mut self, input: PeerInput, context: &mut Context<Self>) {
        match input {
            PeerInput::Message(message, after_commands) => {
                self.take(message, after_commands, context)
            }
            PeerInput::Malformed => {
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
