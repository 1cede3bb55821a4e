//! The source: runs its half of the layers over the prompt, and sends each as it finishes.

use anyhow::Result;
use candle_core::{Device, Tensor};
use kvferry::{Blocks, Engine, Group, Layout};

use crate::cache::{PagedCache, block_keys};
use crate::job::{Job, REQUEST_ID};
use crate::llama::Llama;

pub const RANKS: u32 = 2;
pub const BLOCK_TOKENS: u32 = 16;
pub const LAYOUT: Layout = Layout::Nhd;

/// Runs one of the two `stages`, and returns once decode has its share of the cache.
pub fn run(job: &Job, llama: &Llama, engine: &Engine, stages: &mut Group) -> Result<()> {
    let prompt = within_budget(job);
    let tokens = prompt.len() as u32;
    let cache = PagedCache::allocate(engine, tokens, BLOCK_TOKENS, LAYOUT)?;

    // The blocks are offered while still empty. Nothing moves until `ready` says so.
    let keys = block_keys(prompt, BLOCK_TOKENS);
    let blocks = Blocks::new(cache.pool(), keys, cache.slots(tokens)).tokens(0..tokens);
    let mut stream = engine.stream(REQUEST_ID, blocks)?;

    let is_first = stages.rank() == 0;
    let mut hidden = if is_first { llama.embed(prompt)? } else { receive(stages, prompt.len())? };
    let positions = llama.positions(0..tokens)?;
    for layer in llama.layers() {
        let kv;
        (hidden, kv) = layer.forward(&hidden, &positions, None)?;
        cache.write(layer.index, 0, &kv, Some(&mut stream))?;
        // The engine's thread sends this layer while we compute the next.
        stream.ready(layer.index..layer.index + 1, tokens)?;
    }
    if is_first {
        send(stages, &hidden)?;
    } else {
        // Decode is given this only if the whole prompt arrives.
        stream.set_payload(llama.likeliest_token(&hidden)?.to_le_bytes())?;
    }

    // The slots are pinned until the transfer ends. A server would poll for that, and not wait.
    let outcome = stream.finish().wait();
    let (rank, layers) = (stages.rank(), engine.shard().layers());
    eprintln!("prefill {rank}: sent {} bytes of layers {layers:?}", outcome.bytes);
    Ok(())
}

/// The part of the prompt that `--prefill-blocks` allows.
fn within_budget(job: &Job) -> &[u32] {
    let budget = job.options.prefill_blocks.map(|n| n.get().saturating_mul(BLOCK_TOKENS));
    budget.and_then(|tokens| job.prompt.get(..tokens as usize)).unwrap_or(&job.prompt)
}

/// Hands the hidden states to the second stage. They are no cache, so they go through the group.
fn send(stages: &mut Group, hidden: &Tensor) -> Result<()> {
    stages.broadcast(Some(hidden.flatten_all()?.to_vec1::<f32>()?))?;
    Ok(())
}

fn receive(stages: &mut Group, tokens: usize) -> Result<Tensor> {
    let values: Vec<f32> = stages.broadcast(None)?;
    let width = values.len() / tokens;
    Ok(Tensor::from_vec(values, (tokens, width), &Device::Cpu)?)
}
