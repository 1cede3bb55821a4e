//! One delivery from the host tier, the disk and a peer.

use std::ops::Range;

use kvferry::{Blocks, Cause, PoolSpec, StoreConfig, Tier};
use tempfile::TempDir;

use super::stocked::{Tiers, key};
use crate::rank::{BLOCK_BYTES, Rank, Setup, Way, on_every_way};

on_every_way!(
    host_disk_and_peer_make_one_delivery,
    a_damaged_block_in_the_middle_ends_the_prefix,
    a_peer_that_lacks_the_middle_ends_the_prefix,
);

/// A peer, and a target with blocks 0..3 in its host tier.
fn ranks(way: Way, on_disk: Range<u32>) -> (Rank, Rank, (Tiers, TempDir)) {
    let (tiers, folder) = Tiers::new(3, 8);
    let mut target = tiers.start(&Setup::new(way));
    target.deposit(on_disk);
    target.deposit(0..3);
    (Setup::new(way).start(), target, (tiers, folder))
}

/// Hits in the host tier and on disk, misses, and blocks lost.
fn counts(rank: &mut Rank) -> [u64; 4] {
    rank.run(|local| {
        let store = local.engine().stats().store;
        let [host, disk] = [Tier::Host, Tier::Disk].map(|tier| store.tier(tier));
        [host.hits, disk.hits, store.misses, disk.lost]
    })
}

fn host_disk_and_peer_make_one_delivery(way: Way) {
    let (mut peer, mut target, _tiers) = ranks(way, 5..8);
    assert_eq!(target.homes(0..11), "hhh--ddd---");
    peer.offer("r", 0..11);
    let ended = target.fetch("r", &[peer.address], 0..11);
    ended.assert("success", 11, None);
    assert_eq!((ended.bytes, ended.usable_tokens), (11 * BLOCK_BYTES, 11 * 16));
    assert_eq!(ended.ways[0].0, way.lane());
    target.assert_holds_only(0..11);
    assert_eq!(peer.outcome("r").bytes, 5 * BLOCK_BYTES);
    assert_eq!(target.ledger(), [0, 0, 5, 5 * BLOCK_BYTES, 0]);
    assert_eq!(counts(&mut target), [3, 3, 5, 0]);
    target.assert_nothing_is_claimed();
}

fn a_damaged_block_in_the_middle_ends_the_prefix(way: Way) {
    let (mut peer, mut target, (tiers, _folder)) = ranks(way, 3..6);
    tiers.damage(4);
    peer.offer("r", 0..9);
    let ended = target.fetch("r", &[peer.address], 0..9);
    ended.assert("partial", 4, Some(Cause::NotFound));
    assert_eq!(ended.bytes, 4 * BLOCK_BYTES);
    target.run(|local| {
        local.assert_holds(0..4);
        local.assert_poisoned(4..5);
    });
    assert_eq!(target.ledger(), [0, 0, 0, 0, 3 * BLOCK_BYTES]);
    assert_eq!((target.homes(0..6), counts(&mut target)), ("hhhd-d".into(), [3, 2, 4, 1]));

    peer.outcome("r");
    peer.offer("again", 0..9);
    target.fetch("again", &[peer.address], 0..9).assert("success", 9, None);
    target.assert_holds_only(0..9);
    assert_eq!(peer.outcome("again").bytes, 4 * BLOCK_BYTES);
}

fn a_peer_that_lacks_the_middle_ends_the_prefix(way: Way) {
    let (mut peer, mut target, _tiers) = ranks(way, 6..9);
    peer.offer("r", 0..4);
    let ended = target.fetch("r", &[peer.address], 0..9);
    ended.assert("partial", 4, Some(Cause::NotFound));
    assert_eq!((ended.bytes, ended.usable_tokens), (4 * BLOCK_BYTES, 4 * 16));
    target.run(|local| {
        local.assert_holds(0..4);
        local.assert_poisoned(4..6);
    });
    assert_eq!(target.ledger(), [0, 0, 1, BLOCK_BYTES, 0]);
    target.assert_nothing_is_claimed();
}

#[test]
fn a_peer_that_is_gone_leaves_the_stored_prefix() {
    let (mut peer, mut target, _tiers) = ranks(Way::Mapped, 3..5);
    peer.kill();
    let ended = target.fetch("r", &[peer.address], 0..9);
    assert!(matches!((ended.blocks, &ended.cause), (5, Some(Cause::PeerLost(_)))), "{ended:?}");
    target.assert_holds_only(0..5);
}

#[test]
fn a_peer_is_asked_for_its_payload_unless_the_request_is_for_stored_blocks() {
    let (mut peer, mut target, _tiers) = ranks(Way::Mapped, 3..5);
    let ended = target.deliver_stored(&[peer.address], 0..5);
    assert_eq!((ended.blocks, ended.cause, ended.ways), (5, None, Vec::new()));
    peer.run(|local| {
        let offer = local.engine().offer("r", local.filled(0..5).payload("token"));
        local.transfers.insert("r".into(), offer.unwrap());
    });
    target.fetch("r", &[peer.address], 0..5).assert("success", 5, None);
    assert_eq!(target.run(|local| local.outcome("r").payload.clone()), b"token");
    assert_eq!((peer.outcome("r").cause, peer.ledger()), (None, [0; 5]));
}

#[test]
fn a_peer_whose_keys_differ_in_size_from_the_stores_delivers_everything() {
    let (mut peer, mut target) = Setup::new(Way::Mapped).pair();
    target.with(Setup::new(Way::Mapped), |local, setup| {
        local.start(&setup, setup.config().store(StoreConfig::new(32).host(8 * BLOCK_BYTES)));
        let pool = local.engine().allocate(&PoolSpec::new(2, 32)).unwrap();
        let same_keys = Blocks::new(&pool, [0, 1].map(key), 0..2);
        assert_eq!(local.engine().deposit("d", same_keys).unwrap().wait().cause, None);
        let refusal = local.engine().deliver("r", local.wanted(0..4)).unwrap_err();
        assert!(refusal.to_string().contains("the store's keys name 32 tokens each"));
    });
    peer.offer("r", 0..4);
    target.fetch("r", &[peer.address], 0..4).assert("success", 4, None);
    target.assert_holds_only(0..4);
}
