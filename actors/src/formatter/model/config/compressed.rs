//! DeepSeek-V4: a window in every layer, and in most a cache with one row for many tokens.

use serde_json::Value;

use super::super::shapes::{self, SharedKv};
use super::super::{Component, Dtype, MAX_LAYERS, ModelError, Retention};
use super::attention::MAX_WINDOW;
use super::fields::Fields;
use super::indexers;

/// The tokens a row of the layers that have an indexer, and of those that attend to every row.
const SPARSE: u32 = 4;
const HEAVY: u32 = 128;

/// Also returns the number of layers.
pub(super) fn components(
    text: &Fields,
    dtype: impl FnOnce() -> Result<Dtype, ModelError>,
) -> Result<(u32, Vec<Component>), ModelError> {
    let count = text.number("num_hidden_layers", 1, MAX_LAYERS)?;
    let count = count.ok_or_else(|| text.missing("num_hidden_layers"))?;
    let (ratios, index_dim) = (ratios(text, count)?, indexers::key_dim(text)?);
    let tokens =
        text.agreed(&["sliding_window", "window_size"], |it| text.number(it, 1, MAX_WINDOW))?;
    let window =
        Retention::Window { tokens: tokens.ok_or_else(|| text.missing("sliding_window"))? };
    if text.size(&["num_key_value_heads"])?.is_some_and(|heads| heads != 1) {
        return Err(text.invalid("num_key_value_heads", "1 in this architecture"));
    }
    let dim = text.required_size(&["head_dim"])?;
    let rope_dim = text.size(&["qk_rope_head_dim"])?.unwrap_or(dim / 8);
    let kv = SharedKv { dim, rope_dim, dtype: dtype()? };

    let mut components = vec![kv.component("window", window, (0..count).collect())?];
    for tokens in [SPARSE, HEAVY].into_iter().filter(|tokens| ratios.contains(tokens)) {
        let layers = || (0..count).filter(|&layer| ratios[layer as usize] == tokens).collect();
        let (rows, is_sparse) = (Retention::Compressed { tokens }, tokens == SPARSE);
        components.push(kv.component(&format!("compressed_{tokens}"), rows, layers())?);
        let name = format!("compressor_{tokens}");
        components.push(shapes::compressor(&name, layers(), (tokens, dim), is_sparse));
        if is_sparse {
            components.push(shapes::indexer(rows, layers(), index_dim));
            components.push(shapes::compressor(
                "indexer_compressor",
                layers(),
                (tokens, index_dim),
                true,
            ));
        }
    }
    Ok((count, components))
}

/// Each layer's tokens a row, or 0 if it has only its window.
fn ratios(text: &Fields, count: u32) -> Result<Vec<u32>, ModelError> {
    let of_number = |entry: &Value| match entry.as_f64()? {
        0.0 | 1.0 => Some(0),
        ratio => [SPARSE, HEAVY].into_iter().find(|&known| f64::from(known) == ratio),
    };
    let of_type = |entry: &Value| match entry.as_str()? {
        "sliding_attention" => Some(0),
        "compressed_sparse_attention" => Some(SPARSE),
        "heavily_compressed_attention" => Some(HEAVY),
        _ => None,
    };
    if let Some(rates) = text.child("compress_rates")? {
        let is_usual =
            |(name, rate): (&String, _)| of_type(&name.as_str().into()) == of_number(rate);
        if !rates.object.iter().all(is_usual) {
            return Err(
                text.unsupported("compress_rates", "the stacks have only the rates 4 and 128")
            );
        }
    }
    let listed = text.agreed(&["compress_ratios", "layer_types"], |name| match name {
        "layer_types" => {
            text.by_layer(name, count, "a kind of layer that DeepSeek-V4 has", of_type)
        }
        _ => text.by_layer(name, count, "0, 4 or 128", of_number),
    });
    listed?.ok_or_else(|| text.missing("compress_ratios"))
}
