//! The token axis: which rows of a component a rank holds, and which of them two ranks share.
//!
//! A row is one token, or in a compressed component several. It belongs to its last token.

use std::ops::Range;

use num_integer::Integer;
use serde::{Deserialize, Serialize};

use super::Retention;

/// How context parallelism deals tokens: `interleave` at a time, to `ranks` ranks in turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct TokenSplit {
    pub(crate) ranks: u32,
    pub(crate) interleave: u32,
}

impl TokenSplit {
    pub(crate) const NONE: Self = Self { ranks: 1, interleave: 1 };
}

impl Default for TokenSplit {
    fn default() -> Self {
        Self::NONE
    }
}

/// The prompt's tokens, or the rows of state, that a slot spans where a block spans `block`.
pub(super) fn slot_tokens(retention: Retention, block: u32, split: TokenSplit) -> u32 {
    match retention {
        Retention::Paged | Retention::Compressed { .. } => block,
        Retention::Window { .. } | Retention::Chunk { .. } => (block / split.ranks).max(1),
        Retention::State { rows } => rows,
    }
}

/// The rows that one of the context ranks holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stripe {
    pub(crate) split: TokenSplit,
    pub(crate) index: u32,
}

impl Stripe {
    pub(crate) const ALL: Self = Self { split: TokenSplit::NONE, index: 0 };

    /// The same tokens, counted in rows. A shard's check has made sure that no row is divided.
    pub(super) fn in_rows(self, row_tokens: u32) -> Self {
        let interleave = (self.split.interleave / row_tokens).max(1);
        Self { split: TokenSplit { interleave, ..self.split }, ..self }
    }

    /// How many of the rows below `row` it holds.
    pub(super) fn before(self, row: u32) -> u32 {
        if self.is_all() {
            return row;
        }
        let (rounds, rest) = row.div_rem(&self.period());
        let interleave = self.split.interleave;
        rounds * interleave + rest.saturating_sub(self.first()).min(interleave)
    }

    /// How far apart two of its rows lie in memory, when they are `step` apart in the prompt.
    pub(super) fn local_step(self, step: u32) -> u32 {
        step / self.step()
    }

    /// Whether the two have a row in common.
    pub(super) fn meets(self, other: Self) -> bool {
        let common = i64::from(self.period().gcd(&other.period()));
        let starts_within = |a: Self, b: Self| {
            let distance = i64::from(a.first()) - i64::from(b.first());
            distance.rem_euclid(common) < i64::from(b.split.interleave)
        };
        starts_within(self, other) || starts_within(other, self)
    }

    fn is_all(self) -> bool {
        self.split.ranks == 1
    }

    fn period(self) -> u32 {
        self.split.ranks * self.split.interleave
    }

    fn first(self) -> u32 {
        self.index * self.split.interleave
    }

    /// Single rows are evenly spaced, so that one stride covers many. Longer groups are contiguous.
    fn step(self) -> u32 {
        if self.split.interleave == 1 { self.split.ranks } else { 1 }
    }

    /// Its first row from `row` on, and the end of that row's group.
    fn group_from(self, row: u32) -> Range<u32> {
        let start = row - row % self.period() + self.first();
        let start = start + if row >= start + self.split.interleave { self.period() } else { 0 };
        start.max(row)..start + self.split.interleave
    }
}

/// The rows of one component that both a source and a target hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Selection {
    pub(super) row_tokens: u32,
    stripes: [Stripe; 2],
}

/// Evenly spaced rows that lie in one block at both ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Piece {
    pub(super) first: u32,
    pub(super) count: u32,
    pub(super) step: u32,
}

impl Piece {
    /// The row after its last.
    pub(super) fn end(self) -> u32 {
        self.first + (self.count - 1) * self.step + 1
    }
}

impl Selection {
    pub(super) const EVERY_TOKEN: Self = Self { row_tokens: 1, stripes: [Stripe::ALL; 2] };

    pub(super) fn new(row_tokens: u32, stripes: [Stripe; 2]) -> Self {
        Self { row_tokens, stripes: stripes.map(|stripe| stripe.in_rows(row_tokens)) }
    }

    /// The rows whose last token is one of `tokens`, whoever holds them.
    pub(super) fn rows_of(self, tokens: Range<u32>) -> Range<u32> {
        tokens.start / self.row_tokens..tokens.end / self.row_tokens
    }

    pub(super) fn last_token(self, row: u32) -> u32 {
        row * self.row_tokens + (self.row_tokens - 1)
    }

    /// How many of its rows end in `tokens`.
    pub(super) fn count(self, tokens: Range<u32>) -> u64 {
        let Range { start, end } = self.rows_of(tokens);
        (self.before(end) - self.before(start.min(end))).into()
    }

    /// The first piece among `rows`, where the two ends have blocks of so many tokens.
    pub(super) fn first_piece(self, rows: Range<u32>, blocks: [u32; 2]) -> Option<Piece> {
        let (mut first, mut end, mut step) = (rows.start, rows.end, 1);
        if self.stripes != [Stripe::ALL; 2] {
            let groups = loop {
                let groups = self.stripes.map(|stripe| stripe.group_from(first));
                let later = groups[0].start.max(groups[1].start);
                if later == first || later >= end {
                    first = later;
                    break groups;
                }
                first = later;
            };
            for (stripe, group) in self.stripes.into_iter().zip(groups) {
                step = step.lcm(&stripe.step());
                end = if stripe.split.interleave > 1 { end.min(group.end) } else { end };
            }
        }
        if first >= end {
            return None;
        }
        let token = self.last_token(first);
        let block_end = |block: u32| (token - token % block + block) / self.row_tokens;
        let end = end.min(block_end(blocks[0])).min(block_end(blocks[1]));
        Some(Piece { first, count: (end - first).div_ceil(step), step })
    }

    /// All the pieces among `rows`.
    pub(super) fn pieces(self, rows: Range<u32>, blocks: [u32; 2]) -> impl Iterator<Item = Piece> {
        let next = move |piece: &Piece| self.first_piece(piece.end()..rows.end, blocks);
        std::iter::successors(self.first_piece(rows.start..rows.end, blocks), next)
    }

    /// The pattern repeats, so the work does not grow with the prompt.
    fn before(self, row: u32) -> u32 {
        let [mut short, mut long] = self.stripes;
        if short.period() > long.period() {
            (short, long) = (long, short);
        }
        if short.is_all() {
            return long.before(row);
        }
        let within = |end: u32| -> u32 {
            let common = |start: u32| {
                short.before(end.min(start + long.split.interleave)) - short.before(start)
            };
            (long.first()..end).step_by(long.period() as usize).map(common).sum()
        };
        match u32::try_from(u64::from(short.period()).lcm(&long.period().into())) {
            Ok(period) if period <= row => row / period * within(period) + within(row % period),
            _ => within(row),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stripes() -> impl Strategy<Value = Stripe> {
        (1..6_u32, 1..7_u32, 0..60_u32).prop_map(|(ranks, interleave, index)| match ranks {
            1 => Stripe::ALL,
            _ => Stripe { split: TokenSplit { ranks, interleave }, index: index % ranks },
        })
    }

    fn holds(Stripe { split, index }: Stripe, row: u32) -> bool {
        row / split.interleave % split.ranks == index
    }

    proptest! {
        #[test]
        fn pieces_and_counts_are_those_of_a_search(
            ours in stripes(),
            theirs in stripes(),
            blocks in [1..40_u32, 1..40_u32],
            start in 0..300_u32,
            len in 0..900_u32,
        ) {
            let both = |row: &u32| holds(ours, *row) && holds(theirs, *row);
            let (selection, rows) = (Selection::new(1, [ours, theirs]), start..start + len);
            let expected: Vec<_> = rows.clone().filter(both).collect();
            let pieces = selection.pieces(rows.clone(), blocks);
            let found = pieces.flat_map(|it| (it.first..it.end()).step_by(it.step as usize));
            prop_assert_eq!(&found.collect::<Vec<_>>(), &expected);
            prop_assert_eq!(selection.count(rows), expected.len() as u64);
            prop_assert_eq!(ours.meets(theirs), (0..900).any(|row| both(&row)));
        }
    }

    #[test]
    fn tokens_that_are_dealt_singly_make_one_piece_a_block() {
        let third = Stripe { split: TokenSplit { ranks: 4, interleave: 1 }, index: 2 };
        let pieces: Vec<_> =
            Selection::new(1, [Stripe::ALL, third]).pieces(0..23, [16, 64]).collect();
        let piece = |first, count| Piece { first, count, step: 4 };
        assert_eq!(pieces, [piece(2, 4), piece(18, 2)]);
    }
}
