//! A directory on Valkey or Redis, in which ranks publish what their stores hold.
//!
//! Entries are only hints. Whatever they say, a source checks its own keys, and a handshake the model.

mod config;
mod health;
mod holders;
mod holdings;
mod locator;
mod lookup;
mod publisher;
mod schema;
mod server;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use kvferry_actors::engine::{Handle, Settings};

use crate::{Error, Stats, TlsConfig};
pub use config::DirectoryConfig;
use health::Health;
pub use holders::Holder;
use locator::LocatorQueue;
pub use lookup::Directory;
use publisher::Publisher;
use schema::{Namespace, Rank};

/// How long a shutdown waits for the rank to leave the directory. Its lease would end anyway.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);

/// An engine's part in a directory.
#[derive(Debug)]
pub(crate) struct Membership {
    config: DirectoryConfig,
    health: Arc<Health>,
    /// It is disconnected when the publisher has ended.
    publishing: Mutex<Option<mpsc::Receiver<()>>>,
}

impl Membership {
    /// Has the engine with these `settings` look up the keys for which it has no hint.
    pub(crate) fn new(
        mut config: DirectoryConfig,
        tls: Option<TlsConfig>,
        settings: &mut Settings,
    ) -> Result<Self, Error> {
        config.tls = config.tls.or(tls);
        let (_, health) = (config.server()?, Arc::default());
        let (queue, look_up) = LocatorQueue::new(&config, &settings.model, &health);
        spawn("kvferry-lookup", look_up)?;
        settings.locator = Some(Arc::new(queue));
        Ok(Self { config, health, publishing: Mutex::default() })
    }

    /// Starts to publish what the engine's store holds, if it has one.
    pub(crate) fn publish(&self, engine: &Handle) -> Result<(), Error> {
        let Some(store) = engine.describe_store() else { return Ok(()) };
        let (config, address) = (&self.config, engine.address());
        let group = match (&config.group, store.dp_group) {
            (Some(name), Some(index)) => format!("{name}/{index}"),
            (Some(name), None) => name.clone(),
            (None, _) if store.group_size == 1 => address.to_string(),
            (None, _) => {
                return Err(Error::Config(format!(
                    "the directory must know which {} ranks make a group; give them all one name \
                     with `DirectoryConfig::group`",
                    store.group_size
                )));
            }
        };
        let (position, group_size, has_state) = (store.position, store.group_size, store.has_state);
        let rank = Rank {
            address,
            incarnation: engine.incarnation(),
            group,
            position,
            group_size,
            has_state,
        };
        let namespace =
            Namespace::new(&config.tenant, &engine.settings().model, store.block_tokens);
        let publisher = Publisher::new(
            (config.server()?, namespace),
            (rank, config.lease),
            Arc::clone(&self.health),
        );
        let (events, (running, publishing)) = (engine.store_events()?, mpsc::channel());
        spawn("kvferry-publish", move || {
            publisher.run(events);
            drop(running);
        })?;
        *self.publishing.lock().unwrap_or_else(PoisonError::into_inner) = Some(publishing);
        Ok(())
    }

    pub(crate) fn add_to(&self, stats: &mut Stats) {
        stats.directory_entries = self.health.entries.load(Relaxed);
        stats.directory_failures = self.health.failures.load(Relaxed);
    }

    pub(crate) fn begin_leaving(&self) {
        self.health.is_leaving.store(true, Relaxed);
    }

    pub(crate) fn finish_leaving(&self) {
        let publishing = self.publishing.lock().unwrap_or_else(PoisonError::into_inner).take();
        publishing.iter().for_each(|ended| _ = ended.recv_timeout(LEAVE_TIMEOUT));
    }
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name(name.into()).spawn(body).map(drop).map_err(Error::System)
}
