//! The request that every rank works on, and its answer.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::hub;
use crate::options::Options;

/// The label by which prefill's offer and decode's delivery find each other.
pub const REQUEST_ID: &str = "request-1";

/// A prompt that has been checked against its model.
pub struct Job {
    pub options: Options,
    pub checkpoint: Checkpoint,
    pub prompt: Vec<u32>,
    /// The length of the prompt and the longest answer together.
    pub max_tokens: u32,
}

/// What the model wrote, and from what.
#[derive(Serialize)]
pub struct Answer {
    pub text: String,
    tokens: Vec<u32>,
    prompt: Vec<u32>,
    /// Tokens of the prompt whose cache came from prefill.
    delivered_tokens: u32,
    /// The answer's first token, if that came from prefill too.
    delivered_first_token: Option<u32>,
    model_folder: PathBuf,
}

impl Job {
    /// Fetches the model if need be, and tokenizes the prompt.
    pub fn new(options: Options) -> Result<Self> {
        ensure!(!options.prompt.trim().is_empty(), "the prompt is empty; give the model some text");
        let checkpoint = Checkpoint::open(hub::folder_of(&options.model)?)?;
        let prompt = checkpoint.encode_chat(&options.prompt)?;
        let (wanted, limit) = (options.tokens.get(), checkpoint.config.max_position_embeddings);
        let max_tokens = prompt.len() as u64 + u64::from(wanted);
        ensure!(
            max_tokens <= limit.into(),
            "the prompt's {} tokens and the answer's {wanted} exceed the model's {limit}; shorten \
             the prompt or lower --tokens",
            prompt.len()
        );
        Ok(Self { options, checkpoint, prompt, max_tokens: max_tokens as u32 })
    }

    /// Whether `tokens`, which start with the prompt, need no more.
    pub fn is_answered(&self, tokens: &[u32]) -> bool {
        tokens.len() >= self.max_tokens as usize
            || tokens[self.prompt.len()..].last() == Some(&self.checkpoint.end_of_turn)
    }

    /// Makes the answer from `tokens`, which start with the prompt.
    pub fn answer(
        &self,
        tokens: &[u32],
        delivered_tokens: u32,
        delivered_first_token: Option<u32>,
    ) -> Result<Answer> {
        let tokens = tokens[self.prompt.len()..].to_vec();
        Ok(Answer {
            text: self.checkpoint.decode(&tokens)?,
            tokens,
            prompt: self.prompt.clone(),
            delivered_tokens,
            delivered_first_token,
            model_folder: self.checkpoint.folder.clone(),
        })
    }
}
