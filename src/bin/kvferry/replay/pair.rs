//! A replay between one prefill rank and one decode rank, which any launcher may have started.

use std::time::Duration;

use kvferry::Group;

use super::decode::{Decode, Received};
use super::job::{Job, make_scratch};
use super::prefill::Prefill;
use super::report::{DecodeReport, Played, PrefillReport, Report};
use super::schedule::Interruption;
use super::slots::Slots;
use super::totals::{PrefillTotals, StoreTotals};
use super::{schedule, table};
use crate::engine_options::fail_together;
use crate::progress::Progress;
use crate::{Failure, notes};

const PREFILL: u32 = 0;

pub(super) fn take_part(job: &Job<'_>) -> Result<(), Failure> {
    let (args, interruption, mut group) = (job.args, Interruption::catch()?, Group::join()?);
    let is_prefill = group.rank() == PREFILL;
    let is_reporter = !is_prefill;
    if is_reporter {
        job.warn();
    }
    // Under another launcher, no temporary folder has been made yet.
    let scratch = is_prefill && job.folder().is_none() && job.needs_scratch();
    let scratch = scratch.then(make_scratch).transpose()?;
    let folder = job.folder().or_else(|| scratch.as_ref().map(|made| made.path().into()));

    let config = args.engine.config(&job.model, job.shard.clone(), &group).timeout(job.timeout());
    let config = match job.store(folder, 0) {
        Some(store) if is_prefill => config.store(store),
        _ => config,
    };
    let setup = (config, &job.pool_spec(is_prefill));
    let (engine, pool, addresses) = args.engine.start_together(&mut group, setup, is_reporter)?;

    let slots = Slots::new(job, &pool)?;
    let (origin, mut served, mut received) =
        (schedule::common_origin(&mut group)?, PrefillTotals::default(), Received::default());
    let (stage, stop, before) =
        ((job, &slots, origin), (&interruption, Some(&mut group)), |_| Ok(()));
    let played = if is_prefill {
        let prefill = Prefill { job, engine: &engine, pool: &pool, directory: None };
        schedule::play(stage, stop, before, |it| prefill.serve(it), |it| served.add(it))?
    } else {
        let (decode, source) =
            (Decode { job, engine: &engine, pool: &pool }, addresses[PREFILL as usize]);
        let mut progress = Progress::new(job.requests.len() as u32, true);
        let played = schedule::play(
            stage,
            stop,
            before,
            |it| decode.receive(it, source),
            |delivered| {
                received.add(delivered);
                progress.reach(received.latencies.len() as u32);
            },
        )?;
        progress.finish();
        played
    };
    let decode = is_reporter.then(|| DecodeReport::new(received, origin.elapsed()));
    group.barrier()?;
    let stats = engine.shutdown(if args.disk_dir.is_some() {
        job.write_down_time()
    } else {
        Duration::ZERO
    });
    let prefill =
        is_prefill.then(|| PrefillReport::new(job, served, StoreTotals::new(&stats.store)));
    let (prefill, decode) = (group.broadcast(prefill)?, group.broadcast(decode)?);
    let dropped_telemetry = group.all_gather(&stats.dropped_telemetry)?.into_iter().sum();
    let report = Report {
        job,
        played: Played::new(job, played),
        prefill,
        decode,
        restarts: 0,
        dropped_telemetry,
    };

    notes::finish(&mut group, dropped_telemetry)?;
    if is_reporter {
        table::print(&report)?;
    }
    fail_together(&mut group, report.verdict(), is_reporter)?;
    report.played.status()
}
