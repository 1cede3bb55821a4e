//! The model, shard and layout whose blocks a folder holds.

use std::collections::BTreeMap;

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::DiskError;
use crate::formatter::TokenSplit;
use crate::formatter::layout::StoredBlock;
use crate::{Component, Layout, Model, Packing, Retention, Shard};

pub(super) const FORMAT_VERSION: u64 = 2;

/// Everything that decides what a stored byte means, in the order in which it is compared.
#[derive(Debug)]
pub(in crate::store) struct Identity([(&'static str, String); 6]);

impl Identity {
    pub(in crate::store) fn new(
        model: &Model,
        shard: &Shard,
        block: &StoredBlock,
        layout: Layout,
    ) -> Self {
        let paged = model.components().iter().filter(|it| it.retention().is_paged());
        let components = paged.map(|component| describe(component, shard));
        Self([
            ("model", model.name().into()),
            ("revision", model.revision().into()),
            ("components", components.collect::<Vec<_>>().join("; ")),
            ("block_tokens", block.tokens.to_string()),
            ("layout", layout.to_string()),
            ("slot_bytes", block.slot_bytes.to_string()),
        ])
    }

    pub(super) fn manifest(&self) -> String {
        let fields = self.0.iter().map(|(field, value)| (*field, Value::from(&**value)));
        let fields: BTreeMap<_, _> = fields.chain([("format", FORMAT_VERSION.into())]).collect();
        format!("{:#}\n", serde_json::json!(fields))
    }

    /// Returns the manifest's format version, or `None` if the bytes are not a manifest.
    pub(super) fn check(&self, manifest: &[u8]) -> Option<Result<u64, DiskError>> {
        let manifest: Value =
            serde_json::from_slice(manifest.strip_prefix(b"\xef\xbb\xbf").unwrap_or(manifest))
                .ok()?;
        let version = manifest.get("format")?.as_u64()?;
        if !(1..=FORMAT_VERSION).contains(&version) {
            return Some(Err(DiskError::Version(version)));
        }
        for (field, expected) in &self.0 {
            let found = manifest.get(field)?.as_str()?;
            if found != expected {
                let (field, found, expected) = ((*field).into(), found.into(), expected.clone());
                return Some(Err(DiskError::Foreign { field, found, expected }));
            }
        }
        Some(Ok(version))
    }

    /// For each file's header: the SHA-256 of the values, each followed by a zero byte.
    pub(super) fn digest(&self) -> [u8; 32] {
        let add = |sum: Sha256, (_, value): &(_, String)| sum.chain_update(value).chain_update([0]);
        self.0.iter().fold(Sha256::new(), add).finalize().into()
    }
}

/// The SHA-256 of what decides the bytes of a checkpoint, beyond the [`Identity`].
pub(in crate::store) fn checkpoint_shapes(model: &Model, shard: &Shard) -> [u8; 32] {
    let shape = |component: &Component| match component.retention() {
        Retention::Paged | Retention::Compressed { .. } => String::new(),
        Retention::Chunk { tokens } => format!("chunk {tokens} {}\0", describe(component, shard)),
        Retention::Window { tokens } => format!("window {tokens} {}\0", describe(component, shard)),
        Retention::State { rows } => format!("state {rows} {}\0", describe(component, shard)),
    };
    Sha256::digest(String::from_iter(model.components().iter().map(shape))).into()
}

fn describe(component: &Component, shard: &Shard) -> String {
    let layers: Vec<_> = shard.layers_of(component).iter().map(u32::to_string).collect();
    let parts = component.parts().iter().map(|part| {
        let (name, heads, dim, dtype) = (
            part.name(),
            shard.heads_in(component.retention(), part),
            part.head_dim(),
            part.dtype(),
        );
        format!(" {name}[{}..{}]x{dim}:{dtype}", heads.start, heads.end)
    });
    let packing = match component.packing() {
        Packing::Attention => "attention",
        Packing::Row => "row",
        Packing::Block => "block",
    };
    let (name, parts, layers) = (component.name(), String::from_iter(parts), layers.join(","));
    let mut text = format!("{name}({packing}){parts} in {layers}");
    // These two are left out where they are trivial, so that released folders keep their identity.
    if let Retention::Compressed { tokens } = component.retention() {
        text += &format!(", {tokens} tokens a row");
    }
    let stripe = shard.stripe(component.retention().is_paged());
    if let (TokenSplit { ranks: ranks @ 2.., interleave }, index) = (stripe.split, stripe.index) {
        text += &format!(", context rank {index} of {ranks} by {interleave}");
    }
    text
}
