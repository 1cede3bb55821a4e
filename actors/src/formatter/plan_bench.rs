//! The planning that the sessions do for one request, without the sessions, for benchmarks.

use std::hint::black_box;

use super::{BlockTable, Extent, Group, Model, Plan, Share, counterparts, covers_exactly};
use crate::Error;

/// One request between two groups. Nothing is cached, as for the first between two peers.
#[derive(Debug)]
pub struct PlanBench<'a> {
    /// The model.
    pub model: &'a Model,
    /// The sources and the targets.
    pub groups: [&'a Group; 2],
    /// What every source offers.
    pub offer: &'a BlockTable,
    /// What every target asks for.
    pub request: &'a BlockTable,
}

impl PlanBench<'_> {
    /// Does one source's part, for all of its targets. Returns the bytes that it would send.
    pub fn source(&self, position: usize) -> Result<u64, Error> {
        let Self { model, groups: [from, to], offer, request } = *self;
        let (own, extent, mut bytes) = (from.side(position), self.extent(), 0);
        offer.check(model, own.layout)?;
        for target in counterparts(own.shard, to.parallelism()).into_iter().map(|at| to.side(at)) {
            request.check_bounds(model, target.layout)?;
            let share = Share::new(model, own.shard, target.shard, 0);
            let plan = black_box(Plan::packing(model, &share, [own, target]));
            let found = black_box(offer.find(request, model, &share));
            let blocks = found.blocks(offer, &extent, u32::MAX);
            bytes += plan.cost(&extent, &request.slots).bytes(&extent, blocks, found.state);
        }
        Ok(bytes)
    }

    /// Does one target's part, for all of its sources. Returns the bytes that it would expect.
    pub fn target(&self, position: usize) -> Result<u64, Error> {
        let Self { model, groups: [from, to], request, .. } = *self;
        let (own, extent) = (to.side(position), self.extent());
        request.check(model, own.layout)?;
        let sources = counterparts(own.shard, from.parallelism()).into_iter();
        let shares: Vec<_> =
            sources.map(|at| Share::new(model, &from.shards[at], own.shard, 0)).collect();
        black_box(covers_exactly(model, own.shard, &shares.iter().collect::<Vec<_>>()));
        let plans = shares.iter().map(|share| black_box(Plan::unpacking(model, share, own)));
        let costs = plans.map(|plan| plan.cost(&extent, &request.slots));
        Ok(costs.map(|cost| cost.bytes(&extent, extent.blocks(), true)).sum())
    }

    fn extent(&self) -> Extent {
        self.request.extent(self.groups[1].block_tokens())
    }
}
