//! How entries lie in the server. `docs/directory.md` describes it, and releases share it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Model, Retention};

/// Names a block, or the checkpoint at its end.
pub(super) type Field = [u8; 16];
/// The server gives a rank a new one each time that it joins.
pub(super) type RankId = u32;

/// The names of one namespace's entries, ranks and leases in the server.
#[derive(Debug, Clone)]
pub(super) struct Namespace(pub(super) [String; 3]);

/// What a rank says of itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Rank {
    pub(super) address: SocketAddr,
    pub(super) incarnation: u64,
    pub(super) group: String,
    pub(super) position: usize,
    pub(super) group_size: usize,
    /// Whether it holds a window or recurrent state, without which its blocks are of no use.
    pub(super) has_state: bool,
}

impl Namespace {
    pub(super) fn new(tenant: &str, model: &Model, block_tokens: u32) -> Self {
        let mut texts = vec![tenant.to_owned(), model.name().into(), model.revision().into()];
        texts.push(format!("{block_tokens} {}", model.layers()));
        for component in model.components() {
            let retention = match component.retention() {
                Retention::Window { tokens } => format!("window {tokens}"),
                Retention::State { rows } => format!("state {rows}"),
                Retention::Chunk { tokens } => format!("chunk {tokens}"),
                Retention::Compressed { tokens } => format!("compressed {tokens}"),
                _ => "paged".into(),
            };
            let layers: Vec<_> = component.layers().iter().map(u32::to_string).collect();
            texts.push(format!("{} {retention} {}", component.name(), layers.join(",")));
            let parts = component.parts().iter();
            texts.extend(parts.map(|it| {
                format!("{} {} {} {}", it.name(), it.heads(), it.head_dim(), it.dtype())
            }));
        }
        let add = |sum: Sha256, it: &String| {
            sum.chain_update((it.len() as u64).to_le_bytes()).chain_update(it)
        };
        let digest = texts.iter().fold(Sha256::new(), add).finalize();
        let name = String::from_iter(digest[..16].iter().map(|byte| format!("{byte:02x}")));
        Self(["entries", "ranks", "leases"].map(|part| format!("kvferry:1:{{{name}}}:{part}")))
    }
}

/// The fields of a block and of its checkpoint are the two halves of its key's SHA-256.
pub(super) fn field(digest: &[u8; 32], is_checkpoint: bool) -> Field {
    digest.as_chunks().0[usize::from(is_checkpoint)]
}
