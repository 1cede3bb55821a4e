//! Starts the engine thread, and checks callers' requests on their own threads.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kvferry_transports::ucx::Context;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::Hint;
use super::OfferUpdate;
use super::PinAnswer;
use super::PinQuery;
use super::RequestOptions;
use super::Submitted;
use super::command::{Command, Delivery, Offer};
use super::event_loop;
use crate::errors::check_limit;
use crate::formatter::BlockTable;
use crate::ledger::Ledger;
use crate::pool::{Access, Lease, PoolCore};
use crate::sessions::join::Join;
use crate::sessions::responder::Responder;
use crate::settings::Settings;
use crate::store::{Leased, Store};
use crate::trace::{Event, Sequel, TraceContext};
use crate::{Error, Role, SilentSource, Stats, limits};

/// What the engine thread and its callers both see.
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) incarnation: u64,
    pub(crate) address: SocketAddr,
    pub(crate) ledger: Ledger,
    pub(crate) store: OnceLock<Arc<Store>>,
    /// Its length is bounded by the limit on sessions, but for commands that end at once.
    commands: UnboundedSender<Command>,
    /// A hint can be dropped before its command is taken, so their number has a bound of its own.
    pub(crate) queued_hints: AtomicUsize,
    /// A hint tells its sources of these, so that mapping them is over before a delivery.
    pools: Mutex<Vec<Weak<PoolCore>>>,
    /// The GPUs that the engine thread has been given.
    pub(crate) devices: Mutex<Vec<u32>>,
    next_id: AtomicU64,
    stopping: AtomicBool,
}

impl Shared {
    /// After the engine has stopped, the command is dropped, which answers any responder in it.
    pub(crate) fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    pub(crate) fn pools(&self) -> MutexGuard<'_, Vec<Weak<PoolCore>>> {
        self.pools.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stats(&self) -> Stats {
        let store = self.store.get().map(|store| store.totals()).unwrap_or_default();
        Stats { store, ..self.ledger.stats().clone() }
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Counts a new session, and makes its two halves.
    pub(crate) fn open_session(
        self: &Arc<Self>,
        role: Role,
        options: RequestOptions,
        started: Instant,
    ) -> (Submitted, Responder) {
        self.ledger.stats().sessions += 1;
        let (id, engine) = (self.next_id(), Arc::clone(self));
        let mut submitted = Submitted { id, engine, traced: None, outcome: Arc::default() };
        let responder = Responder::new(&mut submitted, role, options, started);
        (submitted, responder)
    }

    pub(crate) fn sequel(&self, delivery: Option<TraceContext>, sequel: Sequel, since: Instant) {
        if let Some((delivery, observer)) = delivery.zip(self.settings.observer.as_ref()) {
            observer.sequel(delivery, sequel, since..Instant::now());
        }
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "engine at {}", self.address)
    }
}

/// A caller's way to a running engine.
#[derive(Debug, Clone)]
pub struct Handle {
    pub(crate) shared: Arc<Shared>,
    pub(crate) ucx: Result<Arc<Context>, Option<Arc<Error>>>,
}

impl Handle {
    /// Starts an engine. The thread ends after [`shutdown`](Self::shutdown).
    pub fn start(settings: Settings) -> Result<(Self, JoinHandle<()>), Error> {
        settings.model.check()?;
        settings.shard.check(&settings.model)?;
        let listen_failed = |source| Error::Listen { address: settings.listen, source };
        let listener = TcpListener::bind(settings.listen).map_err(listen_failed)?;
        listener.set_nonblocking(true).map_err(listen_failed)?;
        let address = listener.local_addr().map_err(listen_failed)?;
        let incarnation =
            getrandom::u64().map_err(|e| Error::System(std::io::Error::other(e.to_string())))?;
        let (commands, inbox) = unbounded_channel();
        let (ledger, store, queued_hints, pools, devices, next_id, stopping) = Default::default();
        let shared = Shared {
            settings,
            incarnation,
            address,
            ledger,
            store,
            commands,
            queued_hints,
            pools,
            devices,
            next_id,
            stopping,
        };
        let shared = Arc::new(shared);

        let (report, started) = mpsc::channel();
        let engine = Arc::clone(&shared);
        let thread = thread::Builder::new().name("kvferry-engine".into());
        let thread = thread.spawn(move || event_loop::run(engine, listener, inbox, &report));
        let thread = thread.map_err(Error::System)?;
        let ucx = started.recv().map_err(|_| Error::Shutdown)??;
        Ok((Self { shared, ucx: ucx.map_err(|reason| reason.map(Arc::new)) }, thread))
    }

    /// The settings that it started with.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.shared.address
    }

    /// UCX's version if it is in use; otherwise why not, unless TCP was asked for.
    pub fn ucx(&self) -> Result<String, Option<&Error>> {
        self.ucx.as_ref().map(|context| context.version()).map_err(Option::as_deref)
    }

    /// The ledger's totals.
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    /// Reads the ledger for as long as the engine exists, without keeping it alive.
    pub fn stats_reader(&self) -> impl Fn() -> Option<Stats> + Send + Sync + use<> {
        let shared = Arc::downgrade(&self.shared);
        move || shared.upgrade().map(|shared| shared.stats())
    }

    /// Connects to the ranks among `sources` that this one deals with.
    pub fn hint(&self, sources: &[SocketAddr]) -> Arc<Hint> {
        let hint = Arc::new(Hint {
            addresses: sources.to_vec(),
            submitted: Instant::now(),
            met: OnceLock::new(),
            connecting: OnceLock::new(),
        });
        let limit = self.shared.settings.max_sessions.saturating_add(limits::QUEUED_HINTS);
        let one_more = |queued| (queued < limit).then_some(queued + 1);
        if self.shared.queued_hints.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
            self.shared.send(Command::Connect(Arc::clone(&hint)));
        }
        hint
    }

    /// The random id of this run of the engine.
    pub fn incarnation(&self) -> u64 {
        self.shared.incarnation
    }

    /// The sources that quarantines are waiting for, and that cannot be asked.
    pub fn silent_sources(&self) -> Vec<SilentSource> {
        self.shared.ledger.silent().keys().copied().collect()
    }

    /// Takes the caller's word that an incarnation has ended.
    pub fn confirm_dead(&self, incarnation: u64) {
        self.shared.send(Command::ConfirmDead(incarnation));
    }

    /// Starts a delivery, from the store as far as it has the keys and otherwise from `sources`.
    pub fn deliver(
        &self,
        options: RequestOptions,
        sources: Option<Arc<Hint>>,
        pool: &Arc<PoolCore>,
        table: BlockTable,
    ) -> Result<Submitted, Error> {
        let started = Instant::now();
        self.admit(&options, pool)?;
        let store = self.shared.store.get();
        match store.map(|store| store.block_tokens).filter(|_| sources.is_none()) {
            Some(stored) if stored != table.key_tokens => {
                return Err(Error::Blocks(format!(
                    "the store's keys name {stored} tokens each; say so with `Blocks::key_tokens`"
                )));
            }
            None if sources.is_none() => return Err(Error::NoHint(options.request_id)),
            _ => {}
        }
        let lease = pool.lease_table(&table, None, Access::Deliver)?;
        let (submitted, mut responder) = self.shared.open_session(Role::Target, options, started);
        responder.requested_blocks = table.extent(pool.block_tokens()).blocks();
        if let Some(hint) = &sources {
            responder.trace(|trace_record| {
                trace_record.events.push((hint.submitted, Event::HintSubmitted))
            });
        }
        let mut delivery =
            Delivery { sources, table: Arc::new(table), join: None, lease, responder };
        if let Some(store) = store.filter(|store| store.block_tokens == delivery.table.key_tokens) {
            let Delivery { sources, table, join, responder, .. } = &mut delivery;
            let leased = Leased { pool: Arc::clone(pool), table: Arc::clone(table) };
            let (begun, remote) = Join::deliver(store, leased, sources.is_some(), responder);
            // Even an empty request releases an offer and brings its payload.
            sources.take_if(|_| responder.stored && remote.keys.is_empty());
            (*join, *table) = (Some(begun), Arc::new(remote));
        }
        self.shared.send(Command::Deliver(Box::new(delivery)));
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
        self.admit(&options, pins.pool())?;
        let (submitted, mut responder) =
            self.shared.open_session(Role::Source, options, Instant::now());
        responder.note(|| Event::PinTaken);
        let event = responder.after.take();
        // Until its event, a whole offer is a stream of which nothing is ready.
        let finish = payload.take_if(|_| event.is_some()).map(OfferUpdate::Finished);
        self.shared.send(Command::Offer(Box::new(Offer {
            query,
            table,
            pins,
            payload,
            responder,
        })));
        event
            .map(OfferUpdate::After)
            .into_iter()
            .chain(finish)
            .for_each(|step| Self::grow(&submitted, step));
        Ok(submitted)
    }

    /// Adds to a streamed offer.
    pub fn grow(offer: &Submitted, update: OfferUpdate) {
        offer.engine.send(Command::Grow(offer.id, update));
    }

    /// Names who is asked about requests that no offer matches. It must not block.
    pub fn install_provider(&self, provider: impl Fn(PinQuery) + Send + 'static) {
        self.shared.send(Command::InstallProvider(Box::new(provider)));
    }

    /// Answers a query without pinning anything.
    pub fn answer_pin(&self, query: u64, answer: PinAnswer) {
        self.shared.send(Command::AnswerPin(query, answer));
    }

    /// Takes no more requests, lets sessions run for up to `drain`, then ends them and stops.
    pub fn shutdown(&self, drain: Duration) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.send(Command::Shutdown(drain.min(limits::TIMEOUT)));
    }

    pub(crate) fn admit(&self, options: &RequestOptions, pool: &PoolCore) -> Result<(), Error> {
        if self.shared.is_stopping() {
            return Err(Error::Shutdown);
        }
        if pool.owner != self.shared.incarnation {
            return Err(Error::Pool("it belongs to another engine".into()));
        }
        check_limit("bytes in a request id", options.request_id.len(), limits::REQUEST_ID_BYTES)?;
        let limit = self.shared.settings.max_sessions;
        let sessions = self.shared.ledger.stats().sessions + 1;
        check_limit("sessions at once (`Config::max_sessions`)", sessions, limit)
    }
}
