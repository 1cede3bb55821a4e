//! Checks the index and the planner, with up to three tiers, against a simple reference.

mod model;

use std::collections::{HashMap, HashSet};

use super::hold::{Block, Part};
use super::index::{Digest, Id, Index, Kind, Link, Location, Move, StoreChange, Tag};
use super::planner::{Done, PlanError, Planner, Task};
use crate::Tier;
use crate::ledger::{Path, StoreStats, Traffic};
use model::{Reference, Totals, Verb, any_step, parent, with_successors};

const SEEDS: u64 = 64;
const STEPS: usize = 300;
const TOKENS: u32 = 16;

/// The real index and planner, with a note of whose bytes each slot has in place of workers.
struct Harness {
    index: Index,
    contents: HashMap<(Tier, u32), Digest>,
    stats: StoreStats,
    /// What a reader of the events has been told, and the number of the last.
    announced: (HashSet<(Tier, Digest)>, u64),
}

#[test]
fn the_index_does_what_the_reference_does_and_deletes_no_head_before_its_tail() {
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut capacities = [6, 10, 24].map(|most| random.u32(1..=most));
        // Half of the stores have all three tiers, and the others lack one.
        capacities.get_mut(random.usize(0..6)).into_iter().for_each(|absent| *absent = 0);
        let (mut harness, mut reference) =
            (Harness::new(capacities, false), Reference::new(capacities));
        let mut claims = Vec::<(Vec<u32>, Vec<Id>)>::new();
        for step in 0..STEPS {
            let (verb, chain) = any_step(&mut random);
            let releases = match verb {
                Verb::Remove | Verb::Clear => claims.len(),
                _ => claims.len().min(usize::from(random.u8(0..3) == 0)),
            };
            for _ in 0..releases {
                let (keys, ids) = claims.swap_remove(random.usize(0..claims.len()));
                harness.release(&ids);
                reference.release(&keys);
            }
            let ((done, ids), at) =
                (harness.apply(verb, &chain), format!("seed {seed}, step {step}"));
            assert_eq!(done, reference.apply(verb, &chain), "{at}");
            claims.extend((!ids.is_empty()).then(|| (chain[..done].to_vec(), ids)));
            harness.assert_is_sound(&at);
            harness.assert_matches(&reference, &at);
            for &key in claims.iter().flat_map(|(keys, _)| keys) {
                assert!(
                    harness.home(key).is_some_and(|tier| tier < Tier::Disk),
                    "{at}: {key} left"
                );
            }
        }
    }
}

/// Requests leave out their first keys, and blocks are written behind between them.
#[test]
fn a_read_deletes_nothing_and_a_closed_store_has_its_newest_blocks_on_disk() {
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let capacities = [0, random.u32(1..12), random.u32(10..64)];
        let mut harness = Harness::new(capacities, true);
        for step in 0..STEPS {
            let ((verb, chain), at) = (any_step(&mut random), format!("seed {seed}, step {step}"));
            let stored = chain.iter().take_while(|&&key| harness.home(key).is_some()).count();
            let left_out = if verb == Verb::Deliver { random.usize(0..stored.max(1)) } else { 0 };
            let before = harness.stored();
            let (_, ids) = harness.apply(verb, &chain[left_out..]);
            harness.release(&ids);
            harness.write_behind(random.usize(0..4));
            if let Verb::Deliver | Verb::Fetch { from_peers: false } = verb {
                assert_eq!(harness.stored(), before, "{at}");
            }
            harness.assert_is_sound(&at);
        }
        let before = harness.stored().len();
        harness.index.begin_write_down();
        harness.write_behind(usize::MAX);
        harness.assert_is_sound("closed");
        let on_disk = |key| harness.announced.0.contains(&(Tier::Disk, named(key)));
        let kept: Vec<_> = every_key().filter(|&key| on_disk(key)).collect();
        assert_eq!(kept.len(), before.min(capacities[2] as usize), "seed {seed}");
        assert!(kept.iter().all(|&key| parent(key).is_none_or(on_disk)), "seed {seed}");
    }
}

#[test]
fn a_block_that_finds_room_does_not_walk_its_chain() {
    let mut harness = Harness::new([0, 8, 64], false);
    let mut append = |keys: &[u32]| {
        let (_, ids) = harness.apply(Verb::Deposit, keys);
        harness.release(&ids);
        (harness.index.entry(0).tag.digest, harness.index.entry(0).tag.stamp)
    };
    let head = append(&[0, 1, 2]);
    assert_eq!(head.0, named(0));
    assert!((2..7).all(|last| append(&[last, last + 1]) == head));
}

#[test]
fn keys_that_are_linked_in_a_circle_hold_up_nothing() {
    let mut harness = Harness::new([0, 3, 3], true);
    for chain in [&[0, 1, 2][..], &[2, 0], &[1], &[1000, 1001, 1002, 1103, 1104, 1105]] {
        assert_eq!(harness.apply(Verb::Deposit, chain).0, chain.len());
        harness.write_behind(usize::MAX);
        assert_eq!(
            harness.index.snapshot().len(),
            Tier::ALL.map(|it| harness.index.occupancy(it)).iter().sum::<u32>() as usize
        );
    }
}

#[test]
fn after_a_crash_heads_are_newer_than_their_tails_and_orphans_go_first() {
    let record = |(key, stamp)| {
        let mut tag = Tag { digest: named(key), tokens: TOKENS, stamp, ..Tag::default() };
        tag.label.parent = parent(key).map(named);
        tag
    };
    // The head of the first chain has an old record, and the last chain has lost its head.
    let records = [(0, 1), (1, 9), (1000, 5), (2001, 20), (2002, 19)].map(record);
    let mut harness = Harness::new([0, 0, 5], false);
    harness.index = Index::new([0, 0, 5], false, (0, (0..).zip(records).collect()));
    let mut deleted = Vec::new();
    for new in 3000..3003 {
        let before = harness.stored();
        harness.apply(Verb::Deposit, &(3000..=new).collect::<Vec<_>>());
        deleted.extend(before.into_iter().filter(|&key| harness.home(key).is_none()));
    }
    deleted[..2].sort_unstable();
    assert_eq!(deleted, [2001, 2002, 1000]);
}

impl Harness {
    fn new(capacities: [u32; 3], writes_behind: bool) -> Self {
        let mut index = Index::new(capacities, writes_behind, Default::default());
        index.events.add_reader();
        let (contents, stats, announced) = Default::default();
        Self { index, contents, stats, announced }
    }

    /// Also returns the claims that a fetch has left.
    fn apply(&mut self, verb: Verb, chain: &[u32]) -> (usize, Vec<Id>) {
        let before = self.stored().len();
        match verb {
            Verb::Clear => self.index.clear(1),
            Verb::Remove => {
                let keys = with_successors(chain[chain.len() - 1]);
                keys.into_iter().for_each(|key| _ = self.index.hide(&named(key)));
            }
            _ => {
                let link = |&key| Link { digest: named(key), key: b"key", kind: Kind::Block };
                let mut ids = self.index.claim(&chain.iter().map(link).collect::<Vec<_>>(), true);
                let done = ids.iter().take_while(|&&id| self.apply_to_block(verb, id)).count();
                self.release(&ids.split_off(if let Verb::Fetch { .. } = verb { done } else { 0 }));
                return (done, ids);
            }
        }
        (before - self.stored().len(), Vec::new())
    }

    fn release(&mut self, ids: &[Id]) {
        ids.iter().for_each(|&id| self.index.release(id));
    }

    fn write_behind(&mut self, blocks: usize) {
        for _ in 0..blocks {
            let Some(write) = self.index.next_write() else { return };
            self.carry_out(&write);
            self.index.end_write(write, true);
        }
    }

    fn apply_to_block(&mut self, verb: Verb, id: Id) -> bool {
        let (entry, part) = (self.index.entry(id), Part::Key(0));
        let (block, home) =
            (Block { part, id, tokens: TOKENS, is_loading: false }, entry.home_of(TOKENS));
        let mut task = Task::new(0, block, Tag { tokens: TOKENS, ..entry.tag.clone() });
        let mut planner =
            Planner { index: &mut self.index, staging: &mut Vec::new(), stats: &mut self.stats };
        let planned = match (verb, home) {
            (Verb::Deposit, Some(_)) => Ok(()),
            (Verb::Deposit, None) => planner.deposit(&mut task),
            (Verb::Fetch { from_peers: true }, None) => planner.reserve_for_peer(&mut task),
            (_, None) => return false,
            (Verb::Deliver, Some(home)) => planner.deliver(&mut task, home),
            (_, Some(home)) => planner.fetch(&mut task, home),
        };
        assert!(!matches!(planned, Err(PlanError::Busy)), "no move is under way");
        planned.map(|()| self.perform(verb, &task)).is_ok()
    }

    fn perform(&mut self, verb: Verb, task: &Task) {
        let (digest, one) = (task.tag.digest, Traffic { blocks: 1, ..Traffic::default() });
        let promoted =
            task.promotion.as_ref().map(|(it, _)| self.contents[&(it.from.tier, it.from.slot)]);
        for (demotion, _) in &task.demotions {
            self.carry_out(demotion);
            self.index.end_move(demotion.id);
            self.stats.record(Path::Between(demotion.from.tier, demotion.to.tier), one);
        }
        if let Some((Move { from, to, .. }, _)) = task.promotion {
            let left = self.contents[&(from.tier, from.slot)];
            assert_eq!(if task.is_swap { promoted } else { Some(left) }, Some(digest));
            self.contents.insert((to.tier, to.slot), digest);
            self.stats.record(Path::Between(from.tier, to.tier), one);
        }
        match (verb, task.copy, &task.result) {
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
                self.index.place(task.id, TOKENS, Location { tier: Tier::Host, slot });
                self.stats.record(Path::Fetch, one);
            }
            _ => {}
        }
        self.index.end_move(task.id);
    }

    fn carry_out(&mut self, Move { tag, from, to, .. }: &Move) {
        assert_eq!(self.contents[&(from.tier, from.slot)], tag.digest);
        self.contents.insert((to.tier, to.slot), tag.digest);
    }

    /// What must hold whatever the reference says.
    fn assert_is_sound(&mut self, at: &str) {
        let (announced, seen) = &mut self.announced;
        for event in self.index.events.after(*seen).unwrap() {
            *seen += 1;
            assert_eq!(event.sequence, *seen, "{at}");
            match event.change {
                StoreChange::Stored(it) => {
                    assert!(announced.insert((it.tier(), it.digest())), "{at}")
                }
                StoreChange::Removed(it) => {
                    assert!(announced.remove(&(it.tier(), it.digest())), "{at}")
                }
                StoreChange::Cleared => announced.clear(),
            }
        }
        let held = self.index.snapshot().into_iter().map(|change| match change {
            StoreChange::Stored(it) => (it.tier(), it.digest()),
            other => panic!("{other:?}"),
        });
        assert_eq!(HashSet::from_iter(held), *announced, "{at}");
        for key in self.stored() {
            assert!(
                parent(key).is_none_or(|it| self.home(it).is_some()),
                "{at}: {key} is orphaned"
            );
            let home = self.index.home_of(&named(key), TOKENS).unwrap();
            assert_eq!(self.contents[&(home.tier, home.slot)], named(key), "{at}");
            assert!(home.slot < self.index.capacity(home.tier), "{at}");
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

    fn stored(&self) -> Vec<u32> {
        every_key().filter(|&key| self.home(key).is_some()).collect()
    }

    fn home(&self, key: u32) -> Option<Tier> {
        Some(self.index.home_of(&named(key), TOKENS)?.tier)
    }
}

fn every_key() -> impl Iterator<Item = u32> {
    static KEYS: std::sync::LazyLock<Vec<u32>> = std::sync::LazyLock::new(|| {
        (0..5).flat_map(|family| with_successors(family * 1000)).collect()
    });
    KEYS.iter().copied()
}

/// Hashing every key at every step would take most of the time.
fn named(key: u32) -> Digest {
    let mut digest = Digest::default();
    digest[..4].copy_from_slice(&key.to_le_bytes());
    digest
}
