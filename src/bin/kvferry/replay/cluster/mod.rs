//! A replay in which decode deals the requests to several prefill processes, and starts one again
//! if it is killed. A group of ranks would end with its first death.

mod child;
mod process;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::decode::{Decode, Delivered, Received};
use super::job::Job;
use super::prefill::Served;
use super::report::{DecodeReport, Played, PrefillReport, Report};
use super::schedule::Interruption;
use super::slots::{Admitted, Slots};
use super::totals::{PrefillTotals, StoreTotals};
use super::{RestartBy, schedule, table};
use crate::progress::Progress;
use crate::{Failure, notes};
pub(super) use child::serve as serve_as_prefill;
use process::Process;
pub(super) use process::ROLE_VARIABLE;

/// A request fails once this many of its prefill processes have been killed.
const ATTEMPTS: u32 = 5;

struct Cluster<'a> {
    decode: Decode<'a>,
    prefills: Vec<Mutex<Process>>,
    restarts: AtomicU32,
}

pub(super) fn run(job: &Job<'_>) -> Result<(), Failure> {
    let (args, interruption) = (job.args, Interruption::catch()?);
    job.warn();
    let config = args.engine.config_alone(&job.model, job.shard.clone()).timeout(job.timeout());
    let (engine, pool) = args.engine.start_alone(config, &job.pool_spec(false))?;
    let prefills = (0..args.prefills).map(|number| Process::start(number).map(Mutex::new));
    let (prefills, decode) =
        (prefills.collect::<Result<_, _>>()?, Decode { job, engine: &engine, pool: &pool });
    let (cluster, slots) =
        (Cluster { decode, prefills, restarts: AtomicU32::new(0) }, Slots::new(job, &pool)?);

    let (mut served, mut received, mut store) =
        (PrefillTotals::default(), Received::default(), StoreTotals::default());
    let (origin, mut progress) = (Instant::now(), Progress::new(job.requests.len() as u32, true));
    let before = |index: usize| match args.restart_after.contains(&(index as u64)) {
        true => cluster.restart(index, args.restart_by).map(|totals| store.add_earlier(totals)),
        false => Ok(()),
    };
    let played = schedule::play(
        (job, &slots, origin),
        (&interruption, None),
        before,
        |it| cluster.play(it),
        |(at_prefill, delivered)| {
            served.add(at_prefill);
            received.add(delivered);
            progress.reach(received.latencies.len() as u32);
        },
    )?;
    progress.finish();
    let (decode, restarts) =
        (DecodeReport::new(received, origin.elapsed()), cluster.restarts.into_inner());

    let mut dropped_telemetry = engine.stats().dropped_telemetry;
    for prefill in cluster.prefills {
        let ended = prefill
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner)
            .shut_down(args.disk_dir.is_some())?;
        dropped_telemetry += ended.dropped_telemetry;
        store.add(ended.store);
    }
    engine.shutdown(Duration::ZERO);
    notes::add_dropped(dropped_telemetry);
    let report = Report {
        job,
        played: Played::new(job, played),
        prefill: PrefillReport::new(job, served, store),
        decode,
        restarts,
        dropped_telemetry,
    };
    table::print(&report)?;
    report.verdict().and(report.played.status())
}

impl Cluster<'_> {
    fn play(&self, request: &Admitted<'_>) -> Result<(Served, Delivered), Failure> {
        let mut failed: Option<(u32, Failure)> = None;
        for _ in 0..ATTEMPTS {
            let (process, address, answer) = self.prefill_of(request.index).ask(request.index);
            let delivered = self.decode.receive(request, address);
            match (answer.recv(), delivered, failed.take().filter(|(at, _)| *at == process)) {
                (Ok(_), _, Some((_, failure))) => return Err(failure),
                (Ok(served), Ok(delivered), None) => return Ok((served, delivered)),
                // The process may have been killed just after its answer. Asking again tells.
                (Ok(_), Err(failure), None) => failed = Some((process, failure)),
                (Err(_), ..) => self.replace(request.index, process)?,
            }
            request.poison(self.decode.job, self.decode.pool)?;
        }
        Err(Failure::Transfer(format!(
            "prefill was killed {ATTEMPTS} times during the request on line {}; check that there \
             is enough memory",
            request.id()
        )))
    }

    /// Another request may have found the process dead first, and replaced it.
    fn replace(&self, index: usize, dead: u32) -> Result<(), Failure> {
        let mut prefill = self.prefill_of(index);
        if prefill.id() == dead {
            prefill.replace_if_killed()?;
            self.restarts.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// Restarts the process that is to serve a request, and returns what its store had done.
    fn restart(&self, index: usize, by: RestartBy) -> Result<StoreTotals, Failure> {
        let mut prefill = self.prefill_of(index);
        let totals = match by {
            RestartBy::Shutdown => prefill.shut_down(true)?.store,
            RestartBy::Kill => {
                prefill.kill();
                StoreTotals::default()
            }
        };
        *prefill = Process::start(prefill.number)?;
        self.restarts.fetch_add(1, Relaxed);
        Ok(totals)
    }

    fn prefill_of(&self, index: usize) -> MutexGuard<'_, Process> {
        self.prefills[index % self.prefills.len()].lock().unwrap_or_else(PoisonError::into_inner)
    }
}
