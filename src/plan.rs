//! Who would send what to whom, worked out without an engine or a pool.

use std::ops::Range;

use kvferry_actors::formatter::{Flow, Group, plan_groups};

use crate::{Error, Layout, Model, Parallelism};

/// One end of a [`Plan`]: a group of ranks and the shape of their pools.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PlanSide {
    parallelism: Parallelism,
    block_tokens: u32,
    layout: Layout,
}

impl PlanSide {
    /// Ranks that split a model by `parallelism`, and keep `block_tokens` tokens in a block.
    pub fn new(parallelism: Parallelism, block_tokens: u32) -> Self {
        Self { parallelism, block_tokens, layout: Layout::default() }
    }

    /// The pools' memory order. Defaults to [`Layout::Nhd`].
    #[must_use]
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    fn group(&self, model: &Model, tokens: u32) -> Result<Group, Error> {
        Group::new(model, &self.parallelism, (self.block_tokens, self.layout), tokens)
    }
}

/// The transfers that engines would make for one whole request.
///
/// Under attention DP the request goes from the first group of one side to the first of the
/// other. Where several sources hold a head, this is the first request's choice; later requests
/// take the others in turn.
///
/// ```
/// use kvferry::{Model, Parallelism, Plan, PlanSide};
///
/// let model = Model::load("llama-3.1-8b", None)?;
/// let prefill = PlanSide::new(Parallelism::new(2, 2), 16);
/// let decode = PlanSide::new(Parallelism::new(4, 1), 64);
/// let plan = Plan::new(&model, &prefill, &decode, 1000)?;
/// assert_eq!(plan.transfers.len(), 8);
/// assert_eq!(plan.total_bytes, 1000 * model.bytes_per_token());
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// One for each pair of ranks between which bytes move, by source and then by target.
    pub transfers: Vec<PlannedTransfer>,
    /// The bytes of all the transfers. This counts every copy, where several targets hold the same
    /// head.
    pub total_bytes: u64,
}

/// What one source rank sends to one target rank.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlannedTransfer {
    /// The source's rank, counted from 0 on its side.
    pub source: u32,
    /// The target's rank, counted from 0 on its side.
    pub target: u32,
    /// The model's layers that both run.
    pub layers: Range<u32>,
    /// The bytes of all the parts.
    pub bytes: u64,
    /// What is sent, in the model's order of components and parts.
    pub parts: Vec<PlannedPart>,
}

/// One part of a component, such as K of `attention`, in a [`PlannedTransfer`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlannedPart {
    /// The component's name.
    pub component: String,
    /// The part's name.
    pub part: String,
    /// The heads that are sent, counted over the whole model.
    pub heads: Range<u32>,
    /// Their bytes, in all the layers.
    pub bytes: u64,
    /// How many runs the bytes make. A run is contiguous in both pools, and lies in one layer and
    /// one block of each.
    pub runs: u64,
    /// Bytes in the longest run. A partly filled block has shorter ones.
    pub longest_run: u64,
}

impl Plan {
    /// Plans a request for the first `tokens` tokens of a prompt, with every component.
    ///
    /// # Errors
    /// Fails if a side cannot split or lay out the model, if `tokens` is 0 or more than an engine
    /// takes, or if over 65,536 pairs of ranks would deal with each other.
    pub fn new(
        model: &Model,
        sources: &PlanSide,
        targets: &PlanSide,
        tokens: u32,
    ) -> Result<Self, Error> {
        let groups = [sources.group(model, tokens)?, targets.group(model, tokens)?];
        let flows = plan_groups(model, groups.each_ref(), tokens)?;
        let total_bytes = flows.iter().try_fold(0_u64, |sum, flow| sum.checked_add(flow.bytes));
        let too_large = || Error::Blocks("they come to over 2^64 bytes; use fewer tokens".into());
        let total_bytes = total_bytes.ok_or_else(too_large)?;
        let pairs = flows.chunk_by(|a, b| a.ranks == b.ranks);
        Ok(Self { transfers: pairs.map(|flows| transfer(model, flows)).collect(), total_bytes })
    }
}

fn transfer(model: &Model, flows: &[Flow]) -> PlannedTransfer {
    let part = |flow: &Flow| {
        let component = &model.components()[flow.part[0]];
        PlannedPart {
            component: component.name().into(),
            part: component.parts()[flow.part[1]].name().into(),
            heads: flow.heads.clone(),
            bytes: flow.bytes,
            runs: flow.runs,
            longest_run: flow.longest_run,
        }
    };
    let [source, target] = flows[0].ranks;
    PlannedTransfer {
        source,
        target,
        layers: flows[0].layers.clone(),
        bytes: flows.iter().map(|flow| flow.bytes).sum(),
        parts: flows.iter().map(part).collect(),
    }
}
