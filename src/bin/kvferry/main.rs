//! The command line. It uses only the library's public API.

mod bench;
mod cache;
mod completions;
mod doctor;
mod engine_options;
mod failure;
mod launch;
mod memory;
mod notes;
mod plan;
mod progress;
mod replay;
mod run;
mod spec;
mod trace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use failure::Failure;

/// Sessions are made on one thread and freed on another, at which glibc's allocator is slow. A
/// debug build keeps glibc's, since memcheck cannot track mimalloc's blocks.
#[cfg(not(debug_assertions))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  kvferry doctor
  kvferry run
  kvferry run --model llama-3.1-8b --tokens 1000 --prefill tp=2,pp=2 --decode tp=4
  kvferry plan --model deepseek-v3 --prefill tp=4 --decode tp=2
  kvferry bench --workload qwen3 --path tcp
  kvferry replay conversation_trace.jsonl --host-bytes 1GiB --disk-bytes 4GiB
  kvferry launch -n 4 -- ./server
  kvferry trace report capture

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
    /// Say what this machine can do, and what to fix
    Doctor(doctor::Args),
    /// Print a script that completes kvferry's commands and flags in a shell
    Completions(completions::Args),
    #[command(hide = true)]
    KeepRanks(launch::Ranks),
}

fn main() -> ExitCode {
    notes::listen();
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(&args),
        Command::Plan(args) => plan::run(args),
        Command::Bench(args) => bench::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Launch(args) => launch::run(args),
        Command::Trace(command) => trace::run(command),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions(args) => completions::run(&args, &Cli::command()),
        Command::KeepRanks(ranks) => launch::supervise(&ranks),
    };
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(command: &clap::Command, name: &str) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  ")).collect();
        assert!(examples.iter().any(|line| line.contains(name)), "`{name}` has no example");
        // A line may start the program twice, as under `launch`.
        for (line, (start, _)) in examples
            .iter()
            .flat_map(|line| line.match_indices("kvferry ").map(move |at| (line, at)))
        {
            let words = line[start..].split_whitespace().take_while(|word| !word.starts_with('>'));
            if let Err(error) = Cli::try_parse_from(words) {
                panic!("{line}: {error}");
            }
        }
        for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
            check_examples(inner, &format!("{name} {}", inner.get_name()));
        }
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        check_examples(&Cli::command(), "kvferry");
    }
}
