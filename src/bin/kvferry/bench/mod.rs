//! `kvferry bench`: one of the workloads of `bench/peer_bench.py`, timed in the same way.

mod timing;
mod work;

use std::time::Duration;

use clap::{ValueEnum, value_parser};
use kvferry::{Group, Lane, Parallelism, TraceLevel};
use serde::Serialize;

use crate::Failure;
use crate::engine_options::{EngineOptions, Memory, ProgressChoice, is_a_rank};
use crate::failure::print;
use crate::launch::Ranks;
use crate::memory::{check_memory, peak_bytes};
use timing::Timed;
use work::{TARGET, Work, Workload};

#[derive(clap::Args)]
#[command(after_help = "\
The clock runs on the target, from `deliver` to the caller seeing the outcome, with the offer \
already made. Slots are drawn afresh for each request, and the last request is verified.

Examples:
  kvferry bench --workload llama --path tcp --memory caller --json
  kvferry bench --workload block --in-flight 1000
  kvferry bench --workload small --beside-llama --requests 5000")]
pub(crate) struct Args {
    /// What one request moves
    #[arg(long, value_enum, default_value = "qwen3")]
    workload: Workload,
    /// The way between the two processes
    #[arg(long, value_enum, default_value = "local")]
    path: Path,
    #[command(flatten)]
    engine: EngineOptions,
    /// How many requests to time [default: the workload's own number]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=10_000_000))]
    requests: Option<u64>,
    /// How many requests to make before those, for each one in flight
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u64).range(..=10_000_000))]
    warm_ups: u64,
    /// Tokens in a request [default: the workload's own number]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 24))]
    tokens: Option<u32>,
    /// Keep this many requests running, and report how many end a second
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=8192))]
    in_flight: u32,
    /// Stream `llama` between the same engines meanwhile, at a lower priority
    #[arg(long, conflicts_with = "in_flight")]
    beside_llama: bool,
    /// Pair each request with one between untraced engines, and report the median difference.
    /// With tracing off, that is the noise
    #[arg(long, conflicts_with_all = ["in_flight", "beside_llama"])]
    against_untraced: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Path {
    /// The fastest on one host
    Local,
    /// Every byte crosses a socket
    Tcp,
}

#[derive(Serialize)]
struct Report {
    workload: Workload,
    path: Path,
    memory: Memory,
    progress: ProgressChoice,
    transport: String,
    lane: String,
    route: String,
    requests: u64,
    bytes: u64,
    verified: bool,
    p50_us: f64,
    p99_us: f64,
    gb_per_s: f64,
    dropped_telemetry: u64,
    /// The source's and the target's peak memory, less the pools that each has or maps.
    overhead_bytes: Vec<Option<u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bulk_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tracing_adds_us: Option<f64>,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    args.engine.check()?;
    if args.path == Path::Tcp {
        args.engine.check_over_sockets()?;
    }
    let work = Work::new(args)?;
    let spec = work.spec();
    let shard = |tp| Parallelism::new(tp, 1).shard(&work.model, 0);
    let shards = [shard(1)?, shard(work.target_tp)?];
    let pool_bytes = |rank: usize| {
        spec.bytes(&work.model, &shards[rank]).map(|bytes| bytes << u8::from(args.against_untraced))
    };
    let pools = [pool_bytes(0)?, pool_bytes(1)?];
    if !is_a_rank(2)? {
        check_memory(pools[0] + pools[1], "choose a smaller workload")?;
        let only_tcp = [("UCX_TLS", "tcp")];
        return Ranks::of_this_command(2)?.launch(if args.path == Path::Tcp {
            &only_tcp
        } else {
            &[]
        });
    }
    let mut group = Group::join()?;
    let is_target = group.rank() == TARGET;
    let config = args.engine.config(&work.model, shards[group.rank() as usize].clone(), &group);
    let untraced = args.against_untraced.then(|| config.clone().trace_level(TraceLevel::Off));
    let start = |config| args.engine.start_together(&mut group, (config, &spec), is_target);
    let ends = [config].into_iter().chain(untraced).map(start).collect::<Result<Vec<_>, _>>()?;
    if !is_target {
        timing::serve(&work, &mut group, &ends)?;
        return shut_down(&mut group, ends).map(drop);
    }
    let timed = timing::time(&work, &mut group, &ends)?;
    let fault =
        ends.iter().find_map(|(_, pool, _)| work.find_fault(pool).transpose()).transpose()?;
    let (dropped_telemetry, peaks) = shut_down(&mut group, ends)?;
    let report = Report::new(args, &timed, fault.is_none())?;
    let maps = timed.last.transmissions[0].lane == Lane::Mapped;
    let held = [pools[0] + if maps { pools[1] } else { 0 }, pools[1]];
    let overhead_bytes =
        peaks.into_iter().zip(held).map(|(peak, held)| Some(peak?.saturating_sub(held))).collect();
    let report = Report { dropped_telemetry, overhead_bytes, ..report };
    print(if args.json { serde_json::json!(report).to_string() } else { report.to_string() })?;
    fault.map_or(Ok(()), |fault| Err(Failure::Transfer(format!("verification failed: {fault}"))))
}

/// Returns how much telemetry the two ranks dropped, and each one's peak memory.
fn shut_down(
    group: &mut Group,
    ends: Vec<timing::End>,
) -> Result<(u64, Vec<Option<u64>>), Failure> {
    // The source may still be asked for `llama`.
    group.barrier()?;
    let dropped =
        ends.into_iter().map(|(engine, ..)| engine.shutdown(Duration::ZERO).dropped_telemetry);
    let (dropped, peaks): (Vec<u64>, _) =
        group.all_gather(&(dropped.sum::<u64>(), peak_bytes()))?.into_iter().unzip();
    let dropped = dropped.into_iter().sum();
    crate::notes::finish(group, dropped)?;
    Ok((dropped, peaks))
}

impl Report {
    fn new(
        args: &Args,
        Timed { times, whole, last, bulk_bytes }: &Timed,
        verified: bool,
    ) -> Result<Self, Failure> {
        let sent = &last.transmissions[0];
        let over_socket =
            matches!(&*sent.route, "socket" | "tls") || sent.route.starts_with("tcp/");
        if args.path == Path::Tcp && !over_socket {
            let reason = format!("the bytes took {}, not a socket; set UCX_TLS=tcp", sent.route);
            return Err(Failure::Input(reason));
        }
        let added =
            |untraced: &Vec<f64>| times[0].iter().zip(untraced).map(|(a, b)| a - b).collect();
        let median = percentile(times[0].clone(), 50);
        let each = whole.map(|whole| whole.as_secs_f64() * 1e6 / times[0].len() as f64);
        Ok(Self {
            workload: args.workload,
            path: args.path,
            memory: args.engine.memory,
            progress: args.engine.progress,
            transport: sent.transport.to_string(),
            lane: sent.lane.to_string(),
            route: sent.route.clone(),
            requests: times[0].len() as u64,
            bytes: last.bytes,
            verified,
            p50_us: median,
            p99_us: percentile(times[0].clone(), 99),
            gb_per_s: (last.bytes as f64 / each.unwrap_or(median)).round() / 1e3,
            overhead_bytes: Vec::new(),
            per_second: each.map(|each| (1e6 / each).round()),
            bulk_bytes: args.beside_llama.then_some(*bulk_bytes),
            dropped_telemetry: 0,
            tracing_adds_us: times.get(1).map(|untraced| percentile(added(untraced), 50)),
        })
    }
}

/// Between the two nearest values, as Python's median is, and to a tenth.
fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    let at = (values.len() - 1) * percent;
    ((values[at / 100] + values[at.div_ceil(100)]) * 5.0).round() / 10.0
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { transport, lane, route, requests, p50_us, p99_us, gb_per_s, .. } = self;
        let bytes = indicatif::HumanCount(self.bytes);
        let verdict = if self.verified { "verified" } else { "NOT verified" };
        writeln!(f, "{requests} requests of {bytes} bytes, {transport} ({route}), {lane} lane")?;
        write!(f, "median {p50_us} µs, p99 {p99_us} µs, {gb_per_s} GB/s, {verdict}")?;
        self.per_second.map_or(Ok(()), |rate| write!(f, "\n{rate} requests a second"))?;
        self.bulk_bytes.map_or(Ok(()), |bytes| {
            write!(f, "\n{} of llama moved meanwhile", indicatif::HumanBytes(bytes))
        })?;
        self.tracing_adds_us.map_or(Ok(()), |added| write!(f, "\ntracing adds {added} µs"))
    }
}
