//! Starts the engine's thread, reads its state, and stops it.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvferry_transports::addresses::{listen, reachable_ip};
use kvferry_transports::ucx::Context;

use super::command::Command;
use super::driver::Driver;
use super::health::EngineHealth;
use super::shared::Shared;
use super::thread;
use crate::peers::PathReport;
use crate::pool::PoolCore;
use crate::settings::Settings;
use crate::{Address, Cause, Error, SilentSource, Stats, limits};

/// A caller's way to a running engine.
#[derive(Clone)]
pub struct Handle {
    pub(super) shared: Arc<Shared>,
    pub(super) driver: Arc<Driver>,
    reachable: SocketAddr,
    pub(super) ucx: Result<Arc<Context>, Option<Arc<Error>>>,
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.driver.fmt(f)
    }
}

impl Handle {
    /// Starts an engine. The thread ends after [`shutdown`](Self::shutdown).
    pub fn start(settings: Settings) -> Result<(Self, JoinHandle<()>), Error> {
        settings.model.check()?;
        settings.shard.check(&settings.model)?;
        let listen_failed = |source| Error::Listen { address: settings.listen, source };
        let listener = listen(settings.listen, settings.ports.as_ref()).map_err(listen_failed)?;
        listener.set_nonblocking(true).map_err(listen_failed)?;
        let address = listener.local_addr().map_err(listen_failed)?;
        let incarnation =
            getrandom::u64().map_err(|e| Error::System(std::io::Error::other(e.to_string())))?;
        let mut reachable = address;
        reachable.set_ip(reachable_ip(address.ip()));
        let advertised =
            settings.advertise.clone().map_or(reachable.into(), |it| it.or_port(address.port()));
        if let Address::Ip(address) = advertised {
            reachable = address;
        }
        let shared = Arc::new(Shared::new(settings, incarnation, (address, advertised)));

        let (engine, (report, started)) = (Arc::clone(&shared), mpsc::channel());
        let builder = std::thread::Builder::new().name("kvferry-engine".into());
        let thread = builder.spawn(move || thread::run(engine, listener, &report));
        let thread = thread.map_err(Error::System)?;
        let (driver, ucx) = started.recv().map_err(|_| Error::Shutdown)??;
        Ok((
            Self { shared, driver, reachable, ucx: ucx.map_err(|reason| reason.map(Arc::new)) },
            thread,
        ))
    }

    /// Its loop.
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The settings that it started with.
    pub fn settings(&self) -> &Settings {
        &self.shared.accounting.settings
    }

    /// An IP address at which peers reach it.
    pub fn address(&self) -> SocketAddr {
        self.reachable
    }

    /// What peers should hint at, which may be a name.
    pub fn advertised(&self) -> &Address {
        &self.shared.advertised
    }

    /// Reads its health without waiting for anything, and without keeping it alive.
    pub fn health_reader(&self) -> impl Fn() -> EngineHealth + Send + Sync + use<> {
        let condition = Arc::clone(&self.shared.condition);
        move || condition.health()
    }

    /// The hinted addresses whose engines have said that they are draining.
    pub fn draining_sources(&self) -> Vec<Address> {
        self.shared.accounting.ledger.draining().clone()
    }

    /// Connects to the engine at `address`, and has it choose a lane for each of `pools`.
    pub fn inspect(
        &self,
        address: Address,
        pools: Vec<Arc<PoolCore>>,
    ) -> Result<PathReport, Cause> {
        let (reply, report) = mpsc::channel();
        self.shared.send(Command::Inspect(address, pools, reply));
        report.recv_timeout(self.settings().timeout).unwrap_or(Err(Cause::Deadline))
    }

    /// Notes each change of the secret or TLS files, and whether they could be used.
    pub fn credentials_recorder(&self) -> impl Fn(bool) + Send + use<> {
        let ledger = Arc::clone(&self.shared.accounting.ledger);
        move |are_usable| {
            let mut stats = ledger.stats();
            stats.credential_reloads += u64::from(are_usable);
            stats.credentials_are_stale = !are_usable;
        }
    }

    /// The random id of this run of the engine.
    pub fn incarnation(&self) -> u64 {
        self.shared.incarnation
    }

    /// UCX's version if it is in use; otherwise why not, unless TCP was asked for.
    pub fn ucx(&self) -> Result<String, Option<&Error>> {
        self.ucx.as_ref().map(|context| context.version()).map_err(Option::as_deref)
    }

    /// The ledger's totals.
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    /// The sources that quarantines are waiting for, and that cannot be asked.
    pub fn silent_sources(&self) -> Vec<SilentSource> {
        self.shared.accounting.ledger.silent().keys().copied().collect()
    }

    /// Takes the caller's word that an incarnation has ended.
    pub fn confirm_dead(&self, incarnation: u64) {
        self.shared.send(Command::ConfirmDead(incarnation));
    }

    /// Takes no more requests, lets sessions run for up to `drain`, then ends them and stops. Of several
    /// calls, the one that ends first counts. Returns the end of this one's time.
    pub fn shutdown(&self, drain: Duration) -> Instant {
        let deadline = Instant::now() + drain.min(limits::TIMEOUT);
        self.shared.condition.is_asked_to_stop.store(true, Relaxed);
        self.shared.accounting.begin_stopping();
        self.shared.send(Command::Shutdown(deadline));
        deadline
    }

    /// Has its health say that everything has stopped, the store too.
    pub fn note_drained(&self) {
        self.shared.condition.is_drained.store(true, Relaxed);
    }
}
