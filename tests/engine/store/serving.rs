//! A source that answers from its store, and a target that fetches into its own.

use kvferry::{Cause, Request, Tier};

use super::stocked::Tiers;
use crate::rank::{BLOCK_BYTES, Rank, Setup, Way, named, on_every_way};

on_every_way!(
    a_full_store_serves_all_of_a_request_far_larger_than_its_host_tier,
    what_is_fetched_equals_what_the_source_wrote,
);

/// More than the host tier and the staging memory together.
const MANY: u32 = 300;

fn a_full_store_serves_all_of_a_request_far_larger_than_its_host_tier(way: Way) {
    let ((tiers, _folder), setup) = (Tiers::new(4, MANY - 4), Setup::new(way).slots(MANY + 1));
    let (mut source, mut target) = (tiers.start(&setup), setup.start());
    source.deposit(0..MANY).assert("success", MANY, None);
    target.deliver_stored(&[source.address], 0..MANY).assert("success", MANY, None);
    target.assert_holds_only(0..MANY);
    source.assert_settles();
    source.run(|local| {
        let (stats, bytes) = (local.engine().stats(), u64::from(MANY) * BLOCK_BYTES);
        assert_eq!([stats.source_write.bytes, stats.store.delivery.bytes], [bytes; 2]);
        let hits = [Tier::Host, Tier::Disk].map(|tier| stats.store.tier(tier).hits);
        assert_eq!(hits, [4, u64::from(MANY) - 4]);
    });
}

/// Blocks and bytes.
fn fetched(target: &mut Rank) -> [u64; 2] {
    target.run(|local| {
        let stats = local.engine().stats();
        assert_eq!(stats.store.tier(Tier::Host).written.bytes, stats.remote_fetch.bytes);
        assert_eq!((stats.remote_deliver.bytes, stats.discarded_bytes), (0, 0));
        [stats.remote_fetch.blocks, stats.remote_fetch.bytes]
    })
}

fn what_is_fetched_equals_what_the_source_wrote(way: Way) {
    let ((theirs, _a), (ours, _b)) = (Tiers::new(2, 8), Tiers::new(12, 0));
    let (mut source, mut target) = (theirs.start(&Setup::new(way)), ours.start(&Setup::new(way)));
    source.deposit(0..7);
    let assert_written = |source: &mut Rank, target: &mut Rank, blocks: u64| {
        source.assert_settles();
        assert_eq!(fetched(target), [blocks, blocks * BLOCK_BYTES]);
        assert_eq!(fetched(target), source.ledger()[..2]);
    };
    target.claim(&[source.address], 0..3).assert("success", 3, None);
    assert_written(&mut source, &mut target, 3);
    target.claim(&[source.address], 0..10).assert("partial", 7, Some(Cause::NotFound));
    assert_written(&mut source, &mut target, 7);

    source.offer("r", 0..15);
    target.with(source.address, |local, source| {
        local.begin_fetch("r", Request::new("r"), &[source], 0..15);
    });
    target.outcome("r").assert("partial", 12, Some(Cause::StoreFull));
    assert_written(&mut source, &mut target, 12);
    target.deliver_stored(&[], 0..12).assert("success", 12, None);
    target.assert_holds_only(0..12);
    target.release();
    target.assert_nothing_is_claimed();
    source.assert_nothing_is_claimed();
}

#[test]
fn a_store_of_either_tier_alone_serves_what_it_has() {
    for (host, disk) in [(8, 0), (0, 8)] {
        let ((tiers, _folder), setup) = (Tiers::new(host, disk), Setup::new(Way::Mapped));
        let (mut source, mut target) = (tiers.start(&setup), setup.start());
        target.deliver_stored(&[source.address], 0..9).assert("failed", 0, Some(Cause::NotFound));
        source.deposit(0..6);
        target.deliver_stored(&[source.address], 0..9).assert("partial", 6, Some(Cause::NotFound));
        target.assert_holds_only(0..6);
        source.assert_nothing_is_claimed();
    }
}

#[test]
fn a_source_promotes_what_it_serves_and_stops_at_a_damaged_block() {
    let ((tiers, _folder), setup) = (Tiers::new(6, 8), Setup::new(Way::Mapped));
    let (mut source, mut target) = (tiers.start(&setup), setup.start());
    source.deposit(0..6);
    source.deposit(6..12);
    tiers.damage(3);
    target.deliver_stored(&[source.address], 0..6).assert("partial", 3, Some(Cause::NotFound));
    target.assert_holds_only(0..3);
    assert_eq!(source.homes(0..4), "hhh-");
    source.assert_nothing_is_claimed();
}

#[test]
fn a_source_with_no_store_answers_at_once() {
    let (source, mut target) = Setup::new(Way::Mapped).pair();
    target.deliver_stored(&[source.address], 0..3).assert("failed", 0, Some(Cause::NotFound));
}

#[test]
fn whichever_of_the_store_and_the_pin_provider_has_more_serves_the_peer() {
    let ((tiers, _folder), setup) = (Tiers::new(8, 0), Setup::new(Way::Mapped).slots(48));
    let (mut source, mut target) = (tiers.start(&setup), setup.start());
    source.deposit(0..2);
    source.run(|local| {
        let (pool, _) = (local.pool().clone(), local.filled(0..40));
        let provider = move |request: kvferry::PinRequest| match request.request_id().parse() {
            Ok(held) => request.grant(named(&pool, 0..held, |block| block + 1), drop).unwrap(),
            Err(_) => request.refuse("evicted"),
        };
        local.engine().set_pin_provider(provider).unwrap();
    });
    for (provided, served) in [("40", 40), ("3", 3), ("1", 2), ("0", 2), ("none", 2)] {
        target.with((provided.to_owned(), source.address), |local, (id, source)| {
            local.poison();
            local.deliver(&id, Request::new(&id).stored(), &[source], 0..40);
        });
        let cause = (served < 40).then_some(Cause::NotFound);
        let ended = target.outcome(provided);
        assert_eq!((ended.blocks, ended.cause), (served, cause), "{provided}");
        target.assert_holds_only(0..served);
    }
    source.assert_nothing_is_claimed();
}
