//! Which layer keeps which kind of state.

use serde_json::Value;

use super::super::{MAX_LAYERS, ModelError};
use super::families::{GATED_DELTA_NETS, GEMMA_3N, GEMMA_4, KIMI_LINEAR, LLAMA_4, MAMBA2};
use super::families::{MIMO_V2, MINIMAX_M3, NEMOTRON_NAS};
use super::fields::{Fields, is_set, shown};

/// Model types in which a `sliding_window` applies to every layer.
const ALL_SLIDING: &[&str] = &["mistral", "ministral", "mixtral", "phi3", "phimoe", "starcoder2"];
/// Model types that have a window even if their config does not say so.
const SLIDING_BY_DEFAULT: &[&str] = &[
    "beam",
    "cwm",
    "exaone4",
    "exaone_moe",
    "flint",
    "granite_swa",
    "granitemoe_swa",
    "kolibri1",
    "ministral",
    "mistral",
];
/// Model types that slide from layer `max_window_layers` on, if `use_sliding_window` says so.
const UPPER_SLIDING: &[&str] = &["qwen2", "qwen3", "qwen2_vl*", "qwen2_5_vl*"];
/// Model types that slide except in every nth layer, and their n unless the config has one.
const PERIODIC: &[(&[&str], u32)] = &[
    (&["gemma2", "gpt_oss", "vaultgemma"], 2),
    (&["cohere2", "olmo3"], 4),
    (GEMMA_3N, 5),
    (&["gemma3", "gemma3_text"], 6),
    (GEMMA_4, 6),
];

/// What a pruned Nemotron-H may set for one layer without changing its cache.
const BLOCK_FIELDS_OF_EXPERTS: &[&str] = &[
    "block_type",
    "moe_intermediate_size",
    "moe_latent_size",
    "moe_shared_expert_intermediate_size",
    "n_routed_experts",
    "num_experts_per_tok",
];

/// What each of a model's layers keeps.
pub(super) struct Layers(Vec<Kind>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Full,
    Sliding,
    Chunked,
    Recurrent,
    /// It keeps nothing, or reads another layer's cache.
    Stateless,
}

impl Layers {
    pub(super) fn read(text: &Fields) -> Result<Self, ModelError> {
        let mut kinds = kinds(text)?;
        let count = kinds.len() as u32;
        if kinds.contains(&Kind::Sliding) && text.flag("use_sliding_window")? == Some(false) {
            return Err(text.invalid("use_sliding_window", "true in a model with sliding layers"));
        }
        let listed = flagged(text, "attn_type_list", count, [Kind::Recurrent, Kind::Full])?;
        if listed.is_some_and(|kinds| kinds.contains(&Kind::Recurrent)) {
            let reason = "a 0 is lightning attention, whose recurrent state kvferry does not know";
            return Err(text.unsupported("attn_type_list", reason));
        }
        for (layer, kind) in (0..).zip(&mut kinds) {
            if text.is(NEMOTRON_NAS) && !attends(&text.attention_block(layer)?)? {
                *kind = Kind::Stateless;
            } else if text.is(MAMBA2) && text.is_set("block_configs") {
                text.block(layer)?.refuse_others(BLOCK_FIELDS_OF_EXPERTS)?;
            }
        }
        if text.is(GEMMA_4) {
            // Transformers makes the last layer a global one, whatever the list says.
            kinds[count as usize - 1] = Kind::Full;
        }
        let default = if text.is(GEMMA_3N) { 15 } else { 0 };
        let shared = text.number("num_kv_shared_layers", 0, MAX_LAYERS)?.unwrap_or(default);
        if shared >= count {
            let reason = "every layer reads the cache of another model, so give that one's config";
            return Err(text.unsupported("num_kv_shared_layers", reason));
        }
        kinds[(count - shared) as usize..].fill(Kind::Stateless);
        Ok(Self(kinds))
    }

    pub(super) fn count(&self) -> u32 {
        self.0.len() as u32
    }

    pub(super) fn of(&self, kind: Kind) -> Vec<u32> {
        (0..self.count()).filter(|&layer| self.0[layer as usize] == kind).collect()
    }
}

fn kinds(text: &Fields) -> Result<Vec<Kind>, ModelError> {
    // Elsewhere `num_layers` may count blocks of two attention layers, as in LongCat.
    let alias = if text.is(&["chatglm"]) { "num_layers" } else { "n_layer" };
    let names = ["num_hidden_layers", alias];
    let count = text.agreed(&names, |name| text.number(name, 1, MAX_LAYERS))?;
    let lists = ["layer_types", "layers_block_type", "hybrid_override_pattern"];
    let listed = text.agreed(&lists, |name| listed(text, name, count))?;
    match (listed, count) {
        (Some(kinds), _) => Ok(kinds),
        (None, Some(count)) => of_family(text, count)?.map_or_else(|| implied(text, count), Ok),
        (None, None) => Err(text.missing(names[0])),
    }
}

fn listed(text: &Fields, name: &str, count: Option<u32>) -> Result<Option<Vec<Kind>>, ModelError> {
    let Some(value) = text.get(name) else { return Ok(None) };
    let entries: Option<Vec<&str>> = match name {
        "hybrid_override_pattern" => {
            let letters = text.string(name)?.unwrap_or_default().split_inclusive(|_| true);
            Some(letters.take(MAX_LAYERS as usize + 1).collect())
        }
        _ => value.as_array().and_then(|list| list.iter().map(|entry| entry.as_str()).collect()),
    };
    let entries = entries.ok_or_else(|| text.invalid(name, "a list of strings"))?;
    let lengths = count.map_or(1..=MAX_LAYERS as usize, |count| count as usize..=count as usize);
    if !lengths.contains(&entries.len()) {
        let found = entries.len();
        return Err(text.invalid(name, format!("as long as `num_hidden_layers` says, not {found}")));
    }
    let mamba2 = text.is(MAMBA2);
    let kind = |entry| match entry {
        "full_attention" | "attention" => Ok(Kind::Full),
        "indexed_attention" | "deepseek_sparse_attention" if text.is_set("index_head_dim") => {
            Ok(Kind::Full)
        }
        "minimax_m3_sparse" if text.is(MINIMAX_M3) => Ok(Kind::Full),
        "chunked_attention" if text.is(LLAMA_4) => Ok(chunked(text)),
        "sliding_attention" => Ok(Kind::Sliding),
        "linear_attention" if mamba2 || text.is(GATED_DELTA_NETS) || text.is(KIMI_LINEAR) => {
            Ok(Kind::Recurrent)
        }
        "*" if mamba2 => Ok(Kind::Full),
        "M" | "mamba" if mamba2 => Ok(Kind::Recurrent),
        "E" | "-" | "moe" | "mlp" if mamba2 => Ok(Kind::Stateless),
        _ => {
            let reason = format!("kvferry does not know what a `{}` layer keeps", shown(entry));
            Err(text.unsupported(name, reason))
        }
    };
    entries.into_iter().map(kind).collect::<Result<_, _>>().map(Some)
}

/// The kinds that a list of the family's own gives.
fn of_family(text: &Fields, count: u32) -> Result<Option<Vec<Kind>>, ModelError> {
    if text.is(MIMO_V2) {
        return flagged(text, "hybrid_layer_pattern", count, [Kind::Full, Kind::Sliding]);
    }
    let Some(config) = text.child("linear_attn_config")? else { return Ok(None) };
    let Some(listed) = config.get("kda_layers") else { return Ok(None) };
    let numbers = listed.as_array().and_then(|it| it.iter().map(Value::as_f64).collect());
    let numbers: Vec<f64> =
        numbers.ok_or_else(|| config.invalid("kda_layers", "a list of numbers"))?;
    // This list counts the layers from 1.
    let kind = |nth: u32| if numbers.contains(&nth.into()) { Kind::Recurrent } else { Kind::Full };
    Ok(Some((1..=count).map(kind).collect()))
}

/// `kinds` are those of a 0 and of a 1.
fn flagged(
    text: &Fields,
    name: &str,
    count: u32,
    kinds: [Kind; 2],
) -> Result<Option<Vec<Kind>>, ModelError> {
    let read = |entry: &Value| match entry.as_f64().or(entry.as_bool().map(f64::from))? {
        0.0 => Some(kinds[0]),
        1.0 => Some(kinds[1]),
        _ => None,
    };
    text.by_layer(name, count, "0 or 1", read)
}

/// A chunk size of null switches the chunks off.
fn chunked(text: &Fields) -> Kind {
    let is_off = text.object.get("attention_chunk_size").is_some_and(|size| !is_set(size));
    if is_off { Kind::Full } else { Kind::Chunked }
}

fn attends(attention: &Fields) -> Result<bool, ModelError> {
    if attention.is_set("no_op") || attention.is_set("replace_with_linear") {
        return Ok(false);
    }
    attention.refuse_others(&["n_heads_in_group", "sparsify"]).map(|()| true)
}

/// The kinds of a config that does not list them, by its model type's rule.
fn implied(text: &Fields, count: u32) -> Result<Vec<Kind>, ModelError> {
    let periodic = |period: u32, other| {
        (1..=count).map(|nth| if nth % period == 0 { Kind::Full } else { other }).collect()
    };
    for (types, field) in [(MAMBA2, "hybrid_override_pattern"), (MIMO_V2, "hybrid_layer_pattern")] {
        if text.is(types) {
            return Err(text.missing(field));
        }
    }
    if text.is(KIMI_LINEAR) {
        return Err(text.missing("linear_attn_config.kda_layers"));
    }
    if text.is(LLAMA_4) {
        // Only the layers with rotary embeddings attend in chunks.
        let rotary = chunked(text);
        let period = text.size(&["no_rope_layer_interval"])?.unwrap_or(4);
        let listed = flagged(text, "no_rope_layers", count, [Kind::Full, rotary])?;
        return Ok(listed.unwrap_or_else(|| periodic(period, rotary)));
    }
    if text.is(GATED_DELTA_NETS) {
        let period = text.size(&["full_attention_interval"])?;
        return Ok(periodic(period.ok_or_else(|| text.missing("layer_types"))?, Kind::Recurrent));
    }
    if let Some(&(_, default)) = PERIODIC.iter().find(|(types, _)| text.is(types)) {
        let period = text.size(&["sliding_window_pattern", "_sliding_window_pattern"])?;
        return Ok(periodic(period.unwrap_or(default), Kind::Sliding));
    }
    let first = first_sliding_layer(text)?.unwrap_or(count);
    Ok((0..count).map(|layer| if layer < first { Kind::Full } else { Kind::Sliding }).collect())
}

fn first_sliding_layer(text: &Fields) -> Result<Option<u32>, ModelError> {
    // Qwen's configs state a window and leave it switched off.
    if !text.flag("use_sliding_window")?.unwrap_or(!text.is(&["qwen*"])) {
        return Ok(None);
    }
    // The one place where null is not absent: it switches the default window off.
    if text.is(SLIDING_BY_DEFAULT) && !text.object.contains_key("sliding_window") {
        return Err(text.missing("sliding_window"));
    }
    let Some(window @ 1..) = text.number("sliding_window", 0, u32::MAX)? else { return Ok(None) };
    // A window that covers the whole context never slides, as in the long Phi-3 models.
    let context = text.number("max_position_embeddings", 0, u32::MAX)?;
    if context.is_some_and(|context| window >= context) {
        return Ok(None);
    }
    if text.is(UPPER_SLIDING) {
        let first = text.number("max_window_layers", 0, u32::MAX)?;
        return first.ok_or_else(|| text.missing("max_window_layers")).map(Some);
    }
    if text.is(ALL_SLIDING) && !text.is_set("sliding_window_pattern") {
        return Ok(Some(0));
    }
    Err(text.unsupported("sliding_window", "there is no `layer_types` to say which layers slide"))
}
