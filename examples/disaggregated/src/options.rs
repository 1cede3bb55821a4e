//! The command line.

use std::num::NonZero;
use std::path::PathBuf;

const PROMPT: &str = "A ferry crosses the sound twice a day. It carries cars, sheep and the post \
                      between the town and a small island with a lighthouse. Write a short story \
                      about the morning on which the fog came in.";

/// Answers a prompt with two prefill processes and one decode process, joined by kvferry.
#[derive(clap::Parser)]
pub struct Options {
    /// What to ask the model
    #[arg(default_value = PROMPT, hide_default_value = true)]
    pub prompt: String,
    /// A SmolLM2 instruct model: its name on the Hugging Face hub, or its folder
    #[arg(long, value_name = "NAME|FOLDER", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: PathBuf,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value = "32")]
    pub tokens: NonZero<u32>,
    /// Prefill only the prompt's first N blocks, and leave the rest to decode
    #[arg(long, value_name = "N")]
    pub prefill_blocks: Option<NonZero<u32>>,
    /// Wipe the cache once it has arrived, to show that the answer depends on it
    #[arg(long)]
    pub zero_cache: bool,
    /// Do everything in one process, with no transfer
    #[arg(long, conflicts_with_all = ["prefill_blocks", "zero_cache"])]
    pub single: bool,
    /// Print the answer as JSON, with its token ids
    #[arg(long)]
    pub json: bool,
}
