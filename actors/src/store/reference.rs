//! Checks the index and the planner, with up to three tiers, against a simple reference.

mod model;

use std::collections::HashMap;

use super::index::{Digest, Index, Location, Move, Tag};
use super::job::{Done, PlanError, Planner, Task};
use crate::Tier;
use crate::ledger::{Path, StoreStats, Traffic};
use model::{Reference, Totals, Verb, any_step, parent};

const SEEDS: u64 = 64;
const STEPS: usize = 300;
const TOKENS: u32 = 16;

/// The real index and planner, with a note of whose bytes each slot has in place of workers.
struct Harness {
    index: Index,
    contents: HashMap<(Tier, u32), Digest>,
    stats: StoreStats,
}

#[test]
fn the_index_does_what_the_reference_does_and_deletes_no_head_before_its_tail() {
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut capacities = [6, 10, 24].map(|most| random.u32(1..=most));
        // Half of the stores have all three tiers, and the others lack one.
        capacities.get_mut(random.usize(0..6)).into_iter().for_each(|absent| *absent = 0);
        let (index, (contents, stats)) = (Index::new(capacities, []), Default::default());
        let (mut harness, mut reference) =
            (Harness { index, contents, stats }, Reference::new(capacities));
        let mut claims = Vec::<Vec<u32>>::new();
        for step in 0..STEPS {
            let (verb, chain) = any_step(&mut random);
            let (done, at) = (harness.apply(verb, &chain), format!("seed {seed}, step {step}"));
            assert_eq!(done, reference.apply(verb, &chain), "{at}");
            if let Verb::Fetch { .. } = verb {
                claims.push(chain[..done].to_vec());
            }
            harness.assert_is_sound(&reference, &claims, &at);
            harness.assert_matches(&reference, &at);
            if !claims.is_empty() && random.u8(0..3) == 0 {
                let claim = claims.swap_remove(random.usize(0..claims.len()));
                harness.release(&claim);
                reference.release(&claim);
            }
        }
    }
}

impl Harness {
    fn apply(&mut self, verb: Verb, chain: &[u32]) -> usize {
        for (&key, stamp) in chain.iter().zip(self.index.stamps(chain.len())) {
            self.index.claim(&named(key), stamp);
        }
        let done = chain.iter().take_while(|&&key| self.apply_to_block(verb, key)).count();
        self.release(&chain[if let Verb::Fetch { .. } = verb { done } else { 0 }..]);
        done
    }

    fn release(&mut self, keys: &[u32]) {
        keys.iter().for_each(|&key| self.index.release(&named(key)));
    }

    fn apply_to_block(&mut self, verb: Verb, key: u32) -> bool {
        let (digest, entry) = (named(key), self.index.entry(&named(key)));
        let mut task = Task::new(0, key, Tag { digest, tokens: TOKENS, stamp: entry.stamp });
        let mut planner =
            Planner { index: &mut self.index, staging: &mut Vec::new(), stats: &mut self.stats };
        let planned = match (verb, entry.home_of(TOKENS)) {
            (Verb::Deposit, Some(_)) => Ok(()),
            (Verb::Deposit, None) => planner.deposit(&mut task, &entry),
            (Verb::Fetch { from_peers: true }, None) => planner.reserve_for_peer(&mut task, &entry),
            (_, None) => return false,
            (Verb::Deliver, Some(home)) => planner.deliver(&mut task, home),
            (Verb::Fetch { .. }, Some(home)) => planner.fetch(&mut task, home),
        };
        assert!(!matches!(planned, Err(PlanError::Busy)), "no move is under way");
        planned.map(|()| self.perform(verb, &task)).is_ok()
    }

    fn perform(&mut self, verb: Verb, task: &Task) {
        let (digest, one) = (task.tag.digest, Traffic { blocks: 1, ..Traffic::default() });
        for &(Move { tag, from, to }, _) in task.demotions.iter().chain(&task.promotion) {
            assert_eq!(self.contents[&(from.tier, from.slot)], tag.digest);
            self.contents.insert((to.tier, to.slot), tag.digest);
            self.index.set_busy(&tag.digest, false);
            self.stats.record(Path::Between(from.tier, to.tier), one);
        }
        match (verb, task.pool_copy, &task.result) {
            (Verb::Deposit, Some((to, _)), _) => {
                self.contents.insert((to.tier, to.slot), digest);
                self.stats.record(Path::Deposit(to.tier), one);
            }
            (_, Some((from, _)), _) => {
                assert_eq!(self.contents[&(from.tier, from.slot)], digest);
                self.stats.record(Path::Delivery(from.tier), one);
            }
            (_, None, &Ok(Done::InHeldSlot(slot))) => {
                self.contents.insert((Tier::Host, slot), digest);
                self.index.place(&digest, TOKENS, Location { tier: Tier::Host, slot });
                self.stats.record(Path::Fetch, one);
            }
            _ => {}
        }
    }

    /// What must hold whatever the reference says.
    fn assert_is_sound(&self, reference: &Reference, claims: &[Vec<u32>], at: &str) {
        for (key, _) in reference.homes().filter(|&(key, _)| self.home(key).is_some()) {
            assert!(
                parent(key).is_none_or(|it| self.home(it).is_some()),
                "{at}: {key} is orphaned"
            );
            for copy in self.index.entry(&named(key)).copies() {
                assert_eq!(self.contents[&(copy.tier, copy.slot)], named(key), "{at}");
                assert!(copy.slot < self.index.capacity(copy.tier), "{at}");
            }
        }
        for &key in claims.iter().flatten() {
            assert!(self.home(key).is_some_and(|tier| tier < Tier::Disk), "{at}: {key} has left");
        }
    }

    fn assert_matches(&self, reference: &Reference, at: &str) {
        for (key, home) in reference.homes() {
            assert_eq!(self.home(key), home.map(|tier| Tier::ALL[tier]), "{at}, key {key}");
        }
        for tier in Tier::ALL {
            assert_eq!(self.index.occupancy(tier), reference.occupancy(tier as usize), "{at}");
        }
        let totals = Totals {
            read: self.stats.tiers.map(|tier| tier.read.blocks),
            written: self.stats.tiers.map(|tier| tier.written.blocks),
            evictions: self.stats.tiers.map(|tier| tier.evictions),
        };
        assert_eq!(totals, reference.totals, "{at}");
    }

    fn home(&self, key: u32) -> Option<Tier> {
        Some(self.index.entry(&named(key)).home_of(TOKENS)?.tier)
    }
}

/// Hashing every key at every step would take most of the time.
fn named(key: u32) -> Digest {
    let mut digest = Digest::default();
    digest[..4].copy_from_slice(&key.to_le_bytes());
    digest
}
