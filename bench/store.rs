//! A store's hits against the hardware's own speed, and its costs as it grows.
//!
//! `cargo bench --bench store -- [--quick] [FOLDER]`. The disk tier and `fio` use a new folder in
//! `FOLDER`, or in the build's. `--quick` shows only that it runs.

use std::hint::black_box;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use kvferry::{Blocks, Config, Engine, Model, Pool, PoolSpec, StoreConfig, Tier, Transfer};

const ROUNDS: usize = 7;
/// Several times any L3.
const BYTES: u64 = 1 << 30;
/// As many as a store with a disk tier has.
const WORKERS: u64 = 8;
const DEPOSIT_BYTES: u64 = 16 << 20;
const PROMPT_BLOCKS: u32 = 64;
const PROMPTS_A_ROUND: u32 = 200;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Rank {
    pool: Pool,
    engine: Engine,
}

fn main() -> Result<()> {
    let shrink = if std::env::args().any(|it| it == "--quick") { 16 } else { 1 };
    let parent = std::env::args().skip(1).find(|it| !it.starts_with("--"));
    let parent = parent.as_deref().unwrap_or(env!("CARGO_TARGET_TMPDIR"));
    println!("{:<40}{:>12}{:>12}{:>8}", "GB/s", "store", "against", "ratio");
    for block_tokens in [16, 1] {
        host_hits(block_tokens, BYTES / shrink)?;
        disk_hits(block_tokens, BYTES / shrink, tempfile::tempdir_in(parent)?.path())?;
    }
    for block_tokens in [16, 1] {
        deposits_beside_write_behind(block_tokens, BYTES / shrink, parent)?;
    }
    growth([100_000, 1_000_000].map(|blocks| blocks / shrink as u32))
}

fn host_hits(block_tokens: u32, bytes: u64) -> Result<()> {
    let (rank, blocks) = Rank::stocked(block_tokens, bytes, |store| store.host(bytes))?;
    let (from, mut to) = (vec![1_u8; bytes as usize], vec![2_u8; bytes as usize]);
    let [store, copy] = medians(|| {
        let copy = seconds(|| black_box(&mut to).copy_from_slice(black_box(&from)));
        Ok([rank.deliver_shuffled(blocks, Tier::Host)?, copy].map(|time| bytes as f64 / time / 1e9))
    })?;
    row(
        &format!("host, {} KiB, one thread's copy", (bytes / u64::from(blocks)) >> 10),
        store,
        copy,
    );
    Ok(())
}

fn disk_hits(block_tokens: u32, bytes: u64, folder: &Path) -> Result<()> {
    let (rank, blocks) = Rank::stocked(block_tokens, bytes, |store| store.disk(folder, bytes))?;
    let block_bytes = bytes / u64::from(blocks);
    let [store, many, one] = medians(|| {
        let store = bytes as f64 / rank.deliver_shuffled(blocks, Tier::Disk)? / 1e9;
        Ok([store, fio(folder, bytes, block_bytes, WORKERS)?, fio(folder, bytes, block_bytes, 1)?])
    })?;
    row(&format!("disk, {} KiB, fio with {WORKERS} jobs", block_bytes >> 10), store, many);
    row(&format!("disk, {} KiB, fio with 1 job", block_bytes >> 10), store, one);
    Ok(())
}

/// Each deposit is new to a store that has room for all, so one that writes behind is always doing so.
fn deposits_beside_write_behind(block_tokens: u32, bytes: u64, parent: &str) -> Result<()> {
    let model = Model::load("llama-3.1-8b", None)?.with_revision("made up");
    let block_bytes = model.bytes_per_token() * u64::from(block_tokens);
    let (blocks, prompts) =
        ((DEPOSIT_BYTES / block_bytes) as u32, (2 * bytes / DEPOSIT_BYTES) as u32);
    let deposit_all = |writes_behind: bool| -> Result<[f64; 2]> {
        let folder = tempfile::tempdir_in(parent)?;
        let store = StoreConfig::new(block_tokens).host(2 * bytes).disk(folder.path(), 2 * bytes);
        let store = if writes_behind { store } else { store.write_behind(0) };
        let (rank, started) =
            (Rank::new(model.clone(), (blocks, block_tokens), store)?, Instant::now());
        let mut busy = 0.0;
        for first in (0..prompts).map(|prompt| prompt * blocks) {
            let began = Instant::now();
            succeed(rank.engine.deposit("r", rank.blocks(first..first + blocks))?)?;
            busy += began.elapsed().as_secs_f64();
            // A server computes between its deposits.
            std::thread::sleep(began.elapsed());
        }
        let written = rank.engine.stats().store.write_behind.bytes as f64;
        Ok([busy * 1e3 / f64::from(prompts), written / started.elapsed().as_secs_f64() / 1e6])
    };
    let [with, rate, without] = medians(|| {
        let ([with, rate], [without, _]) = (deposit_all(true)?, deposit_all(false)?);
        Ok([with, rate, without])
    })?;
    row(&format!("ms a deposit, {} KiB, {rate:.0} MB/s behind", block_bytes >> 10), with, without);
    Ok(())
}

/// In GB/s. The jobs share one file, and each reads its own part of it once, in random order.
fn fio(folder: &Path, bytes: u64, block_bytes: u64, jobs: u64) -> Result<f64> {
    let (file, part) = (folder.join("fio"), bytes / jobs);
    if !file.exists() {
        let mut random = vec![0; bytes as usize];
        fastrand::fill(&mut random);
        std::fs::write(&file, random).and_then(|()| std::fs::File::open(&file)?.sync_all())?;
    }
    let output = Command::new("fio")
        .current_dir(folder)
        .args(["--name=hits", "--filename=fio", "--rw=randread", "--direct=1", "--ioengine=psync"])
        .args(["--thread", "--group_reporting", "--output-format=json"])
        .args([format!("--bs={block_bytes}"), format!("--numjobs={jobs}")])
        .args([format!("--size={part}"), format!("--offset_increment={part}")])
        .output()
        .map_err(|error| format!("cannot run fio: {error}"))?;
    if !output.status.success() {
        return Err(format!("fio failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    Ok(report["jobs"][0]["read"]["bw_bytes"].as_f64().ok_or("fio gave no rate")? / 1e9)
}

/// Both stores are full, so each deposit evicts as much as it brings.
fn growth(sizes: [u32; 2]) -> Result<()> {
    let [small, large] = sizes.map(Full::new);
    let (mut small, mut large) = (small?, large?);
    let [query, deposit, deliver, large_query, large_deposit, large_deliver] = medians(|| {
        let ([a, b, c], [d, e, f]) = (small.costs()?, large.costs()?);
        Ok([a, b, c, d, e, f])
    })?;
    let title = format!("µs for {PROMPT_BLOCKS} keys, by blocks stored");
    println!("\n{title:<40}{:>12}{:>12}{:>8}", sizes[1], sizes[0], "ratio");
    row("query", large_query, query);
    row("deposit, with eviction", large_deposit, deposit);
    row("deliver", large_deliver, deliver);
    Ok(())
}

/// A host tier that is full of whole prompts.
struct Full {
    rank: Rank,
    deposited: u32,
}

impl Full {
    fn new(blocks: u32) -> Result<Self> {
        let (model, prompts) = (Model::load("tiny", None)?, blocks.div_ceil(PROMPT_BLOCKS));
        let bytes = u64::from(prompts * PROMPT_BLOCKS) * 16 * model.bytes_per_token();
        let rank = Rank::new(model, (PROMPT_BLOCKS, 16), StoreConfig::new(16).host(bytes))?;
        let mut full = Self { rank, deposited: 0 };
        (0..prompts).try_for_each(|_| full.deposit())?;
        Ok(full)
    }

    fn deposit(&mut self) -> Result<()> {
        self.deposited += 1;
        succeed(self.rank.engine.deposit("r", self.rank.blocks(prompt(self.deposited - 1)))?)
    }

    /// The mean microseconds of a query, a deposit and a delivery.
    fn costs(&mut self) -> Result<[f64; 3]> {
        let [queried, delivered] = [(); 2].map(|()| self.some_stored_prompts());
        let (engine, blocks) = (&self.rank.engine, |at| self.rank.blocks(prompt(at)));
        let query = mean(queried?, |at| {
            black_box(engine.query(prompt(at).map(u32::to_be_bytes))?);
            Ok(())
        })?;
        let deliver = mean(delivered?, |at| succeed(engine.deliver("r", blocks(at))?))?;
        Ok([query, mean((0..PROMPTS_A_ROUND).collect(), |_| self.deposit())?, deliver])
    }

    /// Only the heads are looked up here, which leaves the other keys out of the caches.
    fn some_stored_prompts(&self) -> Result<Vec<u32>> {
        let mut stored = Vec::new();
        while stored.len() < PROMPTS_A_ROUND as usize {
            let at = fastrand::u32(0..self.deposited);
            stored.extend(self.rank.engine.query([prompt(at).start.to_be_bytes()])?[0].map(|_| at));
        }
        Ok(stored)
    }
}

impl Rank {
    fn new(model: Model, (slots, block_tokens): (u32, u32), store: StoreConfig) -> Result<Self> {
        let engine = Engine::start(Config::new(model).store(store))?;
        Ok(Self { pool: engine.allocate(&PoolSpec::new(slots, block_tokens))?, engine })
    }

    /// With `bytes` of Llama-3.1-8B in the store's one tier. Also returns how many blocks that is.
    fn stocked(
        block_tokens: u32,
        bytes: u64,
        tier: impl FnOnce(StoreConfig) -> StoreConfig,
    ) -> Result<(Self, u32)> {
        let model = Model::load("llama-3.1-8b", None)?;
        let blocks = (bytes / model.bytes_per_token()) as u32 / block_tokens;
        let rank = Self::new(model, (blocks, block_tokens), tier(StoreConfig::new(block_tokens)))?;
        // A virtual disk may skip blocks of zeros.
        for (slot, plane) in
            (0..blocks).flat_map(|at| rank.pool.planes().iter().map(move |it| (at, it)))
        {
            let mut guard = rank.pool.write(&plane.component, slot)?;
            fastrand::fill(guard.plane_mut(plane.layer, plane.part.name())?);
        }
        succeed(rank.engine.deposit("r", rank.blocks(0..blocks))?)?;
        Ok((rank, blocks))
    }

    fn blocks(&self, keys: impl ExactSizeIterator<Item = u32>) -> Blocks {
        let slots = 0..keys.len() as u32;
        Blocks::new(&self.pool, keys.map(u32::to_be_bytes), slots)
    }

    /// In seconds.
    fn deliver_shuffled(&self, blocks: u32, tier: Tier) -> Result<f64> {
        let mut keys: Vec<_> = (0..blocks).collect();
        fastrand::shuffle(&mut keys);
        let (wanted, started) = (self.blocks(keys.into_iter()), Instant::now());
        let outcome = self.engine.deliver("r", wanted)?.wait();
        let time = started.elapsed().as_secs_f64();
        assert_eq!(outcome.store().map(|store| store.tier(tier).read.blocks), Some(blocks.into()));
        Ok(time)
    }
}

fn prompt(number: u32) -> Range<u32> {
    number * PROMPT_BLOCKS..(number + 1) * PROMPT_BLOCKS
}

fn succeed(transfer: Transfer) -> Result<()> {
    transfer.wait().cause.map_or(Ok(()), |cause| Err(cause.into()))
}

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// In microseconds.
fn mean(prompts: Vec<u32>, work: impl FnMut(u32) -> Result<()>) -> Result<f64> {
    let (count, started) = (prompts.len(), Instant::now());
    prompts.into_iter().try_for_each(work)?;
    Ok(started.elapsed().as_secs_f64() * 1e6 / count as f64)
}

/// Each round measures every column, so that a busy moment hits them alike.
fn medians<const N: usize>(mut round: impl FnMut() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let mut rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|column| {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        rounds[ROUNDS / 2][column]
    }))
}

fn row(name: &str, measured: f64, against: f64) {
    println!("{name:<40}{measured:>12.2}{against:>12.2}{:>8.2}", measured / against);
}
