//! Which source rank sends which layers and heads to which target rank.
//!
//! Both ends compute the same answer from the two shards and a `turn`, which the target advances
//! with each request so that replicas share the load.

use std::ops::Range;

use super::shard::overlapping;
use super::{Model, Parallelism, Part, Shard};

/// What one source rank sends to one target rank, in the model's own coordinates.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Share {
    pub(crate) layers: Range<u32>,
    /// Heads, by component and part.
    pub(crate) heads: Vec<Vec<Range<u32>>>,
}

impl Share {
    pub(crate) fn new(model: &Model, source: &Shard, target: &Shard, turn: u32) -> Self {
        let width = source.parallelism().width();
        let near = overlapping(target.column(), target.parallelism().width(), width);
        let heads_of = |part: &Part| {
            let common = intersect(source.heads(part), target.heads(part));
            let holders = intersect(overlapping(common.start, part.heads(), width), near.clone());
            let chosen = holders.clone().nth(turn as usize % holders.len().max(1));
            if chosen == Some(source.column()) && !common.is_empty() { common } else { 0..0 }
        };
        let layers = intersect(source.layers(), target.layers());
        let heads = model.components().iter().map(|component| {
            let held = component.layers().iter().any(|layer| layers.contains(layer));
            component.parts().iter().map(|part| if held { heads_of(part) } else { 0..0 }).collect()
        });
        Self { heads: heads.collect(), layers }
    }

    /// Whether the source has nothing to send, since a replica sends it instead. It is still told
    /// of the request, so that it can release its offer.
    pub(crate) fn is_silent(&self) -> bool {
        (0..self.heads.len()).all(|component| !self.includes(component))
    }

    pub(crate) fn includes(&self, component: usize) -> bool {
        self.heads[component].iter().any(|heads| !heads.is_empty())
    }
}

/// The positions, in one attention-DP group of `other`, of the ranks that `own` deals with. The
/// relation is symmetric, so a source knows how many requests an offer will get.
pub(crate) fn counterparts(own: &Shard, other: &Parallelism) -> Vec<usize> {
    let (layers, width) = (own.layers(), other.width());
    let stages = (0..).zip(other.stages());
    let stages = stages.filter(|(_, held)| !intersect(held.clone(), layers.clone()).is_empty());
    let stages: Vec<u32> = stages.map(|(stage, _)| stage).collect();
    let columns = overlapping(own.column(), own.parallelism().width(), width);
    columns.flat_map(|column| stages.iter().map(move |s| (s * width + column) as usize)).collect()
}

/// How many turns `target` takes before it starts again with the first replica.
pub(crate) fn turns(target: &Shard, sources: &Parallelism) -> u32 {
    overlapping(target.column(), target.parallelism().width(), sources.width()).len() as u32
}

/// Whether `shares` hold each of the target's heads, in each of its layers, exactly once.
pub(crate) fn covers_exactly(model: &Model, target: &Shard, shares: &[&Share]) -> bool {
    model.components().iter().enumerate().all(|(index, component)| {
        let layers = target.layers_of(component);
        let count = |range: &Range<u32>| layers.iter().filter(|l| range.contains(l)).count();
        component.parts().iter().enumerate().all(|(part_index, part)| {
            let wanted = target.heads(part);
            let tiles = shares.iter().map(|share| (&share.layers, &share.heads[index][part_index]));
            let tiles = tiles.filter(|(_, heads)| !heads.is_empty());
            let inside = tiles.clone().all(|(_, h)| wanted.start <= h.start && h.end <= wanted.end);
            let meet = |a: &Range<u32>, b: &Range<u32>| a.start.max(b.start) < a.end.min(b.end);
            let disjoint = tiles.clone().enumerate().all(|(earlier, a)| {
                tiles.clone().take(earlier).all(|b| !(meet(a.0, b.0) && meet(a.1, b.1)))
            });
            let area: usize = tiles.map(|(layers, heads)| count(layers) * heads.len()).sum();
            inside && disjoint && area == layers.len() * wanted.len()
        })
    })
}

fn intersect(a: Range<u32>, b: Range<u32>) -> Range<u32> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}
