//! How a model is split over ranks, and what one rank holds.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Component, Model, Part};
use crate::{Error, limits};

/// How one group of ranks splits a model. Ranks count tensor ranks first: `stage * tp + index`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Parallelism {
    pub(crate) tp: u32,
    pub(crate) pp: u32,
    pub(crate) dp: u32,
    pub(crate) stage_layers: Option<Vec<u32>>,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self::new(1, 1)
    }
}

impl Parallelism {
    /// `tp` tensor-parallel ranks in each of `pp` pipeline stages. Layers are dealt evenly, and
    /// the first stages take what is left over.
    pub fn new(tp: u32, pp: u32) -> Self {
        Self { tp, pp, dp: 1, stage_layers: None }
    }

    /// Splits each stage's ranks into `groups` that serve different requests. Heads are then
    /// divided among `tp / groups` ranks. Defaults to 1.
    #[must_use]
    pub fn attention_dp(self, groups: u32) -> Self {
        Self { dp: groups, ..self }
    }

    /// How many layers each stage has, where the stack deals them in another way.
    #[must_use]
    pub fn stage_layers(self, layers: impl IntoIterator<Item = u32>) -> Self {
        Self { stage_layers: Some(layers.into_iter().collect()), ..self }
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.tp.saturating_mul(self.pp)
    }

    /// The ranks that together hold a request, for each attention-DP group. A
    /// hint lists the addresses of one of these, in this order. There are none if
    /// [`shard`](Self::shard) would refuse these numbers of ranks and groups.
    pub fn dp_groups(&self) -> Vec<Vec<u32>> {
        if self.check_counts().is_err() {
            return Vec::new();
        }
        let members =
            |group| (0..self.ranks()).filter(move |&rank| self.dp_group_of(rank) == group);
        (0..self.dp).map(|group| members(group).collect()).collect()
    }

    /// What `rank` holds of `model`.
    pub fn shard(&self, model: &Model, rank: u32) -> Result<Shard, Error> {
        let (layers, pp) = (model.layers(), self.pp.clamp(1, limits::RANKS as u32));
        let even = || (0..pp).map(|stage| layers / pp + u32::from(stage < layers % pp)).collect();
        let stage_layers = Some(self.stage_layers.clone().unwrap_or_else(even));
        let shard = Shard { parallelism: Self { stage_layers, ..*self }, rank };
        shard.check(model)?;
        Ok(shard)
    }

    /// Ranks among which one request's heads are divided.
    pub(crate) fn width(&self) -> u32 {
        self.tp.checked_div(self.dp).unwrap_or(0).max(1)
    }

    /// Ranks in one attention-DP group.
    pub(crate) fn group_size(&self) -> usize {
        (self.width() * self.pp) as usize
    }

    pub(super) fn stages(&self) -> impl Iterator<Item = Range<u32>> {
        self.stage_layers.iter().flatten().scan(0, |first, layers| {
            *first += layers;
            Some(*first - layers..*first)
        })
    }

    fn check_counts(&self) -> Result<(), Error> {
        let (Self { tp, pp, dp, .. }, refuse) = (self, |reason| Err(Error::Parallelism(reason)));
        if !(1..=limits::RANKS as u32).contains(&self.ranks()) {
            return refuse(format!("tp={tp} and pp={pp} must make 1 to {} ranks", limits::RANKS));
        }
        if *dp == 0 || tp % dp != 0 {
            return refuse(format!("dp={dp} must divide tp={tp}"));
        }
        Ok(())
    }

    fn dp_group_of(&self, rank: u32) -> u32 {
        rank % self.tp / self.width()
    }
}

/// The layers and heads that one rank holds. [`Parallelism::shard`] makes one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub(crate) parallelism: Parallelism,
    pub(crate) rank: u32,
}

impl Shard {
    /// The rank, counted from 0 in its own group.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The model's layers that the rank runs.
    pub fn layers(&self) -> Range<u32> {
        self.parallelism.stages().nth(self.stage() as usize).unwrap_or(0..0)
    }

    /// The heads of `part` that the rank holds. With more ranks than heads, neighbouring ranks
    /// hold copies of one head.
    pub fn heads(&self, part: &Part) -> Range<u32> {
        overlapping(self.column(), self.parallelism.width(), part.heads())
    }

    pub(crate) fn parallelism(&self) -> &Parallelism {
        &self.parallelism
    }

    /// The layers of `component` that the rank holds.
    pub(crate) fn layers_of<'a>(&self, component: &'a Component) -> &'a [u32] {
        let (all, held) = (component.layers(), self.layers());
        let [start, end] = [held.start, held.end].map(|at| all.partition_point(|&l| l < at));
        &all[start..end]
    }

    pub(crate) fn dp_group(&self) -> u32 {
        self.parallelism.dp_group_of(self.rank)
    }

    /// The rank's index in its attention-DP group, which is its index in a hint.
    pub(crate) fn position(&self) -> usize {
        (self.stage() * self.parallelism.width() + self.column()) as usize
    }

    /// The rank's index among those that divide the heads.
    pub(super) fn column(&self) -> u32 {
        self.rank % self.parallelism.width()
    }

    fn stage(&self) -> u32 {
        self.rank / self.parallelism.tp.max(1)
    }

    /// Also run on what peers send (S6).
    pub(crate) fn check(&self, model: &Model) -> Result<(), Error> {
        let refuse = |reason| Err(Error::Parallelism(reason));
        self.parallelism.check_counts()?;
        let (pp, ranks) = (self.parallelism.pp, self.parallelism.ranks());
        let width = self.parallelism.width();
        if self.rank >= ranks {
            return refuse(format!("rank {} must be below the {ranks} ranks", self.rank));
        }
        let stages = self.parallelism.stage_layers.as_deref().unwrap_or_default();
        let dealt: u64 = stages.iter().map(|&layers| u64::from(layers)).sum();
        if stages.len() != pp as usize || dealt != u64::from(model.layers()) {
            let (given, layers) = (stages.len(), model.layers());
            return refuse(format!(
                "{given} stages with {dealt} layers were given, for pp={pp} and {layers} layers"
            ));
        }
        for component in model.components() {
            let uneven = |part: &&Part| {
                !part.heads().is_multiple_of(width) && !width.is_multiple_of(part.heads())
            };
            if let Some(part) = component.parts().iter().find(uneven) {
                let (name, heads) = (component.name(), part.heads());
                return refuse(format!(
                    "the {heads} heads of `{name}` cannot be split evenly over {width} ranks; \
                     use a tp that divides {heads} or is a multiple of it"
                ));
            }
        }
        Ok(())
    }
}

/// Cuts one whole into `pieces` and again into `others`, and returns the others that overlap
/// piece `index`.
pub(super) fn overlapping(index: u32, pieces: u32, others: u32) -> Range<u32> {
    let [index, pieces, others] = [index, pieces, others].map(u64::from);
    (index * others / pieces) as u32..((index + 1) * others).div_ceil(pieces) as u32
}
