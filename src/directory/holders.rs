//! Works out, from the entries of some keys, which groups hold how much of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use super::schema::{Rank, RankId};

/// A group of ranks that has said that it holds a prefix of some keys. It may no longer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Its [name](crate::DirectoryConfig::group). Under attention DP, `/` and the DP group's index
    /// follow.
    pub group: String,
    /// Its ranks' addresses, as [`Engine::hint`](crate::Engine::hint) takes them.
    pub sources: Vec<SocketAddr>,
    /// How many of the first keys every one of its ranks holds.
    pub blocks: u32,
    /// The longest prefix that need not be computed. For a model with windows or recurrent state,
    /// that ends at the last checkpoint.
    pub usable_blocks: u32,
    pub(super) incarnations: Vec<u64>,
}

/// The ids in each key's entry, and in that of its checkpoint.
pub(super) struct Entries<'a> {
    pub(super) blocks: &'a [Option<Vec<u8>>],
    pub(super) checkpoints: &'a [Option<Vec<u8>>],
}

fn ids(entry: &Option<Vec<u8>>) -> impl Iterator<Item = RankId> {
    entry.iter().flat_map(|bytes| bytes.as_chunks().0).copied().map(RankId::from_be_bytes)
}

/// The most useful comes first. `living` gives a rank unless its lease has ended.
pub(super) fn holders<'a>(
    entries: &Entries<'_>,
    living: impl Fn(RankId) -> Option<&'a Rank>,
) -> Vec<Holder> {
    let mut prefixes = HashMap::<RankId, u32>::new();
    for (key, entry) in (0..).zip(entries.blocks) {
        let mut goes_on = false;
        for id in ids(entry) {
            let prefix = if key == 0 {
                Some(prefixes.entry(id).or_default())
            } else {
                prefixes.get_mut(&id)
            };
            if let Some(prefix) = prefix.filter(|prefix| **prefix == key) {
                (*prefix, goes_on) = (key + 1, true);
            }
        }
        if !goes_on {
            break;
        }
    }
    // A restarted rank has a higher id, and takes the place of the one whose lease still runs.
    let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (id, prefix) in BTreeMap::from_iter(prefixes) {
        if let Some(rank) = living(id).filter(|rank| rank.position < rank.group_size) {
            let members = groups.entry((&rank.group, rank.group_size)).or_default();
            members.insert(rank.position, (id, rank, prefix));
        }
    }
    let mut checkpoints = HashMap::<RankId, Vec<u32>>::new();
    for (blocks, entry) in (1..).zip(entries.checkpoints) {
        ids(entry).for_each(|id| checkpoints.entry(id).or_default().push(blocks));
    }
    let whole = groups.into_iter().filter(|((_, size), members)| members.len() == *size);
    let holder = |((group, _), members): ((&String, _), BTreeMap<_, (RankId, &Rank, u32)>)| {
        let blocks = members.values().map(|&(.., prefix)| prefix).min().unwrap_or(0);
        let with_state = members.values().filter(|(_, rank, _)| rank.has_state);
        let mut lists =
            with_state.map(|(id, ..)| checkpoints.get(id).map_or(&[][..], Vec::as_slice));
        let usable_blocks = lists.next().map_or(blocks, |first| {
            let is_common = |end: &&u32| {
                **end <= blocks && lists.clone().all(|it| it.binary_search(end).is_ok())
            };
            first.iter().rfind(is_common).copied().unwrap_or(0)
        });
        let (sources, incarnations) =
            members.values().map(|(_, rank, _)| (rank.address, rank.incarnation)).unzip();
        Holder { group: group.clone(), sources, blocks, usable_blocks, incarnations }
    };
    let mut holders: Vec<_> = whole.map(holder).collect();
    holders.sort_by_key(|it| Reverse((it.usable_blocks, it.blocks)));
    holders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_holds_what_all_its_living_ranks_do_and_is_usable_up_to_a_common_checkpoint() {
        let seats =
            [("a", 0, 2), ("a", 1, 2), ("b", 0, 1), ("b", 0, 1), ("half", 0, 2), ("late", 0, 1)];
        let rank = |(id, (group, position, group_size)): (u16, (&str, _, _))| Rank {
            address: ([127, 0, 0, 1], id).into(),
            incarnation: id.into(),
            group: group.into(),
            position,
            group_size,
            has_state: true,
        };
        let ranks: Vec<_> = (0..).zip(seats).map(rank).collect();
        let entry = |ids: &[RankId]| Some(ids.iter().flat_map(|id| id.to_be_bytes()).collect());
        let blocks = [&[0, 1, 2, 3, 4, 9][..], &[0, 1, 2, 3, 5], &[0, 1, 2, 5], &[0, 5]].map(entry);
        let checkpoints = [&[0, 1][..], &[0, 3], &[1], &[0, 1]].map(entry);
        let entries = Entries { blocks: &blocks, checkpoints: &checkpoints };
        let found = holders(&entries, |id| ranks.get(id as usize)).into_iter();
        let found: Vec<_> =
            found.map(|it| (it.group, it.incarnations, it.blocks, it.usable_blocks)).collect();
        assert_eq!(found, [("b".into(), vec![3], 2, 2), ("a".into(), vec![0, 1], 3, 1)]);
    }
}
