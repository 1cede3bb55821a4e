//! The thread that looks up the keys of an engine's deliveries and fetches that have no hint.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use kvferry_actors::engine::{Candidate, Locator};
use kvferry_actors::formatter::BlockTable;
use tokio::sync::oneshot;

use super::config::DirectoryConfig;
use super::health::Health;
use super::lookup::Directory;
use crate::{Cause, Model};

/// With more lookups than this waiting, a further one is a miss at once.
const QUEUE: usize = 1024;
/// After a lookup has failed, those of this long are misses at once.
const PAUSE: Duration = Duration::from_secs(1);

enum Call {
    Locate(Arc<BlockTable>, oneshot::Sender<Vec<Candidate>>),
    NoteFailure(Candidate, Cause),
}

/// The engine's end. The thread ends when this is dropped.
pub(super) struct LocatorQueue {
    queue: SyncSender<Call>,
    patience: Duration,
}

struct Lookups {
    config: DirectoryConfig,
    model: Arc<Model>,
    health: Arc<Health>,
    /// One for each block size that has been asked for.
    directories: HashMap<u32, Directory>,
    paused_until: Option<Instant>,
    /// The groups that have lately failed, by their incarnations, and when.
    failed: HashMap<Vec<u64>, Instant>,
    /// It rotates the choice among equal holders.
    count: usize,
}

impl LocatorQueue {
    /// Also returns the body of the thread.
    pub(super) fn new(
        config: &DirectoryConfig,
        model: &Arc<Model>,
        health: &Arc<Health>,
    ) -> (Self, impl FnOnce() + Send + use<>) {
        let ((queue, calls), (directories, paused_until, failed, count)) =
            (mpsc::sync_channel(QUEUE), Default::default());
        let patience = config.holder_timeout;
        let (config, model, health) = (config.clone(), Arc::clone(model), Arc::clone(health));
        let lookups = Lookups { config, model, health, directories, paused_until, failed, count };
        (Self { queue, patience }, move || lookups.run(calls))
    }
}

impl Locator for LocatorQueue {
    fn locate(&self, table: Arc<BlockTable>, reply: oneshot::Sender<Vec<Candidate>>) {
        let _ = self.queue.try_send(Call::Locate(table, reply));
    }

    fn note_failure(&self, candidate: Candidate, cause: Cause) {
        let _ = self.queue.try_send(Call::NoteFailure(candidate, cause));
    }

    fn patience(&self) -> Duration {
        self.patience
    }
}

impl Lookups {
    fn run(mut self, calls: Receiver<Call>) {
        for call in calls {
            self.failed.retain(|_, when| when.elapsed() < self.config.lease);
            let is_paused = self.paused_until.is_some_and(|until| Instant::now() < until);
            match call {
                Call::Locate(_, reply) if is_paused || reply.is_closed() => {}
                Call::Locate(table, reply) => {
                    _ = reply.send(self.locate(&table).unwrap_or_default())
                }
                Call::NoteFailure(Candidate { sources, incarnations, .. }, cause) => {
                    let is_new = self.failed.insert(incarnations, Instant::now()).is_none();
                    if is_new && cause != Cause::Shutdown {
                        let cause = if cause == Cause::Deadline {
                            "it has stalled".into()
                        } else {
                            cause.to_string()
                        };
                        tracing::warn!(?sources, %cause, "a holder that the directory named has failed");
                    }
                }
            }
        }
    }

    fn locate(&mut self, table: &BlockTable) -> Option<Vec<Candidate>> {
        if !self.directories.contains_key(&table.key_tokens) {
            let directory = Directory::new(&self.config, &self.model, table.key_tokens).ok()?;
            self.directories.insert(table.key_tokens, directory);
        }
        let holders = self.directories[&table.key_tokens].lookup(table.keys.iter());
        self.health.note(&holders);
        self.paused_until = holders.is_err().then(|| Instant::now() + PAUSE);
        let mut holders = holders.ok()?;
        // Each would cost a delivery its timeout, or the pause between two attempts to connect.
        holders.retain(|it| !self.failed.contains_key(&it.incarnations));
        self.count = self.count.wrapping_add(1);
        let first = holders.first().map(|it| it.blocks);
        let equals = holders.iter().take_while(|it| Some(it.blocks) == first).count();
        holders[..equals].rotate_left(self.count % equals.max(1));
        let candidates = holders.into_iter().map(|holder| Candidate {
            sources: holder.sources.into(),
            incarnations: holder.incarnations,
            keys: holder.blocks,
            has_state: holder.usable_blocks as usize == table.keys.len(),
        });
        Some(candidates.collect())
    }
}
