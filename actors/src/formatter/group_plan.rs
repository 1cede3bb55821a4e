//! What one request would move between two whole groups, worked out without any memory.

use std::collections::BTreeMap;
use std::ops::Range;

use num_integer::Integer;

use super::layout::{Layout, PoolLayout, PoolSpec, one_buffer};
use super::plan::{ComponentPlan, PlanePlan};
use super::rows::Piece;
use super::{Extent, Model, Parallelism, Plan, Retention, Shard, Share, Side};
use super::{counterparts, covers_exactly};
use crate::errors::check_limit;
use crate::{Error, limits};

/// Far more pairs of ranks than any deployment has, and few enough to plan in seconds.
const MAX_PAIRS: usize = 1 << 16;

/// The first attention-DP group of one side, with pools that just hold a request.
#[derive(Debug)]
pub struct Group {
    /// The ranks, by position.
    pub(super) shards: Vec<Shard>,
    /// One layout a stage, since a stage's ranks all hold as many heads.
    layouts: Vec<PoolLayout>,
}

/// What one source sends one target of one part of a component.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flow {
    /// The source's rank and the target's.
    pub ranks: [u32; 2],
    /// The layers that both run.
    pub layers: Range<u32>,
    /// The index of the component, and of the part in it.
    pub part: [usize; 2],
    /// The part's heads.
    pub heads: Range<u32>,
    /// The bytes.
    pub bytes: u64,
    /// How many stretches of them are contiguous at both ends, within one layer.
    pub runs: u64,
    /// The bytes in the longest stretch.
    pub longest_run: u64,
}

impl Group {
    /// Fails wherever starting the ranks, or giving them such pools and `tokens`, would.
    pub fn new(
        model: &Model,
        parallelism: &Parallelism,
        (block_tokens, layout): (u32, Layout),
        tokens: u32,
    ) -> Result<Self, Error> {
        model.check()?;
        // This check precedes `dp_groups`, which returns no groups without saying why.
        let width = parallelism.shard(model, 0)?.parallelism().stage_size();
        let ranks = parallelism.dp_groups().swap_remove(0).into_iter();
        let shards: Vec<_> =
            ranks.map(|rank| parallelism.shard(model, rank)).collect::<Result<_, _>>()?;

        if tokens == 0 {
            return Err(Error::Blocks("a request needs at least one token".into()));
        }
        check_limit("tokens a prompt", tokens as usize, limits::TOKENS)?;
        let slots = tokens.div_ceil(block_tokens.saturating_mul(parallelism.context.ranks).max(1));
        check_limit("blocks a request", slots as usize, limits::BLOCKS)?;
        let mut spec = PoolSpec::new(slots, block_tokens).layout(layout);
        for component in model.components() {
            if let Retention::State { .. } = component.retention() {
                spec = spec.component_slots(component.name(), 1);
            }
        }
        let layouts = shards.iter().step_by(width as usize).map(|s| one_buffer(model, s, &spec));
        Ok(Self { layouts: layouts.collect::<Result<_, _>>()?, shards })
    }

    pub(super) fn side(&self, position: usize) -> Side<'_> {
        let width = self.shards.len() / self.layouts.len();
        Side { shard: &self.shards[position], layout: &self.layouts[position / width] }
    }

    pub(super) fn parallelism(&self) -> &Parallelism {
        self.shards[0].parallelism()
    }

    pub(super) fn block_tokens(&self) -> u32 {
        self.layouts[0].block_tokens
    }
}

/// Every flow of a target group's first request, by source, target, component and part.
pub fn plan_groups(
    model: &Model,
    [from, to]: [&Group; 2],
    tokens: u32,
) -> Result<Vec<Flow>, Error> {
    let (source_block, target_block) = (from.block_tokens(), to.block_tokens());
    let extent = Extent { tokens: 0..tokens, source_block, target_block, windows_from: 0 };
    let feeding = |target| counterparts(target, from.parallelism());
    let pairs = to.shards.iter().map(|target| feeding(target).len()).sum();
    check_limit("pairs of ranks in a plan", pairs, MAX_PAIRS)?;

    let mut flows = Vec::new();
    for (position, target) in to.shards.iter().enumerate() {
        let sources = feeding(target);
        let share = |&source: &usize| Share::new(model, &from.shards[source], target, 0);
        let shares: Vec<_> = sources.iter().map(share).collect();
        if !covers_exactly(model, target, &shares.iter().collect::<Vec<_>>()) {
            let rank = target.rank();
            return Err(Error::Parallelism(format!(
                "the sources do not tile target rank {rank}; this is a bug, please report it"
            )));
        }
        for (&source, share) in sources.iter().zip(&shares) {
            measure(model, share, [from.side(source), to.side(position)], &extent, &mut flows);
        }
    }
    flows.sort_by_key(|flow| flow.ranks);
    Ok(flows)
}

/// By their length, one of the pieces that have it and their number.
fn pieces(component: &ComponentPlan<2>, extent: &Extent) -> BTreeMap<u32, (Piece, u64)> {
    let mut pieces = BTreeMap::new();
    if component.planes.is_empty() {
        return pieces;
    }
    let (selection, blocks) = (component.selection, component.blocks(extent));
    let Range { start, end } = extent.live(component.retention);
    // The pieces repeat wherever both ends start a block and a row, so one such period is walked.
    let period = u64::from(blocks[0]).lcm(&blocks[1].into()).lcm(&selection.row_tokens.into());
    let edge = |token: u64| token.min(end.into()) as u32;
    let first = edge(u64::from(start).next_multiple_of(period));
    let periods = u64::from(end - first) / period;
    let after = |periods: u64| edge(u64::from(first) + periods * period);
    let parts = [(start..first, 1), (first..after(1), periods), (after(periods)..end, 1)];
    for (tokens, times) in parts.into_iter().filter(|part| part.1 > 0) {
        for piece in selection.pieces(selection.rows_of(tokens), blocks) {
            pieces.entry(piece.count).or_insert((piece, 0)).1 += times;
        }
    }
    pieces
}

fn measure(
    model: &Model,
    share: &Share,
    sides: [Side<'_>; 2],
    extent: &Extent,
    flows: &mut Vec<Flow>,
) {
    let ranks = sides.map(|side| side.shard.rank());
    let [plan, fused] = [(); 2].map(|()| Plan::between(model, share, sides));
    for (index, (component, fused)) in
        plan.components.iter().zip(fused.fused().components).enumerate()
    {
        let pieces = pieces(component, extent);
        let parts = share.heads[index].iter().enumerate().filter(|(_, heads)| !heads.is_empty());
        // A named layout gives every layer the same strides, so the first stands for all.
        let layers = (component.planes.len() / parts.clone().count().max(1)) as u64;
        for ((part, heads), plane) in parts.zip(&component.planes) {
            // Parts that move together share their runs, in proportion to their bytes.
            let at = plane.places[0].offset;
            let holds = |whole: &&PlanePlan<2>| {
                (0..whole.run).contains(&at.wrapping_sub(whole.places[0].offset))
            };
            let whole = fused.planes.iter().find(holds).unwrap_or(plane);
            let (mut bytes, mut runs, mut longest_run) = (0, 0, 0);
            for &(piece, count) in pieces.values() {
                let [own, piece] = [plane, whole].map(|plane| component.shape(plane, piece));
                let own = layers * count * own.window.len() as u64;
                (bytes, runs) = (bytes + own, runs + own.div_ceil(piece.run as u64));
                longest_run = longest_run.max(piece.run as u64);
            }
            let (layers, part, heads) = (share.layers.clone(), [index, part], heads.clone());
            let flow = Flow { ranks, layers, part, heads, bytes, runs, longest_run };
            flows.extend((bytes > 0).then_some(flow));
        }
    }
}
