//! A prefill process, which serves the requests that decode names on its standard input.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use kvferry::{Config, Directory};

use super::process::{Answer, Ended, Order};
use crate::Failure;
use crate::failure::print;
use crate::replay::job::Job;
use crate::replay::prefill::Prefill;
use crate::replay::slots::Slots;
use crate::replay::totals::StoreTotals;

pub(crate) fn serve(job: &Job<'_>, number: u32) -> Result<(), Failure> {
    let config = job.args.engine.config_alone(&job.model, job.shard.clone()).timeout(job.timeout());
    let config = job.store(job.folder(), number).into_iter().fold(config, Config::store);
    let config = job.directory().into_iter().fold(config, Config::directory);
    let (engine, pool) = job.args.engine.start_alone(config, &job.pool_spec(true))?;
    let directory = job
        .directory()
        .map(|it| Directory::new(&it, &job.model, job.args.block_tokens))
        .transpose()?;
    let (prefill, slots) =
        (Prefill { job, engine: &engine, pool: &pool, directory }, Slots::new(job, &pool)?);
    answer(&Answer::Listening(engine.address()))?;

    let serve = |index| {
        // Decode counts a request as under way until it has the answer, so there is always room.
        let no_room = || Failure::Transfer("a prefill process has no room for a request".into());
        let request = slots.admit(index, Instant::now()).ok_or_else(no_room)?;
        let served = prefill.serve(&request)?;
        slots.release(request).and_then(|()| answer(&Answer::Served(index, served)))
    };
    let writes_down = thread::scope(|scope| {
        for order in io::stdin().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            match order {
                Order::ShutDown { writes_down } => return Ok(writes_down),
                Order::Serve(index) if job.args.speed.is_none() => serve(index)?,
                Order::Serve(index) => {
                    let thread = thread::Builder::new()
                        .spawn_scoped(scope, move || serve(index).unwrap_or_else(exit));
                    thread.map_err(kvferry::Error::System)?;
                }
            }
        }
        Ok::<_, Failure>(false)
    })?;
    let stats = engine.shutdown(if writes_down { job.write_down_time() } else { Duration::ZERO });
    let (store, dropped_telemetry) = (StoreTotals::new(&stats.store), stats.dropped_telemetry);
    answer(&Answer::Ended(Ended { store, dropped_telemetry }))
}

fn answer(answer: &Answer) -> Result<(), Failure> {
    print(serde_json::json!(answer))
}

/// Decode waits for the failed request's answer, and so would never close the standard input.
fn exit(failure: Failure) {
    let status = failure.status();
    failure.report();
    std::process::exit(status.into())
}
