//! Runs that repeat one fault many times against one source, which must live, serve and stay flat.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::cluster::{Cluster, LASTING_SOURCE, LASTING_TARGET, MORTAL_TARGET};
use crate::messages::{Counts, Order};
use crate::options::{Fault, name};
use crate::target::LARGE_BLOCKS;
use crate::usage::Usage;
use crate::{Result, spread};

const SAMPLES: u64 = 10;
/// Tables and UCX's buffer pools have reached their size by this sample.
const WARM: u64 = 3;
const SLOTS: u32 = 128;
const POOLS_AT_ONCE: u32 = 25;
const CONTACT_WINDOW: Duration = Duration::from_millis(10);
/// So many steps in a row that do not count mean that the run would never end.
const FRUITLESS_STEPS: u32 = 200;

/// Repeats `step`, which returns how many faults it caused, until there have been `count`.
pub(crate) fn run(
    cluster: &mut Cluster,
    count: u64,
    step: fn(&mut Cluster) -> Result<u64>,
    abandon: &AtomicBool,
) -> Result<()> {
    cluster.start(LASTING_SOURCE, SLOTS)?;
    cluster.start(LASTING_TARGET, SLOTS)?;
    cluster.check_quiet()?;
    let (mut done, mut fruitless) = (0, 0);
    for sample in 1..=SAMPLES {
        while done < count * sample / SAMPLES {
            if abandon.load(Ordering::Relaxed) {
                return Ok(());
            }
            let caused = step(cluster)?;
            (done, fruitless) = (done + caused, if caused == 0 { fruitless + 1 } else { 0 });
            ensure!(fruitless < FRUITLESS_STEPS, "the fault no longer reaches the source in time");
        }
        cluster.check_quiet()?;
        cluster.check_usage(sample > WARM, Usage::CHURN_SLACK)?;
        if let Some((_, usage)) = cluster.usage[LASTING_SOURCE] {
            println!("{:<12}{done:>7}: the source has {usage}", name(cluster.way));
        }
    }
    cluster.shut_down(LASTING_TARGET, 0)?;
    cluster.shut_down(LASTING_SOURCE, 0)
}

/// Has the target announce and drop some pools, and stops the source for a part of that time.
/// A pool counts only if the source saw its request, since an early drop may send nothing.
pub(crate) fn drop_pools(cluster: &mut Cluster) -> Result<u64> {
    let before = cluster.counts.get(Counts::REQUESTS);
    let order = Order::Pools(cluster.addresses[LASTING_SOURCE], POOLS_AT_ONCE);
    cluster.process(LASTING_TARGET).send(&order)?;
    if cluster.faults.contains(&Fault::Stop) && cluster.rng.bool() {
        sleep(spread(&mut cluster.rng, 1.0, 20.0));
        cluster.process(LASTING_SOURCE).signal(Signal::STOP)?;
        sleep(spread(&mut cluster.rng, 1.0, 20.0));
        cluster.process(LASTING_SOURCE).signal(Signal::CONT)?;
        cluster.counts.add("faults: stops", 1);
    }
    cluster.receive(LASTING_TARGET)?;
    cluster.ask(LASTING_SOURCE, Order::Report)?;
    Ok(cluster.counts.get(Counts::REQUESTS) - before)
}

/// Starts a target, and kills it soon after its first hint. A kill that a busy machine delays
/// past the window does not count.
pub(crate) fn kill_at_first_contact(cluster: &mut Cluster) -> Result<u64> {
    cluster.start(MORTAL_TARGET, 4)?;
    let (started, delay) = (Instant::now(), CONTACT_WINDOW.mul_f64(cluster.rng.f64()));
    cluster.ask(MORTAL_TARGET, Order::Probe(cluster.addresses[LASTING_SOURCE]))?;
    sleep(delay.saturating_sub(started.elapsed()));
    let in_time = u64::from(started.elapsed() < CONTACT_WINDOW);
    cluster.kill(MORTAL_TARGET)?;
    cluster.counts.add("faults: kills within 10 ms of the first hint", in_time);
    cluster.ask(LASTING_SOURCE, Order::Report)?;
    Ok(in_time)
}

/// Starts a target, and kills it just after the source has begun to send it 8 MiB.
pub(crate) fn kill_in_mid_transfer(cluster: &mut Cluster) -> Result<u64> {
    cluster.start(MORTAL_TARGET, LARGE_BLOCKS as u32)?;
    // Some targets die in their connection's first transfer, and the others in its second.
    if cluster.rng.u32(..4) > 0 {
        cluster.probe(MORTAL_TARGET, LASTING_SOURCE)?;
    }
    let order = Order::Probe(cluster.addresses[LASTING_SOURCE]);
    let is_moving = cluster.start_moving(LASTING_SOURCE, &[MORTAL_TARGET], &order)?;
    sleep(spread(&mut cluster.rng, 0.1, 5.0));
    // A target that stops reading first leaves the source with messages that it cannot send.
    if cluster.faults.contains(&Fault::Stop) && cluster.rng.bool() {
        cluster.process(MORTAL_TARGET).signal(Signal::STOP)?;
        cluster.counts.add("faults: stops", 1);
        sleep(spread(&mut cluster.rng, 2.0, 20.0));
    }
    // A source that is stopped meanwhile finds a drained socket, which takes one more write.
    let stops_source = cluster.faults.contains(&Fault::Stop) && cluster.rng.bool();
    if stops_source {
        cluster.process(LASTING_SOURCE).signal(Signal::STOP)?;
        cluster.process(MORTAL_TARGET).signal(Signal::CONT)?;
        cluster.counts.add("faults: stops", 1);
        sleep(spread(&mut cluster.rng, 0.1, 5.0));
    }
    cluster.kill(MORTAL_TARGET)?;
    if stops_source {
        cluster.process(LASTING_SOURCE).signal(Signal::CONT)?;
    }
    Ok(is_moving.into())
}
