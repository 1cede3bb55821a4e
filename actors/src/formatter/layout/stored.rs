//! The layout of a store's tiers, in which each block is one run of bytes.

use super::{ComponentLayout, Layout, PlaneLayout, PoolLayout, Strides};
use crate::Error;
use crate::formatter::{Model, Retention, Shard};

const COMPONENT_ALIGNMENT: u64 = 64;
/// Direct I/O moves whole sectors, and is fastest in whole pages.
const SECTOR: u64 = 512;
const PAGE: u64 = 4096;
/// From this size on, padding a block to whole pages costs at most 1.6%.
const PAGED_FROM: u64 = 256 << 10;

/// One block of every paged component that a rank holds. The disk format fixes this arrangement.
#[derive(Debug)]
pub(crate) struct StoredBlock {
    pub(crate) tokens: u32,
    pub(crate) bytes: u64,
    /// `bytes`, padded.
    pub(crate) slot_bytes: u64,
    /// `None` for a component that is not paged.
    components: Vec<Option<Vec<PlaneLayout>>>,
}

impl StoredBlock {
    pub(crate) fn new(
        model: &Model,
        shard: &Shard,
        (tokens, layout): (u32, Layout),
    ) -> Result<Self, Error> {
        shard.check(model)?;
        super::check_block_tokens(tokens)?;
        let (mut components, mut bytes, mut end) = (Vec::new(), 0, 0_u64);
        for component in model.components() {
            if component.retention() != Retention::Paged {
                components.push(None);
                continue;
            }
            let dense = layout.lay_out(component, shard, [1, tokens])?;
            let start = end.next_multiple_of(COMPONENT_ALIGNMENT);
            let planes = (0..shard.layers_of(component).len() as u64).flat_map(|layer| {
                dense.parts.iter().map(move |&(offset, strides, step)| PlaneLayout {
                    span: 0,
                    offset: start + offset + layer * step,
                    strides,
                })
            });
            components.push(Some(planes.collect()));
            (bytes, end) = (bytes + dense.bytes, start + dense.bytes);
        }
        let slot_bytes = end.max(1).next_multiple_of(if end < PAGED_FROM { SECTOR } else { PAGE });
        Ok(Self { tokens, bytes, slot_bytes, components })
    }

    /// A pool of such blocks, one after the other.
    pub(crate) fn pool(&self, slots: u32) -> PoolLayout {
        let spaced = |plane: &PlaneLayout| PlaneLayout {
            strides: Strides { slot: self.slot_bytes, ..plane.strides },
            ..*plane
        };
        let components = self.components.iter().map(|planes| ComponentLayout {
            slots: if planes.is_some() { slots } else { 0 },
            planes: planes.iter().flatten().map(spaced).collect(),
        });
        PoolLayout {
            block_tokens: self.tokens,
            spans: vec![self.slot_bytes * u64::from(slots)],
            components: components.collect(),
        }
    }
}
