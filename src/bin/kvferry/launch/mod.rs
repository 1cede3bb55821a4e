//! `kvferry launch`, and the ranks of `run` and `bench`.
//!
//! A killed process cannot clean up, so there are two processes: the launcher, and under it a
//! supervisor that starts the ranks. Whichever outlives the other ends everything below it.

mod orphans;
mod output;
mod supervisor;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::Failure;
pub(crate) use supervisor::supervise;

#[derive(clap::Args)]
#[command(after_help = "\
Each rank finds KVFERRY_RANK and KVFERRY_WORLD_SIZE in its environment, and `Group::join` reads \
them. When one fails, the others are stopped, and its exit status becomes the launcher's.

Examples:
  kvferry launch -n 4 -- ./server --port 8000
  kvferry launch -n 6 -- kvferry run --prefill tp=2 --decode tp=4")]
pub(crate) struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    ranks: u32,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Some or all ranks of a group, to start on this host.
#[derive(clap::Args)]
pub(crate) struct Ranks {
    first: u32,
    count: u32,
    size: u32,
    /// Where rank 0 listens.
    address: String,
    /// Whether these are another program's ranks, whose lines and failures need a label.
    #[arg(action = clap::ArgAction::Set)]
    labelled: bool,
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(Args { ranks, command }: Args) -> Result<(), Failure> {
    Ranks { labelled: true, command, ..Ranks::of_this_command(ranks)? }.launch(&[])
}

impl Ranks {
    /// `size` copies of this very command line.
    pub(crate) fn of_this_command(size: u32) -> Result<Self, Failure> {
        let command = [own_program()?].into_iter().chain(env::args_os().skip(1)).collect();
        let address = format!("@{:x}", fastrand::u64(..));
        Ok(Self { first: 0, count: size, size, address, labelled: false, command })
    }

    /// Only `ranks` start here. They meet the others at `address`.
    pub(crate) fn only(self, ranks: std::ops::Range<u32>, address: &str) -> Self {
        Self { first: ranks.start, count: ranks.len() as u32, address: address.into(), ..self }
    }

    /// Runs the ranks to their end, with `variables` added to their environment.
    pub(crate) fn launch(&self, variables: &[(&str, &str)]) -> Result<(), Failure> {
        let mut signals = signals().map_err(cannot_launch)?;
        let subreaper = orphans::Subreaper::new().map_err(cannot_launch)?;
        let mut supervisor = Command::new(own_program()?)
            .arg("keep-ranks")
            .args([self.first, self.count, self.size].map(|number| number.to_string()))
            .args([&self.address, &self.labelled.to_string(), "--"])
            .args(&self.command)
            .envs(variables.iter().copied())
            // The pipe closes when this process ends, however it does.
            .stdin(Stdio::piped())
            // A terminal's Ctrl-C then reaches the ranks once, through us.
            .process_group(0)
            .spawn()
            .map_err(cannot_launch)?;
        let status = loop {
            if let Some(status) = supervisor.try_wait().map_err(cannot_launch)? {
                break status;
            }
            let forwarded = signals.wait().filter(|&signal| signal != SIGCHLD);
            for signal in forwarded.filter_map(Signal::from_named_raw) {
                let _ = kill_process(Pid::from_child(&supervisor), signal);
            }
        };
        // A supervisor that exited normally has already ended all of the ranks' processes.
        if status.code().is_none() {
            subreaper.end_all();
        }
        match status.code().unwrap_or(128 + status.signal().unwrap_or(0)) {
            0 => Ok(()),
            status => Err(Failure::Reported(status as u8)),
        }
    }
}

/// Under `nohup` a hang-up stays ignored, for the ranks too.
fn signals() -> std::io::Result<Signals> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let hang_up = (ignored.unwrap_or(0) & 1 << (SIGHUP - 1) == 0).then_some(SIGHUP);
    Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGQUIT].into_iter().chain(hang_up))
}

fn own_program() -> Result<OsString, Failure> {
    env::current_exe().map(Into::into).map_err(cannot_launch)
}

fn cannot_launch(error: std::io::Error) -> Failure {
    Failure::Transfer(format!("cannot launch the ranks: {error}"))
}
