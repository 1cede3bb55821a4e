//! The command line. It uses only the library's public API.

mod bench;
mod cache;
mod engine_options;
mod failure;
mod launch;
mod memory;
mod plan;
mod progress;
mod replay;
mod run;
mod spec;
mod trace;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use failure::Failure;

/// Sessions are made on one thread and freed on another, at which glibc's allocator is slow.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  kvferry run
  kvferry run --model llama-3.1-8b --tokens 1000 --prefill tp=2,pp=2 --decode tp=4
  kvferry plan --model deepseek-v3 --prefill tp=4 --decode tp=2
  kvferry bench --workload qwen3 --path tcp
  kvferry replay conversation_trace.jsonl --host-bytes 1GiB --disk-bytes 4GiB
  kvferry launch -n 4 -- ./server

Exit status: 0 for success or a partial prefix, 1 for a failed transfer or check, 2 for bad input.";

/// Moves an LLM's KV cache from prefill ranks to decode ranks.
#[derive(Parser)]
#[command(name = "kvferry", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Transfer a cache between a prefill and a decode group, and verify every byte
    Run(run::Args),
    /// Show who would send what to whom, and move nothing
    Plan(plan::Args),
    /// Time one workload between two processes
    Bench(bench::Args),
    /// Play a request trace through a prefill rank with a store, and a decode rank
    Replay(replay::Args),
    /// Run any program as a group of ranks
    Launch(launch::Args),
    /// Validate, decode or draw a capture
    #[command(subcommand)]
    Trace(trace::Command),
    #[command(hide = true)]
    KeepRanks(launch::Ranks),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(&args),
        Command::Plan(args) => plan::run(args),
        Command::Bench(args) => bench::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Launch(args) => launch::run(args),
        Command::Trace(command) => trace::run(command),
        Command::KeepRanks(ranks) => launch::keep(&ranks),
    };
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
