//! `kvferry replay`: a request trace, played through prefill processes with stores and one for decode.

mod block;
mod cluster;
mod decode;
mod job;
mod line;
mod pair;
mod prefill;
mod report;
mod requests;
mod schedule;
mod slots;
mod state;
mod table;
mod timestamps;
mod totals;

use std::env;
use std::path::PathBuf;

use clap::{ValueEnum, value_parser};
use kvferry::{Dtype, Group};

use crate::Failure;
use crate::engine_options::{EngineOptions, is_a_rank};
use crate::launch::Ranks;
use crate::memory::check_memory;
use cluster::ROLE_VARIABLE;
use job::{Job, SCRATCH_VARIABLE, make_scratch};
use timestamps::TimeUnit;

#[derive(clap::Args)]
#[command(after_help = "\
A trace has one JSON object a line, as Mooncake's do: `hash_ids` names the prompt's blocks, and \
`timestamp` says when it came. Sizes look like 8GiB, 500MB, 1.5g or 1024. Ctrl-C prints the report \
so far.

Examples:
  kvferry replay conversation_trace.jsonl --requests 1000
  kvferry replay conversation_trace.jsonl --host-bytes 256MiB --disk-bytes 4GiB --speed 100 --json
  kvferry replay other_trace.jsonl --block-tokens 16 --time-unit s --speed 10
  kvferry replay conversation_trace.jsonl --prefills 4 --directory redis://127.0.0.1
  kvferry replay conversation_trace.jsonl --disk-bytes 4GiB --restart-after 6000 --restart-by kill")]
pub(crate) struct Args {
    /// The trace's file
    trace: PathBuf,
    /// A preset's name, or the path of a Hugging Face config.json or of its folder
    #[arg(long, value_name = "NAME|PATH", default_value = "tiny")]
    model: String,
    /// The type of K and V, if not the model's own: fp32, fp16, bf16, fp8, fp8_e5m2, int8,
    /// fp8_ds_mla or nvfp4
    #[arg(long, value_name = "DTYPE")]
    kv_dtype: Option<Dtype>,
    /// The tokens that each of the trace's ids stands for
    #[arg(long, value_name = "N", default_value = "512", alias = "block-size", value_parser = value_parser!(u32).range(1..=i64::from(line::MAX_BLOCK_TOKENS)))]
    block_tokens: u32,
    /// The unit of the trace's timestamps [default: ms]
    #[arg(long, value_enum, value_name = "UNIT", ignore_case = true)]
    time_unit: Option<TimeUnit>,
    /// Leave out the first N requests
    #[arg(long, value_name = "N", default_value = "0")]
    skip: u64,
    /// Play only N requests
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    requests: Option<u64>,
    /// The size of each store's host tier, or 0 for none. It takes no more than the trace can fill
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size, allow_negative_numbers = true)]
    host_bytes: u64,
    /// The size of each store's disk tier, or 0 for none
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = size, allow_negative_numbers = true)]
    disk_bytes: u64,
    /// Keep the disk tier here; a later replay finds the blocks that fit in it [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    disk_dir: Option<PathBuf>,
    /// The most bytes a second that are copied to an idle disk tier, or 0 for none [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = size, allow_negative_numbers = true)]
    write_behind: Option<u64>,
    /// With windows or recurrent state, also store a checkpoint after every N blocks of a prompt
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    checkpoint_every: Option<u32>,
    /// Deal the requests in turn to this many prefill processes, each with a store
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..=64))]
    prefills: u32,
    /// The Valkey or Redis server through which those find each other's blocks
    #[arg(long, value_name = "URL")]
    directory: Option<String>,
    /// Once N requests have been played, restart the prefill process that is to serve the next
    #[arg(long, value_name = "N", value_delimiter = ',')]
    restart_after: Vec<u64>,
    /// How that process ends
    #[arg(long, value_enum, default_value = "shutdown", requires = "restart_after")]
    restart_by: RestartBy,
    /// Let requests arrive at X times the trace's pace [default: one after another]
    #[arg(long, value_name = "X", value_parser = speed, allow_negative_numbers = true)]
    speed: Option<f64>,
    #[command(flatten)]
    engine: EngineOptions,
    /// Print only JSON
    #[arg(long)]
    json: bool,
}

#[derive(ValueEnum, Clone, Copy)]
enum RestartBy {
    /// The store first writes its memory to its disk
    Shutdown,
    /// SIGKILL
    Kill,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    args.engine.check()?;
    let role = env::var(ROLE_VARIABLE).map(|role| role.parse());
    if let Ok(Ok(_)) = role {
        // Ctrl-C reaches a prefill process too, which must go on until decode tells it to stop.
        schedule::Interruption::catch()?;
    }
    let job = Job::new(args)?;
    let is_cluster =
        args.prefills > 1 || args.directory.is_some() || !args.restart_after.is_empty();
    match role {
        Ok(Ok(number)) => return cluster::serve_as_prefill(&job, number),
        Ok(Err(_)) => return cluster::run(&job),
        Err(_) if is_cluster && Group::launched_size()?.is_some_and(|size| size > 1) => {
            let reason = "--prefills, --directory and --restart-after start their own processes";
            return Err(Failure::Input(format!("{reason}; run the command without a launcher")));
        }
        Err(_) if !is_cluster && is_a_rank(2)? => return pair::take_part(&job),
        Err(_) => {}
    }
    let remedy = "lower --host-bytes, which counts too, or use a smaller --model";
    check_memory(job.memory_bytes()?, remedy)?;
    let scratch = job.needs_scratch().then(make_scratch).transpose()?;
    let scratch_path = scratch.as_ref().and_then(|made| made.path().to_str());
    let scratch_variable = scratch_path.map(|path| (SCRATCH_VARIABLE, path));
    let variables =
        scratch_variable.into_iter().chain(is_cluster.then_some((ROLE_VARIABLE, "decode")));
    Ranks::of_this_command(if is_cluster { 1 } else { 2 })?.launch(&Vec::from_iter(variables))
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
