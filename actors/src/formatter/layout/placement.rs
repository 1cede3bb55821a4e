//! Turns planes at addresses into a layout, proving that no two elements share a byte,
//! apart from those of components that are known to alias.

use std::collections::BTreeSet;
use std::ops::Range;

use kvferry_transports::memory::{Place, Strided};

use super::{ComponentLayout, Plane, PlaneLayout, PoolLayout, PoolSpec, Shape, block_span};
use crate::Error;
use crate::errors::check_limit;
use crate::formatter::{Model, Shard};

/// Bounds the work of the proof for planes that interleave.
const MAX_INTERLEAVED_RUNS: usize = 1 << 22;

/// Pairs of components, in both orders, whose slots divide the same memory between them.
pub type Aliases = BTreeSet<(usize, usize)>;

/// A plane in a range of memory that it shares with others.
struct Member<'a> {
    component: usize,
    offset: u64,
    shape: &'a Shape,
}

/// A proved layout, and the memory that it needs.
#[derive(Debug)]
pub struct Arrangement {
    /// The geometry.
    pub layout: PoolLayout,
    /// The addresses of each span.
    pub spans: Vec<Range<u64>>,
    /// For each plane, its bytes in one slot from first to last, if no other slot has any between.
    pub slot_extents: Vec<Option<u64>>,
    /// Which components share memory.
    pub aliases: Aliases,
}

/// Arranges `planes`, in the order that [`planes`](super::planes) gives, at `addresses`. They may
/// lie in `buffers`, in rising order; otherwise each set of planes that interleave gets a span.
pub fn arrange(
    (model, shard): (&Model, &Shard),
    spec: &PoolSpec,
    planes: &[Plane],
    addresses: &[u64],
    buffers: &[Range<u64>],
) -> Result<Arrangement, Error> {
    let shapes = planes.iter().map(Plane::shape).collect::<Result<Vec<_>, _>>()?;
    let mut rising: Vec<usize> = (0..planes.len()).collect();
    rising.sort_by_key(|&plane| addresses[plane]);
    let mut clusters: Vec<(Range<u64>, Vec<usize>)> = Vec::new();
    for plane in rising {
        let (start, end) = (addresses[plane], addresses[plane].checked_add(shapes[plane].extent()));
        let end = end.ok_or_else(|| Error::Pool("a plane runs past the end of memory".into()))?;
        match clusters.last_mut() {
            Some((range, members)) if start < range.end => {
                range.end = range.end.max(end);
                members.push(plane);
            }
            _ => clusters.push((start..end, vec![plane])),
        }
    }
    let mut aliases = Aliases::new();
    for (range, planes_here) in clusters.iter().filter(|(_, members)| members.len() > 1) {
        let member = |&plane: &usize| {
            let earlier =
                model.components().iter().take_while(|it| it.name() != planes[plane].component);
            Member {
                component: earlier.count(),
                offset: addresses[plane] - range.start,
                shape: &shapes[plane],
            }
        };
        let mut members: Vec<_> = planes_here.iter().map(member).collect();
        members.sort_by_key(|member| member.component);
        let by_component = members.chunk_by(|a, b| a.component == b.component);
        let may_share =
            spec.shares_slots && members.iter().all(|it| it.span() == members[0].span());
        let is_shared = by_component.clone().count() > 1;
        let mut is_sound = may_share || !is_shared;
        for own in by_component {
            is_sound = is_sound && interleave_cleanly(own, is_shared)?;
        }
        if !is_sound {
            let Plane { component, layer, part, .. } = &planes[planes_here[0]];
            return Err(Error::Pool(format!(
                "`{}` of `{component}` layer {layer} overlaps another plane; planes may interleave \
                 only within one component's slots, without sharing a byte, and components may \
                 overlap only under `PoolSpec::shared_slots`, with slots that divide the same range",
                part.name()
            )));
        }
        for a in &members {
            aliases.extend(
                members.iter().filter(|b| a.aliases(b)).map(|b| (a.component, b.component)),
            );
        }
    }

    let spans = match buffers {
        [] => clusters.into_iter().map(|(range, _)| range).collect(),
        _ => buffers.to_vec(),
    };
    let component = |component: &crate::Component| {
        let own = planes.iter().zip(addresses).filter(|(p, _)| p.component == component.name());
        let planes = own.map(|(plane, &address)| {
            let span = spans.partition_point(|span: &Range<u64>| span.start <= address) - 1;
            let offset = address - spans[span].start;
            PlaneLayout { span: span as u32, offset, strides: plane.strides }
        });
        Ok(ComponentLayout { slots: spec.slots_of(component)?, planes: planes.collect() })
    };
    let layout = PoolLayout {
        block_tokens: block_span(spec.block_tokens, shard)?,
        split: shard.parallelism().context,
        spans: spans.iter().map(|span| span.end - span.start).collect(),
        components: model.components().iter().map(component).collect::<Result<_, Error>>()?,
    };
    let slot_extents = shapes.iter().map(|shape| {
        let (slots, stride) = shape.axes[0];
        Some(shape.slot_extent()).filter(|&extent| slots == 1 || extent <= stride)
    });
    Ok(Arrangement { layout, spans, slot_extents: slot_extents.collect(), aliases })
}

impl Member<'_> {
    /// The bytes that its slots divide between them.
    fn span(&self) -> u64 {
        let (slots, stride) = self.shape.axes[0];
        slots * stride
    }

    /// A guard borrows a plane's slot from its first byte to its last, so the gaps count too.
    fn aliases(&self, other: &Self) -> bool {
        let precedes = |a: &Self, b: &Self| a.offset + a.shape.slot_extent() <= b.offset;
        let same_slots = self.shape.axes[0] == other.shape.axes[0];
        let side_by_side = same_slots && (precedes(self, other) || precedes(other, self));
        self.component != other.component && !side_by_side
    }
}

/// Lists the runs of one slot. If they are disjoint and end before the next slot starts, so are all.
fn interleave_cleanly(planes: &[Member<'_>], is_shared: bool) -> Result<bool, Error> {
    let (mut runs, mut slot_axis) = (Vec::new(), None);
    for &Member { offset, shape, .. } in planes {
        let mut axes = shape.axes.map(|(count, stride)| (count as usize, stride as usize));
        let slots = std::mem::replace(&mut axes[0], (1, 0));
        axes.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        let place = Place { span: 0, offset: offset as usize, strides: axes.map(|axis| axis.1) };
        let slot = Strided::new(shape.run as usize, axes.map(|axis| axis.0), [place]);
        if *slot_axis.get_or_insert(slots) != slots {
            return Ok(false);
        }
        let count = runs.len() + slot.window.len() / slot.run;
        check_limit("interleaved runs in a block's tokens", count, MAX_INTERLEAVED_RUNS)?;
        slot.for_each_run(|[start], len| runs.push((start, start + len)));
    }
    runs.sort_unstable();
    let (slots, stride) = slot_axis.unwrap_or_default();
    let inside = runs.last().is_none_or(|last| last.1 <= stride || (slots == 1 && !is_shared));
    Ok(inside && runs.is_sorted_by(|a, b| a.1 <= b.0))
}
