//! Adds up what the ranks saw.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvferry::{Engine, Outcome, Status};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::job::{Job, Side};
use crate::Failure;

pub(super) const PHASES: [&str; 6] =
    ["request_info", "preparation", "preprocess", "transmission", "postprocess", "total"];

/// One rank's end of one request.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Session {
    pub(super) request: u32,
    side: Side,
    whole: bool,
    /// The cause's name and its text.
    cause: Option<(String, String)>,
    requested_blocks: u32,
    committed_blocks: u32,
    pub(super) usable_tokens: u32,
    pub(super) poisoned_blocks: u32,
    /// What verification found wrong.
    pub(super) fault: Option<String>,
    times: [Option<Duration>; PHASES.len()],
    /// Transport, lane and route, for each peer.
    ways: Vec<[String; 3]>,
}

/// One rank's ledger.
#[derive(Serialize, Deserialize)]
pub(super) struct Totals {
    written: u64,
    committed: u64,
    discarded: u64,
    dropped_telemetry: u64,
    ucx_version: Option<String>,
    peak_memory: Option<u64>,
}

#[derive(Default)]
pub(super) struct Report {
    pub(super) requests: u64,
    whole_requests: u64,
    pub(super) cause: Option<(String, String)>,
    pub(super) fault: Option<String>,
    pub(super) requested_blocks: u64,
    pub(super) committed_blocks: u64,
    source_blocks: u64,
    pub(super) poisoned_blocks: u64,
    pub(super) usable_tokens: u64,
    pub(super) source_bytes: u64,
    pub(super) target_bytes: u64,
    pub(super) discarded_bytes: u64,
    pub(super) dropped_telemetry: u64,
    pub(super) ucx_version: Option<String>,
    /// The slowest delivery of each wave, added up.
    delivering: Duration,
    times: [[Vec<Duration>; PHASES.len()]; 2],
    ways: [BTreeSet<String>; 3],
    ranks: Vec<Value>,
}

impl Session {
    pub(super) fn new(request: u32, side: Side, outcome: &Outcome) -> Self {
        let [a, b, c, d, e] = outcome.phases.intervals();
        let ways = outcome
            .transmissions
            .iter()
            .map(|sent| [sent.transport.to_string(), sent.lane.to_string(), sent.route.clone()]);
        Self {
            request,
            side,
            whole: outcome.status == Status::Success,
            cause: outcome.cause.as_ref().map(|cause| (cause.name().into(), cause.to_string())),
            requested_blocks: outcome.requested_blocks,
            committed_blocks: outcome.committed_blocks,
            usable_tokens: 0,
            poisoned_blocks: 0,
            fault: None,
            times: [a, b, c, d, e, Some(outcome.duration)],
            ways: ways.collect(),
        }
    }

    pub(super) fn note(&mut self, fault: Option<String>) {
        self.fault = self.fault.take().or(fault);
    }
}

impl Totals {
    pub(super) fn at_shutdown(engine: Engine) -> Self {
        let (ucx_version, stats) = (engine.ucx_version(), engine.shutdown(Duration::ZERO));
        Self {
            written: stats.source_write.bytes,
            committed: stats.remote_deliver.bytes,
            discarded: stats.discarded_bytes,
            dropped_telemetry: stats.dropped_telemetry,
            ucx_version,
            peak_memory: crate::memory::peak_bytes(),
        }
    }
}

impl Report {
    pub(super) fn add_wave(&mut self, sessions: Vec<Session>) {
        let mut requests = BTreeMap::<u32, [Vec<Session>; 2]>::new();
        for session in sessions {
            requests.entry(session.request).or_default()[session.side as usize].push(session);
        }
        let deliveries = requests.values().flat_map(|[_, targets]| targets);
        self.delivering +=
            deliveries.filter_map(|session| session.times[5]).max().unwrap_or_default();
        requests.into_values().for_each(|sides| self.add_request(sides));
    }

    fn add_request(&mut self, [mut sources, targets]: [Vec<Session>; 2]) {
        // A replica that sent nothing has no phases and no count.
        sources.retain(|session| !session.ways.is_empty());
        let least = |sessions: &[Session], count: fn(&Session) -> u32| {
            u64::from(sessions.iter().map(count).min().unwrap_or(0))
        };
        self.requests += 1;
        self.whole_requests += u64::from(targets.iter().all(|session| session.whole));
        self.requested_blocks += least(&targets, |session| session.requested_blocks);
        self.committed_blocks += least(&targets, |session| session.committed_blocks);
        self.source_blocks += least(&sources, |session| session.committed_blocks);
        self.poisoned_blocks += least(&targets, |session| session.poisoned_blocks);
        self.usable_tokens += least(&targets, |session| session.usable_tokens);
        for session in targets.into_iter().chain(sources) {
            let times = self.times[session.side as usize].iter_mut().zip(session.times);
            times.for_each(|(all, time)| all.extend(time));
            for way in session.ways {
                self.ways.iter_mut().zip(way).for_each(|(all, one)| all.extend([one]));
            }
            self.cause = self.cause.take().or(session.cause);
            self.fault = self.fault.take().or(session.fault);
        }
    }

    pub(super) fn finish(&mut self, job: &Job<'_>, ranks: &[Totals]) {
        for (world_rank, totals) in (0..).zip(ranks) {
            self.source_bytes += totals.written;
            self.target_bytes += totals.committed;
            self.discarded_bytes += totals.discarded;
            self.dropped_telemetry += totals.dropped_telemetry;
            self.ucx_version = self.ucx_version.take().or(totals.ucx_version.clone());
            let (side, rank) = job.place(world_rank);
            self.ranks.push(json!({
                "side": if side == Side::Prefill { "prefill" } else { "decode" },
                "rank": rank,
                "bytes": totals.written + totals.committed,
                "pool_bytes": job.pool_bytes(world_rank).ok(),
                "peak_memory_bytes": totals.peak_memory,
            }));
        }
        self.times.iter_mut().flatten().for_each(|times| times.sort_unstable());
        // A delivery that was cut off may not have heard its sources' last count (S7).
        let cut_off = self.whole_requests < self.requests && job.args.source_blocks.is_none();
        if !cut_off && self.source_bytes != self.target_bytes + self.discarded_bytes {
            self.fault.get_or_insert("the two sides' byte counts differ".into());
        }
    }

    pub(super) fn status(&self) -> Status {
        match self.committed_blocks {
            _ if self.whole_requests == self.requests => Status::Success,
            0 => Status::Failed,
            _ => Status::Partial,
        }
    }

    /// The transport, lane and route, each joined by `+` where ranks differ.
    pub(super) fn ways(&self) -> [Option<String>; 3] {
        let joined = |all: &BTreeSet<String>| all.iter().cloned().reduce(|a, b| a + "+" + &b);
        self.ways.each_ref().map(joined)
    }

    pub(super) fn median(&self, side: Side, phase: usize) -> Option<Duration> {
        let times = &self.times[side as usize][phase];
        times.get(times.len() / 2).copied()
    }

    pub(super) fn gigabytes_per_second(&self) -> f64 {
        self.target_bytes as f64 / self.delivering.as_nanos().max(1) as f64
    }

    pub(super) fn verdict(&self) -> Result<(), Failure> {
        match (&self.fault, &self.cause) {
            (Some(fault), _) => Err(Failure::Transfer(format!("verification failed: {fault}"))),
            (_, Some((_, cause))) if self.status() == Status::Failed => {
                Err(Failure::Transfer(format!("the transfer failed: {cause}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn json(&self, job: &Job<'_>) -> Value {
        let phases = |side| {
            let median = |phase| self.median(side, phase).map(|time| time.as_nanos() as f64 / 1e3);
            let named =
                PHASES.iter().enumerate().map(|(phase, name)| (*name, json!(median(phase))));
            named.collect::<Value>()
        };
        let [transport, lane, route] = self.ways();
        let (cause_name, cause) = self.cause.clone().unzip();
        json!({
            "model": job.args.shape.model,
            "tokens": job.args.shape.tokens,
            "prefill": job.args.shape.prefill,
            "decode": job.args.shape.decode,
            "status": self.status().to_string(),
            "cause": cause,
            "cause_name": cause_name,
            "transport": transport,
            "ucx_version": self.ucx_version,
            "lane": lane,
            "route": route,
            "requests": self.requests,
            "requested_blocks": self.requested_blocks,
            "committed_blocks": self.committed_blocks,
            "source_blocks": self.source_blocks,
            "poisoned_blocks": self.poisoned_blocks,
            "usable_tokens": self.usable_tokens,
            "source_bytes": self.source_bytes,
            "target_bytes": self.target_bytes,
            "discarded_bytes": self.discarded_bytes,
            "dropped_telemetry": self.dropped_telemetry,
            "verified": self.fault.is_none(),
            "gb_per_s": (self.gigabytes_per_second() * 1e3).round() / 1e3,
            "phase_p50_us": { "prefill": phases(Side::Prefill), "decode": phases(Side::Decode) },
            "ranks": self.ranks,
        })
    }
}
