//! Which source rank sends which layers, heads and tokens to which target rank.
//!
//! Both ends compute the same answer from the two shards and a `turn`, which the target advances
//! with each request so that replicas share the load.

use std::ops::Range;

use super::rows::{Selection, Stripe};
use super::shard::overlapping;
use super::{Component, Model, Parallelism, Part, Retention, Shard};

/// What one source rank sends to one target rank, in the model's own coordinates.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Share {
    pub(crate) layers: Range<u32>,
    /// Heads, by component and part.
    pub(crate) heads: Vec<Vec<Range<u32>>>,
    /// The tokens that the source holds and those that the target does, in paged components.
    pub(crate) stripes: [Stripe; 2],
}

impl Share {
    pub(crate) fn new(model: &Model, source: &Shard, target: &Shard, turn: u32) -> Self {
        let [for_paged, for_state] = near(target, source.parallelism());
        let heads_of = |retention: Retention, part: &Part| {
            let (column, width) = source.column(retention.is_paged());
            let common =
                intersect(source.heads_in(retention, part), target.heads_in(retention, part));
            let near = if retention.is_paged() { &for_paged } else { &for_state }.clone();
            let holders = intersect(overlapping(common.start, part.heads(), width), near);
            let chosen = holders.clone().nth(turn as usize % holders.len().max(1));
            if chosen == Some(column) && !common.is_empty() { common } else { 0..0 }
        };
        let layers = intersect(source.layers(), target.layers());
        let stripes = [source, target].map(|shard| shard.stripe(true));
        let heads = model.components().iter().map(|component| {
            let retention = component.retention();
            let held = component.layers().iter().any(|layer| layers.contains(layer))
                && (!retention.is_paged() || stripes[0].meets(stripes[1]));
            let of_part = |part| if held { heads_of(retention, part) } else { 0..0 };
            component.parts().iter().map(of_part).collect()
        });
        Self { heads: heads.collect(), layers, stripes }
    }

    /// The rows that it has of a component.
    pub(super) fn selection(&self, retention: Retention) -> Selection {
        match retention.is_paged() {
            true => Selection::new(retention.row_tokens(), self.stripes),
            false => Selection::EVERY_TOKEN,
        }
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
    let (layers, size, split) = (own.layers(), other.stage_size(), other.context);
    let stages = (0..).zip(other.stages());
    let stages = stages.filter(|(_, held)| !intersect(held.clone(), layers.clone()).is_empty());
    let stages: Vec<u32> = stages.map(|(stage, _)| stage).collect();
    let [for_paged, for_state] = near(own, other);
    let shares_tokens = |rank| own.stripe(true).meets(Stripe { split, index: rank % split.ranks });
    let ranks = for_paged.start * split.ranks..for_paged.end * split.ranks;
    let ranks = ranks.filter(|&rank| for_state.contains(&rank) || shares_tokens(rank));
    ranks.flat_map(|rank| stages.iter().map(move |s| (s * size + rank) as usize)).collect()
}

/// How many turns `target` takes before it starts again with the first replica.
pub(crate) fn turns(target: &Shard, sources: &Parallelism) -> u32 {
    let [for_paged, for_state] = near(target, sources);
    for_paged.len().max(for_state.len()) as u32
}

/// The columns of `other` that overlap `own`'s: in paged components, and in the others.
fn near(own: &Shard, other: &Parallelism) -> [Range<u32>; 2] {
    [(true, other.width()), (false, other.stage_size())].map(|(is_paged, columns)| {
        let (column, own_columns) = own.column(is_paged);
        overlapping(column, own_columns, columns)
    })
}

/// Whether `shares` hold each of the target's heads and tokens, in each of its layers, exactly once.
pub(crate) fn covers_exactly(model: &Model, target: &Shard, shares: &[&Share]) -> bool {
    let split = shares.first().map(|share| share.stripes[0].split).unwrap_or_default();
    let own = target.stripe(true);
    // The sources' stripes divide the tokens, so each that the target needs is proved on its own.
    let stripes = (0..split.ranks).map(|index| Stripe { split, index }).filter(|it| it.meets(own));
    let is_one_group = shares.iter().all(|it| it.stripes[0].split == split && it.stripes[1] == own);
    is_one_group
        && model.components().iter().enumerate().all(|(index, component)| {
            let of = |stripe| shares.iter().copied().filter(move |it| it.stripes[0] == stripe);
            match component.retention().is_paged() {
                true => stripes.clone().all(|it| tile((index, component), target, of(it))),
                false => tile((index, component), target, shares.iter().copied()),
            }
        })
}

fn tile<'a>(
    (index, component): (usize, &Component),
    target: &Shard,
    shares: impl Iterator<Item = &'a Share> + Clone,
) -> bool {
    let layers = target.layers_of(component);
    let count = |range: &Range<u32>| layers.iter().filter(|l| range.contains(l)).count();
    component.parts().iter().enumerate().all(|(part_index, part)| {
        let wanted = target.heads_in(component.retention(), part);
        let tiles = shares.clone().map(|share| (&share.layers, &share.heads[index][part_index]));
        let tiles = tiles.filter(|(_, heads)| !heads.is_empty());
        let inside = tiles.clone().all(|(_, h)| wanted.start <= h.start && h.end <= wanted.end);
        let meet = |a: &Range<u32>, b: &Range<u32>| a.start.max(b.start) < a.end.min(b.end);
        let disjoint = tiles.clone().enumerate().all(|(earlier, a)| {
            tiles.clone().take(earlier).all(|b| !(meet(a.0, b.0) && meet(a.1, b.1)))
        });
        let area: usize = tiles.map(|(layers, heads)| count(layers) * heads.len()).sum();
        inside && disjoint && area == layers.len() * wanted.len()
    })
}

fn intersect(a: Range<u32>, b: Range<u32>) -> Range<u32> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The expected lists are those of TensorRT-LLM's cache formatter.
#[cfg(test)]
mod tests {
    use super::super::Dtype;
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
        assert_eq!((share.layers, share.heads), (16..32, vec![vec![4..6; 2]]));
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
    fn context_ranks_deal_only_with_those_that_share_their_tokens() {
        let (model, cp) = (model(2, 1), |ranks, interleave| tp(1).context(ranks, interleave));
        assert_eq!(peers(&model, &tp(2), &cp(4, 1), 0), [[0, 1, 2, 3]; 2]);
        assert_eq!(peers(&model, &cp(4, 1), &cp(4, 1), 0), [[0], [1], [2], [3]]);
        let senders = |from, to| sent(&model, &from, &to, 0).into_iter().map(|row| row[0]);
        assert!(senders(cp(2, 1), cp(4, 1)).eq([0, 1, 0, 1]));
        assert!(senders(cp(2, 2), cp(4, 1)).eq([0, 0, 1, 1]));
        assert!(senders(cp(2, 1), cp(2, 16)).eq([0, 1, 0, 1]));
    }

    #[test]
    fn a_missing_stripe_is_no_cover() {
        let model = model(1, 1);
        let (sources, target) = (shards(&model, &tp(1).context(2, 1)), &shards(&model, &tp(1))[0]);
        let [even, odd] = [0, 1].map(|rank| Share::new(&model, &sources[rank], target, 0));
        assert!(covers_exactly(&model, target, &[&even, &odd]));
        assert!(!covers_exactly(&model, target, &[&even]));
        assert!(!covers_exactly(&model, target, &[&even, &even]));
    }

    #[test]
    fn a_gap_an_overlap_or_a_foreign_head_is_no_cover() {
        let model = model(4, 4);
        let target = &shards(&model, &tp(2))[0];
        let covers = |tiles: [(Range<u32>, Range<u32>); 2]| {
            let stripes = [Stripe::ALL; 2];
            let shares =
                tiles.map(|(layers, heads)| Share { layers, heads: vec![vec![heads; 2]], stripes });
            covers_exactly(&model, target, &shares.each_ref())
        };
        assert!(covers([(0..4, 0..1), (0..4, 1..2)]));
        assert!(!covers([(0..4, 0..1), (0..3, 1..2)]));
        assert!(!covers([(0..2, 0..2), (1..3, 0..2)]));
        assert!(!covers([(0..4, 0..1), (0..4, 2..3)]));
    }
}
