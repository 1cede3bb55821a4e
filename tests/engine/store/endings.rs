//! Sessions that are cancelled, run out of time or meet a shutdown while the store works for them.

use std::time::Duration;

use kvferry::{Cause, Request};

use super::stocked::{Tiers, homes, key};
use crate::rank::{BLOCK_TOKENS, Ended, KV, Setup, Way, on_every_way};

on_every_way!(a_cancelled_join_and_a_late_fetch_keep_their_prefixes_and_nothing_else);

const BLOCKS: u32 = 96;

fn a_cancelled_join_and_a_late_fetch_keep_their_prefixes_and_nothing_else(way: Way) {
    let (tiers, _folder) = Tiers::new(6, 6);
    let (mut source, mut target) = (Setup::new(way).start(), tiers.start(&Setup::new(way)));
    target.deposit(0..3);
    target.deliver("r", &[source.address], 0..9);
    source.run(|local| local.until(|stats| stats.waiting_requests == 1));
    target.run(|local| {
        local.until(|stats| stats.store.delivery.blocks == 3);
        local.transfers["r"].cancel();
    });
    target.outcome("r").assert("partial", 3, Some(Cause::Cancelled));
    target.assert_settles();
    target.assert_holds_only(0..3);

    target.with(source.address, |local, source| {
        let request = Request::new("late").timeout(Duration::from_millis(50));
        local.begin_fetch("late", request, &[source], 0..6);
    });
    let ended = target.outcome("late");
    assert!(ended.blocks <= 3 && ended.cause == Some(Cause::Deadline), "{ended:?}");
    assert_eq!(target.homes(0..6), "hhh---");
    target.release();
    target.assert_nothing_is_claimed();
}

/// Where each is stopped differs from run to run, and what is asserted holds wherever that is.
#[test]
fn work_on_the_disk_that_is_stopped_leaves_right_blocks_and_no_claims() {
    let (tiers, _folder) = Tiers::new(BLOCKS / 3, BLOCKS * 2 / 3);
    let mut rank = tiers.start(&Setup::new(Way::BuiltInTcp).slots(BLOCKS + 1));
    let mut stopped = 0;
    for round in 0..12 {
        stopped += rank.with(round, |local, round: u64| {
            let (engine, by_deadline) = (local.engine(), round % 2 == 1);
            let timeout = Duration::from_micros(if by_deadline { round * 100 } else { 1 << 25 });
            let (request, blocks) = (Request::new("r").timeout(timeout), local.filled(0..BLOCKS));
            let verb = round / 2 % 3;
            if verb > 0 {
                local.deposit(0..BLOCKS).assert("success", BLOCKS, None);
            }
            let moved = engine.stats().store;
            let transfer = match verb {
                0 => engine.deposit(request, blocks),
                1 => engine.deliver(request, local.wanted(0..BLOCKS)),
                _ => {
                    let (last, tokens) = (64..BLOCKS, 64 * BLOCK_TOKENS..BLOCKS * BLOCK_TOKENS);
                    engine.fetch(request, last.map(key), tokens).map(|(transfer, _)| transfer)
                }
            };
            let transfer = transfer.unwrap();
            if !by_deadline {
                local.until(|stats| stats.store != moved);
                transfer.cancel();
            }
            let outcome = transfer.wait();
            let cause = if by_deadline { Cause::Deadline } else { Cause::Cancelled };
            assert!(outcome.cause.as_ref().is_none_or(|it| *it == cause), "{outcome:?}");
            (0..local.slots).for_each(|slot| drop(local.pool().write(KV, slot).unwrap()));
            match (verb, outcome.committed_blocks) {
                (0, blocks) => assert!(!homes(engine, 0..blocks).contains('-')),
                (1, blocks) => local.assert_holds(0..blocks),
                (_, blocks) => assert!(!homes(engine, 64..64 + blocks).contains('d')),
            }
            u32::from(outcome.cause.is_some())
        });
        let served = rank.deliver_stored(&[], 0..BLOCKS).blocks;
        rank.with(served, |local, served| local.assert_holds(0..served));
        rank.assert_nothing_is_claimed();
    }
    assert!(stopped > 0, "everything ended before it could be stopped");
}

#[test]
fn a_shutdown_ends_every_verb_and_frees_the_slots_and_the_folder() {
    let (tiers, _folder) = Tiers::new(4, 2 * BLOCKS);
    let setup = Setup::new(Way::Packed).slots(2 * BLOCKS);
    let (mut source, mut rank) = (setup.start(), tiers.start(&setup));
    rank.deposit(0..2);
    // This and the fetch claim all of the host tier, so the next deposit goes to the disk.
    rank.claim(&[], 0..2).assert("success", 2, None);
    rank.deliver("deliver", &[source.address], 0..4);
    rank.with(source.address, |local, source| {
        local.begin_fetch("fetch", Request::new("fetch"), &[source], 200..202);
    });
    source.run(|local| local.until(|stats| stats.waiting_requests == 2));
    let deposited = rank.run(|local| {
        let deposit = local.engine().deposit("d", local.filled(8..BLOCKS)).unwrap();
        local.until(|stats| stats.store.deposit.blocks > 2);
        let stats = local.engine.take().unwrap().shutdown(Duration::ZERO);
        assert_eq!([stats.sessions, stats.quarantined_slots], [0; 2]);
        for id in ["deliver", "fetch"] {
            assert_eq!(local.outcome(id).cause, Some(Cause::Shutdown));
        }
        (0..local.slots).for_each(|slot| drop(local.pool().write(KV, slot).unwrap()));
        Ended::from(&deposit.wait())
    });
    assert!(matches!(deposited.cause, None | Some(Cause::Shutdown)), "{deposited:?}");

    let mut next = tiers.start(&setup);
    let served = next.deliver_stored(&[], 8..BLOCKS).blocks;
    assert!(served >= deposited.blocks);
    next.assert_holds_only(8..8 + served);
}

#[test]
fn a_target_that_dies_leaves_nothing_claimed_at_its_source() {
    const MANY: u32 = 300;
    let (tiers, _folder) = Tiers::new(4, MANY - 4);
    let setup = Setup::new(Way::BuiltInTcp).slots(MANY + 1);
    let (mut source, mut target) = (tiers.start(&setup), setup.start());
    source.deposit(0..MANY);
    target.with(source.address, |local, source| {
        local.deliver("r", Request::new("r").stored(), &[source], 0..MANY);
    });
    source.run(|local| local.until(|stats| stats.store.delivery.blocks > 0));
    target.kill();
    source.assert_nothing_is_claimed();
}

#[test]
fn a_fetch_from_a_frozen_source_quarantines_the_stores_slots() {
    for way in [Way::Mapped, Way::Put] {
        let (tiers, _folder) = Tiers::new(5, 0);
        let (mut source, mut target) = (Setup::new(way).start(), tiers.start(&Setup::new(way)));
        target.deposit(3..4);
        target.with(source.address, |local, source| {
            local.begin_fetch("r", Request::new("r"), &[source], 0..4);
        });
        source.run(|local| {
            local.until(|stats| stats.waiting_requests == 1);
            let mut stream = local.engine().stream("r", local.filled(0..4)).unwrap();
            stream.ready(0..1, 4 * BLOCK_TOKENS).unwrap();
            local.streams.insert("r".into(), stream);
        });
        // A later request's round trip shows that the source has been given the right to write.
        source.offer("fence", 6..7);
        target.fetch("fence", &[source.address], 6..7).assert("success", 1, None);
        source.freeze();
        target.run(|local| local.transfers["r"].cancel());
        let ended = target.outcome("r");
        ended.assert("failed", 0, Some(Cause::Cancelled));
        let quarantined = target.run(|local| local.engine().stats().quarantined_slots);
        assert_eq!((ended.quarantined, quarantined), (Vec::new(), 3));
        target.deposit(8..13).assert("partial", 2, Some(Cause::StoreFull));
        source.thaw();
        target.assert_nothing_is_claimed();
    }
}
