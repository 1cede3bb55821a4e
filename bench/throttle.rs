//! Whether reported rates are true: eight streamed transfers cross a relay of a known speed, with
//! a pause after each chunk. It fails if either end is more than 5% off, or miscounts a byte.

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use kvferry::{Blocks, Config, Engine, Model, PoolSpec, Transport};

const BYTES_PER_SECOND: f64 = 20e6;
const TRANSFERS: u32 = 8;
const CHUNKS: u32 = 4;
/// Two blocks of Llama-3.1-8B.
const CHUNK_TOKENS: u32 = 32;
const CHUNK_BYTES: u64 = 4 << 20;
/// A chunk takes 210 ms, so a rate that counted the pauses would be a third too low.
const CHUNK_PERIOD: Duration = Duration::from_millis(350);
/// The relay makes up for oversleeping, but not for having been idle this long.
const IDLE: Duration = Duration::from_millis(50);

fn main() -> Result<(), Box<dyn Error>> {
    let blocks = CHUNKS * CHUNK_TOKENS / 16;
    let rank = || {
        let config = Config::new(Model::load("llama-3.1-8b", None)?).transport(Transport::Tcp);
        let engine = Engine::start(config)?;
        engine.allocate(&PoolSpec::new(blocks, 16)).map(|pool| (engine, pool))
    };
    let [(source, computed), (target, cache)] = [rank()?, rank()?];
    let named = |pool| Blocks::new(pool, (0..blocks).map(u32::to_be_bytes), 0..blocks);
    let relay = throttle(source.address())?;

    println!("MB/s through a throttle of {}\n  source  target", BYTES_PER_SECOND / 1e6);
    let mut worst = 0.0_f64;
    for _ in 0..TRANSFERS {
        let mut stream = source.stream("r", named(&computed))?;
        target.hint("r", &[relay])?;
        let delivery = target.deliver("r", named(&cache))?;
        for chunk in 1..=CHUNKS {
            sleep(CHUNK_PERIOD);
            stream.ready(0..source.model().layers(), chunk * CHUNK_TOKENS)?;
        }
        for outcome in [stream.finish().wait(), delivery.wait()] {
            assert_eq!((&outcome.cause, outcome.bytes), (&None, u64::from(CHUNKS) * CHUNK_BYTES));
            let rate = outcome.bytes_per_second().unwrap_or_default();
            worst = worst.max((rate / BYTES_PER_SECOND - 1.0).abs());
            print!("{:>8.2}", rate / 1e6);
        }
        println!();
    }
    println!("the worst is {:.1}% off", worst * 100.0);
    if worst > 0.05 { Err("a reported rate is more than 5% off".into()) } else { Ok(()) }
}

/// Relays one connection, and paces what `source` sends.
fn throttle(source: SocketAddr) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    spawn(move || -> io::Result<()> {
        let (mut target, mut source) = (listener.accept()?.0, TcpStream::connect(source)?);
        [&target, &source].iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let (mut from, mut to) = (target.try_clone()?, source.try_clone()?);
        spawn(move || io::copy(&mut from, &mut to));
        let (mut buffer, mut due) = (vec![0; 32 << 10], Instant::now());
        while let len @ 1.. = source.read(&mut buffer)? {
            due = if due.elapsed() > IDLE { Instant::now() } else { due };
            due += Duration::from_secs_f64(len as f64 / BYTES_PER_SECOND);
            sleep(due.saturating_duration_since(Instant::now()));
            target.write_all(&buffer[..len])?;
        }
        Ok(())
    });
    Ok(address)
}
