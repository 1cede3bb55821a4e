//! The components of each architecture from its figures, for configs and presets alike.

use super::{Component, Dtype, Packing, Part, Retention};

/// Indexer keys are quantised in groups of this many values, with one scale a group.
pub(super) const INDEXER_GROUP: u32 = 128;

/// The K and V heads of a layer.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub(super) count: u32,
    pub(super) key_dim: u32,
    pub(super) value_dim: u32,
    pub(super) dtype: Dtype,
}

impl Heads {
    pub(super) fn attention(self, layers: Vec<u32>) -> Component {
        Component::new("attention", Retention::Paged, layers, Packing::Attention, self.parts())
    }

    pub(super) fn window(self, layers: Vec<u32>, tokens: u32) -> Component {
        let retention = Retention::Window { tokens };
        Component::new("window", retention, layers, Packing::Attention, self.parts())
    }

    fn parts(self) -> [Part; 2] {
        [("k", self.key_dim), ("v", self.value_dim)]
            .map(|(name, dim)| Part::new(name, self.count, dim, self.dtype))
    }
}

pub(super) fn mla(layers: Vec<u32>, latent_dim: u32, rope_dim: u32, dtype: Dtype) -> Component {
    let parts = [Part::new("latent", 1, latent_dim, dtype), Part::new("rope", 1, rope_dim, dtype)];
    Component::new("mla", Retention::Paged, layers, Packing::Row, parts)
}

pub(super) fn indexer(layers: Vec<u32>, key_dim: u32) -> Component {
    let keys = Part::new("keys", 1, key_dim, Dtype::Fp8E4m3);
    let scales = Part::new("scales", 1, key_dim / INDEXER_GROUP, Dtype::F32);
    Component::new("indexer", Retention::Paged, layers, Packing::Block, [keys, scales])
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
