//! The target: has the prompt's cache delivered into its own kind of blocks, then generates.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvferry::{Blocks, Engine, Layout, Outcome};

use crate::cache::{PagedCache, block_keys};
use crate::generate::generate;
use crate::job::{Answer, Job, REQUEST_ID};
use crate::llama::Llama;
use crate::prefill;

// Both differ from prefill's, and neither block size divides the other. kvferry converts.
const BLOCK_TOKENS: u32 = 24;
const LAYOUT: Layout = Layout::TrtLlm;

const QUARANTINE_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers the prompt, with as much of its cache as the prefill ranks at `sources` supply.
pub fn run(job: &Job, llama: &Llama, engine: &Engine, sources: &[SocketAddr]) -> Result<Answer> {
    let cache = PagedCache::allocate(engine, job.max_tokens, BLOCK_TOKENS, LAYOUT)?;

    // Keys name prefill's blocks, and slots are our own.
    let prompt_tokens = job.prompt.len() as u32;
    let keys = block_keys(&job.prompt, prefill::BLOCK_TOKENS);
    let wanted = Blocks::new(cache.pool(), keys, cache.slots(prompt_tokens))
        .key_tokens(prefill::BLOCK_TOKENS)
        .tokens(0..prompt_tokens);
    engine.hint(REQUEST_ID, sources)?;
    let outcome = engine.deliver(REQUEST_ID, wanted)?.wait();
    report(engine, &outcome, prompt_tokens);

    // A source that stalled may yet write to its slots. A server would take others meanwhile.
    let is_settled = outcome.quarantine.is_none_or(|slots| slots.wait_timeout(QUARANTINE_TIMEOUT));
    ensure!(is_settled, "a stalled prefill rank may still write to the cache; end it, and retry");
    if job.options.zero_cache {
        cache.zero()?;
    }

    // However the transfer ended, `usable_tokens` are in place, and `generate` computes the rest.
    let first_token = outcome.payload.try_into().ok().map(u32::from_le_bytes);
    let known = job.prompt.iter().copied().chain(first_token).collect();
    let tokens = generate(job, llama, &cache, known, outcome.usable_tokens)?;
    job.answer(&tokens, outcome.usable_tokens, first_token)
}

fn report(engine: &Engine, outcome: &Outcome, prompt_tokens: u32) {
    if let Some(reason) = engine.fallback() {
        eprintln!("decode: using the built-in TCP transport: {reason}");
    }
    let Outcome { usable_tokens, bytes, moving_time, .. } = outcome;
    eprintln!(
        "decode: received {usable_tokens} of {prompt_tokens} tokens, {bytes} bytes, which moved in \
         {moving_time:.1?}"
    );
    if let Some(cause) = &outcome.cause {
        eprintln!("decode: the transfer ended short: {cause}");
    }
}
