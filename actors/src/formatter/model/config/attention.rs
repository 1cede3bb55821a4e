//! The components of attention layers: K and V, windows, chunks and MLA.

use super::super::shapes::{self, Heads};
use super::super::{Component, Dtype, ModelError, Retention};
use super::families::MIMO_V2;
use super::fields::Fields;
use super::heads;
use super::layers::{Kind, Layers};

pub(super) const MAX_WINDOW: u32 = 1 << 24;
/// Model types that use MLA even if their config does not say so.
const LATENT: &[&str] = &["axk1", "deepseek_v2", "deepseek_v3*", "minicpm3", "sarvam_mla", "youtu"];

/// `dtype` is asked last, so that nobody is told to give one for a config that is then refused.
pub(super) fn components(
    text: &Fields,
    layers: &Layers,
    dtype: impl FnOnce() -> Result<Dtype, ModelError>,
) -> Result<Vec<Component>, ModelError> {
    if text.is_set("kv_lora_rank") {
        return latent(text, layers, dtype).map(|mla| vec![mla]);
    }
    if text.is(LATENT) && !text.object.contains_key("kv_lora_rank") {
        return Err(text.missing("kv_lora_rank"));
    }
    let mut groups = Vec::new();
    for (kind, name) in
        [(Kind::Full, "attention"), (Kind::Sliding, "window"), (Kind::Chunked, "chunk")]
    {
        for (nth, (heads, layers)) in (1..).zip(by_shape(text, layers, kind)?) {
            let name = if nth == 1 { name.into() } else { format!("{name}_{nth}") };
            groups.push((name, retention(text, kind)?, heads, layers));
        }
    }
    let dtype = dtype()?;
    let groups = groups.into_iter();
    groups.map(|(name, kept, heads, layers)| heads.component(&name, kept, layers, dtype)).collect()
}

/// The layers of one kind that have the same heads, in the order in which the shapes appear.
fn by_shape(
    text: &Fields,
    layers: &Layers,
    kind: Kind,
) -> Result<Vec<(Heads, Vec<u32>)>, ModelError> {
    let mut groups: Vec<(Heads, Vec<u32>)> = Vec::new();
    for layer in layers.of(kind) {
        let heads = heads::of_layer(&text.at(layer, layers.count()), layer, kind == Kind::Sliding)?;
        match groups.iter_mut().find(|(known, _)| *known == heads) {
            Some((_, members)) => members.push(layer),
            None => groups.push((heads, vec![layer])),
        }
    }
    Ok(groups)
}

fn retention(text: &Fields, kind: Kind) -> Result<Retention, ModelError> {
    let length = |name, default: Option<u32>| {
        text.number(name, 1, MAX_WINDOW)?.or(default).ok_or_else(|| text.missing(name))
    };
    Ok(match kind {
        Kind::Chunked => Retention::Chunk { tokens: length("attention_chunk_size", Some(8192))? },
        // The serving stacks read this name, and Transformers saves the other one token longer.
        Kind::Sliding if text.is(MIMO_V2) && text.is_set("sliding_window_size") => {
            Retention::Window { tokens: length("sliding_window_size", None)? }
        }
        Kind::Sliding => Retention::Window { tokens: length("sliding_window", None)? },
        _ => Retention::Paged,
    })
}

/// MLA caches one latent for all heads, whatever `num_key_value_heads` says.
fn latent(
    text: &Fields,
    layers: &Layers,
    dtype: impl FnOnce() -> Result<Dtype, ModelError>,
) -> Result<Component, ModelError> {
    for (kind, field) in
        [(Kind::Sliding, "sliding_window"), (Kind::Chunked, "attention_chunk_size")]
    {
        if !layers.of(kind).is_empty() {
            return Err(text.unsupported(field, "it is combined with MLA"));
        }
    }
    let dims = [text.required_size(&["kv_lora_rank"])?, text.required_size(&["qk_rope_head_dim"])?];
    shapes::mla(layers.of(Kind::Full), dims, dtype()?)
}
