//! The model's arithmetic, one layer at a time. It keeps no cache, and knows nothing of kvferry.

use std::ops::Range;

use anyhow::Context;
use candle_core::{Device, Module, Result, Tensor};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope_thd;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};

use crate::checkpoint::{Checkpoint, LlamaConfig, WEIGHTS};

/// Some of a Llama's layers, and the two ends that turn tokens into hidden states and back.
pub struct Llama {
    config: LlamaConfig,
    embedding: Embedding,
    layers: Vec<Layer>,
    final_norm: RmsNorm,
    vocabulary_scores: Linear,
}

/// One layer's keys and values, each `[token, head, dim]`.
pub struct Kv {
    pub k: Tensor,
    pub v: Tensor,
}

/// What every layer needs to know about where its tokens stand.
pub struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// Added to attention scores, so that no token sees a later one.
    mask: Tensor,
}

/// Attention, then a gated feed-forward network.
pub struct Layer {
    /// Counted over the whole model.
    pub index: u32,
    head_dim: usize,
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    feed_forward_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Llama {
    pub fn load(checkpoint: &Checkpoint, layers: Range<u32>) -> anyhow::Result<Self> {
        Self::new(checkpoint.config.clone(), &checkpoint.weights()?, layers).with_context(|| {
            let folder = checkpoint.folder.display();
            format!("{WEIGHTS} in {folder} does not fit the config; take both from one model")
        })
    }

    fn new(config: LlamaConfig, weights: &VarBuilder, layers: Range<u32>) -> Result<Self> {
        let LlamaConfig { vocab_size, hidden_size, .. } = config;
        let embedding = embedding(vocab_size, hidden_size, weights.pp("model.embed_tokens"))?;
        let vocabulary_scores = if config.tie_word_embeddings {
            Linear::new(embedding.embeddings().clone(), None)
        } else {
            linear_no_bias(hidden_size, vocab_size, weights.pp("lm_head"))?
        };
        let final_norm = rms_norm(hidden_size, config.rms_norm_eps, weights.pp("model.norm"))?;
        let layers =
            layers.map(|index| Layer::new(&config, weights, index)).collect::<Result<_>>()?;
        Ok(Self { config, embedding, layers, final_norm, vocabulary_scores })
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The hidden states, `[token, hidden]`, that enter the model's first layer.
    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        self.embedding.forward(&Tensor::new(tokens, &Device::Cpu)?)
    }

    /// The token that follows, given the hidden states that left the model's last layer.
    pub fn likeliest_token(&self, hidden: &Tensor) -> Result<u32> {
        let last = self.final_norm.forward(&hidden.narrow(0, hidden.dim(0)? - 1, 1)?)?;
        self.vocabulary_scores.forward(&last)?.squeeze(0)?.argmax(0)?.to_scalar()
    }

    pub fn positions(&self, tokens: Range<u32>) -> Result<Positions> {
        let pairs = self.config.head_dim() / 2;
        let frequency = |pair| self.config.rope_theta.powf(pair as f32 / pairs as f32).recip();
        let angles = |token| (0..pairs).map(move |pair| token as f32 * frequency(pair));
        let angles = Tensor::from_iter(tokens.clone().flat_map(angles), &Device::Cpu)?;
        let angles = angles.reshape((tokens.len(), pairs))?;

        let penalty = |token, seen| if seen > token { f32::NEG_INFINITY } else { 0.0 };
        let penalties = |token| (0..tokens.end).map(move |seen| penalty(token, seen));
        let mask = Tensor::from_iter(tokens.clone().flat_map(penalties), &Device::Cpu)?;
        let mask = mask.reshape((tokens.len(), ()))?;
        Ok(Positions { cos: angles.cos()?, sin: angles.sin()?, mask })
    }
}

impl Layer {
    fn new(config: &LlamaConfig, weights: &VarBuilder, index: u32) -> Result<Self> {
        let weights = weights.pp(format!("model.layers.{index}"));
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        let kv_width = config.num_key_value_heads.get() * config.head_dim();
        let linear = |name, from, to| linear_no_bias(from, to, weights.pp(name));
        let norm = |name| rms_norm(hidden, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            index,
            head_dim: config.head_dim(),
            attention_norm: norm("input_layernorm")?,
            query: linear("self_attn.q_proj", hidden, hidden)?,
            key: linear("self_attn.k_proj", hidden, kv_width)?,
            value: linear("self_attn.v_proj", hidden, kv_width)?,
            output: linear("self_attn.o_proj", hidden, hidden)?,
            feed_forward_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", hidden, wide)?,
            up: linear("mlp.up_proj", hidden, wide)?,
            down: linear("mlp.down_proj", wide, hidden)?,
        })
    }

    /// Runs the tokens that follow `past`. Returns their new hidden states, and their K and V.
    pub fn forward(
        &self,
        hidden: &Tensor,
        positions: &Positions,
        past: Option<&Kv>,
    ) -> Result<(Tensor, Kv)> {
        let (tokens, normed) = (hidden.dim(0)?, self.attention_norm.forward(hidden)?);
        let heads = |linear: &Linear| linear.forward(&normed)?.reshape((tokens, (), self.head_dim));
        let queries = positions.rotate(&heads(&self.query)?)?;
        let new = Kv { k: positions.rotate(&heads(&self.key)?)?, v: heads(&self.value)? };
        let attended = match past {
            Some(past) => attend(&queries, &past.followed_by(&new)?, &positions.mask)?,
            None => attend(&queries, &new, &positions.mask)?,
        };
        let hidden = (hidden + self.output.forward(&attended)?)?;

        let normed = self.feed_forward_norm.forward(&hidden)?;
        let gated = (self.gate.forward(&normed)?.silu()? * self.up.forward(&normed)?)?;
        Ok(((hidden + self.down.forward(&gated)?)?, new))
    }
}

impl Kv {
    fn followed_by(&self, later: &Self) -> Result<Self> {
        let join = |first, second| Tensor::cat(&[first, second], 0);
        Ok(Self { k: join(&self.k, &later.k)?, v: join(&self.v, &later.v)? })
    }
}

impl Positions {
    fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        rope_thd(&heads.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)
    }
}

/// Attends from `queries`, `[token, head, dim]`, to `seen`. The result is `[token, hidden]`.
fn attend(queries: &Tensor, seen: &Kv, mask: &Tensor) -> Result<Tensor> {
    let (tokens, heads, dim) = queries.dims3()?;
    // Query heads that share a K and V are stacked, which saves repeating those.
    let stacked = queries.transpose(0, 1)?.reshape((seen.k.dim(1)?, (), dim))?;
    let scores = (stacked / (dim as f64).sqrt())?.matmul(&seen.k.permute((1, 2, 0))?)?;
    let masked = scores.reshape((heads, tokens, ()))?.broadcast_add(mask)?;
    let shares = softmax_last_dim(&masked)?.reshape(scores.shape())?;
    let mixed = shares.matmul(&seen.v.transpose(0, 1)?)?;
    mixed.reshape((heads, tokens, dim))?.transpose(0, 1)?.reshape((tokens, ()))
}
