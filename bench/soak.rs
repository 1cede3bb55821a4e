//! Deliveries between two processes, 1,000 at a time, with every byte checked. It fails unless
//! memory and descriptors stay flat. `scripts/soak` runs it.

use std::error::Error;
use std::io::{BufRead, BufReader, Read, stdin};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use kvferry::{
    Blocks, Component, Config, Dtype, Engine, Lane, Model, Pool, PoolSpec, Transfer, TransferSet,
    Transport,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const IN_FLIGHT: u32 = 1000;
const SAMPLES: u32 = 10;
/// Tables and UCX's buffer pools have reached their size by this sample.
const WARM: usize = 3;
/// Over a million deliveries, a leak of 8 bytes each is more than this.
const SLACK_KIB: u64 = 4096;
const KV: &str = "attention";

struct Rank {
    engine: Engine,
    pool: Pool,
    deliveries: u32,
}

fn main() -> Result<()> {
    let words: Vec<_> = env::args().skip(1).filter(|word| word != "--bench").collect();
    let way = words.first().map_or("mapped", String::as_str);
    let deliveries = words.get(1).map_or(Ok(1_000_000), |count| count.parse())?;
    let (transport, lane) = match way {
        _ if deliveries < SAMPLES * IN_FLIGHT => return Err("ask for 10,000 or more".into()),
        "mapped" => (Transport::Ucx, Lane::Mapped),
        "put" => (Transport::Ucx, Lane::Put),
        "read" => (Transport::Ucx, Lane::Read),
        "staged" => (Transport::Ucx, Lane::Staged),
        "packed" => (Transport::Ucx, Lane::Packed),
        "tcp" => (Transport::Tcp, Lane::Packed),
        _ => return Err("usage: soak [mapped|put|read|staged|packed|tcp] [DELIVERIES]".into()),
    };
    let model = Model::new("soak", 1, [Component::attention(0..1, 1, 32, Dtype::Bf16)])?;
    let engine = Engine::start(Config::new(model).transport(transport).lane(lane))?;
    let rank = Rank { pool: engine.allocate(&PoolSpec::new(IN_FLIGHT, 16))?, engine, deliveries };
    if words.get(2).is_some_and(|role| role == "source") { rank.serve() } else { rank.fetch(way) }
}

impl Rank {
    fn serve(&self) -> Result<()> {
        println!("{}", self.engine.address());
        // The target holds the other end, so this process never outlives it.
        let orphaned = std::thread::spawn(|| {
            let _ = stdin().read(&mut [0]);
            std::process::exit(0)
        });
        let offer = |request| {
            let mut slot = self.pool.write(KV, request % IN_FLIGHT)?;
            for part in ["k", "v"] {
                let words = slot.plane_mut(0, part)?.as_chunks_mut().0;
                words.iter_mut().zip(contents(request, part)).for_each(|(to, word)| *to = word);
            }
            drop(slot);
            Ok(self.engine.offer(request.to_string(), self.blocks(request))?)
        };
        self.cycle(offer, |_| Ok(()))?;
        orphaned.join().map_err(|_| "the watching thread panicked".into())
    }

    fn fetch(&self, way: &str) -> Result<()> {
        let mut source = Command::new(env::current_exe()?)
            .args([way, &self.deliveries.to_string(), "source"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(source.stdout.take().ok_or("no pipe")?).lines();
        let address = lines.next().ok_or("the source did not start")??.parse()?;
        let deliver = |request: u32| {
            self.engine.hint(&request.to_string(), &[address])?;
            Ok(self.engine.deliver(request.to_string(), self.blocks(request))?)
        };
        println!("{way:<10}  seconds  source KiB  descriptors  target KiB  descriptors");
        let (started, mut done, mut samples) = (Instant::now(), 0, Vec::new());
        self.cycle(deliver, |request| {
            self.verify(request)?;
            done += 1;
            if done % (self.deliveries / SAMPLES) == 0 {
                let sample = [usage(source.id())?, usage(std::process::id())?];
                let ([[a, b], [c, d]], seconds) = (sample, started.elapsed().as_secs_f64());
                println!("{done:>10}{seconds:>9.1}{a:>12}{b:>13}{c:>12}{d:>13}");
                samples.push(sample);
            }
            Ok(())
        })?;
        if !source.wait()?.success() {
            return Err("the source failed".into());
        }
        let mut later = samples[WARM..].iter().flat_map(|now| now.iter().zip(samples[WARM - 1]));
        match later.find(|(now, warm)| now[0] > warm[0] + SLACK_KIB || now[1] > warm[1]) {
            Some((now, warm)) => {
                Err(format!("KiB and descriptors grew: {warm:?} to {now:?}").into())
            }
            None => Ok(()),
        }
    }

    /// Runs every request. Each slot takes its next as soon as its last has ended.
    fn cycle(
        &self,
        start: impl Fn(u32) -> Result<Transfer>,
        mut ended: impl FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        let mut running = TransferSet::new();
        for request in 0..IN_FLIGHT {
            running.insert(request, start(request)?);
        }
        while !running.is_empty() {
            for (request, outcome) in running.wait(Duration::from_secs(1)) {
                if let Some(cause) = outcome.cause {
                    return Err(format!("request {request}: {cause}").into());
                }
                ended(request)?;
                if request < self.deliveries - IN_FLIGHT {
                    running.insert(request + IN_FLIGHT, start(request + IN_FLIGHT)?);
                }
            }
        }
        Ok(())
    }

    fn blocks(&self, request: u32) -> Blocks {
        Blocks::new(&self.pool, [request.to_be_bytes()], [request % IN_FLIGHT])
    }

    fn verify(&self, request: u32) -> Result<()> {
        let slot = self.pool.read(KV, request % IN_FLIGHT)?;
        for part in ["k", "v"] {
            let words = slot.plane(0, part)?.as_chunks().0;
            if words.iter().zip(contents(request, part)).any(|(found, word)| *found != word) {
                return Err(format!("request {request} has wrong bytes in `{part}`").into());
            }
        }
        Ok(())
    }
}

/// No word is the same as one of another request, part or position.
fn contents(request: u32, part: &str) -> impl Iterator<Item = [u8; 8]> {
    (u64::from(request) << 32 | u64::from(part.as_bytes()[0]) << 24..).map(u64::to_le_bytes)
}

/// A process's resident KiB and open descriptors.
fn usage(pid: u32) -> Result<[u64; 2]> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let resident = status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next());
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64;
    Ok([resident.ok_or("the process has ended")?.parse()?, descriptors])
}
