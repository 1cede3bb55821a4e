//! Hands two blocks of a cache from one engine to another.

use kvferry::{Blocks, Config, Engine, Model, PoolSpec, Status};

fn main() -> Result<(), kvferry::Error> {
    // One engine a rank. They are usually in different processes, on different hosts.
    let model = Model::load("qwen3-0.6b", None)?;
    let prefill = Engine::start(Config::new(model.clone()))?;
    let decode = Engine::start(Config::new(model))?;
    let spec = PoolSpec::new(8, 16); // 8 slots of 16 tokens
    let (computed, cache) = (prefill.allocate(&spec)?, decode.allocate(&spec)?);

    // Prefill fills two blocks, and offers them under keys of its own choosing.
    computed.write("attention", 5)?.plane_mut(0, "k")?.fill(42);
    let offer = prefill.offer("request-1", Blocks::new(&computed, ["a", "b"], [5, 2]))?;

    // Decode asks for three blocks, and gets the prefix that exists.
    decode.hint("request-1", &[prefill.address()])?;
    let wanted = Blocks::new(&cache, ["a", "b", "c"], [0, 1, 2]);
    let outcome = decode.deliver("request-1", wanted)?.wait(); // or `.await`
    assert_eq!((outcome.status, outcome.committed_blocks), (Status::Partial, 2));
    assert_eq!(cache.read("attention", 0)?.plane(0, "k")?[0], 42);

    offer.wait(); // Now prefill may reuse its slots.
    println!(
        "{} tokens, {} bytes, in {:?}",
        outcome.usable_tokens, outcome.bytes, outcome.duration
    );
    Ok(())
}
