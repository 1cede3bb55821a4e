//! The chaos run of one way: rounds of overlapping faults under load, each ending at a quiet point.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::cluster::{
    Cluster, LASTING_SOURCE, LASTING_TARGET, MORTAL_SOURCE, MORTAL_TARGET, RANKS, is_source,
};
use crate::messages::{Counts, Order};
use crate::options::Fault;
use crate::usage::Usage;
use crate::{Result, spread};

const SLOTS: u32 = 192;
/// A round takes about 15 s. It is counted in faults, so that a seed fixes each round's faults.
const FAULTS_A_ROUND: u32 = 12;
/// The engine notices a vanished host in about ten seconds, and some cuts and stops outlast that.
const LONG_OUTAGE: Duration = Duration::from_secs(13);
/// Each fault is as likely as it is frequent here.
const MIX: [Fault; 10] = {
    use Fault::{Cut, Kill, Reset, Shutdown, Stop};
    [Kill, Kill, Kill, Kill, Stop, Stop, Stop, Shutdown, Cut, Reset]
};

/// What ends a fault.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Repair {
    Restart(usize),
    Resume(usize),
    Mend,
}

struct Round<'a> {
    cluster: &'a mut Cluster,
    /// The sum of the round's pauses. Repairs are due by this clock, so that the order of faults
    /// and repairs does not depend on the machine's speed.
    clock: Duration,
    repairs: Vec<(Duration, Repair)>,
}

pub(crate) fn run(cluster: &mut Cluster, length: Duration, abandon: &AtomicBool) -> Result<()> {
    let started = Instant::now();
    (0..RANKS).try_for_each(|rank| cluster.start(rank, SLOTS))?;
    cluster.check_quiet()?;
    let (mut rounds, mut amid_faults) = (0, 0);
    // The first round is always a warm-up, so it takes two to check the usage.
    while rounds < 2 || started.elapsed() < length {
        let mut round = Round { cluster, clock: Duration::ZERO, repairs: Vec::new() };
        round.start_load()?;
        let before = round.cluster.counts.get(Counts::SUCCESSES);
        for _ in 0..FAULTS_A_ROUND {
            if abandon.load(Ordering::Relaxed) {
                return Ok(());
            }
            round.cause_fault()?;
            let pause = Duration::from_millis(round.cluster.rng.u64(0..2000));
            round.wait(pause)?;
        }
        amid_faults += round.cluster.counts.get(Counts::SUCCESSES) - before;
        let last_repair = round.repairs.iter().map(|(at, _)| *at - round.clock).max();
        round.wait(last_repair.unwrap_or_default())?;
        cluster.check_quiet()?;
        let is_warm = rounds > 0 && started.elapsed() > length / 3;
        cluster.check_usage(is_warm, Usage::CHAOS_SLACK)?;
        rounds += 1;
    }
    ensure!(amid_faults > 0, "no delivery succeeded between the faults");
    (0..RANKS).try_for_each(|rank| cluster.shut_down(rank, 0))
}

impl Round<'_> {
    fn start_load(&mut self) -> Result<()> {
        self.announce_sources()?;
        let before = self.cluster.counts.get(Counts::SUCCESSES);
        self.cluster.until(|cluster| {
            cluster.ask(LASTING_TARGET, Order::Report)?;
            let succeeded = cluster.counts.get(Counts::SUCCESSES) > before;
            Ok((!succeeded).then(|| "no delivery succeeds under load".into()))
        })
    }

    fn cause_fault(&mut self) -> Result<()> {
        let rng = &mut self.cluster.rng;
        let (fault, rank) = (MIX[rng.usize(..MIX.len())], rng.usize(..RANKS));
        let mortal = if is_source(rank) { MORTAL_SOURCE } else { MORTAL_TARGET };
        match fault {
            _ if !self.cluster.faults.contains(&fault) => Ok(()),
            Fault::Kill => self.burst(mortal).and_then(|()| self.kill(mortal)),
            Fault::Stop if self.is_running(rank) => self.stop(rank),
            Fault::Shutdown if self.is_running(mortal) => {
                self.burst(mortal)?;
                let drain_ms = self.cluster.rng.u64(0..3) * 20;
                self.cluster.shut_down(mortal, drain_ms)?;
                self.cluster.counts.add("faults: shutdowns", 1);
                self.replace(mortal)
            }
            Fault::Cut if self.cluster.way.crosses_hosts() && !self.awaits(Repair::Mend) => {
                self.burst(rank)?;
                self.cluster.note("cut the link".into());
                self.cluster.hosts.cut()?;
                self.cluster.counts.add("faults: cuts", 1);
                self.repair_after_outage(Repair::Mend, 12);
                Ok(())
            }
            Fault::Reset if self.is_running(rank) => {
                self.burst(rank)?;
                self.note("reset connections of", rank);
                self.cluster.ask(rank, Order::ResetConnections).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Kills a rank, even one that is stopped.
    fn kill(&mut self, rank: usize) -> Result<()> {
        if self.awaits(Repair::Restart(rank)) {
            return Ok(());
        }
        self.repairs.retain(|(_, repair)| *repair != Repair::Resume(rank));
        self.cluster.kill(rank)?;
        self.replace(rank)
    }

    fn replace(&mut self, rank: usize) -> Result<()> {
        // An orchestrator may know of a death at once, or only by the next quiet point.
        if is_source(rank) && self.cluster.way.crosses_hosts() && self.cluster.rng.bool() {
            for target in self.running().into_iter().filter(|&rank| !is_source(rank)) {
                self.cluster.ask(target, Order::ConfirmDead(self.cluster.incarnations[rank]))?;
                self.cluster.counts.add("deaths confirmed", 1);
            }
        }
        let pause = spread(&mut self.cluster.rng, 1.0, 600.0);
        self.repairs.push((self.clock + pause, Repair::Restart(rank)));
        Ok(())
    }

    fn stop(&mut self, rank: usize) -> Result<()> {
        self.burst(rank)?;
        self.note("stop", rank);
        self.cluster.process(rank).signal(Signal::STOP)?;
        self.cluster.counts.add("faults: stops", 1);
        self.repair_after_outage(Repair::Resume(rank), 60);
        if is_source(rank) {
            // The source will wake to read of pools whose memory or whose process has gone.
            self.burst(rank)?;
            if self.cluster.faults.contains(&Fault::Kill) && self.cluster.rng.bool() {
                sleep(spread(&mut self.cluster.rng, 1.0, 30.0));
                self.kill(MORTAL_TARGET)?;
            }
        }
        Ok(())
    }

    /// Starts large deliveries to or from `rank`, and returns at a random moment of them.
    fn burst(&mut self, rank: usize) -> Result<()> {
        let any = if self.cluster.rng.bool() { LASTING_SOURCE } else { MORTAL_SOURCE };
        let source = if is_source(rank) { rank } else { any };
        let (order, mut targets) = (Order::Burst(self.cluster.addresses[source]), self.running());
        targets.retain(|&target| !is_source(target) && (rank == source || rank == target));
        if self.cluster.rng.u32(..4) > 0 && self.is_running(source) {
            self.cluster.start_moving(source, &targets, &order)?;
        } else {
            targets
                .into_iter()
                .try_for_each(|target| self.cluster.ask(target, order.clone()).map(drop))?;
        }
        sleep(spread(&mut self.cluster.rng, 0.1, 10.0));
        Ok(())
    }

    /// Schedules a repair, which one time in `odds` comes only after a long outage.
    fn repair_after_outage(&mut self, repair: Repair, odds: u32) {
        let rng = &mut self.cluster.rng;
        let outage = if rng.u32(..odds) == 0 { LONG_OUTAGE } else { spread(rng, 20.0, 2500.0) };
        self.repairs.push((self.clock + outage, repair));
    }

    /// Makes the repairs that fall due within `pause`, then checks that every rank answers.
    fn wait(&mut self, pause: Duration) -> Result<()> {
        let end = self.clock + pause;
        loop {
            self.repairs.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
            let due = self.repairs.pop_if(|(at, _)| *at <= end);
            let next = due.map_or(end, |(at, _)| at);
            sleep(next - self.clock);
            self.clock = next;
            let Some((_, repair)) = due else { break };
            self.repair(repair)?;
        }
        self.running()
            .into_iter()
            .try_for_each(|rank| self.cluster.ask(rank, Order::Report).map(drop))
    }

    fn repair(&mut self, repair: Repair) -> Result<()> {
        match repair {
            Repair::Mend => {
                self.cluster.note("mend the link".into());
                return self.cluster.hosts.mend();
            }
            Repair::Resume(rank) => {
                self.note("resume", rank);
                self.cluster.process(rank).signal(Signal::CONT)?;
            }
            Repair::Restart(rank) => {
                let moves = self.cluster.rng.bool();
                if moves {
                    self.cluster.change_port(rank);
                }
                self.cluster.start(rank, SLOTS)?;
                let place = if moves { "a new" } else { "the same" };
                self.cluster.counts.add(format!("faults: restarts at {place} address"), 1);
            }
        }
        self.announce_sources()?;
        // Some ranks die while their first connections are being made.
        if let Repair::Restart(rank) = repair
            && self.cluster.faults.contains(&Fault::Kill)
            && self.cluster.rng.u32(..5) == 0
        {
            sleep(spread(&mut self.cluster.rng, 0.2, 20.0));
            self.cluster.kill(rank)?;
            self.repair(repair)?;
        }
        Ok(())
    }

    /// Puts every running rank under load, with the sources' present addresses.
    fn announce_sources(&mut self) -> Result<()> {
        let sources = [LASTING_SOURCE, MORTAL_SOURCE].map(|rank| self.cluster.addresses[rank]);
        let order = Order::Load(sources.into());
        self.running()
            .into_iter()
            .try_for_each(|rank| self.cluster.ask(rank, order.clone()).map(drop))
    }

    fn running(&self) -> Vec<usize> {
        (0..RANKS).filter(|&rank| self.is_running(rank)).collect()
    }

    fn is_running(&self, rank: usize) -> bool {
        !self.awaits(Repair::Restart(rank)) && !self.awaits(Repair::Resume(rank))
    }

    fn awaits(&self, wanted: Repair) -> bool {
        self.repairs.iter().any(|(_, repair)| *repair == wanted)
    }

    fn note(&mut self, verb: &str, rank: usize) {
        let action = format!("{verb} {}", self.cluster.process(rank).name);
        self.cluster.note(action);
    }
}
