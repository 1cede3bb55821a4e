//! A share in strided form: how to copy any stretch of tokens between two layouts.

use std::cmp::Reverse;

use kvferry_transports::memory::{AXES, Place, Strided};

use super::layout::{PlaneLayout, PoolLayout};
use super::rows::{Piece, Selection, Stripe, TokenSplit};
use super::{Cost, Extent, Model, Part, Retention, Shard, Share, SlotTable};
use crate::limits;

/// One end of a plan.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    pub(crate) shard: &'a Shard,
    pub(crate) layout: &'a PoolLayout,
}

/// How a share lies in `N` pools: both, for a direct copy, or one, to pack or unpack it.
///
/// Its size depends on the model alone, never on a request's length. Within a plane the axes run
/// in the target's memory order, which is therefore also the order of packed bytes.
#[derive(Debug)]
pub(crate) struct Plan<const N: usize> {
    pub(super) components: Vec<ComponentPlan<N>>,
}

#[derive(Debug)]
pub(super) struct ComponentPlan<const N: usize> {
    pub(super) retention: Retention,
    pub(super) selection: Selection,
    /// How the source's group and the target's deal their tokens.
    pub(super) splits: [TokenSplit; 2],
    /// The tokens that a slot spans, and the rows of them that it holds, on each side.
    pub(super) slots: [(u32, Stripe); N],
    /// By layer, then by part.
    pub(super) planes: Vec<PlanePlan<N>>,
    row_bytes: u64,
}

/// The box of one row in slot 0 of a plane.
#[derive(Debug)]
pub(super) struct PlanePlan<const N: usize> {
    pub(super) layer: u32,
    pub(super) run: usize,
    pub(super) counts: [usize; AXES],
    pub(super) token_axis: usize,
    pub(super) places: [Place; N],
    pub(super) slot_strides: [usize; N],
}

impl Plan<2> {
    /// Copies from the first side to the second.
    pub(crate) fn between(model: &Model, share: &Share, sides: [Side<'_>; 2]) -> Self {
        let components = model.components().iter().enumerate().map(|(index, component)| {
            let (retention, parts) = (component.retention(), component.parts());
            let (mut planes, mut row_bytes) = (Vec::new(), 0);
            let held = sides.map(|side| side.shard.layers_of(component));
            let in_both = sides.iter().all(|side| side.layout.components[index].slots > 0);
            for &layer in held[1].iter().filter(|layer| in_both && share.layers.contains(layer)) {
                for (part_index, (part, heads)) in parts.iter().zip(&share.heads[index]).enumerate()
                {
                    if heads.is_empty() {
                        continue;
                    }
                    let ends = [0, 1].map(|end| {
                        let plane = held[end].partition_point(|&l| l < layer) * parts.len();
                        let Side { shard, layout } = sides[end];
                        let skipped_heads = heads.start - shard.heads_in(retention, part).start;
                        (layout.components[index].planes[plane + part_index], skipped_heads)
                    });
                    planes.push(PlanePlan::new(layer, part, heads.len(), ends));
                    row_bytes += heads.len() as u64 * part.head_bytes();
                }
            }
            let slots = sides.map(|Side { shard, layout }| {
                let stripe = shard.stripe(retention.is_paged()).in_rows(retention.row_tokens());
                (layout.slot_tokens(retention), stripe)
            });
            let (selection, splits) =
                (share.selection(retention), share.stripes.map(|it| it.split));
            ComponentPlan { retention, selection, splits, slots, planes, row_bytes }
        });
        Self { components: components.collect() }
    }

    /// Joins parts that lie side by side in both pools, as MLA's latent and rope do, so that their
    /// runs reach over whole blocks. This changes the order of bytes, so it is not for packing.
    pub(crate) fn fused(mut self) -> Self {
        for component in &mut self.components {
            component.planes.dedup_by(|next, plane| {
                let after = plane.places.map(|at| Place { offset: at.offset + plane.run, ..at });
                let shape = |p: &PlanePlan<2>| (p.layer, p.counts, p.token_axis, p.slot_strides);
                let adjoins = next.places == after && shape(next) == shape(plane);
                plane.run += if adjoins { next.run } else { 0 };
                adjoins
            });
        }
        self
    }

    /// The mean length of a run, in whole blocks of every component.
    pub(crate) fn typical_run(&self) -> usize {
        let pieces = self.components.iter().flat_map(|component| {
            let ComponentPlan { selection, slots, planes, .. } = component;
            let rows = selection.rows_of(0..limits::TOKENS as u32);
            let first =
                planes.first().and_then(|_| selection.first_piece(rows, slots.map(|it| it.0)));
            first
                .into_iter()
                .flat_map(move |it| planes.iter().map(move |plane| component.shape(plane, it)))
        });
        let (bytes, runs) = pieces.fold((0, 0), |(bytes, runs), piece| {
            (bytes + piece.window.len(), runs + piece.window.len() / piece.run)
        });
        (bytes / runs.max(1)).max(1)
    }
}

impl Plan<1> {
    /// Reads the first side in the order in which the second will unpack.
    pub(crate) fn packing(model: &Model, share: &Share, sides: [Side<'_>; 2]) -> Self {
        let one_sided = |plane: PlanePlan<2>| PlanePlan {
            layer: plane.layer,
            run: plane.run,
            counts: plane.counts,
            token_axis: plane.token_axis,
            places: [plane.places[0]],
            slot_strides: [plane.slot_strides[0]],
        };
        let components = Plan::between(model, share, sides).components.into_iter();
        let components = components.map(|component| ComponentPlan {
            retention: component.retention,
            selection: component.selection,
            splits: component.splits,
            slots: [component.slots[0]],
            planes: component.planes.into_iter().map(one_sided).collect(),
            row_bytes: component.row_bytes,
        });
        Self { components: components.collect() }
    }

    /// Places packed bytes. It needs nothing of the source's layout.
    pub(crate) fn unpacking(model: &Model, share: &Share, target: Side<'_>) -> Self {
        Self::packing(model, share, [target; 2])
    }
}

impl<const N: usize> Plan<N> {
    /// What the components in `wanted` cost, each at its own item size (S7).
    pub(crate) fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        let mut cost = Cost::default();
        let components = self.components.iter().zip(wanted).filter(|(_, slots)| slots.is_some());
        for (component, _) in components {
            let ComponentPlan { retention, selection, row_bytes, .. } = *component;
            match retention.is_paged() {
                true => cost.add_rows(selection, row_bytes),
                false => cost.state_bytes += row_bytes * extent.live(retention).len() as u64,
            }
        }
        cost
    }
}

/// Where a piece starts in a pool, and how many rows lie from one of its rows to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub(super) slot: u32,
    pub(super) row: u32,
    pub(super) step: u32,
}

impl<const N: usize> ComponentPlan<N> {
    /// The box of `piece`, as if it started each side's first slot.
    pub(super) fn shape(&self, plane: &PlanePlan<N>, piece: Piece) -> Strided<N> {
        let origin = |(_, stripe): (_, Stripe)| Origin {
            slot: 0,
            row: 0,
            step: stripe.local_step(piece.step),
        };
        plane.piece(self.slots.map(origin), piece.count)
    }
}

impl<const N: usize> PlanePlan<N> {
    /// The box of so many rows.
    pub(super) fn piece(&self, origins: [Origin; N], rows: u32) -> Strided<N> {
        let (mut counts, mut places) = (self.counts, self.places);
        counts[self.token_axis] = rows as usize;
        for ((place, slot_stride), at) in places.iter_mut().zip(self.slot_strides).zip(origins) {
            let stride = &mut place.strides[self.token_axis];
            place.offset += at.slot as usize * slot_stride + at.row as usize * *stride;
            *stride = stride.wrapping_mul(at.step as usize);
        }
        Strided::new(self.run, counts, places)
    }
}

impl PlanePlan<2> {
    fn new(layer: u32, part: &Part, heads: usize, ends: [(PlaneLayout, u32); 2]) -> Self {
        const TOKEN: usize = 1;
        // The ends may group a head's elements differently. A run is the shorter group; one axis
        // steps through the longer group, and another from one such group to the next.
        let element = part.dtype().bytes() as usize;
        let groups = ends.map(|(plane, _)| plane.strides.group_len(part) as usize);
        let (short, long) = (groups[0].min(groups[1]), groups[0].max(groups[1]));
        let counts = [heads, 1, part.head_dim() as usize / long, long / short];
        let strides = [0, 1].map(|end| {
            let strides = ends[end].0.strides;
            let [head, token, group] =
                [strides.head, strides.token, strides.group].map(|s| s as usize);
            let steps = if groups[end] == long {
                [head, token, group, short * element]
            } else {
                [head, token, group * (long / short), group]
            };
            // An axis that is never stepped along must not keep two parts from being fused.
            std::array::from_fn::<_, AXES, _>(|axis| {
                if axis == TOKEN || counts[axis] > 1 { steps[axis] } else { 0 }
            })
        });
        let mut order: [usize; AXES] = std::array::from_fn(|axis| axis);
        order.sort_by_key(|&axis| Reverse(strides[1][axis]));
        let places = [0, 1].map(|end| {
            let (plane, skipped_heads) = ends[end];
            let offset = plane.offset + u64::from(skipped_heads) * plane.strides.head;
            let strides = order.map(|axis| strides[end][axis]);
            Place { span: plane.span as usize, offset: offset as usize, strides }
        });
        Self {
            layer,
            run: short * element,
            counts: order.map(|axis| counts[axis]),
            token_axis: order.iter().take_while(|&&axis| axis != TOKEN).count(),
            places,
            slot_strides: ends.map(|(plane, _)| plane.strides.slot as usize),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::{PoolSpec, one_buffer};
    use super::super::{Component, Dtype, Packing, Parallelism};
    use super::*;

    #[test]
    fn each_component_is_charged_its_own_item_size() {
        let component = |name, retention, bytes| {
            Component::new(
                name,
                retention,
                [0],
                Packing::Row,
                [Part::new("p", 1, bytes, Dtype::Int8)],
            )
        };
        let small = component("small", Retention::Paged, 10);
        let large = component("large", Retention::State { rows: 1 }, 1000);
        let model = Model::new("m", 1, [small, large]).unwrap();
        let shard = Parallelism::default().shard(&model, 0).unwrap();
        let spec = PoolSpec::new(3, 1).component_slots("large", 1);
        let side = Side { shard: &shard, layout: &one_buffer(&model, &shard, &spec).unwrap() };
        let plan = Plan::unpacking(&model, &Share::new(&model, &shard, &shard, 0), side);
        let extent = Extent { tokens: 0..3, source_block: 1, target_block: 1, windows_from: 0 };
        let charged = |slots: Vec<Option<Vec<u32>>>| {
            let slots = slots.into_iter().map(|slots| slots.map(Into::into)).collect();
            plan.cost(&extent, &slots).bytes(&extent, 3, true)
        };
        assert_eq!(charged(vec![Some(vec![0, 1, 2]), Some(vec![0])]), 1030);
        assert_eq!(charged(vec![Some(vec![0, 1, 2]), None]), 30);
        assert_eq!(charged(vec![None, Some(vec![0])]), 1000);
    }
}
