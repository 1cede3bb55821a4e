//! An engine's settings, after defaults and the environment have been applied.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::ConfinePermit;
use kvferry_transports::memory::RegionPermit;
use kvferry_transports::memory::cuda::CopyOptions;
use kvferry_transports::ucx::NetOptions;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::credentials::CurrentCredentials;
use crate::locator::Locator;
use crate::trace::{Observer, TraceLevel};
use crate::{Address, Error, Lane, Model, Progress, Shard, Transport};

/// An engine's settings. `kvferry::Config` documents them.
#[allow(missing_docs)]
pub struct Settings {
    pub model: Arc<Model>,
    pub shard: Shard,
    pub listen: SocketAddr,
    /// A port of 0 stands for the one that is listened on.
    pub advertise: Option<Address>,
    pub ports: Option<RangeInclusive<u16>>,
    pub credentials: Arc<CurrentCredentials>,
    pub transport: Option<Transport>,
    pub lane: Option<Lane>,
    pub checksums: bool,
    pub progress: Progress,
    pub timeout: Duration,
    pub max_sessions: usize,
    pub copy_threads: usize,
    pub tcp_streams: usize,
    pub serves_a_gpu: bool,
    pub copy_options: CopyOptions,
    pub net_options: NetOptions,
    pub cpus: Vec<usize>,
    pub trace_level: TraceLevel,
    pub observer: Option<Arc<dyn Observer>>,
    pub locator: Option<Arc<dyn Locator>>,
    pub permit: RegionPermit,
    pub confine_permit: ConfinePermit,
}

impl Settings {
    /// Runs `work` on the engine's CPUs, so that its memory and its threads are on their NUMA node.
    pub(crate) fn on_own_cpus<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<CpuSet>);
        impl Drop for Restore {
            fn drop(&mut self) {
                let _ = self.0.map(|cpus| sched_setaffinity(None, &cpus));
            }
        }
        let _restore = Restore(sched_getaffinity(None).ok().filter(|_| !self.cpus.is_empty()));
        // The engine's own thread has reported any CPU that cannot be used.
        let _ = self.pin_this_thread();
        work()
    }

    /// Keeps the calling thread, and those that it starts, on the CPUs that were named.
    pub(crate) fn pin_this_thread(&self) -> Result<(), Error> {
        if self.cpus.is_empty() {
            return Ok(());
        }
        let mut wanted = CpuSet::new();
        self.cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| wanted.set(cpu));
        // The kernel quietly leaves out those that this process may not use.
        let given = sched_setaffinity(None, &wanted).and_then(|()| sched_getaffinity(None));
        let is_given =
            |cpu: usize| cpu < CpuSet::MAX_CPU && given.is_ok_and(|given| given.is_set(cpu));
        self.cpus.iter().find(|&&cpu| !is_given(cpu)).map_or(Ok(()), |cpu| {
            Err(Error::Config(format!(
                "this process cannot run on CPU {cpu}; name those of its cpuset"
            )))
        })
    }
}
