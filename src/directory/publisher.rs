//! The thread that keeps a rank's entries in the directory the same as its store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use redis::{Connection, RedisResult, Script, ScriptInvocation};

use super::health::Health;
use super::holdings::Holdings;
use super::schema::{Namespace, Rank, RankId};
use super::server::Server;
use crate::StoreEvents;

/// The server answers no lookup while it makes a batch's changes, which takes under a millisecond.
const BATCH_FIELDS: usize = 512;
const RENEWALS_A_LEASE: u32 = 3;
/// How soon an idle rank notices that its engine is shutting down.
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// The pause between two steps of a sweep.
const SWEEP_PAUSE: Duration = Duration::from_millis(10);
/// The pause after a failure doubles between these.
const RETRY: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// After a call that has timed out, a rank may have to publish everything again.
const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Publisher {
    server: Server,
    script: Script,
    namespace: Namespace,
    rank: Rank,
    lease: Duration,
    health: Arc<Health>,
    holdings: Holdings,
    connection: Option<Connection>,
    id: RankId,
    /// How many calls the server has had under `id`, or `None` if the rank must join anew.
    calls: Option<u64>,
    renew_at: Instant,
}

impl Publisher {
    pub(super) fn new(
        (server, namespace): (Server, Namespace),
        (rank, lease): (Rank, Duration),
        health: Arc<Health>,
    ) -> Self {
        let (script, renew_at) = (Script::new(include_str!("publish.lua")), Instant::now());
        let (holdings, connection, id, calls) = Default::default();
        Self {
            server,
            script,
            namespace,
            rank,
            lease,
            health,
            holdings,
            connection,
            id,
            calls,
            renew_at,
        }
    }

    /// Runs until the engine begins to shut down.
    pub(super) fn run(mut self, mut events: StoreEvents) {
        let mut pause = None;
        while !self.health.is_leaving.load(Relaxed)
            && let Ok(batch) = events
                .wait(LONGEST_WAIT.min(self.renew_at.saturating_duration_since(Instant::now())))
        {
            if self.holdings.apply(batch) {
                self.calls = None;
            }
            if pause.is_some() && Instant::now() < self.renew_at {
                continue;
            }
            let published = self.publish().map_err(|error| self.server.failure(&error));
            self.health.note(&published);
            let entries = if published.is_ok() { self.holdings.len() } else { 0 };
            self.health.entries.store(entries as u64, Relaxed);
            pause = published.err().map(|_| pause.map_or(RETRY.0, |last| RETRY.1.min(2 * last)));
            pause.into_iter().for_each(|pause| self.renew_at = Instant::now() + pause);
        }
        if let Some(mut connection) = self.connection.take() {
            let _ = self.call("leave").invoke::<()>(&mut connection);
        }
        self.health.entries.store(0, Relaxed);
    }

    fn publish(&mut self) -> RedisResult<()> {
        let mut connection =
            self.connection.take().map_or_else(|| self.server.connect(TIMEOUT), Ok)?;
        if !self.send_changes(&mut connection)? {
            let rank = serde_json::json!(self.rank).to_string();
            self.id = self.call("join").arg(rank).invoke(&mut connection)?;
            self.calls = Some(0);
            self.holdings.resend_all();
            self.send_changes(&mut connection)?;
        }
        self.connection = Some(connection);
        Ok(())
    }

    /// Also renews the lease when that is due. Returns false if the rank must join anew.
    fn send_changes(&mut self, connection: &mut Connection) -> RedisResult<bool> {
        // Whatever fails below leaves changes unsent, so only success restores the count.
        let Some(mut calls) = self.calls.take() else { return Ok(false) };
        let mut batches = self.holdings.take_unsent(BATCH_FIELDS);
        if batches.is_empty() && self.renew_at <= Instant::now() {
            batches.push(Default::default());
        }
        for [added, removed] in batches {
            let (now, renews) = (Instant::now(), self.renew_at <= Instant::now());
            let mut call = self.call(if renews { "renew" } else { "change" });
            let answer: i8 = call.arg(calls).arg(added).arg(removed).invoke(connection)?;
            match answer {
                ..0 => return Ok(false),
                0 if renews => self.renew_at = now + self.lease / RENEWALS_A_LEASE,
                0 => {}
                1.. => self.renew_at = now + SWEEP_PAUSE,
            }
            calls += 1;
        }
        self.calls = Some(calls);
        Ok(true)
    }

    fn call(&self, verb: &str) -> ScriptInvocation<'_> {
        let mut call = self.script.key(&self.namespace.0[..]);
        call.arg(verb).arg(self.id).arg(self.rank.incarnation).arg(self.lease.as_millis() as u64);
        call
    }
}
