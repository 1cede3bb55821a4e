//! A model's folder: its config, tokenizer and weights.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use kvferry::{Dtype, Model};
use serde::Deserialize;
use tokenizers::Tokenizer;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const FILES: [&str; 3] = [CONFIG, TOKENIZER, WEIGHTS];

const END_OF_TURN: &str = "<|im_end|>";

/// A model whose config and tokenizer have been read. Each rank reads the weights for itself.
pub struct Checkpoint {
    pub folder: PathBuf,
    pub config: LlamaConfig,
    /// The cache as kvferry sees it.
    pub cache_shape: Model,
    pub end_of_turn: u32,
    tokenizer: Tokenizer,
}

/// The fields of `config.json` that the arithmetic depends on.
#[derive(Clone, Deserialize)]
pub struct LlamaConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: NonZero<usize>,
    pub num_key_value_heads: NonZero<usize>,
    pub max_position_embeddings: u32,
    pub rms_norm_eps: f64,
    pub rope_theta: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    rope_scaling: Option<serde_json::Value>,
    hidden_act: String,
    model_type: String,
}

impl Checkpoint {
    pub fn open(folder: PathBuf) -> Result<Self> {
        for file in FILES {
            let (path, files) = (folder.join(file), FILES.join(", "));
            ensure!(path.is_file(), "{} is missing; a model needs {files}", path.display());
        }
        let (config, cache_shape) = read(&folder, CONFIG, |bytes| {
            let text = str::from_utf8(&bytes)?.trim_start_matches('\u{feff}');
            // A CPU computes in f32, so the cache is kept in that and not in the config's type.
            Ok((LlamaConfig::parse(text)?, Model::from_config_json(text, Some(Dtype::F32))?))
        })?;
        let (tokenizer, end_of_turn) = read(&folder, TOKENIZER, |bytes| {
            let tokenizer = Tokenizer::from_bytes(bytes).map_err(Error::from_boxed)?;
            let end_of_turn = tokenizer.token_to_id(END_OF_TURN);
            Ok((tokenizer, end_of_turn.with_context(|| format!("it has no {END_OF_TURN}"))?))
        })?;
        Ok(Self { folder, config, cache_shape, end_of_turn, tokenizer })
    }

    pub fn weights(&self) -> Result<VarBuilder<'static>> {
        read(&self.folder, WEIGHTS, |bytes| {
            Ok(VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu)?)
        })
    }

    /// The tokens of a chat in which the user has said `message`, and the model speaks next.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        let chat = format!("<|im_start|>user\n{message}{END_OF_TURN}\n<|im_start|>assistant\n");
        Ok(self.tokenizer.encode(chat, false).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(Error::from_boxed)
    }
}

impl LlamaConfig {
    pub fn head_dim(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    /// Refuses what `llama` does not compute, since ignoring it would give fluent nonsense.
    fn parse(text: &str) -> Result<Self> {
        let config: Self = serde_json::from_str(text)?;
        ensure!(config.model_type == "llama", "`model_type` must be `llama`");
        ensure!(config.hidden_act == "silu", "`hidden_act` must be `silu`");
        ensure!(config.rope_scaling.is_none(), "`rope_scaling` must be null");
        ensure!(!config.attention_bias, "`attention_bias` must be false");
        ensure!(!config.mlp_bias, "`mlp_bias` must be false");
        Ok(config)
    }
}

fn read<T>(folder: &Path, file: &str, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    let path = folder.join(file);
    fs::read(&path).map_err(Error::from).and_then(parse).with_context(|| {
        format!("cannot use {} (replace it with a SmolLM2 instruct model's)", path.display())
    })
}
