//! What a store has after a shutdown, and after a kill.

use std::time::Duration;

use kvferry::{Cause, Tier};

use super::stocked::{HEADER_BYTES, Tiers};
use crate::rank::{BLOCK_BYTES, Setup, Way, until};

fn setup() -> Setup {
    Setup::new(Way::BuiltInTcp).slots(128)
}

#[test]
fn a_shutdown_writes_the_memory_down_as_far_as_its_time_allows() {
    let (tiers, _folder) = Tiers::new(8, 16);
    let mut rank = tiers.start(&setup());
    rank.deposit(0..6);
    rank.run(|local| _ = local.engine.take().unwrap().shutdown(Duration::ZERO));
    let mut rank = tiers.start(&setup());
    assert_eq!(rank.homes(0..6), "------");
    rank.deposit(0..12);
    rank.shut_down();
    let mut rank = tiers.start(&setup());
    rank.deliver_stored(&[], 0..12).assert("success", 12, None);
    rank.assert_holds_only(0..12);
}

#[test]
fn a_disk_that_is_too_small_keeps_the_newest_chain_and_the_head_of_the_next() {
    let (tiers, _folder) = Tiers::new(8, 6);
    let mut rank = tiers.start(&setup());
    [0..4, 4..8, 8..12].into_iter().for_each(|prompt| drop(rank.deposit(prompt)));
    rank.deliver_stored(&[], 7..8);
    rank.shut_down();
    assert_eq!(tiers.start(&setup()).homes(0..12), "----dddddd--");
}

#[test]
fn the_order_of_use_outlasts_a_shutdown_and_a_kill() {
    for is_killed in [false, true] {
        let (tiers, _folder) = Tiers::new(0, 6);
        let mut rank = tiers.start(&setup());
        [0..2, 2..4, 4..6].into_iter().for_each(|prompt| drop(rank.deposit(prompt)));
        let records =
            || std::fs::read(tiers.folder.join("kvferry.index")).unwrap().split_off(HEADER_BYTES);
        let before = records();
        rank.deliver_stored(&[], 1..2);
        if is_killed {
            until(|| records() != before);
            rank.kill();
        } else {
            rank.shut_down();
        }
        let mut rank = tiers.start(&setup());
        rank.deposit(6..9);
        assert_eq!(rank.homes(0..9), "dd--d-ddd");
    }
}

#[test]
fn what_was_written_behind_outlasts_a_kill_and_is_not_written_again() {
    let (tiers, _folder) = Tiers::writing_behind(8, 32);
    let mut rank = tiers.start(&setup());
    rank.run(|local| {
        for prompt in [0..8, 8..16] {
            local.deposit(prompt.clone());
            local.until(|now| now.store.write_behind.blocks == u64::from(prompt.end));
        }
        let store = local.engine().stats().store;
        assert_eq!(
            (store.demotion.blocks, store.tier(Tier::Disk).written.bytes),
            (0, 16 * BLOCK_BYTES)
        );
    });
    assert_eq!(rank.homes(0..16), "ddddddddhhhhhhhh");
    rank.kill();
    let mut rank = tiers.start(&setup());
    rank.deliver_stored(&[], 0..16).assert("success", 16, None);
    rank.assert_holds_only(0..16);
}

#[test]
fn writing_behind_keeps_to_its_budget() {
    let (tiers, _folder) = Tiers::new(64, 64);
    let mut process = crate::process::Process::spawn(&[], &[]);
    process.with(tiers, |local, tiers| {
        let began = std::time::Instant::now();
        local.start(
            &setup(),
            setup().config().store(tiers.config().write_behind(100 * BLOCK_BYTES)),
        );
        local.deposit(0..64);
        local.until(|now| now.store.write_behind.blocks >= 40);
        // A tenth of a second's budget, and one batch, may be spent ahead.
        let (written, elapsed) =
            (local.engine().stats().store.write_behind.blocks, began.elapsed());
        assert!(written as f64 <= 100.0 * elapsed.as_secs_f64() + 14.0, "{written} in {elapsed:?}");
    });
}

/// The shared prefix comes only once the disk is full, and never leaves the host tier.
#[test]
fn a_store_that_overflows_keeps_its_hot_prefix_through_a_kill() {
    let (tiers, _folder) = Tiers::writing_behind(12, 64);
    let mut rank = tiers.start(&setup());
    rank.run(|local| {
        (4..120).step_by(4).for_each(|start| drop(local.deposit(start..start + 4)));
        let mut events = local.engine().store_events().unwrap();
        let (mut others, mut on_disk) = ((4..120).step_by(4).cycle(), 0);
        until(|| {
            local.deposit(0..4);
            others.next().into_iter().for_each(|start| drop(local.deposit(start..start + 4)));
            for event in events.wait(Duration::ZERO).unwrap().events {
                match event.change {
                    kvferry::StoreChange::Stored(it)
                        if it.tier() == Tier::Disk && it.key().unwrap()[3] < 4 =>
                    {
                        on_disk += 1
                    }
                    kvferry::StoreChange::Removed(it) if it.key().unwrap()[3] < 4 => on_disk -= 1,
                    _ => {}
                }
            }
            on_disk == 4
        });
    });
    assert_eq!(rank.homes(0..4), "hhhh");
    rank.kill();
    let mut rank = tiers.start(&setup());
    rank.deliver_stored(&[], 0..4).assert("success", 4, None);
    rank.assert_holds_only(0..4);
}

#[test]
fn tails_whose_heads_a_kill_has_taken_are_the_first_to_go() {
    let (tiers, _folder) = Tiers::new(2, 6);
    let mut rank = tiers.start(&setup());
    rank.deposit(0..3);
    rank.deposit(4..9);
    assert_eq!(rank.homes(0..9), "ddd-hhddd");
    rank.kill();
    let mut rank = tiers.start(&setup());
    rank.deposit(10..15);
    assert_eq!(rank.homes(0..15), "ddd-------hhddd");
    rank.deliver_stored(&[], 0..4).assert("partial", 3, Some(Cause::NotFound));
}

/// A shutdown that waited out its time would be taken for a hang.
#[test]
fn a_shutdown_ends_when_nothing_more_fits() {
    let (tiers, _folder) = Tiers::writing_behind(32, 4);
    tiers.start(&setup()).run(|local| {
        local.deposit(0..16);
        local.until(|now| now.store.write_behind.blocks == 4);
        local.engine.take().unwrap().shutdown(Duration::MAX);
    });
    assert_eq!(tiers.start(&setup()).homes(0..6), "dddd--");
}
