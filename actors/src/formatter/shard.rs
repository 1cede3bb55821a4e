//! How a model is split over ranks, and what one rank holds.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::rows::{Stripe, TokenSplit};
use super::{Component, Model, Part, Retention};
use crate::{Error, limits};

/// How one group of ranks splits a model. Ranks count context ranks first, then tensor ranks:
/// `(stage * tp + tensor_rank) * cp + context_rank`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Parallelism {
    pub(crate) tp: u32,
    pub(crate) pp: u32,
    pub(crate) dp: u32,
    pub(crate) stage_layers: Option<Vec<u32>>,
    #[serde(default)]
    pub(crate) context: TokenSplit,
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
        Self { tp, pp, dp: 1, stage_layers: None, context: TokenSplit::NONE }
    }

    /// Splits each stage's ranks into `groups` that serve different requests. Heads are then
    /// divided among `tp / groups` ranks. Defaults to 1.
    #[must_use]
    pub fn attention_dp(self, groups: u32) -> Self {
        Self { dp: groups, ..self }
    }

    /// Context parallelism: multiplies the ranks by `cp`, and deals the tokens to those in turn,
    /// `interleave` at a time. That must divide a pool's block size. Defaults to 1 rank.
    ///
    /// A block, and so a key, then spans `cp` times the tokens that one slot holds. Windows and
    /// recurrent state keep every token, and are split by head over `tp * cp` ranks.
    #[must_use]
    pub fn context(self, cp: u32, interleave: u32) -> Self {
        let context = if cp == 1 { TokenSplit::NONE } else { TokenSplit { ranks: cp, interleave } };
        Self { context, ..self }
    }

    /// How many layers each stage has, where the stack deals them in another way.
    #[must_use]
    pub fn stage_layers(self, layers: impl IntoIterator<Item = u32>) -> Self {
        Self { stage_layers: Some(layers.into_iter().collect()), ..self }
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.tp.saturating_mul(self.pp).saturating_mul(self.context.ranks)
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

    /// Ranks that serve one request in one stage.
    pub(crate) fn stage_size(&self) -> u32 {
        self.width().saturating_mul(self.context.ranks.max(1))
    }

    /// Ranks in one attention-DP group.
    pub(crate) fn group_size(&self) -> usize {
        (self.stage_size() * self.pp) as usize
    }

    pub(super) fn stages(&self) -> impl Iterator<Item = Range<u32>> {
        self.stage_layers.iter().flatten().scan(0, |first, layers| {
            *first += layers;
            Some(*first - layers..*first)
        })
    }

    fn check_counts(&self) -> Result<(), Error> {
        let (Self { tp, pp, dp, .. }, refuse) = (self, |reason| Err(Error::Parallelism(reason)));
        let (TokenSplit { ranks: cp, interleave }, most) = (self.context, limits::RANKS);
        if !(1..=most as u32).contains(&self.ranks()) {
            let context = if cp == 1 { String::new() } else { format!(", cp={cp}") };
            return refuse(format!("tp={tp}{context} and pp={pp} must make 1 to {most} ranks"));
        }
        let longest = limits::BLOCKS as u32 / cp;
        if !(1..=longest).contains(&interleave) || (cp == 1 && interleave > 1) {
            return refuse(format!("with cp={cp}, the interleave must be 1 to {longest} tokens"));
        }
        if *dp == 0 || tp % dp != 0 {
            return refuse(format!("dp={dp} must divide tp={tp}"));
        }
        Ok(())
    }

    fn dp_group_of(&self, rank: u32) -> u32 {
        rank / self.context.ranks % self.tp / self.width()
    }
}

/// The layers, heads and tokens that one rank holds. [`Parallelism::shard`] makes one.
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
    /// hold copies of one head. This is for a part that grows with the prompt, or for any part
    /// without context parallelism.
    pub fn heads(&self, part: &Part) -> Range<u32> {
        self.heads_in(Retention::Paged, part)
    }

    /// The same for a part of any kind of component.
    pub fn heads_in(&self, retention: Retention, part: &Part) -> Range<u32> {
        let (column, columns) = self.column(retention.is_paged());
        overlapping(column, columns, part.heads())
    }

    /// The tokens that the rank holds of a component.
    pub(crate) fn stripe(&self, is_paged: bool) -> Stripe {
        let split = self.parallelism.context;
        if is_paged { Stripe { split, index: self.rank % split.ranks.max(1) } } else { Stripe::ALL }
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
        let (column, columns) = self.column(false);
        (self.stage() * columns + column) as usize
    }

    /// The rank's index among those that divide a component's heads, and their number.
    pub(super) fn column(&self, is_paged: bool) -> (u32, u32) {
        let sharing = self.stripe(is_paged).split.ranks.max(1);
        let columns = self.parallelism.stage_size() / sharing;
        (self.rank / sharing % columns, columns)
    }

    fn stage(&self) -> u32 {
        self.rank / self.parallelism.context.ranks.max(1) / self.parallelism.tp.max(1)
    }

    /// Also run on what peers send (S6).
    pub(crate) fn check(&self, model: &Model) -> Result<(), Error> {
        let refuse = |reason| Err(Error::Parallelism(reason));
        self.parallelism.check_counts()?;
        let (pp, ranks) = (self.parallelism.pp, self.parallelism.ranks());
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
        let TokenSplit { ranks: cp, interleave } = self.parallelism.context;
        let rows = model.components().iter().map(|it| it.retention().row_tokens());
        if let Some(row) = rows.filter(|&row| cp > 1 && !interleave.is_multiple_of(row)).max() {
            return refuse(format!(
                "the model keeps one row for {row} tokens, which an interleave of {interleave} would \
                 divide between ranks; use a multiple of {row}, in blocks at least as long"
            ));
        }
        for component in model.components() {
            let (name, retention) = (component.name(), component.retention());
            let (_, width) = self.column(retention.is_paged());
            let uneven = |part: &&Part| {
                !part.heads().is_multiple_of(width) && !width.is_multiple_of(part.heads())
            };
            if let Some(part) = component.parts().iter().find(uneven) {
                let heads = part.heads();
                let knob = if cp > 1 && !retention.is_paged() { "tp times cp" } else { "tp" };
                return refuse(format!(
                    "the {heads} heads of `{name}` cannot be split evenly over {width} ranks; \
                     use a {knob} that divides {heads} or is a multiple of it"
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
