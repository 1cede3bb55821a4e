//! The checks at a quiet point, when every fault has been undone. Each waits for its condition, so
//! a slow machine only takes longer.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::Result;
use crate::cluster::{Cluster, LASTING_SOURCE, LASTING_TARGET, is_source};
use crate::messages::{Counts, Order};
use crate::process::PATIENCE;
use crate::target::path_name;
use crate::usage::Usage;

/// A connection that a fault broke may be found out only by its next use, at either end.
const PROBE_ATTEMPTS: u32 = 3;

impl Cluster {
    /// Checks that everything comes back, and that every target can fetch from every source.
    pub(crate) fn check_quiet(&mut self) -> Result<()> {
        self.note("pause for a quiet point".into());
        for rank in self.alive() {
            self.ask(rank, Order::Pause)?;
        }
        self.settle()?;
        let (sources, targets): (Vec<_>, Vec<_>) =
            self.alive().into_iter().partition(|&rank| is_source(rank));
        for target in targets {
            sources.iter().try_for_each(|&source| self.probe(target, source))?;
        }
        self.counts.add(Counts::QUIET_POINTS, 1);
        Ok(())
    }

    /// Measures the lasting ranks. Once they are warm, they must stay within `slack`.
    pub(crate) fn check_usage(&mut self, is_warm: bool, slack: Usage) -> Result<()> {
        for rank in [LASTING_SOURCE, LASTING_TARGET] {
            self.until(|cluster| {
                cluster.ask(rank, Order::Audit)?;
                let now = Usage::of(cluster.process(rank).pid())?;
                let (warm, last) = cluster.usage[rank].get_or_insert((now, now));
                (*warm, *last) = (if is_warm { *warm } else { warm.max(now) }, now);
                let (warm, name) = (*warm, &cluster.process(rank).name);
                Ok((!now.is_within(warm, slack))
                    .then(|| format!("{name} grew from {warm} to {now}")))
            })?;
        }
        Ok(())
    }

    /// Repeats `check` until it has no complaint, and fails with its last one after a long time.
    pub(crate) fn until(
        &mut self,
        mut check: impl FnMut(&mut Self) -> Result<Option<String>>,
    ) -> Result<()> {
        let started = Instant::now();
        while let Some(complaint) = check(self)? {
            ensure!(started.elapsed() < PATIENCE, "{complaint}, after {PATIENCE:?} of waiting");
            sleep((started.elapsed() / 8).max(Duration::from_millis(5)));
        }
        Ok(())
    }

    /// Waits until no rank holds anything, not even a connection to a dead peer.
    fn settle(&mut self) -> Result<()> {
        self.until(|cluster| {
            let (alive, mut complaints) = (cluster.alive(), Vec::new());
            for &rank in &alive {
                let mut report = cluster.ask(rank, Order::Report)?;
                // On one host, the engine has to see a source's exit for itself.
                for incarnation in report.silent_sources {
                    if cluster.way.crosses_hosts() && cluster.dead.contains(&incarnation) {
                        cluster.ask(rank, Order::ConfirmDead(incarnation))?;
                        cluster.counts.add("deaths confirmed", 1);
                    }
                }
                let peers =
                    alive.iter().filter(|&&peer| is_source(peer) != is_source(rank)).count();
                if report.peers > peers {
                    report.held.push(format!("{} connections to {peers} peers", report.peers));
                }
                if !report.held.is_empty() {
                    let name = &cluster.process(rank).name;
                    complaints.push(format!("{name} still holds {}", report.held.join(", ")));
                }
            }
            Ok((!complaints.is_empty()).then(|| complaints.join("; ")))
        })?;
        self.alive().into_iter().try_for_each(|rank| self.ask(rank, Order::Audit).map(drop))
    }

    pub(crate) fn probe(&mut self, target: usize, source: usize) -> Result<()> {
        let pair =
            format!("{} from {}", self.process(target).name.clone(), self.process(source).name);
        let mut causes = Vec::new();
        for _ in 0..PROBE_ATTEMPTS {
            let mut result = self.ask(target, Order::Probe(self.addresses[source]))?.probe;
            self.until(|cluster| {
                result = result.take().or(cluster.ask(target, Order::Report)?.probe);
                Ok(result.is_none().then(|| format!("a delivery to {pair} has not ended")))
            })?;
            self.settle()?;
            match result.ok_or("the probe has no result")? {
                Ok(path) => {
                    // Default settings may fall back after a fault, but not before the first.
                    let may_differ =
                        !self.way.is_forced() && self.counts.get(Counts::QUIET_POINTS) > 0;
                    let due = path_name(self.way.path());
                    ensure!(may_differ || path == due, "{pair} was {path}, and not {due}");
                    self.counts.add(format!("probes: {path}"), 1);
                    return Ok(());
                }
                Err(cause) => causes.push(cause),
            }
            self.counts.add("probes: repeated", 1);
        }
        Err(format!("with no fault left, deliveries to {pair} fail: {}", causes.join("; ")).into())
    }
}
