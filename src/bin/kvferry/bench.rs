//! `kvferry bench`: one of the workloads of `bench/peer_bench.py`, timed in the same way.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use kvferry::{
    Blocks, Component, Dtype, Engine, Group, Model, Outcome, Packing, Parallelism, Part, Pool,
    PoolSpec, Retention, TraceLevel,
};
use serde::Serialize;

use crate::engine_options::{EngineOptions, Memory, check_memory, is_a_rank};
use crate::failure::print;
use crate::launch::Ranks;
use crate::{Failure, cache};

const COMPONENT: &str = "attention";
const SOURCE: u32 = 0;
const TARGET: u32 = 1;

#[derive(clap::Args)]
#[command(after_help = "\
The clock runs on the target, from `deliver` to the caller seeing the outcome, with the offer \
already made. Slots are drawn afresh for each request, and the last request is verified.

Example:
  kvferry bench --workload llama --path tcp --memory caller --json")]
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
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    requests: Option<u64>,
    /// How many requests to make before those
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u64).range(..=10_000_000))]
    warm_ups: u64,
    /// Pair each request with one between untraced engines, and report the median difference
    #[arg(long)]
    against_untraced: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(ValueEnum, Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Workload {
    /// 16 blocks of 4 KiB
    Small,
    /// 448 tokens of Qwen3-0.6B: 49 MiB in runs of 128 KiB
    Qwen3,
    /// 4,096 tokens of Llama-3.1-8B: 512 MiB in runs of 32 KiB
    Llama,
    /// One rank's quarter of 1,024 tokens of Llama-3.1-8B: 32 MiB in runs of 512 bytes
    Reshard,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Path {
    /// The fastest on one host
    Local,
    /// Every byte crosses a socket
    Tcp,
}

struct Work {
    model: Model,
    block_tokens: u32,
    blocks: u32,
    target_tp: u32,
    warm_ups: u64,
    /// Warm-ups included.
    requests: u64,
}

/// An engine, its pool, and the addresses of the source's and the target's.
type End = (Engine, Pool, Vec<SocketAddr>);

#[derive(Serialize)]
struct Report {
    workload: Workload,
    path: Path,
    memory: Memory,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    tracing_adds_us: Option<f64>,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    args.engine.check()?;
    let work = Work::new(args)?;
    let spec = PoolSpec::new(work.slots(), work.block_tokens);
    let shard = |tp| Parallelism::new(tp, 1).shard(&work.model, 0);
    let shards = [shard(1)?, shard(work.target_tp)?];
    if !is_a_rank(2)? {
        let bytes = spec.bytes(&work.model, &shards[0])? + spec.bytes(&work.model, &shards[1])?;
        check_memory(bytes << u8::from(args.against_untraced), "choose a smaller workload")?;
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
        work.serve(&mut group, &ends)?;
        return shut_down(&mut group, ends).map(drop);
    }
    let (times, last) = work.time(&mut group, &ends)?;
    let fault =
        ends.iter().find_map(|(_, pool, _)| work.find_fault(pool).transpose()).transpose()?;
    let dropped_telemetry = shut_down(&mut group, ends)?;
    let report = Report { dropped_telemetry, ..Report::new(args, &times, &last, fault.is_none())? };
    print(if args.json { serde_json::json!(report).to_string() } else { report.to_string() })?;
    fault.map_or(Ok(()), |fault| Err(Failure::Transfer(format!("verification failed: {fault}"))))
}

/// Returns how much telemetry the two ranks dropped.
fn shut_down(group: &mut Group, ends: Vec<End>) -> Result<u64, Failure> {
    let dropped =
        ends.into_iter().map(|(engine, ..)| engine.shutdown(Duration::ZERO).dropped_telemetry);
    Ok(group.all_gather(&dropped.sum::<u64>())?.into_iter().sum())
}

impl Work {
    fn new(args: &Args) -> Result<Self, kvferry::Error> {
        let (model, block_tokens, blocks, target_tp, requests) = match args.workload {
            Workload::Small => {
                let parts = [Part::new("k", 1, 128, Dtype::Bf16)];
                let pages = Component::new(COMPONENT, Retention::Paged, [0], Packing::Row, parts);
                (Model::new("small", 1, [pages])?, 16, 16, 1, 400)
            }
            Workload::Qwen3 => (Model::load("qwen3-0.6b", None)?, 64, 7, 1, 20),
            Workload::Llama => (Model::load("llama-3.1-8b", None)?, 16, 256, 1, 6),
            Workload::Reshard => (Model::load("llama-3.1-8b", None)?, 16, 64, 4, 6),
        };
        let (warm_ups, requests) =
            (args.warm_ups, args.warm_ups + args.requests.unwrap_or(requests));
        Ok(Self { model, block_tokens, blocks, target_tp, warm_ups, requests })
    }

    fn slots(&self) -> u32 {
        (2 * self.blocks).max(16)
    }

    fn drawn_slots(&self, request: u64, side: u32) -> Vec<u32> {
        let mut slots: Vec<_> = (0..self.slots()).collect();
        fastrand::Rng::with_seed(cache::hash([request, side.into()])).shuffle(&mut slots);
        slots.truncate(self.blocks as usize);
        slots
    }

    fn blocks(&self, pool: &Pool, request: u64, side: u32) -> Blocks {
        let keys = (0..self.blocks).map(|block| cache::hash([request, block.into()]).to_le_bytes());
        Blocks::new(pool, keys, self.drawn_slots(request, side))
    }

    /// Each request on each of the `ends`, which take turns to go first.
    fn schedule(&self, ends: usize) -> impl Iterator<Item = (u64, usize)> {
        let turns =
            move |request| (0..ends).map(move |turn| (request, (turn + request as usize) % ends));
        (0..self.requests).flat_map(turns)
    }

    fn serve(&self, group: &mut Group, ends: &[End]) -> Result<(), Failure> {
        for (_, pool, _) in ends {
            (0..self.slots())
                .try_for_each(|slot| cache::fill(pool, COMPONENT, slot, &contents(slot)))?;
        }
        for (request, end) in self.schedule(ends.len()) {
            let (engine, pool, _) = &ends[end];
            let offer = engine.offer(request.to_string(), self.blocks(pool, request, SOURCE))?;
            group.barrier()?;
            group.barrier()?;
            // Only one rank of a wider target group runs, so the offer would wait for the others.
            if self.target_tp > 1 {
                offer.cancel();
            }
            offer.wait();
        }
        Ok(())
    }

    /// Microseconds for each end and request, and the last outcome.
    fn time(&self, group: &mut Group, ends: &[End]) -> Result<(Vec<Vec<f64>>, Outcome), Failure> {
        for (engine, pool, addresses) in ends {
            engine.hint("0", &addresses[..1])?;
            (0..self.slots())
                .try_for_each(|slot| cache::fill(pool, COMPONENT, slot, cache::POISONED))?;
        }
        let (mut times, mut last) = (vec![Vec::new(); ends.len()], None);
        for (request, end) in self.schedule(ends.len()) {
            let (engine, pool, addresses) = &ends[end];
            let (id, blocks) = (request.to_string(), self.blocks(pool, request, TARGET));
            engine.hint(&id, &addresses[..1])?;
            group.barrier()?;
            let started = Instant::now();
            let outcome = engine.deliver(id, blocks)?.wait();
            let time = started.elapsed().as_secs_f64() * 1e6;
            if let Some(cause) = &outcome.cause {
                return Err(Failure::Transfer(format!("request {request} failed: {cause}")));
            }
            times[end].extend((request >= self.warm_ups).then_some(time));
            last = Some(outcome);
            group.barrier()?;
        }
        Ok((times, last.ok_or(Failure::Input("time at least one request".into()))?))
    }

    fn find_fault(&self, pool: &Pool) -> Result<Option<String>, kvferry::Error> {
        let [from, to] = [SOURCE, TARGET].map(|side| self.drawn_slots(self.requests - 1, side));
        let check =
            |(from, to)| cache::find_fault(pool, COMPONENT, to, &contents(from)).transpose();
        from.into_iter().zip(to).find_map(check).transpose()
    }
}

/// The source's pool is filled once, so contents follow its slots.
fn contents(source_slot: u32) -> impl Fn(u32) -> Option<u64> {
    move |row| Some(cache::hash([source_slot.into(), row.into()]))
}

impl Report {
    fn new(
        args: &Args,
        times: &[Vec<f64>],
        last: &Outcome,
        verified: bool,
    ) -> Result<Self, Failure> {
        let sent = &last.transmissions[0];
        let over_socket = sent.path == "socket" || sent.path.starts_with("tcp/");
        if args.path == Path::Tcp && !over_socket {
            let reason = format!("the bytes took {}, not a socket; set UCX_TLS=tcp", sent.path);
            return Err(Failure::Input(reason));
        }
        let added =
            |untraced: &Vec<f64>| times[0].iter().zip(untraced).map(|(a, b)| a - b).collect();
        let median = percentile(times[0].clone(), 50);
        Ok(Self {
            workload: args.workload,
            path: args.path,
            memory: args.engine.memory,
            transport: sent.transport.to_string(),
            lane: sent.lane.to_string(),
            route: sent.path.clone(),
            requests: times[0].len() as u64,
            bytes: last.bytes,
            verified,
            p50_us: median,
            p99_us: percentile(times[0].clone(), 99),
            gb_per_s: (last.bytes as f64 / median).round() / 1e3,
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
        self.tracing_adds_us.map_or(Ok(()), |added| write!(f, "\ntracing adds {added} µs"))
    }
}
