//! Which layer keeps which kind of state.

use super::super::{MAX_LAYERS, ModelError};
use super::fields::{Fields, shown};
use super::recurrent::{GATED_DELTA_NETS, MAMBA2};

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
    (&["gemma3", "gemma3_text"], 6),
];

/// A model's layers, sorted by what they keep.
#[derive(Default)]
pub(super) struct Layers {
    pub(super) count: u32,
    pub(super) full: Vec<u32>,
    pub(super) sliding: Vec<u32>,
    pub(super) recurrent: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Full,
    Sliding,
    Recurrent,
    Stateless,
}

impl Layers {
    pub(super) fn read(text: &Fields) -> Result<Self, ModelError> {
        let kinds = kinds(text)?;
        let mut layers = Self { count: kinds.len() as u32, ..Self::default() };
        for (layer, kind) in (0..).zip(kinds) {
            match kind {
                Kind::Full => layers.full.push(layer),
                Kind::Sliding => layers.sliding.push(layer),
                Kind::Recurrent => layers.recurrent.push(layer),
                Kind::Stateless => {}
            }
        }
        if !layers.sliding.is_empty() && text.flag("use_sliding_window")? == Some(false) {
            return Err(text.invalid("use_sliding_window", "true in a model with sliding layers"));
        }
        Ok(layers)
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
        (None, Some(count)) => implied(text, count),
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
        return Err(text.invalid(name, "one entry for each of `num_hidden_layers`"));
    }
    let mamba2 = text.is(MAMBA2);
    let kind = |entry| match entry {
        "full_attention" | "attention" => Ok(Kind::Full),
        "indexed_attention" if text.is_set("index_head_dim") => Ok(Kind::Full),
        "sliding_attention" => Ok(Kind::Sliding),
        "linear_attention" if mamba2 || text.is(GATED_DELTA_NETS) => Ok(Kind::Recurrent),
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

/// The kinds of a config that does not list them, by its model type's rule.
fn implied(text: &Fields, count: u32) -> Result<Vec<Kind>, ModelError> {
    let periodic = |period: u32, other| {
        (1..=count).map(|nth| if nth % period == 0 { Kind::Full } else { other }).collect()
    };
    if text.is(MAMBA2) {
        return Err(text.missing("hybrid_override_pattern"));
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
