//! What a store should do, in the plainest terms and with none of its code.
//!
//! Tiers are numbered from the fastest. The tests of the public API use this file too.

use std::collections::BTreeMap;

const HOST: usize = 1;
const DISK: usize = 2;
/// The blocks that all prompts of one family begin with.
const SHARED_BLOCKS: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    Deposit,
    Deliver,
    Fetch {
        from_peers: bool,
    },
    /// Removes the prompt's last key, and all that follow that one in any prompt.
    Remove,
    Clear,
}

/// In blocks, by tier.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Totals {
    pub(crate) read: [u64; 3],
    pub(crate) written: [u64; 3],
    pub(crate) evictions: [u64; 3],
}

#[derive(Default)]
struct Block {
    copies: [bool; 3],
    used: u64,
    claims: u32,
}

#[derive(Default)]
pub(crate) struct Reference {
    capacities: [u32; 3],
    blocks: BTreeMap<u32, Block>,
    clock: u64,
    is_reading: bool,
    pub(crate) totals: Totals,
}

/// A verb, and the keys of a prompt from its first. Prompts share their beginnings.
pub(crate) fn any_step(random: &mut fastrand::Rng) -> (Verb, Vec<u32>) {
    let (family, branch) = (random.u32(0..5) * 1000, random.u32(1..4) * 100);
    let key = |at| family + at + if at < SHARED_BLOCKS { 0 } else { branch };
    let verb = match random.u8(0..100) {
        0..38 => Verb::Deposit,
        38..72 => Verb::Deliver,
        72..94 => Verb::Fetch { from_peers: random.bool() },
        94..99 => Verb::Remove,
        _ => Verb::Clear,
    };
    (verb, (0..random.u32(1..10)).map(key).collect())
}

/// The key before this one in its prompt.
pub(crate) fn parent(key: u32) -> Option<u32> {
    match key % 100 {
        0 => None,
        SHARED_BLOCKS => Some(key - key % 1000 + SHARED_BLOCKS - 1),
        _ => Some(key - 1),
    }
}

/// A key, and every key that has it in its prefix.
pub(crate) fn with_successors(key: u32) -> Vec<u32> {
    let follows = |&it: &u32| std::iter::successors(Some(it), |&it| parent(it)).any(|it| it == key);
    let family = key - key % 1000;
    let branches = (1..4).flat_map(|branch| (SHARED_BLOCKS..10).map(move |at| branch * 100 + at));
    (0..SHARED_BLOCKS).chain(branches).map(|it| family + it).filter(follows).collect()
}

impl Reference {
    pub(crate) fn new(capacities: [u32; 3]) -> Self {
        Self { capacities, ..Self::default() }
    }

    /// Every key that was ever named, and the fastest tier that has it.
    pub(crate) fn homes(&self) -> impl Iterator<Item = (u32, Option<usize>)> {
        self.blocks.keys().map(|&key| (key, self.home(key)))
    }

    pub(crate) fn occupancy(&self, tier: usize) -> u32 {
        self.blocks.values().filter(|block| block.copies[tier]).count() as u32
    }

    /// Returns the length of the prefix that is done, which a fetch leaves claimed, or else how many
    /// blocks have been removed. No claim may be held across a removal.
    pub(crate) fn apply(&mut self, verb: Verb, chain: &[u32]) -> usize {
        if let Verb::Remove | Verb::Clear = verb {
            let keys = with_successors(chain[chain.len() - 1]);
            let removed =
                self.blocks.iter_mut().filter(|it| verb == Verb::Clear || keys.contains(it.0));
            return removed
                .filter_map(|(_, it)| std::mem::take(&mut it.copies).contains(&true).then_some(()))
                .count();
        }
        for &key in chain.iter().rev() {
            self.clock += 1;
            let block = self.blocks.entry(key).or_default();
            (block.used, block.claims) = (self.clock, block.claims + 1);
        }
        let done = chain.iter().take_while(|&&key| self.apply_to_block(verb, key)).count();
        self.release(&chain[if let Verb::Fetch { .. } = verb { done } else { 0 }..]);
        done
    }

    pub(crate) fn release(&mut self, keys: &[u32]) {
        keys.iter().for_each(|&key| self.block(key).claims -= 1);
    }

    fn apply_to_block(&mut self, verb: Verb, key: u32) -> bool {
        match (verb, self.home(key)) {
            (Verb::Deposit, None) => (0..3).any(|tier| self.enter(key, None, tier)),
            (Verb::Fetch { from_peers: true }, None) => self.enter(key, None, HOST),
            (_, None) => false,
            (Verb::Deliver, Some(home)) => {
                let faster = (0..home).rfind(|&tier| self.capacities[tier] > 0);
                let raised = faster.filter(|&tier| self.promote(key, home, tier));
                self.totals.read[raised.unwrap_or(home)] += 1;
                true
            }
            (Verb::Fetch { .. }, Some(DISK)) => self.promote(key, DISK, HOST),
            (_, Some(_)) => true,
        }
    }

    /// A read deletes nothing. If it must, the block trades places with the tier's oldest.
    fn promote(&mut self, key: u32, from: usize, tier: usize) -> bool {
        let Some(oldest) = self.unclaimed(tier).next() else {
            return self.occupancy(tier) < self.capacities[tier]
                && self.enter(key, Some(from), tier);
        };
        let is_free = |tier| {
            self.occupancy(tier) < self.capacities[tier] || self.spare(tier, false).is_some()
        };
        let has_second_copy =
            |tier| self.unclaimed(tier).next().is_some_and(|it| self.copies(it) > 1);
        if (tier..3).any(|tier| is_free(tier) || has_second_copy(tier)) {
            self.is_reading = true;
            let has_entered = self.enter(key, Some(from), tier);
            self.is_reading = false;
            return has_entered;
        }
        if from != DISK && self.blocks[&key].claims > 1 {
            return false;
        }
        self.drop_copy(oldest, tier);
        self.block(key).copies[from] = false;
        self.enter(oldest, Some(tier), from) && self.enter(key, Some(from), tier)
    }

    fn enter(&mut self, key: u32, from: Option<usize>, tier: usize) -> bool {
        let has_room = self.make_room(tier);
        if has_room {
            self.block(key).copies[tier] = true;
            self.totals.written[tier] += 1;
            from.into_iter().for_each(|from| self.totals.read[from] += 1);
        }
        has_room
    }

    fn make_room(&mut self, tier: usize) -> bool {
        while self.occupancy(tier) == self.capacities[tier] {
            let Some(key) = self.spare(tier, !self.is_reading).or(self.unclaimed(tier).next())
            else {
                return false;
            };
            let is_last_copy = self.copies(key) == 1;
            if is_last_copy && !(tier + 1..3).any(|below| self.takes_one_for_free(below)) {
                self.delete_oldest(tier);
                continue;
            }
            self.drop_copy(key, tier);
            if is_last_copy {
                assert!((tier + 1..3).any(|below| self.enter(key, Some(tier), below)));
            }
        }
        true
    }

    /// The oldest block from `tier` down goes, and with it all that are older still.
    fn delete_oldest(&mut self, tier: usize) {
        let candidates = (tier..3).flat_map(|tier| self.unclaimed(tier));
        let oldest = candidates.map(|key| self.blocks[&key].used).min().unwrap();
        for tier in (0..3).rev() {
            for key in self.unclaimed(tier) {
                if self.blocks[&key].used <= oldest {
                    self.drop_copy(key, tier);
                }
            }
        }
    }

    fn drop_copy(&mut self, key: u32, tier: usize) {
        self.totals.evictions[tier] += u64::from(self.home(key) == Some(tier));
        self.block(key).copies[tier] = false;
    }

    fn takes_one_for_free(&self, tier: usize) -> bool {
        let has_second_copy = self.unclaimed(tier).next().is_some_and(|it| self.copies(it) > 1);
        let has_spare = self.spare(tier, !self.is_reading).is_some();
        self.occupancy(tier) < self.capacities[tier] || has_spare || has_second_copy
    }

    /// On disk, even a claimed block may lose its spare, though only after the others.
    fn spare(&self, tier: usize, even_claimed: bool) -> Option<u32> {
        let is_spare = |&(&key, it): &(&u32, &Block)| {
            let may_go = it.claims == 0 || (even_claimed && tier == DISK);
            may_go && it.copies[tier] && self.home(key) != Some(tier)
        };
        let spares = self.blocks.iter().filter(is_spare);
        spares.min_by_key(|(_, it)| (it.claims > 0, it.used)).map(|(&key, _)| key)
    }

    fn copies(&self, key: u32) -> usize {
        self.blocks[&key].copies.iter().filter(|&&has| has).count()
    }

    /// Oldest first.
    fn unclaimed(&self, tier: usize) -> impl Iterator<Item = u32> + use<> {
        let blocks = self.blocks.iter().filter(|(_, it)| it.copies[tier] && it.claims == 0);
        blocks.map(|(&key, it)| (it.used, key)).collect::<BTreeMap<_, _>>().into_values()
    }

    fn home(&self, key: u32) -> Option<usize> {
        self.blocks[&key].copies.iter().position(|&has| has)
    }

    fn block(&mut self, key: u32) -> &mut Block {
        self.blocks.get_mut(&key).unwrap()
    }
}
