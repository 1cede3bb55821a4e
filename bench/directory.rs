//! A directory's lookups as it grows, and what its server spends on each kind of call.
//!
//! `cargo bench --bench directory -- [--quick] SERVER`, where `SERVER` is the path of `valkey-server`
//! or `redis-server`. `--quick` shows only that it runs.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use kvferry::{Blocks, Config, Directory, DirectoryConfig, Engine, Model, Pool, PoolSpec};
use kvferry::{StoreConfig, Transport};

const RANKS: u32 = 4;
const PROMPT_KEYS: u32 = 1000;
const ROUNDS: usize = 500;
/// The ranks of a large cluster, which all hold one system prompt of this many blocks.
const MANY_RANKS: u32 = 1000;
const SHARED_KEYS: u32 = 100;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A server, and real engines that have published whole prompts to it.
struct Cluster {
    ranks: Vec<(Pool, Engine)>,
    router: Directory,
    prompts: u32,
    server: Server,
}

struct Server {
    process: Child,
    connection: redis::Connection,
    url: String,
}

fn main() -> Result<()> {
    let shrink = if std::env::args().any(|it| it == "--quick") { 10 } else { 1 };
    let program = std::env::args().skip(1).find(|it| !it.starts_with("--"));
    let program = program.ok_or("name the path of valkey-server or redis-server")?;
    let [small, large] = [100_000, 1_000_000].map(|keys| Cluster::new(&program, keys / shrink));
    let (small, mut large) = (small?, large?);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        times[0].push(small.look_up()?);
        times[1].push(large.look_up()?);
    }
    println!(
        "{:<44}{:>12}{:>12}{:>8}",
        "ms for 1,000 keys, among",
        1_000_000 / shrink,
        100_000 / shrink,
        "ratio"
    );
    for percent in [50, 99] {
        let [small, large] = times.each_mut().map(|times| percentile(times, percent));
        println!("{:<44}{large:>12.2}{small:>12.2}{:>8.2}", format!("p{percent}"), large / small);
    }
    drop(small);

    let entries = f64::from(large.prompts * PROMPT_KEYS);
    println!("\nthe server, with {entries} entries");
    println!("{:<44}{:>12.0}", "bytes an entry", large.server.figure("used_memory")? / entries);
    let busy = large.server.cpu_seconds()?;
    let more = large.prompts / 5;
    large.deposit(more)?;
    let changes = f64::from(more * PROMPT_KEYS * 2);
    println!(
        "{:<44}{:>12.2}",
        "µs of CPU an entry added or removed",
        (large.server.cpu_seconds()? - busy) * 1e6 / changes
    );
    large.report_lookups("4 ranks")?;
    large.add_many_ranks()?;
    large.report_lookups("1,000 ranks that share 100 keys")
}

impl Cluster {
    fn new(program: &str, keys: u32) -> Result<Self> {
        let (server, model) = (Server::start(program)?, Model::load("tiny", None)?);
        let config = DirectoryConfig::new(&server.url).timeout(Duration::from_secs(10));
        let store = StoreConfig::new(16);
        let bytes = u64::from(keys / RANKS) * 16 * model.bytes_per_token();
        let start = |_| -> Result<_> {
            let settings = Config::new(model.clone()).transport(Transport::Tcp);
            let engine =
                Engine::start(settings.store(store.clone().host(bytes)).directory(config.clone()))?;
            Ok((engine.allocate(&PoolSpec::new(PROMPT_KEYS, 16))?, engine))
        };
        let (ranks, router) =
            ((0..RANKS).map(start).collect::<Result<_>>()?, Directory::new(&config, &model, 16)?);
        let mut cluster = Self { ranks, router, prompts: 0, server };
        cluster.deposit(keys / PROMPT_KEYS)?;
        Ok(cluster)
    }

    /// Returns once the directory lists the new prompts.
    fn deposit(&mut self, prompts: u32) -> Result<()> {
        for prompt in self.prompts..self.prompts + prompts {
            let (pool, engine) = &self.ranks[(prompt % RANKS) as usize];
            engine.deposit("d", Blocks::new(pool, keys(prompt), 0..PROMPT_KEYS))?.wait();
            while self
                .router
                .lookup(keys(prompt).take(1).chain(keys(prompt).last()))?
                .first()
                .is_none_or(|it| it.blocks < 2)
            {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.prompts += prompts;
        Ok(())
    }

    /// In milliseconds. Only the stores' latest prompts are held.
    fn look_up(&self) -> Result<f64> {
        let held = self.ranks[0].1.stats().directory_entries as u32 / PROMPT_KEYS * RANKS;
        let (prompt, started) = (self.prompts - fastrand::u32(1..=held), Instant::now());
        let holders = self.router.lookup(keys(prompt))?;
        assert_eq!(holders[0].blocks, PROMPT_KEYS);
        Ok(started.elapsed().as_secs_f64() * 1e3)
    }

    fn report_lookups(&mut self, name: &str) -> Result<()> {
        let (busy, sent) =
            (self.server.cpu_seconds()?, self.server.figure("total_net_output_bytes")?);
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let started = Instant::now();
            assert_eq!(self.router.lookup(keys(self.prompts - 1))?[0].blocks, PROMPT_KEYS);
            times.push(started.elapsed().as_secs_f64() * 1e3);
        }
        let cpu = (self.server.cpu_seconds()? - busy) * 1e3 / ROUNDS as f64;
        let kib = (self.server.figure("total_net_output_bytes")? - sent) / 1024.0 / ROUNDS as f64;
        let median = percentile(&mut times, 50);
        println!(
            "a lookup, {name}: {median:.2} ms, of which {cpu:.2} are the server's CPU; {kib:.0} KiB"
        );
        Ok(())
    }

    /// A thousand engines would not fit on one machine, so these ranks are only their entries.
    fn add_many_ranks(&mut self) -> Result<()> {
        use sha2::Digest;
        let connection = &mut self.server.connection;
        let mut name =
            |part| redis::cmd("KEYS").arg(format!("*:{part}")).query::<(String,)>(connection);
        let ((entries,), (ranks,), ids) =
            (name("entries")?, name("ranks")?, RANKS + 1..=MANY_RANKS);
        let mut commands = redis::pipe();
        for id in ids.clone() {
            let rank = serde_json::json!({
                "address": format!("127.0.0.1:{id}"), "incarnation": id, "group": (id / 8).to_string(),
                "position": id % 8, "group_size": 8, "has_state": false,
            });
            commands.hset(&ranks, id, rank.to_string());
        }
        let holders: Vec<_> = ids.chain(1..=RANKS).flat_map(u32::to_be_bytes).collect();
        for key in keys(self.prompts - 1).take(SHARED_KEYS as usize) {
            commands.hset(&entries, &sha2::Sha256::digest(key)[..16], &holders);
        }
        Ok(commands.hset(&ranks, "version", "many").exec(connection)?)
    }
}

impl Server {
    fn start(program: &str) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut command = Command::new(program);
        command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]).stdout(Stdio::null());
        let (mut process, url) = (command.spawn()?, format!("redis://127.0.0.1:{port}"));
        while process.try_wait()?.is_none() {
            match redis::Client::open(&*url)?.get_connection() {
                Ok(connection) => return Ok(Self { process, connection, url }),
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        Err("the server did not start".into())
    }

    fn figure(&mut self, name: &str) -> Result<f64> {
        let figures: redis::InfoDict = redis::cmd("INFO").query(&mut self.connection)?;
        Ok(figures.get(name).ok_or("the server lacks a figure")?)
    }

    fn cpu_seconds(&mut self) -> Result<f64> {
        Ok(self.figure("used_cpu_user")? + self.figure("used_cpu_sys")?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Keys as long as vLLM's hashes.
fn keys(prompt: u32) -> impl Iterator<Item = [u8; 32]> {
    (prompt * PROMPT_KEYS..(prompt + 1) * PROMPT_KEYS).map(|number| {
        let mut key = [0; 32];
        key[..4].copy_from_slice(&number.to_le_bytes());
        key
    })
}

fn percentile(times: &mut [f64], percent: usize) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() * percent / 100]
}
