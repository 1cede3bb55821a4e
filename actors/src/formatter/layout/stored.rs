//! The layout of a store's tiers, in which each block is one run of bytes.

use super::named::Dense;
use super::{ComponentLayout, Layout, PlaneLayout, PoolLayout, Strides};
use crate::Error;
use crate::formatter::{Model, Retention, Shard, TokenSplit};

const COMPONENT_ALIGNMENT: u64 = 64;
/// Direct I/O moves whole sectors, and is fastest in whole pages.
const SECTOR: u64 = 512;
const PAGE: u64 = 4096;
/// From this size on, padding a block to whole pages costs at most 1.6%.
const PAGED_FROM: u64 = 256 << 10;

/// One block of every paged component that a rank holds. The disk format fixes this arrangement.
#[derive(Debug)]
pub(crate) struct StoredBlock {
    /// The prompt's tokens that it spans.
    pub(crate) tokens: u32,
    pub(crate) split: TokenSplit,
    pub(crate) bytes: u64,
    /// `bytes`, padded.
    pub(crate) slot_bytes: u64,
    /// `None` for a component that is not paged.
    components: Vec<Option<Vec<PlaneLayout>>>,
    pub(crate) states: Vec<StoredState>,
}

/// One slot of a window or of recurrent state of which the rank holds a part.
#[derive(Debug, Clone)]
pub(crate) struct StoredState {
    pub(crate) component: usize,
    pub(crate) retention: Retention,
    /// Its bytes, padded so that direct I/O can start with any slot.
    pub(crate) stride: u64,
    planes: Vec<PlaneLayout>,
}

impl StoredBlock {
    pub(crate) fn new(
        model: &Model,
        shard: &Shard,
        (tokens, layout): (u32, Layout),
    ) -> Result<Self, Error> {
        shard.check(model)?;
        let (span, split) = (super::block_span(tokens, shard)?, shard.parallelism().context);
        let (mut components, mut states, mut bytes, mut end) = (Vec::new(), Vec::new(), 0, 0_u64);
        for (index, component) in model.components().iter().enumerate() {
            let (retention, layers) = (component.retention(), shard.layers_of(component).len());
            let lay_out =
                |it: Layout| it.lay_out(component, shard, [1, super::rows(retention, tokens)]);
            if retention.is_paged() {
                let (dense, start) = (lay_out(layout)?, end.next_multiple_of(COMPONENT_ALIGNMENT));
                components.push(Some(planes(&dense, layers, start)));
                (bytes, end) = (bytes + dense.bytes, start + dense.bytes);
                continue;
            }
            components.push(None);
            if layers > 0 {
                // A layout that suits the paged components need not suit a window's heads.
                let dense = lay_out(layout).or_else(|_| lay_out(Layout::default()))?;
                let (stride, planes) = (dense.bytes, planes(&dense, layers, 0));
                states.push(StoredState { component: index, retention, stride, planes });
            }
        }
        let slot_bytes = end.max(1).next_multiple_of(if end < PAGED_FROM { SECTOR } else { PAGE });
        let alignment = PAGE.min(1 << slot_bytes.trailing_zeros());
        states.iter_mut().for_each(|it| it.stride = it.stride.next_multiple_of(alignment));
        Ok(Self { tokens: span, split, bytes, slot_bytes, components, states })
    }

    pub(crate) fn component_count(&self) -> usize {
        self.components.len()
    }

    /// A pool of `bytes` that starts with `slots` such blocks, one after the other. `places` has
    /// the first byte and the slots of each of the `states`.
    pub(crate) fn pool(
        &self,
        (slots, bytes): (u32, u64),
        places: impl Iterator<Item = (u64, u32)>,
    ) -> PoolLayout {
        let spaced = |planes: &[PlaneLayout], start: u64, slot: u64| {
            let spaced = |plane: &PlaneLayout| PlaneLayout {
                offset: start + plane.offset,
                strides: Strides { slot, ..plane.strides },
                ..*plane
            };
            planes.iter().map(spaced).collect()
        };
        let paged = |planes: &Option<Vec<_>>| ComponentLayout {
            slots: if planes.is_some() { slots } else { 0 },
            planes: spaced(planes.as_deref().unwrap_or_default(), 0, self.slot_bytes),
        };
        let mut components: Vec<_> = self.components.iter().map(paged).collect();
        for (state, (start, slots)) in self.states.iter().zip(places) {
            let planes = spaced(&state.planes, start, state.stride);
            components[state.component] = ComponentLayout { slots, planes };
        }
        PoolLayout { block_tokens: self.tokens, split: self.split, spans: vec![bytes], components }
    }
}

fn planes(dense: &Dense, layers: usize, start: u64) -> Vec<PlaneLayout> {
    let of_layer = |layer: u64| {
        dense.parts.iter().map(move |&(offset, strides, step)| PlaneLayout {
            span: 0,
            offset: start + offset + layer * step,
            strides,
        })
    };
    (0..layers as u64).flat_map(of_layer).collect()
}
