//! The components of each architecture from its figures, for configs and presets alike.

use super::{Component, Dtype, ModelError, Packing, Part, Retention};

/// Indexer keys and packed latents are quantised in groups of this many values, with one scale each.
pub(super) const FP8_GROUP: u32 = 128;
/// NVFP4 has one fp8 scale for this many values.
const FP4_GROUP: u32 = 16;

/// The K and V heads of a layer.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Heads {
    pub(super) count: u32,
    pub(super) key_dim: u32,
    pub(super) value_dim: u32,
}

impl Heads {
    pub(super) fn new(count: u32, dim: u32) -> Self {
        Self { count, key_dim: dim, value_dim: dim }
    }

    pub(super) fn attention(self, layers: Vec<u32>, dtype: Dtype) -> Result<Component, ModelError> {
        self.component("attention", Retention::Paged, layers, dtype)
    }

    pub(super) fn component(
        self,
        name: &str,
        retention: Retention,
        layers: Vec<u32>,
        dtype: Dtype,
    ) -> Result<Component, ModelError> {
        let mut parts = Vec::new();
        for (name, dim) in [("k", self.key_dim), ("v", self.value_dim)] {
            match dtype {
                Dtype::Fp8DsMla => {
                    return Err(unsuited(dtype, "it packs MLA, which the model lacks"));
                }
                Dtype::Nvfp4 => parts.extend(nvfp4(name, self.count, dim)?),
                _ => parts.push(Part::new(name, self.count, dim, dtype)),
            }
        }
        Ok(Component::new(name, retention, layers, Packing::Attention, parts))
    }
}

pub(super) fn mla(
    layers: Vec<u32>,
    [latent_dim, rope_dim]: [u32; 2],
    dtype: Dtype,
) -> Result<Component, ModelError> {
    let part = |name, dim, dtype| Part::new(name, 1, dim, dtype);
    let (packing, parts) = match dtype {
        Dtype::Fp8DsMla if !latent_dim.is_multiple_of(FP8_GROUP) => {
            return Err(unsuited(dtype, "it needs a latent of whole groups of 128 values"));
        }
        Dtype::Fp8DsMla => {
            let latent = part("latent", latent_dim, Dtype::Fp8E4m3);
            let scales = part("scales", latent_dim / FP8_GROUP, Dtype::F32);
            (Packing::Row, vec![latent, scales, part("rope", rope_dim, Dtype::Bf16)])
        }
        Dtype::Nvfp4 => (Packing::Block, nvfp4("latent", 1, latent_dim + rope_dim)?.into()),
        _ => (Packing::Row, vec![part("latent", latent_dim, dtype), part("rope", rope_dim, dtype)]),
    };
    Ok(Component::new("mla", Retention::Paged, layers, packing, parts))
}

pub(super) fn indexer(retention: Retention, layers: Vec<u32>, key_dim: u32) -> Component {
    let keys = Part::new("keys", 1, key_dim, Dtype::Fp8E4m3);
    let scales = Part::new("scales", 1, key_dim / FP8_GROUP, Dtype::F32);
    Component::new("indexer", retention, layers, Packing::Block, [keys, scales])
}

/// DeepSeek-V4's one vector a row, which serves as both key and value.
#[derive(Clone, Copy)]
pub(super) struct SharedKv {
    pub(super) dim: u32,
    pub(super) rope_dim: u32,
    pub(super) dtype: Dtype,
}

impl SharedKv {
    pub(super) fn component(
        self,
        name: &str,
        retention: Retention,
        layers: Vec<u32>,
    ) -> Result<Component, ModelError> {
        let Self { dim, rope_dim, dtype } = self;
        let part = |name, dim| Part::new(name, 1, dim, dtype);
        let (packing, parts) = match dtype {
            Dtype::Nvfp4 => {
                return Err(unsuited(dtype, "DeepSeek-V4 is cached in bf16, fp8 or fp8_ds_mla"));
            }
            // The rope stays in bf16. The other values have a byte of scale for each 64, padded to 8.
            Dtype::Fp8DsMla => {
                let scales = dim.saturating_sub(rope_dim).div_ceil(64).next_multiple_of(8);
                (Packing::Block, vec![part("kv", dim + rope_dim), part("scales", scales)])
            }
            _ => (Packing::Row, vec![part("kv", dim)]),
        };
        Ok(Component::new(name, retention, layers, packing, parts))
    }
}

/// The inputs from which the next compressed row will be made. With `overlap`, a row also takes
/// the group before its own.
pub(super) fn compressor(
    name: &str,
    layers: Vec<u32>,
    (group, dim): (u32, u32),
    overlap: bool,
) -> Component {
    let groups = 1 + u32::from(overlap);
    let parts = ["kv", "score"].map(|name| Part::new(name, 1, groups * dim, Dtype::F32));
    Component::new(name, Retention::Window { tokens: groups * group }, layers, Packing::Row, parts)
}

fn nvfp4(name: &str, heads: u32, dim: u32) -> Result<[Part; 2], ModelError> {
    if !dim.is_multiple_of(FP4_GROUP) {
        return Err(unsuited(Dtype::Nvfp4, "it needs heads of whole groups of 16 values"));
    }
    let scales = Part::new(format!("{name}_scales"), heads, dim / FP4_GROUP, Dtype::Fp8E4m3);
    Ok([Part::new(name, heads, dim / 2, Dtype::Nvfp4), scales])
}

fn unsuited(dtype: Dtype, reason: &str) -> ModelError {
    ModelError::Invalid {
        field: "KV dtype".into(),
        expected: format!("other than {dtype}: {reason}"),
    }
}

pub(super) struct GatedDeltaNet {
    pub(super) key_heads: u32,
    pub(super) key_dim: u32,
    pub(super) value_heads: u32,
    pub(super) value_dim: u32,
}

impl GatedDeltaNet {
    pub(super) fn state(&self, layers: &[u32], dtype: Dtype) -> Component {
        state(layers, self.value_heads, self.key_dim * self.value_dim, dtype)
    }

    pub(super) fn conv(&self, layers: &[u32], taps: u32, dtype: Dtype) -> Component {
        let [q, k] = ["q", "k"].map(|name| Part::new(name, self.key_heads, self.key_dim, dtype));
        conv(layers, taps, [q, k, Part::new("v", self.value_heads, self.value_dim, dtype)])
    }
}

pub(super) struct Mamba2 {
    pub(super) heads: u32,
    pub(super) head_dim: u32,
    pub(super) groups: u32,
    pub(super) state_size: u32,
}

impl Mamba2 {
    pub(super) fn state(&self, layers: &[u32], dtype: Dtype) -> Component {
        state(layers, self.heads, self.head_dim * self.state_size, dtype)
    }

    pub(super) fn conv(&self, layers: &[u32], taps: u32, dtype: Dtype) -> Component {
        let [b, c] = ["b", "c"].map(|name| Part::new(name, self.groups, self.state_size, dtype));
        conv(layers, taps, [Part::new("x", self.heads, self.head_dim, dtype), b, c])
    }
}

fn state(layers: &[u32], heads: u32, elements: u32, dtype: Dtype) -> Component {
    let parts = [Part::new("state", heads, elements, dtype)];
    Component::new("recurrent", Retention::State { rows: 1 }, layers.to_vec(), Packing::Row, parts)
}

/// Tensor parallelism splits each section on its own, so each is a part.
fn conv(layers: &[u32], taps: u32, sections: [Part; 3]) -> Component {
    Component::new("conv", Retention::State { rows: taps }, layers.to_vec(), Packing::Row, sections)
}
