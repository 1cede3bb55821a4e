//! Divides a delivery between this rank's store and its peers, and joins their results (S1).

use std::ops::Range;

use super::{BlockTable, Component, Extent, Model};

/// Who delivers what. Blocks are the target's, counted from the request's first.
#[derive(Debug)]
pub(crate) struct Split {
    extent: Extent,
    /// The keys that the store delivers.
    pub(crate) local_keys: Vec<u32>,
    /// The blocks that peers deliver.
    remote_blocks: Vec<u32>,
}

impl Split {
    /// The store delivers the prefix that it has `held`. Nothing delivers the rest.
    pub(crate) fn local(extent: Extent, held: &[bool]) -> Self {
        let local_keys = (0..).zip(held).map_while(|(key, &held)| held.then_some(key)).collect();
        Self { extent, local_keys, remote_blocks: Vec::new() }
    }

    /// Also returns the request for the peers, which is `table` with the store's part cut out.
    /// That part includes the windows and state if the store `has_state`.
    ///
    /// It is cut only where a key, a block and every row end, so a block has one writer. Its tokens
    /// keep their end, to which windows and state belong, and their start moves up to close the gaps.
    pub(crate) fn mixed(
        model: &Model,
        (table, target_block): (&BlockTable, u32),
        (held, has_state): (&[bool], bool),
    ) -> (Self, BlockTable) {
        let (extent, Range { start, end }) = (table.extent(target_block), table.tokens.clone());
        let wants_state = table.names_state(model) && !has_state;
        let mut split = Self { extent, local_keys: Vec::new(), remote_blocks: Vec::new() };
        let (mut is_remote, mut remote_tokens, mut remote_end) = (Vec::new(), 0, 0);
        let (mut first_key, mut first_token) = (0, start);
        for key in 0..held.len() as u32 {
            let edge = split.extent.tokens_of_key(key).end;
            let ends_a_row = |it: &Component| edge.is_multiple_of(it.retention().row_tokens());
            let ends_all =
                edge.is_multiple_of(target_block) && model.components().iter().all(ends_a_row);
            if edge != end && !ends_all {
                continue;
            }
            let stored = held[first_key as usize..=key as usize].iter().all(|&held| held);
            let remote = !stored || (wants_state && edge == end);
            is_remote.resize(key as usize + 1, remote);
            if remote {
                let blocks =
                    (first_token - start) / target_block..(edge - start).div_ceil(target_block);
                split.remote_blocks.extend(blocks);
                (remote_tokens, remote_end) = (remote_tokens + edge - first_token, edge);
            } else {
                split.local_keys.extend(first_key..=key);
            }
            (first_key, first_token) = (key + 1, edge);
        }
        let keys = table.keys.iter().zip(is_remote).filter(|&(_, remote)| remote);
        let slots = model.components().iter().zip(&table.slots).map(|(component, slots)| {
            let remote = |slots: &super::SlotList| {
                split.remote_blocks.iter().map(|&at| slots[at as usize]).collect()
            };
            match component.retention().is_paged() {
                true => slots.as_ref().map(remote),
                false => slots.clone().filter(|_| wants_state),
            }
        });
        let remote = BlockTable {
            keys: keys.map(|(key, _)| key).collect(),
            key_tokens: table.key_tokens,
            tokens: remote_end - remote_tokens..remote_end,
            slots: slots.collect(),
            windows_from: if wants_state { table.windows_from } else { 0 },
        };
        (split, remote)
    }

    /// The prefix that lacks none of the store's blocks, once the store has delivered `keys` keys.
    pub(crate) fn reach_of_store(&self, keys: usize) -> u32 {
        self.local_keys.get(keys).map_or(self.extent.blocks(), |&key| self.blocks_before(key))
    }

    /// The same for the peers, once they have delivered `blocks` of their blocks.
    pub(crate) fn reach_of_peers(&self, blocks: u32) -> u32 {
        self.remote_blocks.get(blocks as usize).copied().unwrap_or(self.extent.blocks())
    }

    /// The whole blocks before a key.
    pub(crate) fn blocks_before(&self, key: u32) -> u32 {
        match self.extent.tokens_of_key(key) {
            tokens if tokens.is_empty() => self.extent.blocks(),
            tokens => (tokens.start - self.extent.tokens.start) / self.extent.target_block,
        }
    }

    /// How many of the first `blocks` are the peers'.
    pub(crate) fn remote_among(&self, blocks: u32) -> u32 {
        self.remote_blocks.partition_point(|&block| block < blocks) as u32
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_token_comes_from_one_place_under_its_own_key(
            key_tokens in 1..7_u32,
            block in 1..7_u32,
            first in 0..5_u32,
            len in 1..60_u32,
            held in prop::collection::vec(prop::bool::weighted(0.7), 64),
        ) {
            let (model, tokens) = (Model::load("tiny", None).unwrap(), first * block..first * block + len);
            let keys = tokens.start / key_tokens..tokens.end.div_ceil(key_tokens);
            let table = BlockTable { windows_from: 0,
                keys: keys.clone().map(u32::to_le_bytes).collect(),
                key_tokens,
                slots: [Some((first..tokens.end.div_ceil(block)).collect())].into(),
                tokens: tokens.clone(),
            };
            let (split, remote) = Split::mixed(&model, (&table, block), (&held[..keys.len()], false));

            prop_assert!(split.local_keys.iter().all(|&key| held[key as usize]));
            let local = split.local_keys.iter().flat_map(|&key| split.extent.tokens_of_key(key));
            let mut seen: Vec<_> = local.collect();
            let (remote_keys, start): (Vec<_>, _) = (remote.keys.iter().collect(), remote.tokens.start);
            prop_assert_eq!(start % block, 0);
            for token in remote.tokens.clone() {
                let slot = remote.slots[0].as_ref().unwrap()[(token / block - start / block) as usize];
                let key = remote_keys[(token / key_tokens - start / key_tokens) as usize];
                let in_source = u32::from_le_bytes(key.try_into().unwrap()) * key_tokens + token % key_tokens;
                prop_assert_eq!(in_source, slot * block + token % block);
                seen.push(in_source);
            }
            seen.sort_unstable();
            prop_assert_eq!(seen, tokens.collect::<Vec<_>>());
            if key_tokens == block {
                prop_assert_eq!(remote_keys.len(), held[..keys.len()].iter().filter(|&&held| !held).count());
            }
        }
    }
}
