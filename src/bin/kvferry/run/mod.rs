//! `kvferry run`: a prefill and a decode group, one process a rank, and every byte verified.

mod decode;
mod job;
mod prefill;
mod report;
mod table;

use clap::{ValueEnum, value_parser};
use kvferry::{Config, Group};

use crate::engine_options::{EngineOptions, fail_together, is_a_rank};
use crate::failure::{print, say};
use crate::launch::Ranks;
use crate::memory::check_memory;
use crate::progress::Progress;
use crate::spec::Shape;
use crate::{Failure, notes};
use job::{Job, Rank, Side};
use report::Report;

#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  kvferry run --model ./config.json --tokens 4096 --requests 20
  kvferry run --model llama-3.1-8b --prefill tp=2,pp=2 --decode tp=4,block=64,layout=hnd
  kvferry run --prefill block=64 --decode block=64 --source-blocks 3 --json

On two hosts, with the same KVFERRY_SECRET and otherwise the same flags:
  kvferry run --listen 10.0.0.1:29400
  kvferry run --connect 10.0.0.1:29400")]
pub(crate) struct Args {
    #[command(flatten)]
    shape: Shape,
    /// How many requests to transfer
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    requests: u32,
    /// How many requests run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=4096))]
    in_flight: u32,
    /// Let prefill hold only the first N of its own blocks, each of `block` times `cp` tokens
    #[arg(long, value_name = "N")]
    source_blocks: Option<u32>,
    /// The first request's id. Later ones add their number to it [default: the number alone]
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    request_id: Option<String>,
    /// Make each request go wrong, to see what that looks like
    #[arg(long, value_enum, value_name = "FAULT")]
    stage: Option<Fault>,
    /// The most SMs that a kernel takes [default: a quarter of the GPU's, or 8 across PCIe]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    gpu_sms: Option<u32>,
    /// Cross PCIe by the GPU's copy engines, in place of kernels
    #[arg(long)]
    copy_engines: bool,
    #[command(flatten)]
    engine: EngineOptions,
    /// Run only the prefill side, and wait for the decode side here
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Run only the decode side, and find the prefill side here
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
    /// Let the engines listen on this port and the next ones, one a rank with prefill's first, so
    /// that a firewall can admit them [default: any free ports]
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    engine_port: Option<u16>,
    /// Print only JSON
    #[arg(long)]
    json: bool,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq)]
enum Fault {
    /// Prefill flips one bit before it offers, so the transfer and its checksums pass, and only
    /// verification can find it
    Corrupt,
    /// Prefill's pin provider refuses
    FailedPin,
    /// Prefill stalls half way, until decode's deadline passes
    Deadline,
    /// Prefill stalls half way, and decode cancels
    Cancel,
}

impl Args {
    /// The port of a rank's engine, or 0 for any.
    fn engine_port(&self, rank: u32) -> Result<u16, Failure> {
        let Some(first) = self.engine_port else { return Ok(0) };
        u16::try_from(u32::from(first) + rank).map_err(|_| {
            let why = format!("--engine-port {first} leaves no port for rank {rank}; lower it");
            Failure::Input(why)
        })
    }
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    args.engine.check()?;
    let job = Job::new(args)?;
    let (sources, size) = (job.prefill.ranks(), job.prefill.ranks() + job.decode.ranks());
    args.engine_port(size - 1)?;
    if is_a_rank(size)? {
        return take_part(&job);
    }
    let (local, address) = match (&args.listen, &args.connect) {
        (Some(address), _) => (0..sources, Some(address)),
        (_, Some(address)) => (sources..size, Some(address)),
        _ => (0..size, None),
    };
    let bytes = local.clone().map(|rank| job.pool_bytes(rank)).sum::<Result<u64, _>>()?;
    check_memory(bytes, "use fewer --tokens, or a smaller --in-flight")?;
    let ranks = Ranks::of_this_command(size)?;
    let Some(address) = address else { return ranks.launch(&[]) };
    let is_address = |(host, port): (&str, &str)| {
        !host.is_empty() && !host.contains('/') && matches!(port.parse::<u16>(), Ok(1..))
    };
    if !address.rsplit_once(':').is_some_and(is_address) {
        let form = "a host and a port from 1 to 65535, as in 10.0.0.1:29400";
        return Err(Failure::Input(format!("`{address}` must be {form}")));
    }
    say(format_args!("waiting for the other side at {address}"));
    ranks.only(local, address).launch(&[])
}

fn take_part(job: &Job<'_>) -> Result<(), Failure> {
    let (args, mut world) = (job.args, Group::join()?);
    let (side, rank) = job.place(world.rank());
    let is_reporter = rank == 0 && (side == Side::Decode || args.listen.is_some());
    let agreed = job.check_agreement(&world.all_gather(&job.description())?);
    fail_together(&mut world, agreed, is_reporter)?;

    let config = args.engine.config(&job.model, job.shard(side, rank)?, &world);
    let config = config.listen((world.host(), args.engine_port(world.rank())?).into());
    let config = job.spec(side).device(rank).into_iter().fold(config, Config::device);
    let config =
        args.gpu_sms.into_iter().fold(config.copy_engines(args.copy_engines), Config::gpu_sms);
    let setup = (config.timeout(job.timeout()), &job.pool_spec(side, rank));
    let (engine, pool, addresses) = args.engine.start_together(&mut world, setup, is_reporter)?;
    let dp_group = job.dp_group(side, rank);
    let peers = world.split(2 * dp_group + side as u32)?;
    let mut own = Rank { job, side, dp_group, engine, pool, addresses, world, peers };
    if side == Side::Prefill {
        prefill::prepare(&own)?;
    }

    let (mut report, mut progress) = (Report::default(), Progress::new(args.requests, is_reporter));
    for first in (0..args.requests).step_by(args.in_flight as usize) {
        let wave = first..first.saturating_add(args.in_flight).min(args.requests);
        let sessions = match side {
            Side::Prefill => prefill::serve(&mut own, wave.clone())?,
            Side::Decode => decode::receive(&mut own, wave.clone())?,
        };
        report.add_wave(own.world.all_gather(&sessions)?.concat());
        progress.reach(wave.end);
    }
    progress.finish();

    let Rank { engine, mut world, .. } = own;
    let totals = report::Totals::at_shutdown(engine);
    report.finish(job, &world.all_gather(&totals)?);
    notes::finish(&mut world, report.dropped_telemetry)?;
    if is_reporter {
        print(if args.json { report.json(job).to_string() } else { table::render(job, &report) })?;
    }
    fail_together(&mut world, report.verdict(), is_reporter)
}
