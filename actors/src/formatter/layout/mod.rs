//! Where each element of a rank's cache lies in memory.

mod named;
mod placement;
mod spec;
mod stored;

use serde::{Deserialize, Serialize};

use super::rows::{TokenSplit, slot_tokens};
use super::{Model, Part, Retention, Shard};
use crate::{Error, limits};
pub use named::Layout;
pub use placement::{Aliases, Arrangement, arrange};
pub use spec::{Plane, PoolSpec, device_of, planes};
pub(crate) use stored::{StoredBlock, StoredState};

/// Far above any machine's memory, and low enough that sums of offsets cannot overflow.
const MAX_BYTES: u64 = 1 << 56;

/// Bytes between neighbouring elements of one [`Plane`], along each axis.
///
/// Element `d` of a head lies `d / group_elements * group + d % group_elements * size` bytes into
/// it, or simply `d * size` when the head is not grouped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Strides {
    /// From a slot to the next.
    pub slot: u64,
    /// From one of this rank's heads to the next.
    pub head: u64,
    /// From a token of a block to the next.
    pub token: u64,
    /// From a group of a head's elements to the next.
    pub group: u64,
    /// Contiguous elements in a group, or `None` if the whole head is contiguous.
    pub group_elements: Option<u32>,
}

impl Strides {
    /// Strides for memory in which the elements of one head and token are contiguous.
    pub fn new(slot: u64, head: u64, token: u64) -> Self {
        Self { slot, head, token, group: 0, group_elements: None }
    }

    /// Splits each head into groups of `elements`, a power of two, that lie `stride` bytes apart.
    #[must_use]
    pub fn grouped(self, elements: u32, stride: u64) -> Self {
        Self { group: stride, group_elements: Some(elements), ..self }
    }

    pub(super) fn group_len(&self, part: &Part) -> u32 {
        self.group_elements.unwrap_or(part.head_dim())
    }
}

/// A pool's geometry: all that the planner needs, and what a target tells its sources.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PoolLayout {
    /// The prompt's tokens that a block spans, of which a context rank holds only its share.
    pub(crate) block_tokens: u32,
    /// It is that of the pool's shard, so the wire leaves it out.
    pub(crate) split: TokenSplit,
    /// The length of each span of the pool's region.
    pub(crate) spans: Vec<u64>,
    pub(crate) components: Vec<ComponentLayout>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ComponentLayout {
    /// With no slots and no planes, the pool lacks the component.
    pub(crate) slots: u32,
    /// By the rank's layer, then by part.
    pub(crate) planes: Vec<PlaneLayout>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PlaneLayout {
    pub(crate) span: u32,
    pub(crate) offset: u64,
    pub(crate) strides: Strides,
}

impl PoolLayout {
    /// The prompt's tokens, or the rows of state, that one slot of a component spans.
    pub(crate) fn slot_tokens(&self, retention: Retention) -> u32 {
        slot_tokens(retention, self.block_tokens, self.split)
    }

    /// Checks that a peer's layout has every plane of its shard, inside its spans (S6).
    pub(crate) fn check(&self, model: &Model, shard: &Shard) -> Result<(), Error> {
        let mut fits = (1..=limits::TOKENS).contains(&(self.block_tokens as usize))
            && self.split == shard.parallelism().context
            && self.block_tokens.is_multiple_of(self.split.ranks * self.split.interleave)
            && self.components.len() == model.components().len()
            && self.spans.len()
                <= self.components.iter().map(|it| it.planes.len()).sum::<usize>().max(1);
        for (component, layout) in model.components().iter().zip(&self.components) {
            let parts = component.parts();
            let layers = if layout.slots == 0 { 0 } else { shard.layers_of(component).len() };
            fits &= layout.planes.len() == layers * parts.len();
            for (plane, part) in layout.planes.iter().zip(parts.iter().cycle()) {
                let heads = shard.heads_in(component.retention(), part).len() as u32;
                let rows = rows(component.retention(), self.block_tokens / self.split.ranks);
                let shape = Shape::new(part, [layout.slots, heads, rows], plane.strides)?;
                let span = self.spans.get(plane.span as usize).filter(|&&len| len <= MAX_BYTES);
                fits &= span.is_some_and(|&len| plane.offset.saturating_add(shape.extent()) <= len);
            }
        }
        if fits { Ok(()) } else { Err(Error::Pool("its planes do not fit its shard".into())) }
    }
}

/// The layout of a pool that is one buffer, as the engine allocates it.
pub(super) fn one_buffer(
    model: &Model,
    shard: &Shard,
    spec: &PoolSpec,
) -> Result<PoolLayout, Error> {
    let planes = planes(model, shard, spec)?;
    let offsets: Vec<_> = planes.iter().map(|plane| plane.offset).collect();
    let len = planes.iter().map(|plane| plane.offset + plane.extent()).max().unwrap_or(0);
    Ok(arrange((model, shard), spec, &planes, &offsets, std::slice::from_ref(&(0..len)))?.layout)
}

/// The prompt's tokens that a block spans, where one slot holds `tokens` of them.
fn block_span(tokens: u32, shard: &Shard) -> Result<u32, Error> {
    let TokenSplit { ranks, interleave } = shard.parallelism().context;
    let most = limits::BLOCKS as u32 / ranks;
    if !(1..=most).contains(&tokens) {
        return Err(Error::Pool(format!("a block must hold 1 to {most} tokens")));
    }
    if !tokens.is_multiple_of(interleave) {
        return Err(Error::Pool(format!(
            "the interleave of {interleave} tokens must divide the block size, which is {tokens}"
        )));
    }
    Ok(tokens * ranks)
}

/// The rows in a slot that holds `tokens`.
fn rows(retention: Retention, tokens: u32) -> u32 {
    match retention {
        Retention::State { rows } => rows,
        _ => tokens.div_ceil(retention.row_tokens()),
    }
}

/// One plane as nested axes that provably do not overlap one another.
#[derive(Debug, Clone, Copy)]
struct Shape {
    run: u64,
    /// Count and stride, for slots, heads, tokens and groups.
    axes: [(u64, u64); 4],
}

impl Shape {
    fn new(part: &Part, [slots, heads, rows]: [u32; 3], strides: Strides) -> Result<Self, Error> {
        let refuse = |reason| Err(Error::Pool(format!("`{}` {reason}: {strides:?}", part.name())));
        let (dim, group) = (part.head_dim(), strides.group_len(part));
        if group != dim && !(group.is_power_of_two() && dim % group == 0) {
            return refuse("needs groups whose length is a power of two that divides the head");
        }
        let counts = [slots, heads, rows, dim / group].map(u64::from);
        let steps = [strides.slot, strides.head, strides.token, strides.group];
        let axes = std::array::from_fn(|axis| (counts[axis], steps[axis]));
        let shape = Self { run: u64::from(group) * u64::from(part.dtype().bytes()), axes };
        let mut rising = axes;
        rising.sort_unstable_by_key(|&(_, stride)| stride);
        let mut extent = shape.run;
        for (count, stride) in rising {
            if count == 0 || stride.saturating_mul(count) > MAX_BYTES {
                return refuse("is empty or impossibly large");
            }
            if count > 1 && stride < extent {
                return refuse("has strides under which two elements would share bytes");
            }
            extent += (count - 1) * stride;
        }
        Ok(shape)
    }

    /// Bytes from the first element of slot 0 to the end of its last.
    fn slot_extent(&self) -> u64 {
        self.run + self.axes[1..].iter().map(|(count, stride)| (count - 1) * stride).sum::<u64>()
    }

    fn extent(&self) -> u64 {
        let (slots, stride) = self.axes[0];
        self.slot_extent() + (slots - 1) * stride
    }
}
