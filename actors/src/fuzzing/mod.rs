//! What a peer's bytes pass through (S6), as functions of those bytes, for fuzzers and tests.
//!
//! Each `run` panics if the code under it does, or if that code accepts what it must not.

pub mod handshake;
#[cfg(test)]
mod tests;
pub mod wire;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use crate::wire::codec::{Wire, append};
use crate::{Component, Dtype, Model, Packing, Parallelism, Part, Retention, Shard};

/// Small, with every kind of retention and packing.
static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| {
    let parts = |heads| ["a", "b"].map(|name| Part::new(name, heads, 8, Dtype::F16));
    let components = [
        Component::attention(0..3, 4, 8, Dtype::F16),
        Component::new("window", Retention::Window { tokens: 6 }, [1], Packing::Block, parts(2)),
        Component::new("state", Retention::State { rows: 2 }, [0, 3], Packing::Row, parts(1)),
    ];
    Arc::new(Model::new("fuzzed", 4, components).expect("the model is valid"))
});

/// Writes `seeds` to the folder that `KVFERRY_FUZZ_CORPUS` names, if it is set.
pub fn write_corpus(seeds: &[Vec<u8>]) {
    let Some(folder) = std::env::var_os("KVFERRY_FUZZ_CORPUS") else { return };
    for (index, seed) in seeds.iter().enumerate() {
        let path = Path::new(&folder).join(format!("seed-{index}"));
        std::fs::write(path, seed).expect("the corpus folder is writable");
    }
}

pub(crate) fn encoded(value: &impl Wire) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert!(append(value, &mut bytes));
    bytes
}

/// Makes a type with private fields, which otherwise only UCX, CUDA or the system could.
pub(crate) fn from_fields<T: serde::de::DeserializeOwned>(fields: serde_json::Value) -> T {
    // By name, so that a change in their order shows on the wire.
    serde_json::from_value(fields).expect("the fields are those of the type")
}

fn shards() -> [Shard; 4] {
    [(1, 1, 0), (2, 1, 1), (2, 2, 0), (8, 1, 4)]
        .map(|(tp, pp, rank)| Parallelism::new(tp, pp).shard(&MODEL, rank).expect("a valid split"))
}
