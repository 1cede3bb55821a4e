//! Phase times, blocks and bytes. One record of each session feeds its outcome and the totals (S7).

mod faults;
mod outcome;
mod quarantine;
mod record;
mod tiers;
pub mod trace_record;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Address, Status};

pub(crate) use faults::{Fallback, Refusal};
pub use outcome::{Outcome, Phases, Role, Transmission};
pub use quarantine::{Quarantine, SilentSource};
pub(crate) use record::{Point, Record};
pub(crate) use tiers::Path;
pub use tiers::{StoreStats, Tier, TierStats, Traffic};

/// An engine's totals since it started, and what it holds now.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// What this engine wrote as a source. Each copy to each target rank counts.
    pub source_write: Tally,
    /// What this engine committed from peers into its pools.
    pub remote_deliver: Tally,
    /// What this engine committed from peers into its store.
    pub remote_fetch: Tally,
    /// Bytes that sources wrote here past the committed prefix. With those of `remote_deliver` and
    /// `remote_fetch`, they add up to the sources' `source_write`.
    pub discarded_bytes: u64,
    /// What the store has done and holds. It is all 0 for an engine without one.
    pub store: StoreStats,
    /// Sessions that have no outcome yet.
    pub sessions: usize,
    /// Hints that no delivery or fetch has used yet, and that have not expired.
    pub unused_hints: usize,
    /// Slots that offers have pinned, counted once for each offer.
    pub pinned_slots: usize,
    /// Requests from targets that have no offer yet.
    pub waiting_requests: usize,
    /// Open connections.
    pub peers: usize,
    /// Slots that a source may still write to.
    pub quarantined_slots: usize,
    /// Session records, spans, batches of metrics and CSV rows that were dropped, because a
    /// collector or a disk was down or slow.
    pub dropped_telemetry: u64,
    /// How often the engine's thread has been stuck for a second or more. Each is also logged.
    pub stalls: u64,
    /// The blocks and checkpoints that the directory lists for this rank. It is 0 while its server
    /// cannot be reached.
    pub directory_entries: u64,
    /// Calls to the directory's server that have failed.
    pub directory_failures: u64,
    /// How long the oldest of the `quarantined_slots` have waited, or 0 if there are none.
    pub oldest_quarantine: Duration,
    /// Connections that ended although neither engine was shutting down.
    pub lost_peers: u64,
    /// Attempts to connect that found no name, or nothing that listens.
    pub failed_dials: u64,
    /// How often changed secret or TLS files have been taken into use.
    pub credential_reloads: u64,
    /// Whether those files are unusable as they are now, so that their earlier contents are in use.
    pub credentials_are_stale: bool,
    pub(crate) refused_handshakes: [u64; Refusal::NAMES.len()],
    pub(crate) fallbacks: [u64; Fallback::NAMES.len()],
}

impl Stats {
    /// The handshakes that failed, whichever end dialed, for each reason that
    /// `docs/observability.md` lists.
    pub fn refused_handshakes(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        Refusal::NAMES.into_iter().zip(self.refused_handshakes)
    }

    /// The peers that got a slower path than they should, for each kind that
    /// `docs/observability.md` lists. Each has been logged with its remedy.
    pub fn fallbacks(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        Fallback::NAMES.into_iter().zip(self.fallbacks)
    }
}

/// Blocks and bytes of one scope, with the time in which they moved.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Blocks, in the target's block size.
    pub blocks: u64,
    /// Bytes of valid tokens.
    pub bytes: u64,
    /// The sum of the sessions' [`Outcome::moving_time`], as far as peers were moving the bytes.
    pub moving_time: Duration,
    times: [PhaseTotals; 3],
}

impl Tally {
    /// The time taken by the sessions that ended with `status`.
    pub fn times(&self, status: Status) -> PhaseTotals {
        self.times[status as usize]
    }
}

/// The summed times of some sessions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PhaseTotals {
    /// How many sessions.
    pub sessions: u64,
    /// Their [`Phases::intervals`], which add up to their durations.
    pub intervals: [Duration; 5],
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    stats: Mutex<Stats>,
    /// The silent sources, each with the number of deliveries that wait for it.
    silent: Mutex<BTreeMap<SilentSource, usize>>,
    /// When each quarantine began, with its session.
    quarantines: Mutex<BTreeSet<(Instant, u64)>>,
    /// The hinted addresses whose engines are draining.
    draining: Mutex<Vec<Address>>,
}

/// Keeps a source on the ledger's list until it is dropped.
pub(crate) struct Listed<'a>(&'a Ledger, SilentSource);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let mut silent = self.0.silent();
        if *silent.entry(self.1).and_modify(|count| *count -= 1).or_default() == 0 {
            silent.remove(&self.1);
        }
    }
}

impl Ledger {
    pub(crate) fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn silent(&self) -> MutexGuard<'_, BTreeMap<SilentSource, usize>> {
        self.silent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn quarantines(&self) -> MutexGuard<'_, BTreeSet<(Instant, u64)>> {
        self.quarantines.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn draining(&self) -> MutexGuard<'_, Vec<Address>> {
        self.draining.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn list(&self, source: SilentSource) -> Listed<'_> {
        *self.silent().entry(source).or_default() += 1;
        Listed(self, source)
    }

    /// The one place where the blocks and bytes between peers are added up. `remote` is the part of
    /// the outcome's that peers moved, if the store had a part too.
    pub(crate) fn close_session(&self, outcome: &Outcome, remote: Option<Traffic>) {
        let mut stats = self.stats();
        stats.discarded_bytes = stats.discarded_bytes.saturating_add(outcome.discarded_bytes);
        let copies = outcome.transmissions.iter().map(|sent| u64::from(sent.blocks));
        let (blocks, bytes, time) =
            (outcome.committed_blocks.into(), outcome.bytes, outcome.moving_time);
        let Traffic { blocks: received, bytes, time } =
            remote.unwrap_or(Traffic { blocks, bytes, time });
        let (tally, blocks) = match outcome.role {
            Role::Source => (&mut stats.source_write, copies.sum::<u64>()),
            _ if outcome.store.is_some() && outcome.transmissions.is_empty() => return,
            Role::Target => (&mut stats.remote_deliver, received),
            Role::Fetch => (&mut stats.remote_fetch, received),
            Role::Deposit => return,
        };
        tally.blocks += blocks;
        tally.bytes += bytes;
        tally.moving_time += time;
        let times = &mut tally.times[outcome.status as usize];
        times.sessions += 1;
        for (total, interval) in times.intervals.iter_mut().zip(outcome.phases.intervals()) {
            *total += interval.unwrap_or_default();
        }
    }
}
