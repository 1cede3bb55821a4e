//! The number and the width of each attention layer's K and V heads.

use super::super::ModelError;
use super::super::shapes::Heads;
use super::families::{GEMMA_2_AND_3, GEMMA_4, MIMO_V2, NEMOTRON_NAS};
use super::fields::Fields;

const QUERY_HEADS: &[&str] = &["num_attention_heads", "n_head"];
const KV_HEADS: &[&str] = &["num_key_value_heads", "num_kv_heads"];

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
    "beam", "cwm", "ernie4_5", "flint", "gemma3n*", "glm", "glm4", "gpt_oss", "helium", "hy_v3", "internlm3",
    "iquestcoder", "kolibri1", "laguna", "llama4*", "mellum", "mimo_v2*", "minicpm5_moe", "minimax*", "ministral3",
    "nemotron_h", "param2moe", "qwen3", "qwen3_5*", "qwen3_next", "qwen3_vl", "qwen3_vl_text",
    "sarvam_moe", "seed_oss", "solar_open",
];

/// `text` is [at](Fields::at) the layer.
pub(super) fn of_layer(text: &Fields, layer: u32, slides: bool) -> Result<Heads, ModelError> {
    if text.is(GEMMA_4) {
        return gemma_4(text, layer, slides);
    }
    let count = if text.is(NEMOTRON_NAS) { of_block(text, layer)? } else { kv_heads(text)? };
    let key_dim = head_dim(text)?;
    let value_dim = text.size(&["v_head_dim"])?;
    if !(slides && text.is(MIMO_V2)) {
        return Ok(Heads { count, key_dim, value_dim: value_dim.unwrap_or(key_dim) });
    }
    // Transformers' own config leaves the window's shape out, and doubles its heads.
    let count = text.size(&["swa_num_key_value_heads"])?.unwrap_or(2 * count);
    let own_dim = text.size(&["swa_head_dim"])?;
    let value_dim = text.size(&["swa_v_head_dim"])?.or(own_dim).or(value_dim);
    let key_dim = own_dim.unwrap_or(key_dim);
    Ok(Heads { count, key_dim, value_dim: value_dim.unwrap_or(key_dim) })
}

/// The global layers differ, by fields of their own or in `per_layer_config`. Their K and V come
/// from one projection under `attention_k_eq_v`, but both are cached.
fn gemma_4(text: &Fields, layer: u32, slides: bool) -> Result<Heads, ModelError> {
    let usual =
        Heads::new(text.size(KV_HEADS)?.unwrap_or(4), text.size(&["head_dim"])?.unwrap_or(256));
    let (count, dim) = if let Some(listed) = text.child("per_layer_config")? {
        let name = listed.object.keys().find(|name| name.parse() == Ok(layer));
        let Some(own) = name.map(|name| listed.child(name)).transpose()?.flatten() else {
            return Ok(usual);
        };
        own.refuse_others(&["head_dim", "num_key_value_heads"])?;
        (own.size(KV_HEADS)?, own.size(&["head_dim"])?)
    } else if slides {
        return Ok(usual);
    } else {
        let is_own = text.flag("attention_k_eq_v")?.unwrap_or(false);
        let count = text.size(&["num_global_key_value_heads"])?.filter(|_| is_own);
        (count, text.size(&["global_head_dim"])?.or(Some(512)))
    };
    Ok(Heads::new(count.unwrap_or(usual.count), dim.unwrap_or(usual.key_dim)))
}

/// A block states how many query heads share each KV head.
fn of_block(text: &Fields, layer: u32) -> Result<u32, ModelError> {
    let (attention, queries) = (text.attention_block(layer)?, text.required_size(QUERY_HEADS)?);
    let group = attention.required_size(&["n_heads_in_group"])?;
    if !queries.is_multiple_of(group) {
        let expected = format!("a divisor of the {queries} attention heads, not {group}");
        return Err(attention.invalid("n_heads_in_group", expected));
    }
    Ok(queries / group)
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
    let stated = text.size(&["num_key_value_heads_per_layer"])?;
    let stated = stated.map_or_else(|| text.size(KV_HEADS), |heads| Ok(Some(heads)))?;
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
