//! The components of recurrent layers: their state, and their convolution's last inputs.

use super::super::shapes::{GatedDeltaNet, Mamba2};
use super::super::{Component, Dtype, ModelError};
use super::dtypes;
use super::families::{KIMI_LINEAR, MAMBA2};
use super::fields::Fields;

const MAX_KERNEL: u32 = 1024;

pub(super) fn components(
    outer: &Fields,
    text: &Fields,
    layers: &[u32],
) -> Result<Vec<Component>, ModelError> {
    if layers.is_empty() {
        return Ok(Vec::new());
    }
    let conv_dtype = dtypes::model(outer, text)?;
    if text.is(MAMBA2) {
        let mamba = Mamba2 {
            heads: text.required_size(&["mamba_num_heads"])?,
            head_dim: text.required_size(&["mamba_head_dim"])?,
            groups: text.required_size(&["n_groups", "mamba_n_groups"])?,
            state_size: text.required_size(&["ssm_state_size", "mamba_state_dim"])?,
        };
        let taps = taps(text, &["conv_kernel", "mamba_d_conv"])?;
        let dtype = dtypes::state(text, Some(Dtype::F32))?;
        return Ok(vec![mamba.state(layers, dtype), mamba.conv(layers, taps, conv_dtype)]);
    }
    if text.is(KIMI_LINEAR) {
        let (config, [heads, dim, kernel]) = match text.child("linear_attn_config")? {
            Some(config) => (config, ["num_heads", "head_dim", "short_conv_kernel_size"]),
            None => {
                (text.clone(), ["linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"])
            }
        };
        let (heads, dim) = (config.required_size(&[heads])?, config.required_size(&[dim])?);
        let net =
            GatedDeltaNet { key_heads: heads, key_dim: dim, value_heads: heads, value_dim: dim };
        let (taps, dtype) = (taps(&config, &[kernel])?, dtypes::state(text, Some(Dtype::F32))?);
        return Ok(vec![net.state(layers, dtype), net.conv(layers, taps, conv_dtype)]);
    }
    let net = GatedDeltaNet {
        key_heads: text.required_size(&["linear_num_key_heads"])?,
        key_dim: text.required_size(&["linear_key_head_dim"])?,
        value_heads: text.required_size(&["linear_num_value_heads"])?,
        value_dim: text.required_size(&["linear_value_head_dim"])?,
    };
    let taps = taps(text, &["linear_conv_kernel_dim"])?;
    let dtype = dtypes::state(text, None)?;
    Ok(vec![net.state(layers, dtype), net.conv(layers, taps, conv_dtype)])
}

/// The kernel's last input is the token being computed, so one fewer is kept.
fn taps(text: &Fields, names: &[&str]) -> Result<u32, ModelError> {
    let kernel = text.agreed(names, |name| text.number(name, 2, MAX_KERNEL))?;
    Ok(kernel.ok_or_else(|| text.missing(names[0]))? - 1)
}
