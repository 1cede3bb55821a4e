//! What a faulty peer costs two healthy engines: the latency of their small deliveries while a third
//! engine is unreachable, stopped or dying, as a ratio to that of a quiet run.
//!
//! The third engine fetches from the healthy source, and the healthy target also asks it for blocks.
//! All have default settings. The healthy pair shares a host, so it takes the mapped lane, or UCX's
//! TCP under `UCX_TLS=tcp`. It needs iproute2, nftables, and root or user namespaces.
//!
//! usage: `cargo bench --bench isolation -- [ROUNDS [DELIVERIES]]`

/// Returns an error with this message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+).into());
        }
    };
}

#[expect(dead_code, reason = "only the chaos test cuts links")]
#[path = "chaos/hosts.rs"]
mod hosts;
#[expect(dead_code, reason = "only the chaos test shuts ranks down")]
#[path = "chaos/process.rs"]
mod process;

use std::env;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use kvferry::{
    Blocks, Component, Config, Dtype, Engine, Error, Model, Pool, PoolSpec, Request, Transfer,
};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::hosts::Hosts;
use crate::process::{Driver, PATIENCE, Process, RANK_ARGUMENT};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A block has 32 KiB, and a measured delivery has one block.
const SLOTS: u32 = 512;
/// Deliveries are due at this interval. One that starts late is timed from when it was due, so that
/// a stall counts against every delivery that it holds up.
const INTERVAL: Duration = Duration::from_millis(1);
/// A delivery that takes longer has failed, and counts as this long.
const LIMIT: Duration = Duration::from_secs(1);
/// How often the healthy target and the third engine ask for a block besides those measured.
const SIDE_INTERVAL: Duration = Duration::from_millis(20);
const SOURCE_PORT: u16 = 10_000;
const TARGET_PORT: u16 = 10_001;
const THIRD_PORT: u16 = 10_002;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Third {
    Absent,
    /// This shows what the third engine's requests cost when nothing is wrong.
    Healthy,
    /// A firewall drops every connection to it, except to the port that it listens on.
    Unreachable,
    Stopped,
    /// It lives for up to 100 ms, and restarts after this many.
    Dying(u64),
    /// The same, but it meets nobody. This shows what merely sharing cores with it costs.
    DyingAlone(u64),
}

/// Each has a name, the third engine's state, and its host. The healthy pair is on host 0.
const CONDITIONS: [(&str, Third, usize); 10] = [
    ("quiet", Third::Absent, 1),
    ("healthy, other host", Third::Healthy, 1),
    ("unreachable, other host", Third::Unreachable, 1),
    ("stopped, other host", Third::Stopped, 1),
    ("stopped, same host", Third::Stopped, 0),
    ("dying 1/s, other host", Third::Dying(940), 1),
    ("dying 1/s, same host", Third::Dying(940), 0),
    ("dying 6/s, other host", Third::Dying(100), 1),
    ("dying 6/s, same host", Third::Dying(100), 0),
    ("dying 6/s, never met", Third::DyingAlone(100), 1),
];

/// The first message to a rank is its address. Each later one is answered with `Samples`.
#[derive(Debug, Serialize, Deserialize)]
enum Order {
    /// Time this many deliveries from a source.
    Measure(SocketAddr, u32),
    /// From now on, keep asking this engine for a block, whatever comes of it.
    KeepAsking(SocketAddr),
    /// Fetch one block, and answer once 14 MiB more have been asked for.
    StartLarge(SocketAddr),
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Samples {
    latencies: Vec<Duration>,
    failures: u32,
}

fn main() -> Result<()> {
    let words: Vec<_> = env::args().skip(1).filter(|word| word != "--bench").collect();
    if words.iter().any(|word| word == RANK_ARGUMENT) {
        return Driver::serve(serve);
    }
    let number = |index: usize, usual: u32| words.get(index).map_or(Ok(usual), |word| word.parse());
    let (Ok(rounds @ 1..), Ok(deliveries @ 1..)) = (number(0, 5), number(1, 2000)) else {
        return Err("usage: isolation [ROUNDS [DELIVERIES]]".into());
    };
    let mut totals = CONDITIONS.map(|_| (Samples::default(), 0));
    for round in 0..rounds as usize {
        // Each round begins with another condition, so that none always follows the same one.
        for index in (0..CONDITIONS.len()).map(|step| (step + round) % CONDITIONS.len()) {
            let ((name, third, host), (total, broken)) = (CONDITIONS[index], &mut totals[index]);
            let samples = measure(third, host, deliveries).unwrap_or_else(|error| {
                eprintln!("{name}: {error}");
                *broken += 1;
                Samples { latencies: vec![LIMIT; deliveries as usize], failures: deliveries }
            });
            total.latencies.extend(samples.latencies);
            total.failures += samples.failures;
        }
    }
    totals.iter_mut().for_each(|(total, _)| total.latencies.sort());
    let quiet = quantile(&totals[0].0, 0.99);
    println!("{rounds} rounds of {deliveries} deliveries of 32 KiB, in microseconds");
    println!("third peer                     p50      p99    p99.9      max  failures  p99/quiet");
    for ((name, ..), (total, _)) in CONDITIONS.iter().zip(&totals) {
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(|share| quantile(total, share));
        let (failures, ratio) = (total.failures, p99 / quiet);
        println!("{name:<25}{p50:>9.0}{p99:>9.0}{p999:>9.0}{max:>9.0}{failures:>10}{ratio:>11.2}");
    }
    let broken: u32 = totals.iter().map(|(_, broken)| broken).sum();
    ensure!(broken == 0, "{broken} measurements broke off, and count as failed deliveries");
    Ok(())
}

/// In microseconds, of sorted samples.
fn quantile(samples: &Samples, share: f64) -> f64 {
    let rank = (samples.latencies.len() as f64 * share).ceil() as usize;
    samples.latencies[rank - 1].as_secs_f64() * 1e6
}

/// Each measurement has new hosts and engines, so that one's fault does not reach the next.
fn measure(third: Third, host: usize, deliveries: u32) -> Result<Samples> {
    let hosts = Hosts::two()?;
    let address = |host, port| SocketAddr::from((hosts.address(host), port));
    let (source_address, third_address) = (address(0, SOURCE_PORT), address(host, THIRD_PORT));
    let source = start(&hosts, "the source", 0, SOURCE_PORT)?;
    let mut target = start(&hosts, "the target", 0, TARGET_PORT)?;
    ask(&mut target, &Order::Measure(source_address, 200))?;
    if third == Third::Unreachable {
        let rules = format!(
            "add table ip wall; add chain ip wall in {{ type filter hook input priority 0; }}; \
             add rule ip wall in iif != lo tcp flags & (syn | ack) == syn tcp dport != {THIRD_PORT} drop"
        );
        hosts.shell(host, &format!("nft '{rules}'"))?;
    }
    let start_third = || start(&hosts, "the third engine", host, THIRD_PORT);
    let mut peer = matches!(third, Third::Healthy | Third::Unreachable | Third::Stopped)
        .then(start_third)
        .transpose()?;
    if !matches!(third, Third::Absent | Third::DyingAlone(_)) {
        ask(&mut target, &Order::KeepAsking(third_address))?;
    }
    if let Some(peer) = &mut peer {
        ask(peer, &Order::KeepAsking(source_address))?;
        if third == Third::Stopped {
            ask(peer, &Order::StartLarge(source_address))?;
            peer.signal(Signal::STOP)?;
        }
    }
    let measured = AtomicBool::new(false);
    let keep_dying = || -> Result<()> {
        while let Third::Dying(pause) | Third::DyingAlone(pause) = third
            && !measured.load(Ordering::Relaxed)
        {
            let mut peer = start_third()?;
            if matches!(third, Third::Dying(_)) {
                ask(&mut peer, &Order::KeepAsking(source_address))?;
            }
            sleep(Duration::from_micros(fastrand::u64(..100_000)));
            peer.kill()?;
            sleep(Duration::from_millis(pause));
        }
        Ok(())
    };
    let samples = thread::scope(|scope| {
        let killer = scope.spawn(|| keep_dying().map_err(|error| error.to_string()));
        let samples = ask(&mut target, &Order::Measure(source_address, deliveries));
        measured.store(true, Ordering::Relaxed);
        killer.join().expect("the killing thread panicked")?;
        samples
    })?;
    source.kill()?;
    Ok(samples)
}

fn start(hosts: &Hosts, name: &str, host: usize, port: u16) -> Result<Process> {
    // In a deployment the third engine has cores of its own, so here it gives way to the others.
    let mut wrapper = hosts.command(host, "nice");
    wrapper.args(["-n", if port == THIRD_PORT { "19" } else { "0" }]);
    if host == 1 {
        wrapper.env("UCX_TLS", "tcp");
    }
    let mut process = Process::spawn(name.into(), wrapper)?;
    ask(&mut process, &SocketAddr::from((hosts.address(host), port)))?;
    Ok(process)
}

fn ask(process: &mut Process, message: &impl Serialize) -> Result<Samples> {
    process.send(message)?;
    process.receive()
}

/// Every rank is both a source and a target.
fn serve(driver: &Driver) -> Result<()> {
    let model = Model::new("isolation", 2, [Component::attention(0..2, 4, 64, Dtype::Bf16)])?;
    let listen = Driver::receive().ok_or("the driver has gone")?;
    let config = Config::new(model).listen(listen).secret("a secret for this benchmark");
    // A rank only ever ends by being killed, so its threads may keep the engine.
    let engine = &*Box::leak(Box::new(Engine::start(config)?));
    let allocate = || engine.allocate(&PoolSpec::new(SLOTS, 16));
    let (served, pool) = (allocate()?, allocate()?);
    engine.set_pin_provider(move |request| {
        let blocks = Blocks::new(&served, request.keys(), 0..request.keys().len() as u32);
        request.grant(blocks, drop).expect("slots may be pinned many times");
    })?;
    driver.reply(&Samples::default())?;
    while let Some(order) = Driver::receive() {
        let mut samples = Samples::default();
        match order {
            Order::Measure(source, count) => samples = time(engine, &pool, source, count),
            Order::KeepAsking(peer) => {
                let pool = allocate()?;
                thread::spawn(move || {
                    for slot in (0..SLOTS).cycle() {
                        // A slot is refused while it is in quarantine, and is then passed over.
                        let transfer = deliver(engine, &pool, peer, slot..slot + 1, LIMIT);
                        transfer.into_iter().for_each(Transfer::detach);
                        sleep(SIDE_INTERVAL);
                    }
                });
            }
            Order::StartLarge(source) => {
                let small = |slot| deliver(engine, &pool, source, slot..slot + 1, PATIENCE);
                let first = small(0)?.wait();
                ensure!(first.cause.is_none(), "the first delivery failed: {:?}", first.cause);
                // Requests keep their order, so the source has the large one once it serves this.
                deliver(engine, &pool, source, 64..SLOTS, PATIENCE)?.detach();
                small(1)?.wait();
            }
        }
        driver.reply(&samples)?;
    }
    Ok(())
}

fn time(engine: &Engine, pool: &Pool, source: SocketAddr, count: u32) -> Samples {
    let (started, mut samples) = (Instant::now(), Samples::default());
    for number in 0..count {
        let mut due = started + INTERVAL * number;
        if let Some(early) = due.checked_duration_since(Instant::now()) {
            sleep(early);
            due = Instant::now();
        }
        let (left, slot) = (LIMIT.saturating_sub(due.elapsed()), number % SLOTS);
        let succeeded = !left.is_zero()
            && deliver(engine, pool, source, slot..slot + 1, left).is_ok_and(|transfer| {
                transfer.wait_timeout(left) && transfer.wait().cause.is_none()
            });
        samples.latencies.push(if succeeded { due.elapsed() } else { LIMIT });
        samples.failures += u32::from(!succeeded);
    }
    samples
}

fn deliver(
    engine: &Engine,
    pool: &Pool,
    source: SocketAddr,
    slots: std::ops::Range<u32>,
    timeout: Duration,
) -> std::result::Result<Transfer, Error> {
    let id = format!("{source}-{}", slots.start);
    engine.hint(&id, &[source])?;
    let blocks = Blocks::new(pool, slots.clone().map(u32::to_be_bytes), slots);
    engine.deliver(Request::new(id).timeout(timeout), blocks)
}
