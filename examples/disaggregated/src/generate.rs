//! Greedy generation over a paged cache.

use anyhow::Result;
use kvferry::{Config, Engine};

use crate::cache::PagedCache;
use crate::job::{Answer, Job};
use crate::llama::Llama;
use crate::prefill;

/// Extends `tokens` until the job is answered. The first `cached` of them are in the cache.
pub fn generate(
    job: &Job,
    llama: &Llama,
    cache: &PagedCache,
    mut tokens: Vec<u32>,
    cached: u32,
) -> Result<Vec<u32>> {
    // Only a pass over the last token predicts the next, even if that one is cached.
    let mut start = cached.min(tokens.len() as u32 - 1);
    while !job.is_answered(&tokens) {
        let end = tokens.len() as u32;
        let positions = llama.positions(start..end)?;
        let mut hidden = llama.embed(&tokens[start as usize..])?;
        for layer in llama.layers() {
            let past = (start > 0).then(|| cache.read(layer.index, start)).transpose()?;
            let kv;
            (hidden, kv) = layer.forward(&hidden, &positions, past.as_ref())?;
            cache.write(layer.index, start, &kv, None)?;
        }
        tokens.push(llama.likeliest_token(&hidden)?);
        start = end;
    }
    Ok(tokens)
}

/// Answers in this process alone, for comparison. The engine only lends its pool.
pub fn alone(job: &Job) -> Result<Answer> {
    let engine = Engine::start(Config::new(job.checkpoint.cache_shape.clone()))?;
    let llama = Llama::load(&job.checkpoint, engine.shard().layers())?;
    let cache =
        PagedCache::allocate(&engine, job.max_tokens, prefill::BLOCK_TOKENS, prefill::LAYOUT)?;
    job.answer(&generate(job, &llama, &cache, job.prompt.clone(), 0)?, 0, None)
}
