//! Decode's work on a request: it has all the blocks delivered, and checks every byte.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry::{Engine, Outcome, Pool, Transmission};

use super::job::Job;
use super::slots::Admitted;
use crate::Failure;

/// The engine learns of a source's exit well within this.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Decode<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) engine: &'a Engine,
    pub(super) pool: &'a Pool,
}

/// What became of one request.
pub(super) struct Delivered {
    outcome: Outcome,
    latency: Duration,
    fault: Option<String>,
}

#[derive(Default)]
pub(super) struct Received {
    pub(super) blocks: u64,
    pub(super) bytes: u64,
    pub(super) moving_time: Duration,
    /// From each request's arrival to the end of its delivery.
    pub(super) latencies: Vec<Duration>,
    /// The first transmission, which shows how the bytes travel.
    pub(super) transmission: Option<Transmission>,
    /// The first place that held a wrong byte.
    pub(super) fault: Option<String>,
}

impl Decode<'_> {
    /// After a failure, the slots are free again unless the source has stalled.
    pub(super) fn receive(
        &self,
        request: &Admitted<'_>,
        source: SocketAddr,
    ) -> Result<Delivered, Failure> {
        let Self { job, engine, pool } = *self;
        engine.hint(&request.id(), &[source])?;
        let transfer = engine.deliver(request.id(), request.first_blocks(pool, request.len()))?;
        let (release, outcome) = (transfer.release(), transfer.wait());
        request
            .check("delivery", &outcome, |_| false)
            .inspect_err(|_| _ = release.wait_timeout(RELEASE_TIMEOUT))?;
        let latency =
            (outcome.started + outcome.duration).saturating_duration_since(request.arrival);
        let check = |(slot, key)| job.find_fault(pool, slot, key).transpose();
        let fault = request.describe(request.placed_keys().find_map(check).transpose()?);
        Ok(Delivered { outcome, latency, fault })
    }
}

impl Received {
    pub(super) fn add(&mut self, Delivered { outcome, latency, fault }: Delivered) {
        self.latencies.push(latency);
        self.blocks += u64::from(outcome.committed_blocks);
        self.bytes += outcome.bytes;
        self.moving_time += outcome.moving_time;
        self.transmission = self.transmission.take().or(outcome.transmissions.into_iter().next());
        self.fault = self.fault.take().or(fault);
    }
}
