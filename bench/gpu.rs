//! The GPU paths' speed, beside plain copies of as many bytes in the same run.
//!
//! The request is `KVFERRY_BENCH_MIB` of Llama-3.1-8B. Its source is a second process, since CUDA
//! IPC does not work within one. A wrong byte or a failed transfer is an error, and slowness is not.
//! With the argument `name`, it only names the device.

use std::error::Error;
use std::ffi::CStr;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, ptr};

use cudarc::driver::sys;
use kvferry::{Blocks, Config, Engine, Lane, Layout, Model, Outcome, Parallelism, Plane, Pool};
use kvferry::{PoolSpec, Status, StoreConfig, Transport};
use kvferry_transports::memory::RegionPermit;
use kvferry_transports::memory::cuda::Device;

const BLOCK_TOKENS: u32 = 16;
const BLOCK_MIB: u32 = 2;
const HEAD_BYTES: usize = 256;
/// The first is a warm-up, which connects, maps and plans.
const ROUNDS: u32 = 6;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The request, by its number of blocks.
#[derive(Clone, Copy)]
struct Load(u32);

fn main() -> std::process::ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("gpu: {error}");
            1.into()
        },
        |()| 0.into(),
    )
}

fn run() -> Result<()> {
    let mib = env::var("KVFERRY_BENCH_MIB").map_or(Ok(2048), |mib| mib.parse::<u32>());
    let mib = mib.map_err(|_| "KVFERRY_BENCH_MIB must be a whole number")?;
    let load = Load(mib.div_ceil(BLOCK_MIB).max(1));
    match env::args().nth(1).as_deref() {
        Some("name") => println!("{}", device_name()?),
        Some("mapped") => load.serve(Lane::Mapped)?,
        Some("staged") => load.serve(Lane::Staged)?,
        Some("packed") => load.serve(Lane::Packed)?,
        _ => load.report()?,
    }
    Ok(())
}

impl Load {
    fn report(self) -> Result<()> {
        println!(
            "speed on {}, {} MiB, median of {}",
            device_name()?,
            self.bytes() >> 20,
            ROUNDS - 1
        );
        println!("{:<44}{:>8}{:>10}{:>8}", "", "GB/s", "of plain", "target");
        let speed = |time: Duration| self.bytes() as f64 / time.as_secs_f64() / 1e9;
        let [within, up, down] = self.plain_copies()?;
        let plain = |name, time| println!("{name:<44}{:>8.1}", speed(time));
        let beside = |name: &str, time, plain: Duration, target: Option<f64>| {
            let share = 100.0 * plain.div_duration_f64(time);
            let verdict =
                |target| format!("{target:>7}% {}", if share < target { "missed" } else { "met" });
            let verdict = target.map(verdict).unwrap_or_default();
            println!("{name:<44}{:>8.1}{share:>9.0}%{verdict}", speed(time));
        };

        plain("plain copy, device to device", within);
        let resharded = self.transfer(Lane::Mapped, 2, Layout::Hnd)?;
        beside("  re-sharding, tp=1 nhd to tp=2 hnd", resharded, within, Some(80.0));
        let staged = self.transfer(Lane::Staged, 2, Layout::Hnd)?;
        beside("  the same on the staged lane", staged, within, None);
        plain("plain pinned copy, to the device", up);
        plain("plain pinned copy, from the device", down);
        let packed = self.transfer(Lane::Packed, 1, Layout::Nhd)?;
        beside("  packed lane, beside the slower", packed, up.max(down), None);
        for (copy_engines, by) in [(false, "kernels"), (true, "copy engines")] {
            let [deposit, delivery] = self.through_the_store(copy_engines)?;
            let target = (!copy_engines).then_some(85.0);
            beside(&format!("  host tier to a pool, by {by}"), delivery, up, target);
            beside(&format!("  pool to the host tier, by {by}"), deposit, down, target);
        }
        Ok(())
    }

    /// One contiguous copy within the device, one to it from pinned memory, and one back.
    fn plain_copies(self) -> Result<[Duration; 3]> {
        let (device, len) = (Device::open(0)?, self.bytes() as usize);
        // SAFETY: only the copies below use the regions, in order on one stream (M3).
        let permit = unsafe { RegionPermit::new() };
        let regions = [device.allocate(len, permit)?, device.allocate(len, permit)?];
        let [a, b] = regions.each_ref().map(|region| region.spans()[0].start.addr().get() as u64);
        let (mut host, mut stream) = (ptr::null_mut(), ptr::null_mut());
        let unordered = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and each buffer has `len` bytes that nothing else uses.
        // Each copy is waited for, so none outlives them.
        device.within(|| unsafe {
            sys::cuMemHostAlloc(&raw mut host, len, 0).result()?;
            sys::cuStreamCreate(&raw mut stream, unordered).result()?;
            let time = |copy: &dyn Fn() -> sys::CUresult| {
                median(|_| {
                    let started = Instant::now();
                    copy().result().and(sys::cuStreamSynchronize(stream).result())?;
                    Ok(started.elapsed())
                })
            };
            let times = [
                time(&|| sys::cuMemcpyDtoDAsync_v2(b, a, len, stream))?,
                time(&|| sys::cuMemcpyHtoDAsync_v2(a, host, len, stream))?,
                time(&|| sys::cuMemcpyDtoHAsync_v2(host, a, len, stream))?,
            ];
            sys::cuStreamDestroy_v2(stream).result()?;
            sys::cuMemFreeHost(host).result()?;
            Ok(times)
        })?
    }

    /// The source's process. It offers the request under each id that it reads, and says when it has.
    fn serve(self, lane: Lane) -> Result<()> {
        let engine = Engine::start(config()?.lane(lane))?;
        let pool = self.filled_pool(&engine)?;
        for id in io::stdin().lines() {
            let offer = engine.offer(id?.as_str(), self.blocks(&pool, 0, 0))?;
            println!("{}", engine.address());
            whole(offer.wait())?;
        }
        Ok(())
    }

    /// From the calls to `deliver` until all `tp` ranks of the target have committed.
    fn transfer(self, lane: Lane, tp: u32, layout: Layout) -> Result<Duration> {
        let rank = |rank| {
            let shard = Parallelism::new(tp, 1).shard(&model()?, rank)?;
            let engine = Engine::start(config()?.lane(lane).shard(shard))?;
            Ok((engine.allocate(&self.spec().layout(layout))?, engine))
        };
        let ranks = (0..tp).map(rank).collect::<Result<Vec<_>>>()?;
        let mut source = Command::new(env::current_exe()?)
            .arg(lane.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (mut ids, offers) = source.stdin.take().zip(source.stdout.take()).ok_or("no pipes")?;
        let mut offers = BufReader::new(offers).lines();
        let time = median(|round| {
            let id = round.to_string();
            writeln!(ids, "{id}")?;
            let address = offers.next().ok_or("the source has gone")??.parse()?;
            ranks.iter().try_for_each(|(_, engine)| engine.hint(&id, &[address]))?;
            let wanted: Vec<_> =
                ranks.iter().map(|(pool, _)| self.blocks(pool, 0, round)).collect();
            let (started, mut deliveries) = (Instant::now(), Vec::new());
            for ((_, engine), blocks) in ranks.iter().zip(wanted) {
                deliveries.push(engine.deliver(id.as_str(), blocks)?);
            }
            deliveries.into_iter().try_for_each(|delivery| whole(delivery.wait()).map(drop))?;
            Ok(started.elapsed())
        });
        drop(ids);
        let (status, time) = (source.wait()?, time?);
        status.success().then_some(()).ok_or(format!("the source ended with {status}"))?;
        ranks.iter().try_for_each(|(pool, _)| self.verify(pool)).map(|()| time)
    }

    /// A deposit into the host tier, and a delivery from it.
    fn through_the_store(self, copy_engines: bool) -> Result<[Duration; 2]> {
        let store = StoreConfig::new(BLOCK_TOKENS).host(self.bytes());
        let engine = Engine::start(config()?.store(store).copy_engines(copy_engines))?;
        let (computed, cache) = (self.filled_pool(&engine)?, engine.allocate(&self.spec())?);
        let moved = |outcome| {
            let Outcome { bytes, duration, .. } = whole(outcome)?;
            Ok((bytes == self.bytes()).then_some(duration).ok_or(format!("{bytes} bytes moved"))?)
        };
        // The store does not copy a key that it has, so each round brings new ones.
        let deposit =
            median(|round| moved(engine.deposit("in", self.blocks(&computed, round, 0))?.wait()))?;
        let delivery = median(|round| {
            moved(engine.deliver("out", self.blocks(&cache, ROUNDS - 1, round))?.wait())
        })?;
        self.verify(&cache).map(|()| [deposit, delivery])
    }

    fn bytes(self) -> u64 {
        (u64::from(self.0) * u64::from(BLOCK_MIB)) << 20
    }

    fn spec(self) -> PoolSpec {
        PoolSpec::new(self.0, BLOCK_TOKENS).device(0)
    }

    /// Each round uses other slots, so that what an earlier one left cannot pass for the last's.
    fn slot(self, block: u32, round: u32) -> u32 {
        (block + round) % self.0
    }

    fn blocks(self, pool: &Pool, prompt: u32, round: u32) -> Blocks {
        let keys = (0..self.0).map(|block| format!("{prompt}/{block}"));
        Blocks::new(pool, keys, (0..self.0).map(|block| self.slot(block, round)))
    }

    fn filled_pool(self, engine: &Engine) -> Result<Pool> {
        let pool = engine.allocate(&self.spec())?;
        for block in 0..self.0 {
            let mut slot = pool.write("attention", self.slot(block, 0))?;
            for plane in pool.planes() {
                let bytes = slot.plane_mut(plane.layer, plane.part.name())?;
                contents(plane, block)
                    .for_each(|(at, head)| bytes[at..][..HEAD_BYTES].copy_from_slice(&head));
            }
        }
        Ok(pool)
    }

    fn verify(self, pool: &Pool) -> Result<()> {
        for block in 0..self.0 {
            let slot = pool.read("attention", self.slot(block, ROUNDS - 1))?;
            for plane in pool.planes() {
                let bytes = slot.plane(plane.layer, plane.part.name())?;
                if contents(plane, block).any(|(at, head)| bytes[at..][..HEAD_BYTES] != head) {
                    return Err(
                        format!("a wrong byte in layer {} of block {block}", plane.layer).into()
                    );
                }
            }
        }
        Ok(())
    }
}

/// Each head of each token of a block: where it lies in its slot, and bytes that no other has.
fn contents(plane: &Plane, block: u32) -> impl Iterator<Item = (usize, [u8; HEAD_BYTES])> {
    let rows =
        plane.heads.clone().flat_map(|head| (0..BLOCK_TOKENS).map(move |token| (head, token)));
    rows.map(move |(head, token)| {
        let name = [block, plane.layer, u32::from(plane.part.name() == "k"), head, token];
        let mut bytes = [0; HEAD_BYTES];
        fastrand::Rng::with_seed(name.iter().fold(0, |seed, &n| seed << 8 | u64::from(n)))
            .fill(&mut bytes);
        let at = u64::from(head - plane.heads.start) * plane.strides.head
            + u64::from(token) * plane.strides.token;
        (at as usize, bytes)
    })
}

fn median(round: impl FnMut(u32) -> Result<Duration>) -> Result<Duration> {
    let mut times = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

fn whole(outcome: Outcome) -> Result<Outcome> {
    match outcome.status {
        Status::Success => Ok(outcome),
        status => Err(format!("a transfer ended as {status}: {:?}", outcome.cause).into()),
    }
}

fn model() -> Result<Model> {
    Ok(Model::load("llama-3.1-8b", None)?)
}

fn config() -> Result<Config> {
    Ok(Config::new(model()?).transport(Transport::Ucx))
}

fn device_name() -> Result<String> {
    Device::open(0)?;
    let (mut device, mut name) = (0, [0_u8; 256]);
    // SAFETY: the driver has started, and writes one handle and at most the length that it is given.
    unsafe {
        sys::cuDeviceGet(&raw mut device, 0).result()?;
        sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device).result()?;
    }
    Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into())
}
