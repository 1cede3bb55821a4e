//! Turns planes at addresses into a layout, proving that no two elements share a byte.

use std::ops::Range;

use kvferry_transports::memory::{Place, Strided};

use super::{ComponentLayout, Plane, PlaneLayout, PoolLayout, PoolSpec, Shape};
use crate::Error;
use crate::errors::check_limit;
use crate::formatter::Model;

/// Bounds the work of the proof for planes that interleave.
const MAX_INTERLEAVED_RUNS: usize = 1 << 22;

/// A proved layout, and the memory that it needs.
#[derive(Debug)]
pub struct Arrangement {
    /// The geometry.
    pub layout: PoolLayout,
    /// The addresses of each span.
    pub spans: Vec<Range<u64>>,
    /// For each plane, its bytes in one slot from first to last, if no other slot has any between.
    pub slot_extents: Vec<Option<u64>>,
}

/// Arranges `planes`, in the order that [`planes`](super::planes) gives, at `addresses`. They may
/// share one `buffer`; otherwise each set of planes that interleave gets a span of its own.
pub fn arrange(
    model: &Model,
    spec: &PoolSpec,
    planes: &[Plane],
    addresses: &[u64],
    buffer: Option<Range<u64>>,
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
    for (range, members) in clusters.iter().filter(|(_, members)| members.len() > 1) {
        let placed = members.iter().map(|&plane| (addresses[plane] - range.start, &shapes[plane]));
        let first = &planes[members[0]];
        let one_component = members.iter().all(|&plane| planes[plane].component == first.component);
        if !(one_component && interleave_cleanly(placed)?) {
            let Plane { component, layer, part, .. } = first;
            return Err(Error::Pool(format!(
                "`{}` of `{component}` layer {layer} overlaps another plane; planes may interleave \
                 only within one component's slots, without sharing a byte",
                part.name()
            )));
        }
    }

    let spans = buffer.map_or_else(|| clusters.into_iter().map(|c| c.0).collect(), |b| vec![b]);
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
        block_tokens: spec.block_tokens,
        spans: spans.iter().map(|span| span.end - span.start).collect(),
        components: model.components().iter().map(component).collect::<Result<_, Error>>()?,
    };
    let slot_extents = shapes.iter().map(|shape| {
        let (slots, stride) = shape.axes[0];
        Some(shape.slot_extent()).filter(|&extent| slots == 1 || extent <= stride)
    });
    Ok(Arrangement { layout, spans, slot_extents: slot_extents.collect() })
}

/// Lists the runs of one slot. If they are disjoint and end before the next slot starts, so are all.
fn interleave_cleanly<'a>(planes: impl Iterator<Item = (u64, &'a Shape)>) -> Result<bool, Error> {
    let (mut runs, mut slot_axis) = (Vec::new(), None);
    for (offset, shape) in planes {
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
    let inside = runs.last().is_none_or(|last| slots == 1 || last.1 <= stride);
    Ok(inside && runs.is_sorted_by(|a, b| a.1 <= b.0))
}
