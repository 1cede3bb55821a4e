//! The keys by which sparse attention chooses its tokens.

use serde_json::Value;

use super::super::shapes::{self, FP8_GROUP};
use super::super::{Component, ModelError, Packing, Part, Retention};
use super::dtypes;
use super::families::MINIMAX_M3;
use super::fields::{Fields, is_set};
use super::layers::{Kind, Layers};

pub(super) fn components(
    outer: &Fields,
    text: &Fields,
    layers: &Layers,
) -> Result<Vec<Component>, ModelError> {
    if text.is(MINIMAX_M3) {
        return minimax(outer, text, layers);
    }
    if outer.is_set("sparse_attention_config") {
        return Err(
            outer.unsupported("sparse_attention_config", "kvferry knows it only in MiniMax-M3")
        );
    }
    let is_sparse = ["index_head_dim", "index_topk"].iter().any(|name| text.is_set(name));
    if !is_sparse && !text.is(&["deepseek_v32", "glm_moe_dsa"]) {
        return Ok(Vec::new());
    }
    let (dim, has_own) = (key_dim(text)?, layers_that_index(text, layers.count())?);
    let indexing: Vec<_> =
        layers.of(Kind::Full).into_iter().filter(|&it| has_own[it as usize]).collect();
    Ok(Vec::from_iter(
        (!indexing.is_empty()).then(|| shapes::indexer(Retention::Paged, indexing, dim)),
    ))
}

/// The width of DeepSeek's indexer keys.
pub(super) fn key_dim(text: &Fields) -> Result<u32, ModelError> {
    for (name, what) in [("index_kpool", "pools its keys"), ("cli_factor", "skips layers")] {
        if text.number(name, 0, u32::MAX)? > Some(1) {
            return Err(text.unsupported(
                name,
                format!("the indexer {what} in a way that kvferry does not know"),
            ));
        }
    }
    let dim = text.required_size(&["index_head_dim"])?;
    if !dim.is_multiple_of(FP8_GROUP) {
        let reason = format!("its keys do not fall into scaled groups of {FP8_GROUP}");
        return Err(text.unsupported("index_head_dim", reason));
    }
    Ok(dim)
}

/// The other layers reuse an earlier layer's choice of tokens, and keep no keys.
fn layers_that_index(text: &Fields, count: u32) -> Result<Vec<bool>, ModelError> {
    let read = |entry: &Value| match entry.as_str()? {
        "full" | "F" => Some(true),
        "shared" | "S" => Some(false),
        _ => None,
    };
    for name in ["indexer_types", "index_topk_pattern"] {
        if let Some(listed) = text.by_layer(name, count, "`full` or `shared`", read)? {
            return Ok(listed);
        }
    }
    let period = text.number("index_topk_freq", 0, u32::MAX)?.unwrap_or(1).max(1);
    let offset = text.number("index_skip_topk_offset", 0, u32::MAX)?.unwrap_or(2);
    Ok((1..=count).map(|nth| nth.saturating_sub(offset) % period == 0).collect())
}

/// All index heads share one key, in the model's own dtype.
fn minimax(outer: &Fields, text: &Fields, layers: &Layers) -> Result<Vec<Component>, ModelError> {
    let (count, flag) = (layers.count(), |entry: &Value| Some(is_set(entry)));
    let name = "sparse_attention_config";
    let (dim, is_sparse, lacks_values) = match text.child(name)?.or(outer.child(name)?) {
        Some(config) if config.flag("use_sparse_attention")? == Some(false) => {
            return Ok(Vec::new());
        }
        Some(config) => {
            let flags = |name| config.by_layer(name, count, "0 or 1", flag);
            let is_sparse = flags("sparse_attention_freq")?;
            let is_sparse = is_sparse.ok_or_else(|| config.missing("sparse_attention_freq"))?;
            let lacks_values = flags("sparse_disable_index_value")?.unwrap_or_default();
            (config.required_size(&["sparse_index_dim"])?, is_sparse, lacks_values)
        }
        None => {
            let read = |entry: &Value| Some(entry == "minimax_m3_sparse");
            let is_sparse = text.by_layer("layer_types", count, "a string", read)?;
            let is_sparse = is_sparse.ok_or_else(|| text.missing(name))?;
            (text.required_size(&["index_head_dim"])?, is_sparse.clone(), is_sparse)
        }
    };
    let keyed: Vec<u32> = (0..count).filter(|&it| is_sparse[it as usize]).collect();
    let has_values = |layer: &u32| lacks_values.get(*layer as usize) != Some(&true);
    let (valued, dtype) =
        (keyed.iter().copied().filter(has_values).collect(), dtypes::model(outer, text)?);
    let caches = [("indexer", "keys", keyed), ("indexer_values", "values", valued)].into_iter();
    let component = |(name, part, layers): (_, _, Vec<u32>)| {
        Component::new(
            name,
            Retention::Paged,
            layers,
            Packing::Row,
            [Part::new(part, 1, dim, dtype)],
        )
    };
    Ok(caches.filter(|(.., layers)| !layers.is_empty()).map(component).collect())
}
