//! The element types that a config states.

use super::super::{Dtype, ModelError};
use super::fields::{Fields, shown};

const MODEL_DTYPE: [&str; 2] = ["torch_dtype", "dtype"];

/// The type that the model computes in, which a convolution's inputs are kept in.
pub(super) fn model(outer: &Fields, text: &Fields) -> Result<Dtype, ModelError> {
    Ok(stated(outer, text)?.ok_or_else(|| text.missing("torch_dtype"))?.0)
}

/// The type of recurrent state, which has a `default` only where the serving stacks agree on one.
pub(super) fn state(text: &Fields, default: Option<Dtype>) -> Result<Dtype, ModelError> {
    let expected = "in the config, since vLLM and SGLang keep this state in different dtypes; add \
                    the one that yours uses, such as \"float32\", to a copy";
    let stated = read(text, &["mamba_ssm_dtype", "mamba_ssm_cache_dtype"])?;
    stated.or(default).ok_or_else(|| text.invalid("mamba_ssm_dtype", expected))
}

/// The model's type, with the field that states it.
pub(super) fn stated(outer: &Fields, text: &Fields) -> Result<Option<(Dtype, String)>, ModelError> {
    for fields in [text, outer] {
        let name = MODEL_DTYPE.into_iter().find(|name| fields.get(name).is_some());
        if let Some((dtype, name)) = read(fields, &MODEL_DTYPE)?.zip(name) {
            return Ok(Some((dtype, fields.path(name))));
        }
    }
    Ok(None)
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
