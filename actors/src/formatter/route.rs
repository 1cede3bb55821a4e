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

/// The expected lists are those of TensorRT-LLM's cache formatter.
#[cfg(test)]
mod tests {
    use super::super::{Component, Dtype};
    use super::*;

    fn model(layers: u32, heads: u32) -> Model {
        Model::new("m", layers, [Component::attention(0..layers, heads, 128, Dtype::F16)]).unwrap()
    }

    fn shards(model: &Model, group: &Parallelism) -> Vec<Shard> {
        (0..group.ranks()).map(|rank| group.shard(model, rank).unwrap()).collect()
    }

    /// For each rank of `own`, the ranks that it deals with in one attention-DP group of `other`.
    fn peers(model: &Model, own: &Parallelism, other: &Parallelism, dp: usize) -> Vec<Vec<u32>> {
        let (ranks, other) = (&other.dp_groups()[dp], other.shard(model, 0).unwrap());
        let list = |shard| counterparts(shard, other.parallelism()).into_iter().map(|at| ranks[at]);
        shards(model, own).iter().map(|shard| list(shard).collect()).collect()
    }

    /// The source, target and first head of everything that is sent.
    fn sent(model: &Model, from: &Parallelism, to: &Parallelism, turn: u32) -> Vec<[u32; 3]> {
        let (sources, mut sent) = (shards(model, from), Vec::new());
        for target in shards(model, to) {
            for source in counterparts(&target, sources[0].parallelism()) {
                let share = Share::new(model, &sources[source], &target, turn);
                if !share.is_silent() {
                    sent.push([source as u32, target.rank(), share.heads[0][0].start]);
                }
            }
        }
        sent
    }

    fn tp(tp: u32) -> Parallelism {
        Parallelism::new(tp, 1)
    }

    #[test]
    fn two_stages_feed_one_wider_stage() {
        let (model, from, to) = (model(32, 8), Parallelism::new(2, 2), tp(4));
        assert_eq!(peers(&model, &from, &to, 0), [[0, 1], [2, 3], [0, 1], [2, 3]]);
        assert_eq!(peers(&model, &to, &from, 0), [[0, 2], [0, 2], [1, 3], [1, 3]]);
        let share = Share::new(&model, &shards(&model, &from)[3], &shards(&model, &to)[2], 0);
        assert_eq!(share, Share { layers: 16..32, heads: vec![vec![4..6; 2]] });
    }

    #[test]
    fn replicated_heads_are_sent_once_to_each_target() {
        let (gqa, mla) = (model(2, 4), model(2, 1));
        assert_eq!(peers(&gqa, &tp(8), &tp(2), 0), [[0], [0], [0], [0], [1], [1], [1], [1]]);
        assert_eq!(sent(&gqa, &tp(8), &tp(2), 0), [[0, 0, 0], [2, 0, 1], [4, 1, 2], [6, 1, 3]]);
        assert_eq!(peers(&gqa, &tp(2), &tp(8), 0), [[0, 1, 2, 3], [4, 5, 6, 7]]);
        assert_eq!(
            sent(&gqa, &tp(2), &tp(8), 0)[..4],
            [[0, 0, 0], [0, 1, 0], [0, 2, 1], [0, 3, 1]]
        );
        assert_eq!(sent(&mla, &tp(4), &tp(2), 0), [[0, 0, 0], [2, 1, 0]]);
    }

    #[test]
    fn uneven_stages_read_their_overlaps() {
        let model = model(10, 1);
        let (from, to) = (Parallelism::new(1, 3), Parallelism::new(1, 2));
        assert_eq!(peers(&model, &to, &from, 0), [[0, 1], [1, 2]]);
        let (sources, targets) = (shards(&model, &from), shards(&model, &to));
        let layers = [(0, 0), (1, 0), (1, 1), (2, 1)].map(|(source, target)| {
            Share::new(&model, &sources[source], &targets[target], 0).layers
        });
        assert_eq!(layers, [0..4, 4..5, 5..7, 7..10]);
        assert_eq!(peers(&model, &to.stage_layers([0, 10]), &from, 0), [vec![], vec![0, 1, 2]]);
    }

    #[test]
    fn latent_caches_have_the_same_targets_and_silent_ranks() {
        let model = model(16, 1);
        let check = |[a, b, c, d]: [u32; 4], targets: &[&[u32]], silent: &[u32]| {
            let (from, to) = (Parallelism::new(a, b), Parallelism::new(c, d));
            assert_eq!(peers(&model, &from, &to, 0), targets);
            let sent = sent(&model, &from, &to, 0);
            let quiet = (0..from.ranks()).filter(|&rank| sent.iter().all(|row| row[0] != rank));
            assert_eq!(quiet.collect::<Vec<_>>(), silent);
        };
        check([4, 2, 2, 2], &[&[0], &[0], &[1], &[1], &[2], &[2], &[3], &[3]], &[1, 3, 5, 7]);
        check([2, 2, 4, 2], &[&[0, 1], &[2, 3], &[4, 5], &[6, 7]], &[]);
        check([2, 1, 4, 2], &[&[0, 4, 1, 5], &[2, 6, 3, 7]], &[]);
        check([2, 1, 1, 2], &[&[0, 1], &[0, 1]], &[1]);
    }

    #[test]
    fn attention_dp_deals_with_the_requesting_group_only() {
        let (model, wide, narrow) = (model(16, 1), tp(4).attention_dp(4), tp(2).attention_dp(2));
        for group in 0..2 {
            assert_eq!(peers(&model, &wide, &narrow, group as usize), [[group]; 4]);
            assert_eq!(peers(&model, &tp(4), &narrow, group as usize), [[group]; 4]);
            // A target's first turn is the number of its group.
            assert_eq!(sent(&model, &tp(4), &narrow, group)[group as usize], [group, group, 0]);
        }
        assert_eq!(peers(&model, &wide, &tp(2), 0), [[0, 1]; 4]);
    }

    #[test]
    fn replicas_send_equally_often_over_a_round_of_turns() {
        for [heads, from, to] in [[1, 8, 1], [1, 8, 2], [4, 8, 2], [2, 12, 4], [3, 6, 1], [1, 4, 4]]
        {
            let (model, mut counts) = (model(1, heads), vec![0; from as usize]);
            for turn in 0..turns(&shards(&model, &tp(to))[0], &tp(from)) {
                let sent = sent(&model, &tp(from), &tp(to), turn);
                sent.iter().for_each(|row| counts[row[0] as usize] += 1);
            }
            assert!(counts.iter().all(|&n| n > 0 && n == counts[0]), "{from} to {to}: {counts:?}");
        }
    }

    #[test]
    fn a_gap_an_overlap_or_a_foreign_head_is_no_cover() {
        let model = model(4, 4);
        let target = &shards(&model, &tp(2))[0];
        let covers = |tiles: [(Range<u32>, Range<u32>); 2]| {
            let shares = tiles.map(|(layers, heads)| Share { layers, heads: vec![vec![heads; 2]] });
            covers_exactly(&model, target, &shares.each_ref())
        };
        assert!(covers([(0..4, 0..1), (0..4, 1..2)]));
        assert!(!covers([(0..4, 0..1), (0..3, 1..2)]));
        assert!(!covers([(0..2, 0..2), (1..3, 0..2)]));
        assert!(!covers([(0..4, 0..1), (0..4, 2..3)]));
    }
}
