//! `kvferry replay`: a request trace, played through a prefill rank with a store and a decode rank.

mod decode;
mod job;
mod line;
mod prefill;
mod report;
mod requests;
mod schedule;
mod table;

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use kvferry::{Dtype, Group};
use tempfile::TempDir;

use crate::engine_options::{EngineOptions, fail_together, is_a_rank};
use crate::failure::print;
use crate::launch::Ranks;
use crate::memory::check_memory;
use crate::{Failure, notes};
use job::Job;
use report::{DecodeReport, PrefillReport, Report};
use schedule::Schedule;

const PREFILL: u32 = 0;
/// Names the temporary folder that the launching process made, and removes however the ranks end.
const SCRATCH_VARIABLE: &str = "KVFERRY_REPLAY_SCRATCH";

#[derive(clap::Args)]
#[command(after_help = "\
A trace has one JSON object a line, as Mooncake's do: `hash_ids` names the prompt's blocks of 512 \
tokens, and `timestamp` is in milliseconds. Sizes look like 8GiB, 500MB, 1.5g or 1024.

Examples:
  kvferry replay conversation_trace.jsonl --requests 1000
  kvferry replay conversation_trace.jsonl --host-bytes 256MiB --disk-bytes 4GiB --speed 100 --json")]
pub(crate) struct Args {
    /// The trace's file
    trace: PathBuf,
    /// A preset's name, or the path of a Hugging Face config.json or of its folder
    #[arg(long, value_name = "NAME|PATH", default_value = "tiny")]
    model: String,
    /// The type of K and V, if not the model's own: fp32, fp16, bf16, fp8, fp8_e5m2 or int8
    #[arg(long, value_name = "DTYPE")]
    kv_dtype: Option<Dtype>,
    /// Play only the first N requests
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    requests: Option<u64>,
    /// The size of the store's host tier, or 0 for none. It takes no more than the trace can fill
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size, allow_negative_numbers = true)]
    host_bytes: u64,
    /// The size of the store's disk tier, or 0 for none
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = size, allow_negative_numbers = true)]
    disk_bytes: u64,
    /// Keep the disk tier here; a later replay finds the blocks that were evicted to it [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    disk_dir: Option<PathBuf>,
    /// Let requests arrive at X times the trace's pace [default: one after another]
    #[arg(long, value_name = "X", value_parser = speed, allow_negative_numbers = true)]
    speed: Option<f64>,
    #[command(flatten)]
    engine: EngineOptions,
    /// Print only JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    args.engine.check()?;
    let job = Job::new(args)?;
    if is_a_rank(2)? {
        return take_part(&job);
    }
    let remedy = "lower --host-bytes, which counts too, or use a smaller --model";
    check_memory(job.memory_bytes()?, remedy)?;
    let scratch = job.needs_scratch().then(make_scratch).transpose()?;
    let variable = scratch.as_ref().and_then(|made| made.path().to_str());
    let variable = variable.map(|path| (SCRATCH_VARIABLE, path));
    Ranks::of_this_command(2)?.launch(variable.as_slice())
}

fn take_part(job: &Job<'_>) -> Result<(), Failure> {
    let (args, mut group) = (job.args, Group::join()?);
    let is_prefill = group.rank() == PREFILL;
    let is_reporter = !is_prefill;
    let folder = args.disk_dir.clone().or_else(|| env::var_os(SCRATCH_VARIABLE).map(Into::into));
    // Under another launcher, no temporary folder has been made yet.
    let scratch = is_prefill && folder.is_none() && job.needs_scratch();
    let scratch = scratch.then(make_scratch).transpose()?;
    let folder = folder.or_else(|| scratch.as_ref().map(|made| made.path().into()));

    let config = args.engine.config(&job.model, job.shard.clone(), &group).timeout(job.timeout());
    let config = match job.store(folder) {
        Some(store) if is_prefill => config.store(store),
        _ => config,
    };
    let setup = (config, &job.pool_spec());
    let (engine, pool, addresses) = args.engine.start_together(&mut group, setup, is_reporter)?;

    let schedule = Schedule::start(job, &pool, &mut group)?;
    let (prefill, decode) = match is_prefill {
        true => (Some(prefill::serve(job, (&engine, &pool), schedule)?), None),
        false => {
            let source = addresses[PREFILL as usize];
            (None, Some(decode::receive(job, (&engine, &pool), source, schedule)?))
        }
    };
    group.barrier()?;
    let stats = engine.shutdown(Duration::ZERO);
    let prefill = prefill.map(|served| PrefillReport::new(served, &stats.store));
    let decode = decode.map(DecodeReport::new);
    let (prefill, decode) = (group.broadcast(prefill)?, group.broadcast(decode)?);
    let dropped_telemetry = group.all_gather(&stats.dropped_telemetry)?.into_iter().sum();
    let report = Report { job, prefill, decode, dropped_telemetry };

    notes::finish(&mut group, dropped_telemetry)?;
    if is_reporter {
        print(if args.json { report.json().to_string() } else { table::render(&report) })?;
    }
    fail_together(&mut group, report.verdict(), is_reporter)
}

fn make_scratch() -> Result<TempDir, Failure> {
    TempDir::with_prefix("kvferry-replay-").map_err(|error| {
        Failure::Input(format!("cannot make a folder for the disk tier: {error}; give --disk-dir"))
    })
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text.trim()).map_err(|error| match error {
        parse_size::Error::PosOverflow => "the size is too large; use a smaller one".into(),
        _ => "give a size such as 8GiB, 500MB, 1.5g or 1024, or 0 for no such tier".into(),
    })
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let speed = text.trim().trim_end_matches(['x', 'X']).parse::<f64>().ok();
    let speed = speed.filter(|speed| speed.is_finite() && *speed > 0.0);
    speed.ok_or("give a number above 0, such as 1 for the trace's own pace, or 100")
}
