//! Starts the ranks, and stops them all when one fails, on a signal, or if the launcher dies.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, kill_process_group, set_parent_process_death_signal, wait,
};
use signal_hook::consts::SIGCHLD;

use super::{Ranks, cannot_launch, orphans, output, signals};
use crate::Failure;
use crate::failure::say;

/// How long ranks get to end by themselves before they are killed.
const GRACE: Duration = Duration::from_secs(5);
/// After Ctrl-C, a replay's ranks finish the requests that are under way, and report.
const GRACE_TO_REPORT: Duration = Duration::from_secs(60);

enum Event {
    Signal(i32),
    LauncherGone,
}

#[derive(Default)]
struct Supervisor {
    /// Ranks that have not been reaped, so their ids still name them.
    running: Vec<(u32, Pid)>,
    relays: Vec<JoinHandle<()>>,
    /// The exit status, and when to kill what still runs.
    stopping: Option<(u8, Instant)>,
}

pub(crate) fn supervise(ranks: &Ranks) -> Result<(), Failure> {
    let subreaper = orphans::Subreaper::new().map_err(cannot_launch)?;
    let events = listen().map_err(cannot_launch)?;
    let mut supervisor = Supervisor::default();
    let started = (0..ranks.count).try_for_each(|index| supervisor.start(ranks, index));
    if started.is_ok() {
        supervisor.watch(&events, ranks.labelled);
    }
    subreaper.end_all();
    supervisor.relays.into_iter().for_each(|relay| drop(relay.join()));
    started.and(supervisor.stopping.map_or(Ok(()), |(status, _)| Err(Failure::Reported(status))))
}

fn listen() -> io::Result<mpsc::Receiver<Event>> {
    let ((on_signal, events), mut signals) = (mpsc::channel(), signals()?);
    let on_close = on_signal.clone();
    thread::Builder::new().spawn(move || {
        signals.forever().try_for_each(|signal| on_signal.send(Event::Signal(signal)))
    })?;
    thread::Builder::new().spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        on_close.send(Event::LauncherGone)
    })?;
    Ok(events)
}

impl Supervisor {
    fn start(&mut self, ranks: &Ranks, index: u32) -> Result<(), Failure> {
        let rank = ranks.first + index;
        let (program, arguments) = (&ranks.command[0], &ranks.command[1..]);
        let stream = || if ranks.labelled { Stdio::piped() } else { Stdio::inherit() };
        let mut command = Command::new(program);
        let die_with_us = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: one system call, which is safe between fork and exec.
        let child = unsafe { command.pre_exec(die_with_us) }
            .args(arguments)
            .env("KVFERRY_RANK", rank.to_string())
            .env("KVFERRY_WORLD_SIZE", ranks.size.to_string())
            .env("KVFERRY_GROUP_ADDR", &ranks.address)
            .stdin(Stdio::null())
            .stdout(stream())
            .stderr(stream())
            .process_group(0)
            .spawn();
        let child = child.map_err(|error| {
            let program = program.display();
            Failure::Input(format!("cannot run `{program}`: {error}; check its path and mode"))
        })?;
        self.running.push((rank, Pid::from_child(&child)));
        if let Some((stdout, stderr)) = child.stdout.zip(child.stderr) {
            self.relays.push(output::relay(rank, stdout, io::stdout()).map_err(cannot_launch)?);
            self.relays.push(output::relay(rank, stderr, io::stderr()).map_err(cannot_launch)?);
        }
        Ok(())
    }

    fn watch(&mut self, events: &mpsc::Receiver<Event>, labelled: bool) {
        while !self.running.is_empty() {
            let event = match self.stopping {
                Some((_, by)) => events.recv_timeout(by - Instant::now().min(by)).ok(),
                None => events.recv().ok(),
            };
            match event {
                Some(Event::Signal(SIGCHLD)) => self.reap(labelled),
                Some(Event::Signal(signal)) if self.stopping.is_none() => {
                    let forwarded = Signal::from_named_raw(signal).unwrap_or(Signal::TERM);
                    let reports = forwarded == Signal::INT && !labelled;
                    self.stop(
                        128 + signal as u8,
                        forwarded,
                        if reports { GRACE_TO_REPORT } else { GRACE },
                    );
                }
                // A second Ctrl-C does not wait.
                Some(Event::Signal(_) | Event::LauncherGone) | None => return,
            }
        }
    }

    fn reap(&mut self, labelled: bool) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let Some(index) = self.running.iter().position(|&(_, own)| own == pid) else {
                continue;
            };
            let (rank, _) = self.running.swap_remove(index);
            if self.stopping.is_none() && status.exit_status() != Some(0) {
                self.stop(explain(rank, status, labelled), Signal::TERM, GRACE);
            }
        }
    }

    fn stop(&mut self, status: u8, signal: Signal, grace: Duration) {
        self.stopping = Some((status, Instant::now() + grace));
        for &(_, pid) in &self.running {
            let _ = kill_process_group(pid, signal);
        }
    }
}

/// Says how a rank failed, unless it is ours and has said so itself. Returns our exit status.
fn explain(rank: u32, status: WaitStatus, labelled: bool) -> u8 {
    let (how, status) = match (status.exit_status(), status.terminating_signal().unwrap_or(0)) {
        (Some(status @ (1 | 2)), _) if !labelled => return status as u8,
        (Some(status), _) => (format!("exited with status {status}"), status),
        (None, signal) => (format!("was killed by signal {signal}"), 128 + signal),
    };
    say(format_args!("error: rank {rank} {how}"));
    if labelled { status as u8 } else { 1 }
}
