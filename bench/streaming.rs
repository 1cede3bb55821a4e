//! How much of a transfer is left when prefill ends, if prefill takes as long as the transfer.
//!
//! The request is 4,096 tokens of Llama-3.1-8B, between two engines in this process. Prefill is a
//! sleep, as a GPU's work is to the host.

use std::thread::sleep;
use std::time::{Duration, Instant};

use kvferry::{Blocks, Config, Engine, Error, Lane, Model, Pool, PoolSpec, Status, Transport};

const BLOCKS: u32 = 256;
const TOKENS: u32 = BLOCKS * 16;
const LAYERS: u32 = 32;
const CHUNKS: u32 = 16;
const ROUNDS: usize = 7;

struct Pair([(Engine, Pool); 2]);

fn main() -> Result<(), Error> {
    println!("{:<16}{:>12}{:>16}{:>16}", "", "whole, ms", "left, layers", "left, chunks");
    for (transport, lane) in [
        (Transport::Ucx, Lane::Mapped),
        (Transport::Ucx, Lane::Packed),
        (Transport::Tcp, Lane::Packed),
    ] {
        let rank = || {
            let config = Config::new(Model::load("llama-3.1-8b", None)?);
            let engine = Engine::start(config.transport(transport).lane(lane))?;
            engine.allocate(&PoolSpec::new(BLOCKS, 16)).map(|pool| (engine, pool))
        };
        let pair = Pair([rank()?, rank()?]);
        pair.time_left(&[], Duration::ZERO)?;
        let by_layer: Vec<_> = (1..=LAYERS).map(|layers| (layers, TOKENS)).collect();
        let by_chunk: Vec<_> =
            (1..=CHUNKS).map(|chunks| (LAYERS, chunks * TOKENS / CHUNKS)).collect();
        let mut columns = [const { Vec::new() }; 3];
        for _ in 0..ROUNDS {
            let whole = pair.time_left(&[], Duration::ZERO)?;
            columns[0].push(whole.as_secs_f64() * 1e3);
            columns[1].push(pair.time_left(&by_layer, whole)?.div_duration_f64(whole));
            columns[2].push(pair.time_left(&by_chunk, whole)?.div_duration_f64(whole));
        }
        let [whole, layers, chunks] = columns.map(|mut column| {
            column.sort_by(f64::total_cmp);
            column[ROUNDS / 2]
        });
        println!("{:<16}{whole:>12.1}{layers:>16.2}{chunks:>16.2}", format!("{transport} {lane}"));
    }
    Ok(())
}

impl Pair {
    /// Spreads `steps`, each the layers and tokens done by then, evenly over `prefill`.
    fn time_left(&self, steps: &[(u32, u32)], prefill: Duration) -> Result<Duration, Error> {
        let [(source, computed), (target, cache)] = &self.0;
        let blocks = |pool| Blocks::new(pool, (0..BLOCKS).map(u32::to_be_bytes), 0..BLOCKS);
        let mut stream = source.stream("r", blocks(computed))?;
        target.hint("r", &[source.address()])?;
        let (delivery, started) = (target.deliver("r", blocks(cache))?, Instant::now());
        for (done, &(layers, tokens)) in (1..).zip(steps) {
            sleep((prefill * done / steps.len() as u32).saturating_sub(started.elapsed()));
            stream.ready(0..layers, tokens)?;
        }
        let offer = stream.finish();
        assert_eq!(delivery.wait().status, Status::Success);
        // From when prefill should have ended, so that a late wake-up counts against us.
        let left = started.elapsed() - prefill;
        offer.wait();
        Ok(left)
    }
}
