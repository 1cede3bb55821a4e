//! The bytes of a share, each component at its own item size (S7).

use std::ops::{AddAssign, Range};

use super::Extent;
use super::rows::Selection;

/// The bytes of one or more shares of one request.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    /// What every token adds.
    token_bytes: u64,
    /// The bytes of the rows that only some tokens add.
    sparse: Vec<(Selection, u64)>,
    pub(crate) state_bytes: u64,
}

impl Cost {
    pub(super) fn add_rows(&mut self, selection: Selection, row_bytes: u64) {
        if selection == Selection::EVERY_TOKEN {
            self.token_bytes += row_bytes;
        } else if row_bytes > 0 {
            self.sparse.push((selection, row_bytes));
        }
    }

    /// The bytes of the components that grow with the prompt.
    pub(crate) fn of_tokens(&self, tokens: Range<u32>) -> u64 {
        let sparse = self.sparse.iter().map(|(rows, bytes)| rows.count(tokens.clone()) * bytes);
        tokens.len() as u64 * self.token_bytes + sparse.sum::<u64>()
    }

    pub(crate) fn bytes(&self, extent: &Extent, blocks: u32, with_state: bool) -> u64 {
        self.of_tokens(extent.tokens_of(0..blocks)) + if with_state { self.state_bytes } else { 0 }
    }

    /// The bytes of a typical block. With sparse rows, some blocks have none.
    pub(crate) fn block_bytes(&self, extent: &Extent) -> u64 {
        let blocks = if self.sparse.is_empty() { 1 } else { extent.blocks().max(1) };
        self.bytes(extent, blocks, false).div_ceil(blocks.into())
    }
}

impl AddAssign<&Self> for Cost {
    fn add_assign(&mut self, other: &Self) {
        self.token_bytes += other.token_bytes;
        self.sparse.extend(&other.sparse);
        self.state_bytes += other.state_bytes;
    }
}
