//! Starts the engine's thread, reads its state, and stops it.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use kvferry_transports::ucx::Context;

use super::command::Command;
use super::driver::Driver;
use super::shared::Shared;
use super::thread;
use crate::settings::Settings;
use crate::{Error, SilentSource, Stats, limits};

/// A caller's way to a running engine.
#[derive(Clone)]
pub struct Handle {
    pub(super) shared: Arc<Shared>,
    pub(super) driver: Arc<Driver>,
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
        let listener = TcpListener::bind(settings.listen).map_err(listen_failed)?;
        listener.set_nonblocking(true).map_err(listen_failed)?;
        let address = listener.local_addr().map_err(listen_failed)?;
        let incarnation =
            getrandom::u64().map_err(|e| Error::System(std::io::Error::other(e.to_string())))?;
        let shared = Arc::new(Shared::new(settings, incarnation, address));

        let (engine, (report, started)) = (Arc::clone(&shared), mpsc::channel());
        let builder = std::thread::Builder::new().name("kvferry-engine".into());
        let thread = builder.spawn(move || thread::run(engine, listener, &report));
        let thread = thread.map_err(Error::System)?;
        let (driver, ucx) = started.recv().map_err(|_| Error::Shutdown)??;
        Ok((Self { shared, driver, ucx: ucx.map_err(|reason| reason.map(Arc::new)) }, thread))
    }

    /// Its loop.
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The settings that it started with.
    pub fn settings(&self) -> &Settings {
        &self.shared.accounting.settings
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.shared.address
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

    /// Reads the ledger for as long as the engine exists, without keeping it alive.
    pub fn stats_reader(&self) -> impl Fn() -> Option<Stats> + Send + Sync + use<> {
        let shared = Arc::downgrade(&self.shared);
        move || shared.upgrade().map(|shared| shared.stats())
    }

    /// The sources that quarantines are waiting for, and that cannot be asked.
    pub fn silent_sources(&self) -> Vec<SilentSource> {
        self.shared.accounting.ledger.silent().keys().copied().collect()
    }

    /// Takes the caller's word that an incarnation has ended.
    pub fn confirm_dead(&self, incarnation: u64) {
        self.shared.send(Command::ConfirmDead(incarnation));
    }

    /// Takes no more requests, lets sessions run for up to `drain`, then ends them and stops.
    pub fn shutdown(&self, drain: Duration) {
        self.shared.accounting.begin_stopping();
        self.shared.send(Command::Shutdown(drain.min(limits::TIMEOUT)));
    }
}
