//! The ranks of one way, as the driver sees them.

use std::collections::{HashSet, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::hosts::Hosts;
use crate::messages::{Counts, Order, Report, Setup};
use crate::options::{Fault, Way, name};
use crate::process::Process;
use crate::usage::Usage;
use crate::{Result, stand_in};

/// Ranks by index. The first source and the first target are never killed.
pub(crate) const LASTING_SOURCE: usize = 0;
pub(crate) const LASTING_TARGET: usize = 1;
pub(crate) const MORTAL_SOURCE: usize = 2;
pub(crate) const MORTAL_TARGET: usize = 3;
pub(crate) const RANKS: usize = 4;
const NAMES: [&str; RANKS] =
    ["the lasting source", "the lasting target", "the mortal source", "the mortal target"];
/// These lie below the ports that the kernel chooses, so a restart always finds its own free.
const PORTS: std::ops::Range<u16> = 10_000..30_000;
/// A request may never reach its source, as when it is cancelled or the link is cut.
const ANSWER_WAIT: Duration = Duration::from_millis(250);
/// How many of the driver's last actions a finding lists.
const HISTORY: usize = 12;

pub(crate) fn is_source(rank: usize) -> bool {
    matches!(rank, LASTING_SOURCE | MORTAL_SOURCE)
}

pub(crate) struct Cluster {
    pub(crate) way: Way,
    pub(crate) faults: Vec<Fault>,
    pub(crate) rng: Rng,
    pub(crate) counts: Counts,
    pub(crate) history: VecDeque<String>,
    /// The incarnations of the sources whose processes have been reaped.
    pub(crate) dead: HashSet<u64>,
    /// For each lasting rank, its highest usage while it warmed up, and its latest.
    pub(crate) usage: [Option<(Usage, Usage)>; 2],
    pub(crate) addresses: [SocketAddr; RANKS],
    pub(crate) incarnations: [u64; RANKS],
    processes: [Option<Process>; RANKS],
    pub(crate) hosts: Hosts,
    started: Instant,
}

impl Cluster {
    /// Makes the hosts, and starts no rank yet.
    pub(crate) fn new(way: Way, faults: Vec<Fault>, seed: u64) -> Result<Self> {
        let hosts = if way.crosses_hosts() { Hosts::two()? } else { Hosts::one()? };
        let address = |rank| (hosts.address(host(way, rank)), PORTS.start + rank as u16).into();
        Ok(Self {
            way,
            faults,
            // Each way has its own sequence, so that a seed means the same when it runs alone.
            rng: Rng::with_seed(seed.wrapping_mul(Way::ALL.len() as u64).wrapping_add(way as u64)),
            counts: Counts::default(),
            history: VecDeque::new(),
            dead: HashSet::new(),
            usage: [None; 2],
            addresses: std::array::from_fn(address),
            incarnations: [0; RANKS],
            processes: Default::default(),
            hosts,
            started: Instant::now(),
        })
    }

    /// Starts a rank with a pool of `slots`, and waits until it listens.
    pub(crate) fn start(&mut self, rank: usize, slots: u32) -> Result<()> {
        let mut wrapper = self.hosts.command(host(self.way, rank), "env");
        if self.way.is_over_tcp() {
            wrapper.env("UCX_TLS", "tcp");
        }
        if self.way.device().is_some() {
            wrapper
                .env("LD_LIBRARY_PATH", &*stand_in::LIBRARY_PATH)
                .env("CUDA_VISIBLE_DEVICES", "0");
        }
        let (way, listen, faults) = (self.way, self.addresses[rank], self.faults.clone());
        self.note(format!("start {} at {listen}", NAMES[rank]));
        let seed = self.rng.u64(..);
        let process = self.processes[rank].insert(Process::spawn(NAMES[rank].into(), wrapper)?);
        process.send(&Setup { way, is_source: is_source(rank), listen, seed, faults, slots })?;
        self.incarnations[rank] = self.receive(rank)?.incarnation;
        Ok(())
    }

    /// Gives a rank that is not running another port for its next start.
    pub(crate) fn change_port(&mut self, rank: usize) {
        let next = self.addresses[rank].port() + RANKS as u16;
        let port = if PORTS.contains(&next) { next } else { PORTS.start + rank as u16 };
        self.addresses[rank].set_port(port);
    }

    pub(crate) fn alive(&self) -> Vec<usize> {
        (0..RANKS).filter(|&rank| self.processes[rank].is_some()).collect()
    }

    pub(crate) fn process(&mut self, rank: usize) -> &mut Process {
        self.processes[rank].as_mut().expect("the driver deals only with ranks that it started")
    }

    pub(crate) fn ask(&mut self, rank: usize, order: Order) -> Result<Report> {
        self.process(rank).send(&order)?;
        self.receive(rank)
    }

    pub(crate) fn receive(&mut self, rank: usize) -> Result<Report> {
        let mut report: Report = self.process(rank).receive()?;
        self.counts.merge(mem::take(&mut report.counts));
        Ok(report)
    }

    /// Gives `targets` an order that starts a large delivery, and waits a little for `source` to
    /// answer one, so that the next fault finds data on its way. Returns whether it has answered.
    pub(crate) fn start_moving(
        &mut self,
        source: usize,
        targets: &[usize],
        order: &Order,
    ) -> Result<bool> {
        self.ask(source, Order::Report)?;
        let (before, started) = (self.counts.get(Counts::LARGE_REQUESTS), Instant::now());
        targets.iter().try_for_each(|&target| self.ask(target, order.clone()).map(drop))?;
        while started.elapsed() < ANSWER_WAIT {
            self.ask(source, Order::Report)?;
            if self.counts.get(Counts::LARGE_REQUESTS) > before {
                return Ok(true);
            }
            sleep(Duration::from_millis(1));
        }
        Ok(false)
    }

    pub(crate) fn kill(&mut self, rank: usize) -> Result<()> {
        self.note(format!("kill {}", NAMES[rank]));
        self.counts.add(Counts::KILLS, 1);
        self.end(rank, Process::kill)
    }

    pub(crate) fn shut_down(&mut self, rank: usize, drain_ms: u64) -> Result<()> {
        self.note(format!("shut down {}", NAMES[rank]));
        self.ask(rank, Order::Shutdown { drain_ms })?;
        self.end(rank, Process::join)
    }

    fn end(&mut self, rank: usize, how: fn(Process) -> Result<()>) -> Result<()> {
        self.processes[rank].take().map_or(Ok(()), how)?;
        if is_source(rank) {
            self.dead.insert(self.incarnations[rank]);
        }
        Ok(())
    }

    pub(crate) fn note(&mut self, action: String) {
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(format!("{:8.3} s  {action}", self.started.elapsed().as_secs_f64()));
    }

    pub(crate) fn print_usage(&self) {
        for (rank, (warm, last)) in self.usage.iter().flatten().enumerate() {
            println!("{}, {}\n  warm: {warm}\n  last: {last}", name(self.way), NAMES[rank]);
        }
    }
}

fn host(way: Way, rank: usize) -> usize {
    usize::from(way.crosses_hosts() && !is_source(rank))
}
