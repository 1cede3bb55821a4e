//! A language model whose prefill and decode run in different processes, joined by kvferry.
//!
//! kvferry is used in [`rank`], [`prefill`], [`decode`] and [`cache`]; read them in that order.

mod cache;
mod checkpoint;
mod decode;
mod generate;
mod hub;
mod job;
mod launch;
mod llama;
mod options;
mod prefill;
mod rank;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use kvferry::Group;

use crate::job::Job;
use crate::options::Options;

fn main() -> ExitCode {
    if let Err(error) = run(Options::parse()) {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(options: Options) -> Result<()> {
    // This comes before the launch, so that bad input is reported once and not by every rank.
    let job = Job::new(options)?;
    let answer = if job.options.single {
        Some(generate::alone(&job)?)
    } else if Group::launched_size()?.is_some() {
        rank::run(&job)?
    } else {
        return launch::copies_of_this_process(rank::RANKS);
    };
    if let Some(answer) = answer {
        let line = if job.options.json { serde_json::to_string(&answer)? } else { answer.text };
        writeln!(io::stdout(), "{line}")?;
    }
    Ok(())
}
