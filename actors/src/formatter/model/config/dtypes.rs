//! The element types that a config states.

use serde_json::Value;

use super::super::{Dtype, ModelError};
use super::fields::{Fields, is_set, shown};

const MODEL_DTYPE: [&str; 2] = ["torch_dtype", "dtype"];

/// The type of K and V when the caller gave none.
pub(super) fn kv(outer: &Fields, text: &Fields) -> Result<Dtype, ModelError> {
    refuse_quantised_cache(outer)?;
    refuse_quantised_cache(text)?;
    // gpt-oss ships with no dtype, and computes in bf16 whatever its weights are stored as.
    let implied = text.is(&["gpt_oss"]).then_some(Dtype::Bf16);
    let absent = || text.invalid("torch_dtype", "in the config, or else give a KV dtype");
    stated(outer, text)?.or(implied).ok_or_else(absent)
}

/// The type that the model computes in, which a convolution's inputs are kept in.
pub(super) fn model(outer: &Fields, text: &Fields) -> Result<Dtype, ModelError> {
    stated(outer, text)?.ok_or_else(|| text.missing("torch_dtype"))
}

/// The type of recurrent state. It has no default, since serving stacks differ in theirs.
pub(super) fn state(text: &Fields, names: &[&str]) -> Result<Dtype, ModelError> {
    read(text, names)?.ok_or_else(|| text.missing(names[0]))
}

fn stated(outer: &Fields, text: &Fields) -> Result<Option<Dtype>, ModelError> {
    match read(text, &MODEL_DTYPE)? {
        None => read(outer, &MODEL_DTYPE),
        dtype => Ok(dtype),
    }
}

fn read(fields: &Fields, names: &[&str]) -> Result<Option<Dtype>, ModelError> {
    fields.agreed(names, |name| {
        let Some(text) = fields.string(name)? else { return Ok(None) };
        match text.parse() {
            Ok(dtype @ (Dtype::F32 | Dtype::F16 | Dtype::Bf16)) => Ok(Some(dtype)),
            // An 8-bit type here describes the weights, and says nothing of the cache.
            _ => {
                let expected = format!("bfloat16, float16 or float32, not `{}`", shown(text));
                Err(fields.invalid(name, expected))
            }
        }
    })
}

/// Whether a checkpoint's KV scheme is applied is the serving stack's choice, so ask for it.
fn refuse_quantised_cache(fields: &Fields) -> Result<(), ModelError> {
    let schemes = ["quantization_config", "compression_config"].into_iter();
    let found = schemes
        .filter_map(|name| Some(format!("{name}.{}", kv_setting(fields.get(name)?)?)))
        .chain(fields.is_set("kv_cache_dtype").then(|| "kv_cache_dtype".into()))
        .next();
    let Some(name) = found else { return Ok(()) };
    Err(fields.invalid(&name, "unset unless you give a KV dtype: the one that the stack caches in"))
}

fn kv_setting(scheme: &Value) -> Option<String> {
    scheme.as_object()?.iter().find_map(|(name, value)| {
        if name.starts_with("kv_") && is_set(value) {
            return Some(name.clone());
        }
        Some(format!("{name}.{}", kv_setting(value)?))
    })
}
