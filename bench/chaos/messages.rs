//! What the driver and a rank say to each other. A rank answers each message with a `Report`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::options::{Fault, Way};

/// The first message.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) way: Way,
    pub(crate) is_source: bool,
    pub(crate) listen: SocketAddr,
    pub(crate) seed: u64,
    pub(crate) faults: Vec<Fault>,
    /// The size of the pool that lasts as long as the rank.
    pub(crate) slots: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Order {
    Report,
    /// Start transfers at random moments. A target chooses among these sources.
    Load(Vec<SocketAddr>),
    /// Start nothing more.
    Pause,
    /// Start a large delivery and one into a new pool, for the next fault to interrupt.
    Burst(SocketAddr),
    /// Start a delivery that neither end disturbs. `Report::probe` gives its result.
    Probe(SocketAddr),
    /// Announce this many pools, one after another, and drop each at a random moment.
    Pools(SocketAddr, u32),
    /// The source with this incarnation has ended.
    ConfirmDead(u64),
    ResetConnections,
    /// Check every canary, and return free heap memory to the kernel.
    Audit,
    Shutdown {
        drain_ms: u64,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) incarnation: u64,
    pub(crate) peers: usize,
    /// What the rank or its engine still holds, such as `2 sessions`. An idle rank has nothing.
    pub(crate) held: Vec<String>,
    /// The incarnations in `Engine::silent_sources`.
    pub(crate) silent_sources: Vec<u64>,
    /// The path that a probe took or the reason why it failed, if it ended since the last report.
    pub(crate) probe: Option<Result<String, String>>,
    /// What has happened since the last report.
    pub(crate) counts: Counts,
}

/// Events by name.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts(pub(crate) BTreeMap<String, u64>);

impl Counts {
    pub(crate) const KILLS: &str = "faults: kills";
    pub(crate) const REQUESTS: &str = "requests that sources saw";
    pub(crate) const LARGE_REQUESTS: &str = "requests that sources saw, large";
    pub(crate) const QUIET_POINTS: &str = "quiet points";
    pub(crate) const SUCCESSES: &str = "deliveries: success";
    pub(crate) const VERIFIED: &str = "bytes verified";

    pub(crate) fn add(&mut self, name: impl Into<String>, count: u64) {
        *self.0.entry(name.into()).or_default() += count;
    }

    pub(crate) fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub(crate) fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(name, count)| self.add(name, count));
    }
}
