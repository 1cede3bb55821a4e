//! Clearing a store, and removing keys from it.

use kvferry::{Cause, Request};

use super::stocked::{Tiers, homes, key};
use crate::cache;
use crate::rank::{Ended, KV, Setup, Way, contents, named};

#[test]
fn what_is_cleared_or_removed_stays_gone_after_a_kill() {
    let ((tiers, _folder), setup) =
        (Tiers::writing_behind(4, 16), Setup::new(Way::BuiltInTcp).slots(20));
    let mut rank = tiers.start(&setup);
    rank.deposit(0..8);
    rank.run(|local| {
        local.engine().clear_store().unwrap();
        assert_eq!(homes(local.engine(), 0..8), "--------");
        local.deposit(4..12);
        local.until(|now| now.store.tier(kvferry::Tier::Disk).blocks == 8);
        assert_eq!(local.engine().remove([5, 11, 11, 0].map(key)).unwrap(), 2);
    });
    rank.kill();
    let mut rank = tiers.start(&setup);
    assert_eq!(rank.homes(0..12), "----d-ddddd-");
    rank.assert_nothing_is_claimed();
}

/// Where the work has got to differs from round to round, and what is asserted holds wherever that is.
#[test]
fn work_that_is_under_way_brings_nothing_back() {
    let (tiers, _folder) = Tiers::writing_behind(16, 96);
    let setup = Setup::new(Way::BuiltInTcp).slots(65);
    for round in 0..12_u32 {
        let mut rank = tiers.start(&setup);
        assert_eq!(rank.homes(0..64), "-".repeat(64), "round {round}");
        rank.with(round, |local, round| {
            let (engine, is_read) = (local.engine(), round % 4 >= 2);
            if is_read {
                local.deposit(0..64);
            }
            let before = engine.stats().store;
            let running = match is_read {
                true => engine.deliver("r", local.wanted(0..64)),
                false => engine.deposit("d", local.filled(0..64)),
            };
            local.until(|now| {
                now.store.deposit != before.deposit || now.store.delivery != before.delivery
            });
            if round % 2 == 0 {
                engine.clear_store()
            } else {
                engine.remove((0..64).map(key)).map(drop)
            }
            .unwrap();
            assert_eq!(homes(engine, 0..64), "-".repeat(64));
            let outcome = running.unwrap().wait();
            local.assert_holds(0..if is_read { outcome.committed_blocks } else { 0 });
            assert_eq!(homes(engine, 0..64), "-".repeat(64));
        });
        rank.kill();
    }
}

#[test]
fn a_claimed_key_is_hidden_too_and_takes_new_bytes() {
    let (tiers, _folder) = Tiers::new(4, 0);
    let mut rank = tiers.start(&Setup::new(Way::BuiltInTcp));
    rank.deposit(0..2);
    rank.claim(&[], 0..2).assert("success", 2, None);
    rank.run(|local| {
        let (engine, pool) = (local.engine(), local.pool());
        engine.clear_store().unwrap();
        cache::fill(pool, KV, 0, &contents(77)).unwrap();
        assert_eq!(engine.deposit("d", named(pool, 0..1, |_| 0)).unwrap().wait().cause, None);
        assert_eq!(
            engine.deliver("r", named(pool, 0..2, |it| it + 1)).unwrap().wait().committed_blocks,
            1
        );
        assert_eq!(cache::find_fault(pool, KV, 1, &contents(77)).unwrap(), None);
    });
    rank.release();
    rank.assert_nothing_is_claimed();
}

#[test]
fn loads_in_flight_commit_nothing_of_a_store_that_has_been_cleared() {
    let ((tiers, _folder), setup) = (Tiers::new(12, 0), Setup::new(Way::Mapped));
    let (mut source, mut target) = (setup.start(), tiers.start(&setup));
    target.deposit(0..2);
    target.deliver("deliver", &[source.address], 0..4);
    target.with(source.address, |local, source| {
        local.begin_fetch("fetch", Request::new("fetch"), &[source], 0..6);
        local.until(|now| now.store.delivery.blocks == 2);
    });
    source.run(|local| local.until(|now| now.waiting_requests == 2));
    target.run(|local| local.engine().clear_store().unwrap());
    for id in ["deliver", "fetch"] {
        source.offer(id, 0..6);
        target.outcome(id).assert("failed", 0, Some(Cause::NotFound));
    }
    assert_eq!(target.homes(0..6), "------");
    target.assert_nothing_is_claimed();
}

#[test]
fn a_source_stops_sending_what_has_been_cleared() {
    const MANY: u32 = 400;
    let ((tiers, _folder), setup) =
        (Tiers::new(MANY, 0), Setup::new(Way::BuiltInTcp).slots(MANY + 1));
    let (mut source, mut target) = (tiers.start(&setup), setup.start());
    source.deposit(0..MANY);
    target.deliver_stored(&[source.address], 0..1);
    source.assert_settles();
    source.freeze();
    target.with(source.address, |local, source| {
        local.deliver("r", Request::new("r").stored(), &[source], 0..MANY);
        // A later session's end shows that the request has been sent.
        local.engine().hint("fence", &[source]).unwrap();
        let fence = local.engine().deliver(
            Request::new("fence").timeout(std::time::Duration::from_millis(1)),
            named(local.pool(), 0..0, |it| it),
        );
        fence.unwrap().wait();
    });
    target.freeze();
    source.thaw();
    source.run(|local| {
        local.until(|now| now.store.tier(kvferry::Tier::Host).hits > 1);
        local.engine().clear_store().unwrap();
    });
    target.thaw();
    let ended = target.run(|local| Ended::from(local.outcome("r")));
    assert!(ended.blocks < MANY && ended.cause == Some(Cause::NotFound), "{ended:?}");
    target.with(ended.blocks, |local, blocks| local.assert_holds(0..blocks));
    source.assert_nothing_is_claimed();
}

/// The deposit takes the slots of the old blocks, and is cancelled before it has written them all.
#[test]
fn a_key_whose_slot_was_taken_and_never_written_can_still_be_removed() {
    let ((tiers, _folder), setup) = (Tiers::new(0, 64), Setup::new(Way::BuiltInTcp).slots(130));
    for _ in 0..4 {
        let mut rank = tiers.start(&setup);
        assert_eq!(rank.homes(0..64), "-".repeat(64));
        rank.run(|local| {
            local.deposit(0..64);
            let deposit = local.engine().deposit("d", local.filled(64..128)).unwrap();
            local.until(|now| now.store.deposit.blocks > 64);
            deposit.cancel();
            deposit.wait();
            local.engine().remove((0..128).map(key)).unwrap();
        });
        rank.kill();
    }
}
