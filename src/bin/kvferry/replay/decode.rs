//! The decode rank: has each request delivered whole, and checks every byte.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry::{Engine, Pool, TransferSet, Transmission};

use super::job::Job;
use super::schedule::Schedule;
use crate::Failure;
use crate::progress::Progress;

#[derive(Default)]
pub(super) struct Received {
    pub(super) blocks: u64,
    pub(super) bytes: u64,
    pub(super) moving_time: Duration,
    /// From each request's arrival to the end of its delivery.
    pub(super) latencies: Vec<Duration>,
    pub(super) elapsed: Duration,
    /// The first transmission, which shows how the bytes travel.
    pub(super) transmission: Option<Transmission>,
    /// The first place that held a wrong byte.
    pub(super) fault: Option<String>,
}

pub(super) fn receive(
    job: &Job<'_>,
    (engine, pool): (&Engine, &Pool),
    source: SocketAddr,
    mut schedule: Schedule<'_>,
) -> Result<Received, Failure> {
    let (mut received, mut deliveries) = (Received::default(), TransferSet::new());
    let mut progress = Progress::new(job.requests.len() as u32, true);
    while !schedule.is_over() {
        if let Some(request) = schedule.admit()? {
            engine.hint(&request.id(), &[source])?;
            let delivery = engine.deliver(request.id(), request.blocks(pool))?;
            deliveries.insert(request, delivery);
        }
        for (request, outcome) in schedule.wait(&mut deliveries) {
            request.check("delivery", &outcome, |_| false)?;
            // The engine's own stamp leaves out the time spent verifying other requests.
            let ended = outcome.started + outcome.duration;
            received.latencies.push(ended.saturating_duration_since(request.arrival));
            received.blocks += u64::from(outcome.committed_blocks);
            received.bytes += outcome.bytes;
            received.moving_time += outcome.moving_time;
            received.transmission =
                received.transmission.or(outcome.transmissions.into_iter().next());

            let check = |(slot, key)| job.find_fault(pool, slot, key).transpose();
            let fault = request.placed_keys().find_map(check).transpose()?;
            let fault = fault.map(|fault| format!("the request on line {}: {fault}", request.id()));
            received.fault = received.fault.or(fault);
            schedule.release(request)?;
            progress.reach(received.latencies.len() as u32);
        }
    }
    progress.finish();
    Ok(Received { elapsed: schedule.elapsed(), ..received })
}
