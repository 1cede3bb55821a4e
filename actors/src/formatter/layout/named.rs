//! The memory orders that serving stacks use, as lists of axes.

use std::fmt;
use std::str::FromStr;

use super::{MAX_BYTES, Strides};
use crate::Error;
use crate::formatter::{Component, Packing, Shard};

/// A memory order, given as axes from outermost to innermost: Layer, Part (K or V), Block, Token,
/// Head, and the head's Dimension. Any other order can be registered by its [`Strides`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// `L P B T H D`: vLLM's FlashAttention.
    #[default]
    Nhd,
    /// `L P B H T D`: vLLM's FlashAttention, head-major.
    Hnd,
    /// `L B P T H D`: vLLM's FlashInfer.
    FlashInferNhd,
    /// `L B P H T D`: vLLM's FlashInfer, head-major.
    FlashInferHnd,
    /// `B L P T H D`: vLLM with all layers in one tensor.
    CrossLayerNhd,
    /// `B H L P T D`: the same, head-major for FlashAttention.
    CrossLayerHnd,
    /// `B P H L T D`: the same, head-major for FlashInfer.
    CrossLayerFlashInferHnd,
    /// `L B T H P D`: vLLM with K and V packed in each head.
    PackedNhd,
    /// `L B H T P D`: the same, head-major.
    PackedHnd,
    /// `P L B T H D`: SGLang, with every K before every V.
    Sglang,
    /// `B L P H T D`: TensorRT-LLM.
    TrtLlm,
    /// candle-vllm: K as `B H D/x T x` with x 16 bytes, V as `B H D T`, and MLA as two tensors.
    Candle,
}

/// Each layout's name and axes. `D` is the axis of a head's groups, which has length 1 when the
/// head is not grouped; the elements of a group always come last.
const LAYOUTS: [(Layout, &str, &str); 12] = [
    (Layout::Nhd, "nhd", "LPBTHD"),
    (Layout::Hnd, "hnd", "LPBHTD"),
    (Layout::FlashInferNhd, "flashinfer-nhd", "LBPTHD"),
    (Layout::FlashInferHnd, "flashinfer-hnd", "LBPHTD"),
    (Layout::CrossLayerNhd, "cross-layer-nhd", "BLPTHD"),
    (Layout::CrossLayerHnd, "cross-layer-hnd", "BHLPTD"),
    (Layout::CrossLayerFlashInferHnd, "cross-layer-flashinfer-hnd", "BPHLTD"),
    (Layout::PackedNhd, "packed-nhd", "LBTHPD"),
    (Layout::PackedHnd, "packed-hnd", "LBHTPD"),
    (Layout::Sglang, "sglang", "PLBTHD"),
    (Layout::TrtLlm, "trtllm", "BLPHTD"),
    (Layout::Candle, "candle", "LPBHDT"),
];

/// A component laid out densely.
pub(super) struct Dense {
    /// Each part's offset in the first layer, its strides, and the bytes between its layers.
    pub(super) parts: Vec<(u64, Strides, u64)>,
    pub(super) bytes: u64,
}

impl Layout {
    /// Every layout.
    pub fn all() -> impl Iterator<Item = Self> {
        LAYOUTS.iter().map(|entry| entry.0)
    }

    pub(super) fn lay_out(
        self,
        component: &Component,
        shard: &Shard,
        [slots, rows]: [u32; 2],
    ) -> Result<Dense, Error> {
        let parts = component.parts();
        let groups: Vec<_> = (0..parts.len()).map(|part| self.group(component, part)).collect();
        let mut laid = vec![(0, Strides::new(0, 0, 0), 0); parts.len()];
        let mut sizes: Vec<u64> = (parts.iter().zip(&groups))
            .map(|(p, group)| {
                u64::from(group.unwrap_or(p.head_dim())) * u64::from(p.dtype().bytes())
            })
            .collect();
        for axis in self.axes(component).chars().rev() {
            let total = sizes.iter().fold(0_u64, |sum, &size| sum.saturating_add(size));
            let mut before = 0_u64;
            for (index, (offset, strides, layer_stride)) in laid.iter_mut().enumerate() {
                let (part, size) = (&parts[index], &mut sizes[index]);
                let (stride, count) = match axis {
                    'P' => {
                        (*offset, before, *size) = (before, before.saturating_add(*size), total);
                        continue;
                    }
                    'L' => (layer_stride, shard.layers_of(component).len() as u32),
                    'B' => (&mut strides.slot, slots),
                    'H' => (
                        &mut strides.head,
                        shard.heads_in(component.retention(), part).len() as u32,
                    ),
                    'T' => (&mut strides.token, rows),
                    _ => {
                        let Some(elements) = groups[index] else { continue };
                        if part.head_dim() % elements != 0 {
                            let (name, bytes) = (component.name(), part.head_bytes());
                            return Err(Error::Pool(format!(
                                "layout `{self}` cuts K into groups of 16 bytes, but a head of \
                                 `{name}` has {bytes}; use another layout"
                            )));
                        }
                        strides.group_elements = Some(elements);
                        (&mut strides.group, part.head_dim() / elements)
                    }
                };
                (*stride, *size) = (*size, size.saturating_mul(count.into()));
            }
        }
        if sizes[0] > MAX_BYTES {
            return Err(Error::Pool("it is impossibly large; use fewer or smaller slots".into()));
        }
        Ok(Dense { parts: laid, bytes: sizes[0] })
    }

    fn entry(self) -> &'static (Self, &'static str, &'static str) {
        &LAYOUTS[self as usize]
    }

    fn axes(self, component: &Component) -> &'static str {
        let attention = self.entry().2;
        let paged = component.retention().is_paged();
        match (component.packing(), attention.starts_with('B')) {
            (Packing::Attention, _) => attention,
            (Packing::Row, _) if self == Self::Candle && paged => "LPBTHD",
            (Packing::Row, false) => "LBTPHD",
            (Packing::Row, true) => "BLTPHD",
            (Packing::Block, false) => "LBPTHD",
            (Packing::Block, true) => "BLPTHD",
        }
    }

    fn group(self, component: &Component, part: usize) -> Option<u32> {
        let grouped = self == Self::Candle && component.packing() == Packing::Attention;
        grouped.then(|| if part == 0 { 16 / component.parts()[0].dtype().bytes() } else { 1 })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.entry().1)
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = LAYOUTS.iter().find(|entry| entry.1.eq_ignore_ascii_case(name.trim()));
        found.map(|entry| entry.0).ok_or_else(|| {
            let names = LAYOUTS.map(|entry| entry.1).join(", ");
            Error::Pool(format!("unknown layout `{name}`; use one of {names}"))
        })
    }
}
