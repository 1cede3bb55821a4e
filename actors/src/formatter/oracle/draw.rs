//! Random models, groups and requests.

use std::ops::Range;

use fastrand::Rng;

use crate::{Component, Dtype, Layout, Model, Packing, Parallelism, Part, Retention};

#[derive(Debug)]
pub(super) struct Case {
    pub(super) model: Model,
    pub(super) source: Group,
    pub(super) target: Group,
    /// Whether the request names each component.
    pub(super) wanted: Vec<bool>,
}

#[derive(Debug)]
pub(super) struct Group {
    pub(super) parallelism: Parallelism,
    /// Ranks that divide the heads, and how many such sets a stage has.
    pub(super) width: u32,
    pub(super) dp: u32,
    /// Ranks that divide the tokens, and how many each takes at a time.
    pub(super) cp: u32,
    interleave: u32,
    /// The stage that runs each layer.
    pub(super) stage_of: Vec<u32>,
    /// The tokens that a block spans, over all of those ranks.
    pub(super) block: u32,
    /// `None` for strides of no named layout.
    pub(super) layout: Option<Layout>,
    /// What the group offers or asks for.
    pub(super) tokens: Range<u32>,
    pub(super) windows_from: u32,
}

impl Case {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        // Most cases are tiny. A few have enough boxes, or long enough ones, for a cursor to cut.
        let (many_boxes, long_boxes) = (rng.u32(..150) == 0, rng.u32(..150) == 0);
        let large = many_boxes || long_boxes;
        let layers = if large { 2 } else { rng.u32(1..=6) };
        let [mut source, mut target] = [(); 2].map(|()| Group::draw(rng, layers, large));
        if long_boxes {
            (source.block, target.block) = (8, 12);
        } else if many_boxes {
            source.block = 1;
        }

        let start = target.block * rng.u32(..3);
        let end =
            start + if many_boxes && !long_boxes { 1100 } else { rng.u32(1..=18 * target.cp) };
        target.tokens = start..end;
        let offered = source.block * rng.u32(..=start / source.block);
        source.tokens =
            offered..if rng.u32(..4) == 0 { rng.u32(offered + 1..end + 9) } else { end };
        if rng.bool() {
            target.windows_from = target.block * rng.u32(..=(end - 1) / target.block);
            let latest = target.windows_from.min(source.tokens.end - 1);
            source.windows_from = source.block * rng.u32(..=latest / source.block);
        }

        let count = if large { 1 } else { rng.u32(1..=3) };
        let components: Vec<_> = (0..count)
            .map(|index| component(rng, index, layers, [&source, &target], large, long_boxes))
            .collect();
        let wanted = components.iter().map(|_| rng.u32(..6) > 0).collect();
        Self { model: Model::new("drawn", layers, components).unwrap(), source, target, wanted }
    }
}

impl Group {
    fn draw(rng: &mut Rng, layers: u32, alone: bool) -> Self {
        let [width, dp, pp, cp] = match rng.u32(..3) {
            _ if alone => [1; 4],
            0 => [pick(rng, &[1, 1, 2, 3]), rng.u32(1..=2), rng.u32(1..=2), rng.u32(2..=4)],
            _ => [pick(rng, &[1, 2, 3, 4, 6]), pick(rng, &[1, 1, 2, 3]), rng.u32(1..=3), 1],
        };
        let held: u32 = pick(rng, &[1, 2, 3, 4, 5, 8]);
        let interleave =
            pick(rng, &Vec::from_iter((1..=held).filter(|it| held.is_multiple_of(*it))));
        let mut parallelism =
            Parallelism::new(width * dp, pp).attention_dp(dp).context(cp, interleave);
        let even = rng.bool();
        let mut stage_of: Vec<u32> =
            (0..layers).map(|layer| if even { layer % pp } else { rng.u32(..pp) }).collect();
        stage_of.sort_unstable();
        if !even {
            let count = |stage| stage_of.iter().filter(|&&own| own == stage).count() as u32;
            parallelism = parallelism.stage_layers((0..pp).map(count));
        }
        let named = pick(rng, &Layout::all().collect::<Vec<_>>());
        let (block, layout) = (held * cp, (rng.u32(..4) > 0).then_some(named));
        Self {
            parallelism,
            width,
            dp,
            cp,
            interleave,
            stage_of,
            block,
            layout,
            tokens: 0..0,
            windows_from: 0,
        }
    }

    pub(super) fn ranks_of(&self, dp_group: u32) -> Vec<u32> {
        let member = |rank: &u32| rank / self.cp / self.width % self.dp == dp_group;
        (0..self.parallelism.ranks()).filter(member).collect()
    }

    pub(super) fn layers(&self, rank: u32, component: &Component) -> Vec<u32> {
        let runs =
            |layer: &u32| self.stage_of[*layer as usize] == rank / (self.cp * self.width * self.dp);
        component.layers().iter().copied().filter(runs).collect()
    }

    /// The ranks that divide a component's tokens, and those that divide its heads.
    fn dividers(&self, retention: Retention) -> (u32, u32) {
        match retention {
            Retention::Paged | Retention::Compressed { .. } => (self.cp, self.width),
            _ => (1, self.cp * self.width),
        }
    }

    pub(super) fn heads(&self, rank: u32, component: &Component, part: &Part) -> Vec<u32> {
        let (cp, width) = self.dividers(component.retention());
        let (column, heads) = (rank / cp % width, part.heads());
        let holds = |head: &u32| match heads >= width {
            true => head / (heads / width) == column,
            false => column / (width / heads) == *head,
        };
        (0..heads).filter(holds).collect()
    }

    /// The tokens, or rows of state, that a slot spans.
    pub(super) fn span(&self, component: &Component) -> u32 {
        match component.retention() {
            Retention::State { rows } => rows,
            retention => self.block / self.cp * self.dividers(retention).0,
        }
    }

    pub(super) fn rows(&self, component: &Component) -> u32 {
        let held = self.span(component) / self.dividers(component.retention()).0;
        held.div_ceil(row_tokens(component))
    }

    /// The last token of each row that `rank` has in the slot of the prompt's `nth` block.
    pub(super) fn held(
        &self,
        rank: u32,
        component: &Component,
        nth: u32,
    ) -> impl Iterator<Item = u32> {
        let (span, (cp, _)) = (self.span(component), self.dividers(component.retention()));
        let is_dealt = move |token: &u32| token / self.interleave % cp == rank % cp;
        let row = row_tokens(component);
        (nth * span..(nth + 1) * span).filter(is_dealt).filter(move |token| (token + 1) % row == 0)
    }

    /// The tokens, or rows, that the group names of a component.
    pub(super) fn live(&self, component: &Component) -> Range<u32> {
        let Range { start, end } = self.tokens;
        match component.retention() {
            Retention::Paged | Retention::Compressed { .. } => start..end,
            Retention::Chunk { tokens } => {
                let first = (0..end).rfind(|token| token % tokens == 0).unwrap();
                first.max(self.windows_from)..end
            }
            Retention::Window { tokens } => (end - tokens.min(end)).max(self.windows_from)..end,
            Retention::State { rows } => 0..rows,
        }
    }
}

fn component(
    rng: &mut Rng,
    index: u32,
    layers: u32,
    groups: [&Group; 2],
    large: bool,
    long_heads: bool,
) -> Component {
    let stays_whole = |row: &u32| groups.iter().all(|it| it.cp == 1 || it.interleave % row == 0);
    let rows: Vec<u32> = [2, 3, 4, 7].into_iter().filter(stays_whole).collect();
    let retention = match rng.u32(..7) {
        0 if !large => Retention::Window { tokens: rng.u32(1..=20) },
        1 if !large => Retention::State { rows: rng.u32(1..=3) },
        2 if !large => Retention::Chunk { tokens: rng.u32(1..=12) },
        3 | 4 if !large && !rows.is_empty() => Retention::Compressed { tokens: pick(rng, &rows) },
        _ => Retention::Paged,
    };
    let packing =
        pick(rng, &[Packing::Attention, Packing::Attention, Packing::Row, Packing::Block]);
    let widths = groups.map(|group| group.dividers(retention).1);
    let splits = |&heads: &u32| widths.iter().all(|width| heads % width == 0 || width % heads == 0);
    let head_counts: Vec<u32> = [1, 2, 3, 4, 6, 12].into_iter().filter(splits).collect();
    let candle = groups.iter().any(|group| group.layout == Some(Layout::Candle));
    let shared_heads = pick(rng, &head_counts);
    let parts: Vec<_> = (0..if large { 1 } else { rng.u32(1..=3) })
        .map(|part| {
            let dtype = pick(rng, &[Dtype::F32, Dtype::Bf16, Dtype::Fp8E4m3]);
            let attention = packing == Packing::Attention;
            let heads = if attention { shared_heads } else { pick(rng, &head_counts) };
            let (heads, dim, dtype) = if long_heads {
                (1, 6000, Dtype::F32)
            } else if candle && attention && part == 0 {
                (heads, 16 / dtype.bytes() * rng.u32(1..=3), dtype)
            } else {
                (heads, pick(rng, &[1, 2, 3, 4, 6, 8]), dtype)
            };
            Part::new(format!("part{part}"), heads, dim, dtype)
        })
        .collect();
    let certain = rng.u32(..layers);
    let held: Vec<_> = (0..layers).filter(|&l| large || l == certain || rng.bool()).collect();
    Component::new(format!("component{index}"), retention, held, packing, parts)
}

fn row_tokens(component: &Component) -> u32 {
    if let Retention::Compressed { tokens } = component.retention() { tokens } else { 1 }
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
