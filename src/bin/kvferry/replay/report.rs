//! What a replay found, in the shape of its JSON.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use signal_hook::consts::SIGINT;

use super::decode::Received;
use super::job::Job;
use super::totals::{Counts, Moved, PrefillTotals, StoreTotals, TierTotals};
use crate::Failure;

pub(super) struct Report<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) played: Played,
    pub(super) prefill: PrefillReport,
    pub(super) decode: DecodeReport,
    pub(super) restarts: u32,
    pub(super) dropped_telemetry: u64,
}

/// The part of the trace that was played.
pub(super) struct Played {
    pub(super) requests: u64,
    pub(super) blocks: u64,
    pub(super) distinct_blocks: u64,
    pub(super) is_interrupted: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PrefillReport {
    pub(super) counts: Counts,
    /// Fastest first.
    pub(super) tiers: Vec<(String, TierReport)>,
    paths: Vec<(String, Flow)>,
    pub(super) checkpoints: CheckpointReport,
    fault: Option<String>,
    lookup: Option<Percentiles>,
    deposit: Option<Percentiles>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct CheckpointReport {
    pub(super) stored: u64,
    pub(super) dropped: u64,
    pub(super) bytes_written: u64,
    pub(super) bytes_read: u64,
    pub(super) bytes_held: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct DecodeReport {
    pub(super) seconds: f64,
    pub(super) transport: Option<String>,
    pub(super) lane: Option<String>,
    route: Option<String>,
    fault: Option<String>,
    transfer: Flow,
    latency: Option<Percentiles>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TierReport {
    pub(super) capacity_blocks: u64,
    pub(super) blocks: u64,
    pub(super) hits: u64,
    pub(super) evictions: u64,
    pub(super) lost: u64,
    pub(super) bytes_read: u64,
    pub(super) bytes_written: u64,
    pub(super) read_gb_per_s: Option<f64>,
    pub(super) write_gb_per_s: Option<f64>,
}

/// What moved on one path.
#[derive(Serialize, Deserialize)]
pub(super) struct Flow {
    pub(super) blocks: u64,
    pub(super) bytes: u64,
    pub(super) gb_per_s: Option<f64>,
}

/// In milliseconds.
#[derive(Serialize, Deserialize)]
pub(super) struct Percentiles {
    pub(super) p50: f64,
    pub(super) p90: f64,
    pub(super) p99: f64,
    pub(super) max: f64,
}

impl Report<'_> {
    /// The store's paths, then that from prefill to decode.
    pub(super) fn paths(&self) -> impl Iterator<Item = (&str, &Flow)> {
        let of_store = self.prefill.paths.iter().map(|(name, flow)| (name.as_str(), flow));
        of_store.chain([("transfer", &self.decode.transfer)])
    }

    pub(super) fn latencies(&self) -> impl Iterator<Item = (&str, &Percentiles)> {
        let all = [
            ("request", &self.decode.latency),
            ("lookup", &self.prefill.lookup),
            ("deposit", &self.prefill.deposit),
        ];
        all.into_iter().filter_map(|(name, percentiles)| Some((name, percentiles.as_ref()?)))
    }

    pub(super) fn json(&self) -> Value {
        let Self { job, played, prefill, decode, restarts, dropped_telemetry } = self;
        json!({
            "model": job.args.model,
            "transport": decode.transport,
            "lane": decode.lane,
            "route": decode.route,
            "speed": job.args.speed,
            "seconds": decode.seconds,
            "requests": played.requests,
            "interrupted": played.is_interrupted,
            "blocks": played.blocks,
            "distinct_blocks": played.distinct_blocks,
            "block_tokens": job.args.block_tokens,
            "block_bytes": job.block_bytes,
            "prefills": job.args.prefills,
            "restarts": restarts,
            "hit_blocks": prefill.counts.hit_blocks,
            "peer_blocks": prefill.counts.peer_blocks,
            "usable_tokens": self.usable_tokens(),
            "checkpoints": prefill.checkpoints,
            "hit_rate": self.hit_rate(),
            "fully_cached_requests": prefill.counts.fully_cached_requests,
            "dropped_telemetry": dropped_telemetry,
            "verified": self.fault().is_none(),
            "tiers": object(prefill.tiers.iter().map(|(name, tier)| (name.as_str(), tier))),
            "paths": object(self.paths()),
            "latency_ms": object(self.latencies()),
        })
    }

    pub(super) fn usable_tokens(&self) -> u64 {
        self.prefill.counts.usable_blocks * u64::from(self.job.args.block_tokens)
    }

    pub(super) fn hit_rate(&self) -> f64 {
        self.prefill.counts.hit_blocks as f64 / self.played.blocks.max(1) as f64
    }

    pub(super) fn fault(&self) -> Option<&String> {
        self.decode.fault.as_ref().or(self.prefill.fault.as_ref())
    }

    pub(super) fn verdict(&self) -> Result<(), Failure> {
        let failure = |fault| Failure::Transfer(format!("verification failed for {fault}"));
        self.fault().map(failure).map_or(Ok(()), Err)
    }
}

impl Played {
    pub(super) fn new(job: &Job<'_>, requests: usize) -> Self {
        let keys = || job.requests[..requests].iter().flat_map(|request| &request.keys);
        Self {
            requests: requests as u64,
            blocks: keys().count() as u64,
            distinct_blocks: keys().collect::<HashSet<_>>().len() as u64,
            is_interrupted: requests < job.requests.len(),
        }
    }

    /// After Ctrl-C, the status is the one that a shell expects.
    pub(super) fn status(&self) -> Result<(), Failure> {
        if self.is_interrupted { Err(Failure::Reported(128 + SIGINT as u8)) } else { Ok(()) }
    }
}

impl PrefillReport {
    pub(super) fn new(job: &Job<'_>, served: PrefillTotals, store: StoreTotals) -> Self {
        let pieces: u64 = store.tiers.iter().map(|(_, tier)| tier.checkpoint_blocks).sum();
        let checkpoints = CheckpointReport {
            stored: served.counts.checkpoints_stored,
            dropped: served.counts.checkpoints_dropped,
            bytes_written: store.checkpoint_bytes_written,
            bytes_read: store.checkpoint_bytes_read,
            bytes_held: pieces * job.block_bytes,
        };
        let paths = StoreTotals::PATHS.into_iter().zip(store.paths);
        Self {
            counts: served.counts,
            tiers: store.tiers.into_iter().map(|(name, tier)| (name, tier.into())).collect(),
            paths: paths.map(|(name, moved)| (name.into(), moved.into())).collect(),
            checkpoints,
            fault: served.fault,
            lookup: Percentiles::of(served.lookups),
            deposit: Percentiles::of(served.deposits),
        }
    }
}

impl DecodeReport {
    pub(super) fn new(received: Received, elapsed: Duration) -> Self {
        let Received { blocks, bytes, moving_time, transmission, .. } = received;
        Self {
            seconds: thousandths(elapsed.as_secs_f64()),
            transport: transmission.as_ref().map(|sent| sent.transport.to_string()),
            lane: transmission.as_ref().map(|sent| sent.lane.to_string()),
            route: transmission.map(|sent| sent.route),
            fault: received.fault,
            transfer: Flow { blocks, bytes, gb_per_s: gb_per_s(bytes, moving_time) },
            latency: Percentiles::of(received.latencies),
        }
    }
}

impl From<TierTotals> for TierReport {
    fn from(tier: TierTotals) -> Self {
        let TierTotals { capacity_blocks, blocks, hits, evictions, lost, read, written, .. } = tier;
        Self {
            capacity_blocks,
            blocks,
            hits,
            evictions,
            lost,
            bytes_read: read.bytes,
            bytes_written: written.bytes,
            read_gb_per_s: gb_per_s(read.bytes, read.time),
            write_gb_per_s: gb_per_s(written.bytes, written.time),
        }
    }
}

impl From<Moved> for Flow {
    fn from(Moved { blocks, bytes, time }: Moved) -> Self {
        Self { blocks, bytes, gb_per_s: gb_per_s(bytes, time) }
    }
}

impl Percentiles {
    /// Percentiles by nearest rank, so each is a time that some request took.
    fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let at = |percent: usize| {
            let time = times.get((times.len() * percent).div_ceil(100).checked_sub(1)?)?;
            Some(thousandths(time.as_secs_f64() * 1e3))
        };
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)?, max: at(100)? })
    }
}

fn object<'a>(fields: impl Iterator<Item = (&'a str, impl Serialize)>) -> Map<String, Value> {
    fields.map(|(name, value)| (name.into(), json!(value))).collect()
}

fn gb_per_s(bytes: u64, time: Duration) -> Option<f64> {
    (bytes > 0 && !time.is_zero()).then(|| thousandths(bytes as f64 / time.as_secs_f64() / 1e9))
}

fn thousandths(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
