//! One kind of cached state.

use serde::{Deserialize, Serialize};

use super::{Dtype, ModelError, check_name, require};

const MAX_PARTS: usize = 16;
const MAX_HEADS: u32 = 1 << 16;
const MAX_ROWS: u32 = 1 << 24;
/// Bounds one token of all layers, so that no size derived from it can overflow.
const MAX_ROW_BYTES: u128 = 1 << 33;

/// One kind of state with its own item size and slots, such as attention K/V or a window.
///
/// An element of it is addressed by layer, [`Part`], head, token and position in the head.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Component {
    pub(crate) name: String,
    pub(crate) retention: Retention,
    pub(crate) layers: Vec<u32>,
    pub(crate) parts: Vec<Part>,
    pub(crate) packing: Packing,
}

/// Which tokens a component keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Retention {
    /// Every token, in one slot a block.
    Paged,
    /// The end of the prompt, in one slot for each block that the window touches.
    Window {
        /// The window's length.
        tokens: u32,
    },
    /// Recurrent state of a fixed size, in one slot a request.
    State {
        /// Rows in the slot, which stand where tokens would: a convolution's taps, or else 1.
        rows: u32,
    },
    /// The chunk that the prompt's last token lies in, with slots as for a window. Chunks start at
    /// multiples of their length.
    Chunk {
        /// A chunk's length.
        tokens: u32,
    },
    /// One row for each whole group of tokens, in the slot of the block in which the group ends.
    Compressed {
        /// The tokens in a group.
        tokens: u32,
    },
}

impl Retention {
    /// Whether it grows with the prompt, and so takes one slot for each block.
    pub fn is_paged(self) -> bool {
        matches!(self, Self::Paged | Self::Compressed { .. })
    }

    /// The tokens that one row stands for.
    pub fn row_tokens(self) -> u32 {
        if let Self::Compressed { tokens } = self { tokens } else { 1 }
    }

    /// The most rows that a request has, unless it grows with the prompt.
    pub(crate) fn most_rows(self) -> Option<u32> {
        match self {
            Self::Paged | Self::Compressed { .. } => None,
            Self::Window { tokens: rows } | Self::Chunk { tokens: rows } | Self::State { rows } => {
                Some(rows)
            }
        }
    }
}

/// How a named [`Layout`](crate::Layout) arranges a component's parts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Packing {
    /// As it arranges K and V. All parts need the same number of heads.
    Attention,
    /// Side by side in each token's row, as MLA's latent and rope or a convolution's sections.
    Row,
    /// One after the other in each block, as an indexer's keys and then their scales.
    Block,
}

/// A tensor of a component, such as K or V. Tensor parallelism splits each part by its heads.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub(crate) name: String,
    pub(crate) heads: u32,
    pub(crate) head_dim: u32,
    pub(crate) dtype: Dtype,
}

impl Component {
    /// A component held by `layers`, which must be in rising order.
    pub fn new(
        name: impl Into<String>,
        retention: Retention,
        layers: impl IntoIterator<Item = u32>,
        packing: Packing,
        parts: impl IntoIterator<Item = Part>,
    ) -> Self {
        let (layers, parts) = (layers.into_iter().collect(), parts.into_iter().collect());
        Self { name: name.into(), retention, layers, parts, packing }
    }

    /// Ordinary attention: the paged component `attention`, with parts `k` and `v`.
    pub fn attention(
        layers: impl IntoIterator<Item = u32>,
        kv_heads: u32,
        head_dim: u32,
        dtype: Dtype,
    ) -> Self {
        let parts = ["k", "v"].map(|name| Part::new(name, kv_heads, head_dim, dtype));
        Self::new("attention", Retention::Paged, layers, Packing::Attention, parts)
    }

    /// The name by which requests and guards refer to it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Which tokens it keeps.
    pub fn retention(&self) -> Retention {
        self.retention
    }

    /// The model's layers that hold it, in rising order.
    pub fn layers(&self) -> &[u32] {
        &self.layers
    }

    /// Its tensors.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// How named layouts arrange its parts.
    pub fn packing(&self) -> Packing {
        self.packing
    }

    /// Bytes of one token or row, over all layers and heads.
    pub(crate) fn row_bytes(&self) -> u64 {
        let layer: u64 = self.parts.iter().map(|p| u64::from(p.heads) * p.head_bytes()).sum();
        layer * self.layers.len() as u64
    }

    pub(super) fn check(&self, model_layers: u32) -> Result<(), ModelError> {
        check_name("component name", &self.name)?;
        let must = |holds, field: &str, expected| {
            require(holds, &format!("{}.{field}", self.name), expected)
        };
        let rising = self.layers.is_sorted_by(|a, b| a < b);
        let inside = self.layers.last().is_some_and(|&last| last < model_layers);
        must(rising && inside, "layers", "a rising list of at least one of the model's layers")?;
        must((1..=MAX_PARTS).contains(&self.parts.len()), "parts", "between 1 and 16")?;
        let rows = self.retention.most_rows().unwrap_or(self.retention.row_tokens());
        must((1..=MAX_ROWS).contains(&rows), "retention", "between 1 and 2^24 rows")?;
        let mut layer_bytes = 0;
        for (index, part) in self.parts.iter().enumerate() {
            check_name("part name", &part.name)?;
            let unique = self.parts[..index].iter().all(|other| other.name != part.name);
            must(unique, &part.name, "the name of only one part")?;
            let sized = (1..=MAX_HEADS).contains(&part.heads) && part.head_dim > 0;
            must(sized, &part.name, "1 to 65536 heads of at least one element")?;
            let aligned = self.packing != Packing::Attention || part.heads == self.parts[0].heads;
            must(aligned, &part.name, "as many heads as the other parts, or packed otherwise")?;
            layer_bytes += u128::from(part.heads) * u128::from(part.head_bytes());
        }
        let bytes = layer_bytes * self.layers.len() as u128;
        must(bytes <= MAX_ROW_BYTES, "parts", "at most 8 GiB a token")
    }
}

impl Part {
    /// A tensor with `heads` heads over the whole model, each of `head_dim` elements a token.
    /// One head means that every tensor-parallel rank holds all of it, as with MLA.
    pub fn new(name: impl Into<String>, heads: u32, head_dim: u32, dtype: Dtype) -> Self {
        Self { name: name.into(), heads, head_dim, dtype }
    }

    /// The name by which guards refer to it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Heads over the whole model.
    pub fn heads(&self) -> u32 {
        self.heads
    }

    /// Elements in one head of one token.
    pub fn head_dim(&self) -> u32 {
        self.head_dim
    }

    /// The type of an element.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Bytes in one head of one token.
    pub fn head_bytes(&self) -> u64 {
        u64::from(self.head_dim) * u64::from(self.dtype.bytes())
    }
}
