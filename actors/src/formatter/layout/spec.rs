//! What a caller asks of a pool, and the planes that follow from it.

use std::ops::Range;

use super::{Layout, Shape, Strides, rows};
use crate::formatter::{Component, Model, Part, Retention, Shard};
use crate::{Error, limits};

/// Components start on a page, so that streaming stores write whole cache lines.
const COMPONENT_ALIGNMENT: u64 = 4096;

/// The size and memory order of a pool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PoolSpec {
    slots: u32,
    pub(crate) block_tokens: u32,
    layout: Layout,
    component_slots: Vec<(String, u32)>,
    device: Option<u32>,
    pub(super) shares_slots: bool,
}

impl PoolSpec {
    /// A pool of `slots` blocks, each of which holds `block_tokens` tokens on this rank.
    pub fn new(slots: u32, block_tokens: u32) -> Self {
        Self {
            slots,
            block_tokens,
            layout: Layout::default(),
            component_slots: Vec::new(),
            device: None,
            shares_slots: false,
        }
    }

    /// The memory order. Defaults to [`Layout::Nhd`].
    #[must_use]
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Puts the pool in the memory of the CUDA device with this number. Defaults to host memory.
    #[must_use]
    pub fn device(self, device: u32) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Gives one component a number of slots of its own. Recurrent state needs this: it takes one
    /// large slot a request, not one a block.
    #[must_use]
    pub fn component_slots(mut self, component: impl Into<String>, slots: u32) -> Self {
        self.component_slots.push((component.into(), slots));
        self
    }

    /// Lets the components of a registered pool lie in the same memory, as those of vLLM's hybrid
    /// allocator do, which gives a block to one of them at a time.
    ///
    /// Planes that overlap must divide the same range of addresses into slots. The pool works out
    /// which components share bytes, and refuses a slot of one while another's use of those bytes
    /// conflicts.
    #[must_use]
    pub fn shared_slots(self) -> Self {
        Self { shares_slots: true, ..self }
    }

    /// The size of one buffer that holds such a pool for `shard`, with each [`Plane`] at its
    /// `offset`.
    pub fn bytes(&self, model: &Model, shard: &Shard) -> Result<u64, Error> {
        let planes = planes(model, shard, self)?;
        Ok(planes.iter().map(|plane| plane.offset + plane.extent()).max().unwrap_or(0))
    }

    pub(super) fn slots_of(&self, component: &Component) -> Result<u32, Error> {
        let name = component.name();
        let given = self.component_slots.iter().rfind(|(named, _)| named == name);
        match (given.map(|&(_, slots)| slots), component.retention()) {
            (None, Retention::State { .. }) => Err(Error::Pool(format!(
                "`{name}` takes one slot a request; give their number with `component_slots`"
            ))),
            (given, _) => match given.unwrap_or(self.slots) {
                slots @ 1..=limits::SLOTS => Ok(slots),
                slots => Err(Error::Pool(format!(
                    "`{name}` needs 1 to {} slots, not {slots}",
                    limits::SLOTS
                ))),
            },
        }
    }
}

/// One part of one layer of a component, such as K of layer 3, over all of a pool's slots.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plane {
    /// The component's name.
    pub component: String,
    /// The layer, counted over the whole model.
    pub layer: u32,
    /// The part, with its name and element type.
    pub part: Part,
    /// The part's heads that this rank holds.
    pub heads: Range<u32>,
    /// The number of slots.
    pub slots: u32,
    /// Tokens in a slot, or rows for a compressed component and for recurrent state.
    pub rows: u32,
    /// Where the plane starts when the whole pool is one buffer in the spec's layout.
    pub offset: u64,
    /// Its strides.
    pub strides: Strides,
}

impl Plane {
    /// Bytes from the plane's first element to the end of its last.
    pub fn extent(&self) -> u64 {
        self.shape().map_or(0, |shape| shape.extent())
    }

    pub(super) fn shape(&self) -> Result<Shape, Error> {
        Shape::new(&self.part, [self.slots, self.heads.len() as u32, self.rows], self.strides)
    }
}

/// The CUDA device that a pool is to be on.
pub fn device_of(spec: &PoolSpec) -> Option<u32> {
    spec.device
}

/// The planes of `shard` in one dense buffer, by component, layer and part.
pub fn planes(model: &Model, shard: &Shard, spec: &PoolSpec) -> Result<Vec<Plane>, Error> {
    shard.check(model)?;
    super::block_span(spec.block_tokens, shard)?;
    let known = |name: &str| model.components().iter().any(|component| component.name() == name);
    if let Some((name, _)) = spec.component_slots.iter().find(|(name, _)| !known(name)) {
        return Err(Error::NotHeld(format!("component `{name}`")));
    }
    let (mut planes, mut start) = (Vec::new(), 0);
    for component in model.components() {
        let (slots, rows) =
            (spec.slots_of(component)?, rows(component.retention(), spec.block_tokens));
        let dense = spec.layout.lay_out(component, shard, [slots, rows])?;
        for (index, &layer) in (0..).zip(shard.layers_of(component)) {
            for (part, &(offset, strides, step)) in component.parts().iter().zip(&dense.parts) {
                let plane = Plane {
                    component: component.name().into(),
                    layer,
                    part: part.clone(),
                    heads: shard.heads_in(component.retention(), part),
                    slots,
                    rows,
                    offset: start + offset + index * step,
                    strides,
                };
                plane.shape()?;
                planes.push(plane);
            }
        }
        start += dense.bytes.next_multiple_of(COMPONENT_ALIGNMENT);
    }
    Ok(planes)
}
