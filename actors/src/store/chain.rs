//! Turns a request's keys into the blocks of a store, to look them up or to claim them.

use std::sync::Arc;

use super::Store;
use super::checkpoint::Checkpoints;
use super::hold::{Block, Hold, Part};
use super::index::{Index, Kind, Link, digest};
use crate::Tier;
use crate::formatter::BlockTable;

/// How much of a prompt a store can deliver.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lookup {
    /// How many of the first keys it has.
    pub blocks: u32,
    /// The tokens that need not be computed. For a rank with windows or recurrent state, they end
    /// with the last of the `checkpoints`.
    pub usable_tokens: u32,
    /// The positions in the prompt, within those blocks, for which it has the windows and state. They
    /// rise. A group's usable prefix ends at the last that every rank has.
    pub checkpoints: Vec<u32>,
}

/// Whether to claim the checkpoint at a request's last token.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum WithCheckpoint {
    No,
    IfStored,
    Yes,
}

impl WithCheckpoint {
    pub(crate) fn if_stored(is_wanted: bool) -> Self {
        if is_wanted { Self::IfStored } else { Self::No }
    }
}

/// What [`Store::claim`] found.
pub(crate) struct Claimed {
    pub(crate) hold: Hold,
    /// Whether each key is stored.
    pub(crate) held: Vec<bool>,
    /// Whether the store has what was asked of a checkpoint, which may be nothing.
    pub(crate) has_state: bool,
}

/// A request's keys, hashed before the lock is taken.
struct Chain<'a> {
    table: &'a BlockTable,
    links: Vec<Link<'a>>,
}

impl<'a> Chain<'a> {
    fn new(table: &'a BlockTable) -> Self {
        let link = |key| Link { digest: digest(key), key, kind: Kind::Block };
        Self { table, links: table.keys.iter().map(link).collect() }
    }

    /// The token after the last that is wanted of a key's block.
    fn end_of(&self, key: usize) -> u32 {
        self.table.extent(self.table.key_tokens).tokens_of_key(key as u32).end
    }

    fn tokens_of(&self, key: usize) -> u32 {
        (self.end_of(key) - 1) % self.table.key_tokens + 1
    }

    fn stored_prefix(&self, index: &Index) -> usize {
        let is_stored = |&(key, link): &(usize, &Link<'_>)| {
            index.home_of(&link.digest, self.tokens_of(key)).is_some()
        };
        self.links.iter().enumerate().take_while(is_stored).count()
    }

    fn has_checkpoint(&self, key: usize, checkpoints: &Checkpoints, index: &Index) -> bool {
        let mut pieces = checkpoints.pieces(&self.links[key], self.end_of(key));
        pieces.all(|(_, piece)| index.home_of(&piece.digest, 1).is_some())
    }
}

impl Store {
    /// The fastest tier that has each key. A query claims nothing, and does not delay eviction.
    pub(crate) fn query<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Vec<Option<Tier>> {
        let digests: Vec<_> = keys.map(digest).collect();
        let state = self.lock();
        digests.iter().map(|digest| Some(state.index.home_of(digest, 1)?.tier)).collect()
    }

    /// As a query, it is not a use.
    pub(crate) fn lookup(&self, table: &BlockTable) -> Lookup {
        let chain = Chain::new(table);
        let state = self.lock();
        let blocks = chain.stored_prefix(&state.index);
        let mut ends = (0..blocks).map(|key| chain.end_of(key));
        let checkpoints: Vec<_> = (self.checkpoints.iter())
            .flat_map(|it| (0..blocks).filter(|&key| chain.has_checkpoint(key, it, &state.index)))
            .map(|key| chain.end_of(key))
            .collect();
        let end =
            if self.checkpoints.is_some() { checkpoints.last().copied() } else { ends.next_back() };
        let usable_tokens = end.map_or(0, |end| end - table.tokens.start);
        Lookup { blocks: blocks as u32, usable_tokens, checkpoints }
    }

    /// Whether the table asks for a window or state of which this rank holds a part.
    pub(crate) fn is_state_wanted(&self, table: &BlockTable) -> bool {
        self.checkpoints.as_ref().is_some_and(|it| it.is_any_named(table))
    }

    /// Claims and uses a request's keys.
    pub(crate) fn claim(self: &Arc<Self>, table: &BlockTable, with: WithCheckpoint) -> Claimed {
        self.claim_keys(table, with, true)
    }

    /// A peer leaves out the keys that it has, so its request says nothing about chains.
    pub(crate) fn claim_for_peer(self: &Arc<Self>, table: &BlockTable) -> Claimed {
        self.claim_keys(table, WithCheckpoint::if_stored(self.is_state_wanted(table)), false)
    }

    fn claim_keys(
        self: &Arc<Self>,
        table: &BlockTable,
        with: WithCheckpoint,
        is_chain: bool,
    ) -> Claimed {
        let (mut chain, keys) = (Chain::new(table), table.keys.len());
        let checkpoint = self.checkpoints.as_ref().zip(keys.checked_sub(1));
        let checkpoint = checkpoint.filter(|_| with != WithCheckpoint::No);
        let mut parts: Vec<_> =
            (0..keys).map(|key| (Part::Key(key as u32), chain.tokens_of(key))).collect();
        let mut state = self.lock();
        let has_state =
            checkpoint.is_none_or(|(it, last)| chain.has_checkpoint(last, it, &state.index));
        if let Some((checkpoints, last)) =
            checkpoint.filter(|_| has_state || with == WithCheckpoint::Yes)
        {
            let (link, tokens) = (chain.links[last], chain.tokens_of(last));
            for (piece, link) in checkpoints.pieces(&link, table.tokens.end) {
                if !has_state {
                    state.index.drop_piece(&link.digest);
                }
                parts.push((Part::Piece(piece), tokens));
                chain.links.push(link);
            }
        }
        let ids = state.index.claim(&chain.links, is_chain);
        let block = |(id, (part, tokens))| Block { part, id, tokens, is_loading: false };
        let blocks: Vec<_> = ids.into_iter().zip(parts).map(block).collect();
        let is_held = |block: &Block| state.index.entry(block.id).home_of(block.tokens).is_some();
        let held = blocks[..keys].iter().map(is_held).collect();
        let clearings = self.clearings();
        drop(state);
        Claimed { hold: Hold::new(self, blocks, clearings), held, has_state }
    }
}
