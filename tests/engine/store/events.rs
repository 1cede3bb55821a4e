//! The stream of what enters and leaves a store.

use std::collections::HashSet;
use std::time::Duration;

use kvferry::{
    Blocks, Config, Engine, Error, EventBatch, Model, PoolSpec, StoreChange, StoreConfig, Tier,
};

use super::stocked::{Tiers, homes, key};
use crate::process::PATIENCE;
use crate::rank::{Setup, Way};

/// What a reader has been told that a store holds.
#[derive(Default)]
pub(super) struct Announced {
    held: HashSet<(Vec<u8>, Tier)>,
    sequence: u64,
}

impl Announced {
    pub(super) fn apply(&mut self, batch: EventBatch) {
        for event in batch.events {
            assert!(batch.is_snapshot || event.sequence == self.sequence + 1, "{event:?}");
            self.sequence = event.sequence;
            match event.change {
                StoreChange::Stored(it) => {
                    assert!(self.held.insert((it.key().unwrap().into(), it.tier())))
                }
                StoreChange::Removed(it) => {
                    assert!(self.held.remove(&(it.key().unwrap().into(), it.tier())))
                }
                _ => self.held.clear(),
            }
        }
    }

    /// As [`homes`].
    pub(super) fn homes(&self, blocks: impl Iterator<Item = u32>) -> String {
        let has = |block, tier| self.held.contains(&(key(block).into(), tier));
        let letter = |it| {
            if has(it, Tier::Host) {
                'h'
            } else if has(it, Tier::Disk) {
                'd'
            } else {
                '-'
            }
        };
        blocks.map(letter).collect()
    }
}

fn told(batch: &EventBatch) -> Vec<String> {
    let words = batch.events.iter().map(|event| match &event.change {
        StoreChange::Stored(it) => {
            format!(
                "+{} {} after {:?}",
                it.key().unwrap()[3],
                it.tier(),
                it.parent().map(|it| it[3])
            )
        }
        StoreChange::Removed(it) => format!("-{} {}", it.key().unwrap()[3], it.tier()),
        _ => "cleared".into(),
    });
    words.collect()
}

#[test]
fn a_reader_hears_of_each_change_by_tier_and_of_the_shutdown() {
    let (tiers, _folder) = Tiers::new(2, 4);
    tiers.start(&Setup::new(Way::BuiltInTcp)).run(|local| {
        let mut events = local.engine().store_events().unwrap();
        let first = events.wait(PATIENCE).unwrap();
        assert_eq!((told(&first), first.is_snapshot), (vec!["cleared".into()], true));
        assert!(events.wait(Duration::ZERO).unwrap().events.is_empty());
        let woken = std::thread::scope(|scope| {
            let reader = scope.spawn(|| events.wait(PATIENCE).unwrap());
            local.deposit(0..2);
            reader.join().unwrap()
        });
        assert_eq!(told(&woken), ["+0 host after None", "+1 host after Some(0)"]);
        local.deposit(5..6);
        assert_eq!(local.engine().remove([key(0), key(9)]).unwrap(), 1);
        local.engine().clear_store().unwrap();
        local.engine = None;
        let last = events.wait(PATIENCE).unwrap();
        let expected =
            ["+1 disk after Some(0)", "-1 host", "+5 host after None", "-0 host", "cleared"];
        assert_eq!((told(&last), last.events[4].sequence), (expected.map(String::from).into(), 7));
        assert!(matches!(events.wait(PATIENCE), Err(Error::Shutdown)));
    });
}

#[test]
fn a_restarted_rank_announces_its_disk_with_heads_first() {
    let ((tiers, _folder), setup) = (Tiers::new(4, 8), Setup::new(Way::BuiltInTcp));
    let mut rank = tiers.start(&setup);
    rank.deposit(0..2);
    rank.deposit(1..3);
    rank.shut_down();
    let snapshot = tiers
        .start(&setup)
        .run(|local| told(&local.engine().store_events().unwrap().wait(PATIENCE).unwrap()));
    assert_eq!(
        snapshot,
        ["cleared", "+0 disk after None", "+1 disk after Some(0)", "+2 disk after Some(1)"]
    );
}

#[test]
fn a_reader_that_has_fallen_behind_gets_a_snapshot_and_one_that_keeps_up_does_not() {
    const PROMPT: u32 = 1000;
    let config = Config::new(Model::load("tiny", None).unwrap()).transport(kvferry::Transport::Tcp);
    let engine = Engine::start(config.store(StoreConfig::new(16).host(1 << 20))).unwrap();
    let pool = engine.allocate(&PoolSpec::new(PROMPT, 16)).unwrap();
    let [mut slow, mut quick] =
        [(); 2].map(|()| (engine.store_events().unwrap(), Announced::default()));
    let read = |(events, announced): &mut (kvferry::StoreEvents, Announced)| {
        let batch = events.wait(Duration::ZERO).unwrap();
        let is_snapshot = batch.is_snapshot;
        announced.apply(batch);
        is_snapshot
    };
    assert!(read(&mut slow) && read(&mut quick));
    for start in (0..40).map(|prompt| prompt * PROMPT) {
        let blocks = Blocks::new(&pool, (start..start + PROMPT).map(key), 0..PROMPT);
        assert_eq!(engine.deposit("d", blocks).unwrap().wait().cause, None);
        assert!(!read(&mut quick));
    }
    assert!(read(&mut slow));
    for (_, announced) in [slow, quick] {
        assert_eq!(announced.homes(0..40 * PROMPT), homes(&engine, 0..40 * PROMPT));
    }
}

#[test]
fn a_peers_request_with_gaps_changes_no_chain_and_still_uses_all_of_it() {
    let ((theirs, _a), (ours, _b), setup) =
        (Tiers::new(6, 0), Tiers::new(4, 0), Setup::new(Way::BuiltInTcp));
    let (mut source, mut target) = (theirs.start(&setup), ours.start(&setup));
    source.deposit(0..4);
    source.deposit(8..10);
    target.deposit(1..3);
    target.deliver_stored(&[source.address], 0..4).assert("success", 4, None);
    source.assert_settles();
    source.deposit(10..12);
    let held =
        source.run(|local| told(&local.engine().store_events().unwrap().wait(PATIENCE).unwrap()));
    assert!(held.contains(&"+3 host after Some(2)".into()), "{held:?}");
    assert_eq!(source.homes(0..12), "hhhh------hh");
}
