//! Sources and targets as real processes, on every way at once, under seeded faults. It fails if a
//! byte is wrong, a process dies or hangs, or anything is not given back. `scripts/chaos` runs it.
//!
//! Each way has hosts and ranks of its own, and a thread of the driver. A seed fixes the driver's
//! faults, but not how they interleave with the ranks' work.

/// Returns an error with this message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+).into());
        }
    };
}

mod checks;
mod churn;
mod cluster;
mod faults;
mod hosts;
mod messages;
mod options;
mod process;
mod rank;
mod reset;
mod slots;
mod source;
#[path = "../../tests/cuda/stand_in.rs"]
mod stand_in;
mod target;
mod usage;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use fastrand::Rng;

use crate::cluster::Cluster;
use crate::messages::Counts;
use crate::options::{Mode, Options, Way, name};
use crate::process::{Driver, RANK_ARGUMENT};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    if env::args().any(|word| word == RANK_ARGUMENT) {
        return Driver::serve(rank::run).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let options = match Options::parse(env::args().skip(1).filter(|word| word != "--bench")) {
        Ok(options) => options,
        Err(error) => {
            eprintln!("chaos: {error}; see scripts/chaos --help");
            return ExitCode::from(2);
        }
    };
    let (Options { seed, ways, .. }, started) = (&options, Instant::now());
    let library = env::var("KVFERRY_UCX_LIB").unwrap_or("the system's UCX".into());
    println!("seed {seed}, with {library}");
    let (options, abandon) = (&options, &AtomicBool::new(false));
    let results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> =
            ways.iter().map(|&way| scope.spawn(move || run(way, options, abandon))).collect();
        threads.into_iter().map(|thread| thread.join().expect("the driver panicked")).collect()
    });
    let (counts, findings): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    print_counts(ways, &counts);
    let findings: Vec<_> = findings.into_iter().flatten().collect();
    findings.iter().for_each(|finding| println!("FINDING {finding}"));
    let (count, seconds) = (findings.len(), started.elapsed().as_secs());
    println!("seed {seed}, {seconds} s, findings: {count}");
    if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs one way, and returns its counts and its finding.
fn run(way: Way, options: &Options, abandon: &AtomicBool) -> (Counts, Option<String>) {
    let mut cluster = Cluster::new(way, options.faults.clone(), options.seed);
    let result = match (&mut cluster, options.mode) {
        (Err(error), _) => Err(error.to_string().into()),
        (Ok(cluster), Mode::Chaos { seconds }) => {
            faults::run(cluster, Duration::from_secs(seconds), abandon)
        }
        (Ok(cluster), Mode::Pools { count }) => {
            churn::run(cluster, count, churn::drop_pools, abandon)
        }
        (Ok(cluster), Mode::Contacts { count }) => {
            churn::run(cluster, count, churn::kill_at_first_contact, abandon)
        }
        (Ok(cluster), Mode::Transfers { count }) => {
            churn::run(cluster, count, churn::kill_in_mid_transfer, abandon)
        }
    };
    let finding = result.err().map(|error| format!("on {}: {error}", name(way)));
    abandon.fetch_or(finding.is_some() && !options.keep_going, Ordering::Relaxed);
    let Ok(mut cluster) = cluster else { return (Counts::default(), finding) };
    if let Some(finding) = &finding {
        let history = cluster.history.make_contiguous().join("\n");
        eprintln!("FINDING {finding}\nThe last actions on that way were:\n{history}");
    }
    cluster.print_usage();
    (mem::take(&mut cluster.counts), finding)
}

/// Prints a row for each kind of event, and a column for each way.
fn print_counts(ways: &[Way], counts: &[Counts]) {
    let names: BTreeSet<_> = counts.iter().flat_map(|way| way.0.keys()).collect();
    let heading: String = ways.iter().map(|way| format!("{:>13}", name(way))).collect();
    println!("{:<44}{:>13}{heading}", "", "all");
    for event in names {
        let cells: String = counts.iter().map(|way| format!("{:>13}", way.get(event))).collect();
        let all: u64 = counts.iter().map(|way| way.get(event)).sum();
        println!("{event:<44}{all:>13}{cells}");
    }
}

/// A time between two numbers of milliseconds, with each order of magnitude equally likely.
fn spread(rng: &mut Rng, least: f64, most: f64) -> Duration {
    Duration::from_secs_f64(least * (most / least).powf(rng.f64()) / 1000.0)
}
