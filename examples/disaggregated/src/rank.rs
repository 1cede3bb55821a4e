//! What every rank does first: take a side and a shard, start an engine, and meet the others.

use std::time::Duration;

use anyhow::{Result, ensure};
use kvferry::{Config, Engine, Group, Parallelism};

use crate::job::{Answer, Job};
use crate::llama::Llama;
use crate::{decode, prefill};

/// The prefill ranks come first, and the last rank decodes.
pub const RANKS: u32 = prefill::RANKS + 1;

/// A streamed transfer lasts as long as prefill does, and a long prompt is slow on a CPU.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(600);

/// Plays this process's part. The decode rank returns the answer.
pub fn run(job: &Job) -> Result<Option<Answer>> {
    let mut everyone = Group::join()?;
    ensure!(everyone.size() == RANKS, "launch {RANKS} ranks, not {}", everyone.size());
    let is_prefill = everyone.rank() < prefill::RANKS;
    let mut side = everyone.split(is_prefill.into())?;

    // Each side is a pipeline with one rank a stage, and each rank loads only its own layers.
    let model = job.checkpoint.cache_shape.clone();
    let shard = Parallelism::new(1, side.size()).shard(&model, side.rank())?;
    let llama = Llama::load(&job.checkpoint, shard.layers())?;

    let config = Config::new(model).shard(shard).group(&everyone).timeout(TRANSFER_TIMEOUT);
    let engine = Engine::start(config)?;
    // In a serving system, the router would tell decode where prefill runs.
    let addresses = everyone.all_gather(&engine.address())?;

    if is_prefill {
        prefill::run(job, &llama, &engine, &mut side).map(|()| None)
    } else {
        decode::run(job, &llama, &engine, &addresses[..prefill::RANKS as usize]).map(Some)
    }
}
