//! What the engine's thread and its callers both see.

use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;

use super::command::Command;
use crate::Stats;
use crate::peers::Pools;
use crate::sessions::{Accounting, Completion, OfferUpdate};
use crate::store::Store;

pub(super) struct Shared {
    pub(super) accounting: Arc<Accounting>,
    pub(super) incarnation: u64,
    pub(super) address: SocketAddr,
    pub(super) store: Arc<OnceLock<Arc<Store>>>,
    /// The limit on sessions bounds its length, apart from commands that end at once.
    pub(super) commands: UnboundedSender<Command>,
    /// A hint can be dropped before its command is taken, so their number has a bound of its own.
    pub(super) queued_hints: AtomicUsize,
    pub(super) pools: Arc<Pools>,
    /// The GPUs that the engine's thread has been given.
    pub(super) devices: Mutex<Vec<u32>>,
}

impl Shared {
    /// After the engine has stopped, the command is dropped, which ends any session in it.
    pub(super) fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    pub(super) fn stats(&self) -> Stats {
        // These are read first, so that the totals include every session that is not counted.
        let (sessions, unused_hints) = self.accounting.admission().counts(Instant::now());
        let store = self.store.get().map(|store| store.totals()).unwrap_or_default();
        Stats { sessions, unused_hints, store, ..self.accounting.ledger.stats().clone() }
    }
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "engine at {}", self.address)
    }
}

/// A caller's handle on a session.
#[derive(Debug, Clone)]
pub struct Submitted {
    pub(super) engine: Arc<Shared>,
    /// Where its end shows.
    pub completion: Completion,
}

impl Submitted {
    /// Asks the session to end. It may already have.
    pub fn cancel(&self) {
        self.engine.send(Command::Cancel(self.completion.id));
    }

    /// Adds to a streamed offer.
    pub fn update(&self, update: OfferUpdate) {
        self.engine.send(Command::Update(self.completion.id, update));
    }
}
