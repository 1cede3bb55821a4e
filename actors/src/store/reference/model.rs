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
    Fetch { from_peers: bool },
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
    pub(crate) totals: Totals,
}

/// A verb, and the keys of a prompt from its first. Prompts share their beginnings.
pub(crate) fn any_step(random: &mut fastrand::Rng) -> (Verb, Vec<u32>) {
    let (family, branch) = (random.u32(0..5) * 1000, random.u32(1..4) * 100);
    let key = |at| family + at + if at < SHARED_BLOCKS { 0 } else { branch };
    let verb = match random.u8(0..8) {
        0..3 => Verb::Deposit,
        3..6 => Verb::Deliver,
        _ => Verb::Fetch { from_peers: random.bool() },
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

    /// Returns the length of the prefix that is done. A fetch leaves that claimed.
    pub(crate) fn apply(&mut self, verb: Verb, chain: &[u32]) -> usize {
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
                let raised = faster.filter(|&tier| self.enter(key, Some(home), tier));
                self.totals.read[raised.unwrap_or(home)] += 1;
                true
            }
            (Verb::Fetch { .. }, Some(DISK)) => self.enter(key, Some(DISK), HOST),
            (_, Some(_)) => true,
        }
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
            let Some(key) = self.spare(tier).or(self.unclaimed(tier).next()) else { return false };
            let is_last_copy = !self.block(key).copies[..tier].contains(&true)
                && !self.block(key).copies[tier + 1..].contains(&true);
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
        self.occupancy(tier) < self.capacities[tier] || self.spare(tier).is_some()
    }

    fn spare(&self, tier: usize) -> Option<u32> {
        self.unclaimed(tier).find(|&key| self.home(key) != Some(tier))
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
