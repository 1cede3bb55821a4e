//! One rank's engine.

use std::any::Any;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Once, mpsc};
use std::time::Duration;

use kvferry_actors::engine::Handle;
use kvferry_actors::{Address, limits};

use crate::config::Resolved;
#[cfg(feature = "directory")]
use crate::directory::Membership;
use crate::drain::Services;
use crate::environment::unknown_variables;
#[cfg(feature = "http")]
use crate::http;
use crate::provider::Provider;
use crate::shared_buffer::SharedBuffers;
use crate::{
    Blocks, Claim, Config, Drain, EngineHealth, Error, Lookup, Model, OfferStream, PinRequest,
    Plane, Pool, PoolSpec, Request, RequestSpan, Shard, SharedBuffer, SilentSource, Stats,
    StoreEvents, Strides, Tier, Transfer,
};

/// One rank's end of every transfer, as source, target or both.
///
/// Share it by reference or in an `Arc`. Hinting, offering and delivering never block: they check
/// their input, queue it for the engine's loop and return. Dropping the engine is a
/// [`shutdown`](Self::shutdown) that waits for no session.
#[derive(Debug)]
pub struct Engine {
    pub(crate) handle: Handle,
    services: Arc<Services>,
    buffers: SharedBuffers,
    #[cfg(feature = "http")]
    http: Option<http::Server>,
    /// The files of the credentials are watched until this is dropped.
    watching: Option<mpsc::Sender<()>>,
}

impl Engine {
    /// Starts the engine's thread, and listens for peers.
    pub fn start(mut config: Config) -> Result<Self, Error> {
        static CHECK_VARIABLES: Once = Once::new();
        CHECK_VARIABLES.call_once(|| {
            unknown_variables().inspect(|reason| tracing::warn!(%reason, "a variable is ignored"));
        });
        let store = config.store.take();
        #[cfg(feature = "directory")]
        let directory = config.directory.take();
        #[cfg(feature = "http")]
        let http = (!config.telemetry.disabled).then(|| http::Planned::new(config.http)).flatten();
        #[cfg(feature = "http")]
        http.iter().for_each(|http| config.telemetry.scraped = Some(http.meter()));
        #[allow(unused_mut, reason = "only a directory changes them")]
        let Resolved { mut settings, telemetry, watcher } = config.resolve()?;
        #[cfg(feature = "directory")]
        let directory = directory
            .map(|it| Membership::new(it, watcher.sources.tls.clone(), &mut settings))
            .transpose()?;
        let (handle, thread) = Handle::start(settings)?;
        let services = Services::new(handle.clone(), thread, telemetry);
        #[cfg(feature = "directory")]
        let services = services.with_directory(directory);
        let mut engine = Self {
            handle,
            services: Arc::new(services),
            buffers: SharedBuffers::default(),
            #[cfg(feature = "http")]
            http: None,
            watching: None,
        };
        let (handle, services) = (&engine.handle, &engine.services);
        store.iter().try_for_each(|store| handle.open_store(store))?;
        #[cfg(feature = "directory")]
        services.directory.iter().try_for_each(|directory| directory.publish(handle))?;
        services.telemetry.iter().try_for_each(|it| it.attach(handle, services.stats_reader()))?;
        #[cfg(feature = "http")]
        if let Some(http) = http {
            engine.http = http.serve(handle.settings().ports.as_ref(), handle.health_reader())?;
        }
        engine.watching = Some(watcher.start(handle.credentials_recorder())?);
        Ok(engine)
    }

    /// An IP address at which peers reach it, for targets to name in their hints. It is never a
    /// wildcard: see [`Config::advertise`].
    pub fn address(&self) -> SocketAddr {
        self.handle.address()
    }

    /// The host and port for [`hint_hosts`](Self::hint_hosts). It is the [`address`](Self::address),
    /// unless a name is advertised.
    pub fn advertised(&self) -> String {
        self.handle.advertised().to_string()
    }

    /// Where it serves its metrics and health checks, if it does.
    #[cfg(feature = "http")]
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(|server| server.address)
    }

    /// Whether it is live, and ready for new work. It answers at once even if the engine has stalled.
    pub fn health(&self) -> EngineHealth {
        self.handle.health_reader()()
    }

    /// A random id of this run of the engine. One that restarts at the same address has another.
    pub fn incarnation(&self) -> u64 {
        self.handle.incarnation()
    }

    /// The model that it was started with.
    pub fn model(&self) -> &Model {
        &self.handle.settings().model
    }

    /// The part of the model that this rank holds.
    pub fn shard(&self) -> &Shard {
        &self.handle.settings().shard
    }

    /// The version of the UCX in use, such as `1.13.1`.
    pub fn ucx_version(&self) -> Option<String> {
        self.handle.ucx().ok()
    }

    /// Why the engine uses the built-in TCP transport, if it fell back to it, and how to get UCX.
    pub fn fallback(&self) -> Option<&Error> {
        self.handle.ucx().err().flatten()
    }

    /// Blocks and bytes so far, and what the engine holds now.
    pub fn stats(&self) -> Stats {
        self.services.stats()
    }

    /// Does the engine's work that is due now, on this thread, and returns whether there was any.
    ///
    /// It waits for nothing, and takes a few hundred microseconds at most. Wakers of the transfers
    /// that it ends run before it returns. If another thread is in the engine's loop, it does
    /// nothing. See [`Progress`](crate::Progress).
    pub fn poll_once(&self) -> bool {
        self.handle.driver().poll_once()
    }

    /// Starts the root span of a request's trace, for a stack with no tracer of its own. Call it on
    /// one rank, and give its `traceparent` to all the target ranks. `None` if tracing is off.
    pub fn trace_request(&self, request: impl Into<Request>) -> Option<RequestSpan> {
        let options = request.into().into_options();
        let id =
            &options.request_id[..options.request_id.floor_char_boundary(limits::REQUEST_ID_BYTES)];
        self.services.telemetry.as_ref()?.begin_request(id, options.trace)
    }

    /// Allocates a zeroed pool, on the host or the spec's device. Sources on the same host copy
    /// straight into it, which makes this the fastest memory for a target.
    pub fn allocate(&self, spec: &PoolSpec) -> Result<Pool, Error> {
        Pool::allocate(&self.handle, spec)
    }

    /// Allocates host memory for the caller's own tensors, in any layout. A pool that is
    /// [registered](Self::register) wholly within such buffers of this engine is as fast as one
    /// from [`allocate`](Self::allocate), since sources on this host can map it.
    pub fn allocate_shared(&self, bytes: usize) -> Result<SharedBuffer, Error> {
        Ok(self.buffers.add(self.handle.allocate(bytes as u64, None)?, bytes))
    }

    /// Makes a pool of memory that the caller owns, on the host or the spec's device.
    ///
    /// `locate` gives the address and strides of each [`Plane`] of this rank. For memory in the
    /// spec's layout those are the plane's own `strides`, and its tensor's address or else the
    /// buffer's plus `offset`. Planes that would overlap are refused, except as
    /// [`PoolSpec::shared_slots`] allows.
    ///
    /// Where UCX has RDMA this pins the memory, which takes a while and counts against `ulimit -l`.
    /// The engine drops `owner` once the pool and every transfer that uses it are gone, on a thread
    /// that no transfer waits for.
    ///
    /// # Safety
    /// - From each address, the bytes that its strides span over all slots must be initialised,
    ///   and valid for reads and writes from any thread or stream, until `owner` is dropped.
    /// - Nothing else may write to a slot while it is offered, or touch it while it is being
    ///   delivered into, is quarantined, or is under a guard that conflicts. A streamed offer may
    ///   write what it has not yet declared ready.
    /// - The same memory must not be in two pools that use one slot at once.
    pub unsafe fn register(
        &self,
        spec: &PoolSpec,
        owner: impl Any + Send + Sync,
        locate: impl FnMut(&Plane) -> (*mut u8, Strides),
    ) -> Result<Pool, Error> {
        // SAFETY: the caller makes the same promises to us.
        unsafe { Pool::register((&self.handle, &self.buffers), spec, owner, locate) }
    }

    /// Pins `blocks` for the target ranks that ask for `request`, before or after this call.
    ///
    /// The transfer ends, and the pins are released, once every rank of one target group that
    /// deals with this rank has been served.
    pub fn offer(
        &self,
        request: impl Into<Request>,
        mut blocks: Blocks,
    ) -> Result<Transfer, Error> {
        let options = blocks.options(request.into());
        let (pinned, payload) = blocks.pin(None)?;
        self.handle.offer(options, None, pinned, Some(payload)).map(Transfer::new)
    }

    /// Offers blocks that prefill has yet to write, so that sending overlaps computing.
    /// Nothing moves until [`OfferStream::ready`] says so. The timeouts of both ends run meanwhile,
    /// so allow for the computing.
    pub fn stream(
        &self,
        request: impl Into<Request>,
        blocks: Blocks,
    ) -> Result<OfferStream, Error> {
        OfferStream::start(&self.handle, request.into(), blocks)
    }

    /// Has `provider` answer requests that match no offer, from the stack's own prefix cache.
    ///
    /// It runs on a thread of its own, one request at a time, and may pass the [`PinRequest`] to
    /// another thread to answer later. An engine takes one provider.
    pub fn set_pin_provider(
        &self,
        provider: impl FnMut(PinRequest) + Send + 'static,
    ) -> Result<(), Error> {
        let taken = |_| Error::Config("the engine already has a pin provider".into());
        self.services.provider.set(Provider::start(provider)?).map_err(taken)?;
        self.services.provider.get().inspect(|provider| provider.install(&self.handle));
        Ok(())
    }

    /// Says where the keys of `request_id` live, and connects early. Nothing moves.
    ///
    /// `sources` are the addresses of the source group's ranks, in rank order; under attention DP,
    /// of the one group that holds the request. The next delivery or fetch of that id uses the hint
    /// up, and a second hint before then replaces it.
    ///
    /// An unused hint expires after ten times [`Config::timeout`], or after one if a new hint needs
    /// its room. [`renew`](Self::renew) restarts that time.
    pub fn hint(&self, request_id: &str, sources: &[SocketAddr]) -> Result<(), Error> {
        self.handle.hint(request_id, sources.iter().map(|&source| source.into()).collect())
    }

    /// As [`hint`](Self::hint), with sources such as `prefill-0.example:7000` or `10.0.0.5:7000`.
    ///
    /// A name is looked up on another thread for each attempt to connect, so once its connection has
    /// ended it may lead elsewhere. It must name one engine.
    pub fn hint_hosts(&self, request_id: &str, sources: &[impl AsRef<str>]) -> Result<(), Error> {
        let sources = sources.iter().map(|source| source.as_ref().parse());
        self.handle.hint(request_id, sources.collect::<Result<_, _>>()?)
    }

    /// Forgets the hint of a request that will not be delivered after all. Its sources are not
    /// told, as they are by [`abort`](Self::abort).
    pub fn drop_hint(&self, request_id: &str) {
        self.handle.drop_hint(request_id);
    }

    /// Ends a request for good, where [`Transfer::cancel`] ends only one attempt. Call it on
    /// either end, before or after either half has been submitted.
    ///
    /// The request's offers, deliveries and fetches end with [`Cause::Aborted`](crate::Cause), here
    /// and at its peers, and keep any prefix that a peer or the store had given. So do those that
    /// are submitted within [`Config::timeout`], or a peer's if that is shorter, so do not reuse the
    /// id in that time. The hint stops counting as unused. Deposits go on.
    ///
    /// A target tells the sources of its hint, or of its running or lately failed delivery. A
    /// source tells the targets that have asked, and others when they ask or renew. A
    /// [`shutdown`](Self::shutdown) gives that up to a second of its drain.
    pub fn abort(&self, request_id: &str) -> Result<(), Error> {
        self.handle.abort(request_id)
    }

    /// Restarts the timeout of a request's offers, so that they last while its target has no slots.
    ///
    /// On a source it renews that engine's offers. On a target it renews the unused hint, and the
    /// offers at the sources of that hint or of a running delivery, whose own timeout stays as it
    /// is. An offer that has already ended stays ended.
    pub fn renew(&self, request_id: &str) -> Result<(), Error> {
        self.handle.renew(request_id)
    }

    /// Fills the slots of `blocks`, each from the nearest place that has its key: this rank's
    /// store, or else the hinted sources. With a store or a directory, the hint may be left out.
    ///
    /// Leave out the keys that the pool already holds. The slots belong to the engine until the
    /// transfer ends; its outcome then says which prefix of them is committed.
    pub fn deliver(
        &self,
        request: impl Into<Request>,
        mut blocks: Blocks,
    ) -> Result<Transfer, Error> {
        let options = blocks.options(request.into());
        let (pool, table) = blocks.wanted()?;
        self.handle.deliver(options, pool.core(), table).map(Transfer::new)
    }

    /// Copies `blocks` into the store. Their slots are pinned until the transfer ends.
    ///
    /// Begin with the prompt's first block, or one that is stored: those are not copied again, and
    /// the store then knows to evict the later ones first.
    ///
    /// Windows and recurrent state that are given slots become the *checkpoint* at the last token.
    /// If that cannot be stored, the outcome is partial and says why.
    pub fn deposit(
        &self,
        request: impl Into<Request>,
        mut blocks: Blocks,
    ) -> Result<Transfer, Error> {
        let options = blocks.options(request.into());
        let (pool, table) = blocks.into_table()?;
        self.handle.deposit(options, pool.core(), table).map(Transfer::new)
    }

    /// The fastest tier that holds each key now. This claims nothing, and does not count as a use.
    pub fn query(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<Option<Tier>>, Error> {
        self.handle.query(&keys.into_iter().collect())
    }

    /// How much of `tokens` the store could deliver now, given a key for each of its blocks. For a
    /// model with windows or recurrent state, ask a delivery for just the usable tokens. As a
    /// [`query`](Self::query), this claims nothing and is not a use.
    pub fn lookup(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
        tokens: Range<u32>,
    ) -> Result<Lookup, Error> {
        self.handle.lookup(keys.into_iter().collect(), tokens)
    }

    /// Forgets every block and checkpoint, as is needed when the weights change.
    ///
    /// Once it has returned, nothing that was stored or on its way into the store is found,
    /// committed or sent, even after a crash. Running deliveries and fetches end with
    /// [`Cause::NotFound`](crate::Cause) where they used the store. It blocks for one sync of the
    /// disk tier. If that fails, the blocks are hidden all the same, but a restart may find them.
    pub fn clear_store(&self) -> Result<(), Error> {
        self.handle.clear_store()
    }

    /// Forgets these blocks and the checkpoints at their ends, for good, and returns how many of the
    /// keys were stored. A session that is reading one already may still complete.
    ///
    /// It blocks until the disk tier's work so far has ended and is synced. So remove many keys
    /// in one call.
    pub fn remove(&self, keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<usize, Error> {
        self.handle.remove(&keys.into_iter().collect())
    }

    /// A reader of the keys that enter and leave each tier. It begins with all that is stored now.
    pub fn store_events(&self) -> Result<StoreEvents, Error> {
        self.handle.store_events()
    }

    /// Brings the blocks that hold `tokens` into the store's memory, from its disk or else the
    /// hinted sources, so that a later delivery finds them there. There is one key a block.
    ///
    /// The prefix that the transfer commits is not evicted until the claim is released. Fetches of
    /// the same keys share one transfer from a peer's store.
    pub fn fetch(
        &self,
        request: impl Into<Request>,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
        tokens: Range<u32>,
    ) -> Result<(Transfer, Claim), Error> {
        let (submitted, claim) = self
            .handle
            .fetch(request.into().into_options(), (keys.into_iter().collect(), tokens))?;
        Ok((Transfer::new(submitted), claim))
    }

    /// The sources that hold slots here in quarantine and cannot be reached. The engine keeps
    /// trying each, and sees for itself when one on this host exits.
    pub fn silent_sources(&self) -> Vec<SilentSource> {
        self.handle.silent_sources()
    }

    /// Says that the source with this [`incarnation`](Self::incarnation) is dead, as its
    /// orchestrator may know. The engine closes its connection, then lifts its quarantines.
    ///
    /// # Safety
    /// The source's process must have ended, or its host be off. One that is only stalled or cut
    /// off can still write to slots that have been given back.
    pub unsafe fn confirm_dead(&self, incarnation: u64) {
        self.handle.confirm_dead(incarnation);
    }

    /// Refuses new work, lets sessions run for up to `drain`, ends the rest with
    /// [`Cause::Shutdown`](crate::Cause::Shutdown), and returns the final totals. Peers that do
    /// not answer add up to two seconds, and so does a collector that does not.
    ///
    /// A store spends what is left of `drain` on copying its memory to its disk tier.
    ///
    /// If [`Stats::quarantined_slots`] is not 0, their pools' memory stays alive for good.
    pub fn shutdown(self, drain: Duration) -> Stats {
        self.services.stop(drain);
        self.stats()
    }

    /// Begins a [`shutdown`](Self::shutdown) that goes on in the background, and leaves
    /// [`stats`](Self::stats), [`health`](Self::health) and the HTTP server working.
    ///
    /// The engine is no longer ready, leaves the directory, and tells its peers. Offers that it has
    /// are still served, and any other request ends at once with
    /// [`Cause::Shutdown`](crate::Cause::Shutdown), so that its target can choose another source.
    /// A later call, or dropping the engine, can only bring the end forward.
    pub fn drain(&self, timeout: Duration) -> Drain {
        self.services.drain(timeout)
    }

    /// The sources that have said that they are [draining](Self::drain) and have yet to stop, as
    /// they were written in hints. Send new requests to others.
    pub fn draining_sources(&self) -> Vec<String> {
        self.handle.draining_sources().iter().map(Address::to_string).collect()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.services.stop(Duration::ZERO);
    }
}
