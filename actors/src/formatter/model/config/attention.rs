//! The components of attention layers: K and V, windows, MLA and its indexer.

use super::super::shapes::{self, Heads, INDEXER_GROUP};
use super::super::{Component, Dtype, ModelError};
use super::fields::Fields;
use super::layers::Layers;

const MAX_WINDOW: u32 = 1 << 24;
const QUERY_HEADS: &[&str] = &["num_attention_heads", "n_head"];

/// Model types that have a KV head for each query head unless they say otherwise. Many others
/// default to a fixed number.
const MULTI_HEAD: &[&str] = &[
    "baichuan",
    "bloom",
    "codegen",
    "gpt2",
    "gpt_neox",
    "gptj",
    "internlm",
    "llama",
    "olmo",
    "olmo2",
    "opt",
    "persimmon",
    "phi",
    "phi3",
    "qwen",
];
/// Model types whose heads need not be `hidden_size / num_attention_heads` wide by default.
#[rustfmt::skip]
const OWN_HEAD_DIM: &[&str] = &[
    "beam", "cwm", "ernie4_5", "flint", "glm", "glm4", "gpt_oss", "helium", "hy_v3", "internlm3",
    "iquestcoder", "kolibri1", "laguna", "mellum", "minicpm5_moe", "minimax*", "ministral3",
    "nemotron_h", "param2moe", "qwen3", "qwen3_5*", "qwen3_next", "qwen3_vl", "qwen3_vl_text",
    "sarvam_moe", "seed_oss", "solar_open",
];
/// Model types that use MLA even if their config does not say so.
const LATENT: &[&str] = &["axk1", "deepseek_v2", "deepseek_v3*", "minicpm3", "sarvam_mla", "youtu"];
/// Multimodal Gemma configs leave out the fields that equal these types' defaults.
const GEMMA_2_AND_3: &[&str] = &["gemma2", "gemma3", "gemma3_text"];

/// `dtype` is asked last, so that nobody is told to give one for a config that is then refused.
pub(super) fn components(
    text: &Fields,
    layers: &Layers,
    dtype: impl FnOnce() -> Result<Dtype, ModelError>,
) -> Result<Vec<Component>, ModelError> {
    if text.is_set("kv_lora_rank") {
        return latent(text, layers, dtype);
    }
    if text.is(LATENT) && !text.object.contains_key("kv_lora_rank") {
        return Err(text.missing("kv_lora_rank"));
    }
    let (count, key_dim) = (kv_heads(text)?, head_dim(text)?);
    let value_dim = text.size(&["v_head_dim"])?.unwrap_or(key_dim);
    let heads = Heads { count, key_dim, value_dim, dtype: dtype()? };
    let mut components = Vec::new();
    if !layers.full.is_empty() {
        components.push(heads.attention(layers.full.clone()));
    }
    if !layers.sliding.is_empty() {
        let tokens = text.number("sliding_window", 1, MAX_WINDOW)?;
        let tokens = tokens.ok_or_else(|| text.missing("sliding_window"))?;
        components.push(heads.window(layers.sliding.clone(), tokens));
    }
    Ok(components)
}

/// MLA caches one latent for all heads, whatever `num_key_value_heads` says.
fn latent(
    text: &Fields,
    layers: &Layers,
    dtype: impl FnOnce() -> Result<Dtype, ModelError>,
) -> Result<Vec<Component>, ModelError> {
    if !layers.sliding.is_empty() {
        return Err(text.unsupported("sliding_window", "it is combined with MLA"));
    }
    let latent_dim = text.required_size(&["kv_lora_rank"])?;
    let rope_dim = text.required_size(&["qk_rope_head_dim"])?;
    let mut components = vec![shapes::mla(layers.full.clone(), latent_dim, rope_dim, dtype()?)];
    let indexed = ["index_head_dim", "index_topk"].iter().any(|name| text.is_set(name));
    if indexed || text.is(&["deepseek_v32"]) {
        let key_dim = text.required_size(&["index_head_dim"])?;
        if key_dim % INDEXER_GROUP != 0 {
            let reason = format!("its keys do not fall into scaled groups of {INDEXER_GROUP}");
            return Err(text.unsupported("index_head_dim", reason));
        }
        components.push(shapes::indexer(layers.full.clone(), key_dim));
    }
    Ok(components)
}

fn kv_heads(text: &Fields) -> Result<u32, ModelError> {
    let query_heads = || text.required_size(QUERY_HEADS);
    let multi_query = text.flag("multi_query")?;
    if text.is(&["falcon"]) && text.flag("new_decoder_architecture")? == Some(true) {
        return text.size(&["num_kv_heads"])?.map_or_else(query_heads, Ok);
    }
    // These ignore a stated count: Falcon-7B says 71 and keeps one.
    if text.is(&["falcon", "gpt_bigcode"]) {
        return if multi_query.unwrap_or(true) { Ok(1) } else { query_heads() };
    }
    if text.flag("multi_query_attention")? == Some(true) {
        return text.required_size(&["multi_query_group_num", "num_key_value_heads"]);
    }
    let stated = text.size(&["num_key_value_heads", "num_kv_heads"])?;
    let heads = match (stated, multi_query) {
        (None | Some(1), Some(true)) => 1,
        (Some(_), Some(true)) => {
            return Err(text.unsupported("multi_query", "it contradicts the count of KV heads"));
        }
        (Some(heads), _) => heads,
        (None, _) if text.is(GEMMA_2_AND_3) => 4,
        (None, _) if text.is(MULTI_HEAD) => query_heads()?,
        (None, _) => return Err(text.missing("num_key_value_heads")),
    };
    if let Some(queries) = text.size(QUERY_HEADS)?.filter(|queries| queries % heads != 0) {
        let expected = format!("a divisor of the {queries} attention heads, not {heads}");
        return Err(text.invalid("num_key_value_heads", expected));
    }
    Ok(heads)
}

fn head_dim(text: &Fields) -> Result<u32, ModelError> {
    if let Some(dim) = text.size(&["head_dim", "attention_head_dim", "kv_channels"])? {
        return Ok(dim);
    }
    if text.is(&["gemma", "vaultgemma"]) || text.is(GEMMA_2_AND_3) {
        return Ok(256);
    }
    if text.is(OWN_HEAD_DIM) {
        return Err(text.missing("head_dim"));
    }
    let hidden = text.required_size(&["hidden_size", "n_embd", "n_embed"])?;
    let heads = text.required_size(QUERY_HEADS)?;
    if hidden % heads != 0 {
        return Err(text.missing("head_dim"));
    }
    Ok(hidden / heads)
}
