//! The dtype of K and V, from the files and fields in which vLLM and SGLang look for it.

use serde_json::Value;

use super::super::{Dtype, ModelError};
use super::dtypes;
use super::fields::{Fields, Object, is_set, shown};
use super::file::QUANTISATION_FILE;

const GIVE_ONE: &str = "unless you give a KV dtype: the one that the stack caches in";

/// A dtype, and the field that states it.
type Stated = (Dtype, String);

/// `quantisation` is the content of the file beside the config, if there is one.
pub(super) fn find(
    (outer, text): (&Fields, &Fields),
    quantisation: Option<Object>,
) -> Result<Stated, ModelError> {
    let mut found: Vec<Stated> = Vec::new();
    for fields in [outer, text] {
        if fields.is_set("kv_cache_dtype") {
            return Err(fields.invalid("kv_cache_dtype", format!("unset {GIVE_ONE}")));
        }
        for name in ["quantization_config", "compression_config"] {
            let Some(config) = fields.get(name).and_then(Value::as_object) else { continue };
            collect(config, &format!("{}.", fields.path(name)), &mut found)?;
        }
    }
    if let Some(config) = &quantisation {
        collect(config, &format!("{QUANTISATION_FILE}: "), &mut found)?;
    }
    if text.is(&["mistral_large_4"]) && text.is_set("fp8_kv_cache") {
        return Ok((Dtype::Fp8DsMla, text.path("fp8_kv_cache")));
    }
    let Some((dtype, first)) = found.first() else { return unquantised(outer, text) };
    match found.iter().find(|(other, _)| other != dtype) {
        None => Ok((*dtype, first.clone())),
        Some((_, field)) => Err(invalid(field, format!("{dtype} as in `{first}`, {GIVE_ONE}"))),
    }
}

fn unquantised(outer: &Fields, text: &Fields) -> Result<Stated, ModelError> {
    // gpt-oss ships with no dtype, and computes in bf16 whatever its weights are stored as.
    let implied = text.is(&["gpt_oss"]).then(|| (Dtype::Bf16, "the default of gpt_oss".into()));
    let absent = || text.invalid("torch_dtype", "in the config, or else give a KV dtype");
    dtypes::stated(outer, text)?.or(implied).ok_or_else(absent)
}

/// Adds every setting for the cache, at any depth. One that the stacks do not apply by themselves is
/// refused, since only the operator knows whether it was switched on.
fn collect(config: &Object, prefix: &str, found: &mut Vec<Stated>) -> Result<(), ModelError> {
    for (name, value) in config.iter().filter(|(_, value)| is_set(value)) {
        let field = format!("{prefix}{}", shown(name));
        if !name.starts_with("kv_") {
            value
                .as_object()
                .map_or(Ok(()), |inner| collect(inner, &format!("{field}."), found))?;
            continue;
        }
        let is_read = ["kv_cache_quant_algo", "kv_cache_scheme"].contains(&name.as_str());
        match scheme(value).filter(|_| is_read) {
            Some(dtype) => found.extend(dtype.map(|dtype| (dtype, field))),
            None if is_read => {
                return Err(invalid(&field, format!("static FP8 or NVFP4, {GIVE_ONE}")));
            }
            None => return Err(invalid(&field, format!("unset {GIVE_ONE}"))),
        }
    }
    Ok(())
}

/// `Some(None)` is a scheme that says that the cache is not quantised.
fn scheme(value: &Value) -> Option<Option<Dtype>> {
    let name = value.as_str().map(str::to_ascii_lowercase);
    // The stacks differ on whether they apply an 8-bit scheme that is dynamic or asymmetric.
    let is_plain = |bits| bits != 8.0 || (value["dynamic"] != true && value["symmetric"] != false);
    let bits = value["num_bits"].as_f64().filter(|&it| value["type"] == "float" && is_plain(it));
    match (name.as_deref(), bits) {
        (Some("fp8"), _) | (_, Some(8.0)) => Some(Some(Dtype::Fp8E4m3)),
        (Some("nvfp4"), _) | (_, Some(4.0)) => Some(Some(Dtype::Nvfp4)),
        (Some("none"), _) => Some(None),
        _ => None,
    }
}

fn invalid(field: &str, expected: String) -> ModelError {
    ModelError::Invalid { field: field.into(), expected }
}
