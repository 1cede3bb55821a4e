//! The store's device tier.

use std::ops::Range;

use kvferry::{Request, Tier, TierStats, Traffic};

use super::side;
use crate::gpu::on_gpu_ways;
use crate::gpu::side::Side;
use crate::rank::{BLOCK_BYTES, Local, Way};

const TIERS: [Tier; 3] = [Tier::Device, Tier::Host, Tier::Disk];

on_gpu_ways!(a_peer_is_served_from_the_device_tier);

fn deposit(local: &Local, blocks: Range<u32>) {
    let outcome = local.engine().deposit("d", local.filled(blocks.clone())).unwrap().wait();
    assert_eq!((outcome.cause, outcome.committed_blocks), (None, blocks.len() as u32));
}

fn deliver(local: &Local, blocks: Range<u32>) {
    let outcome = local.engine().deliver("r", local.wanted(blocks.clone())).unwrap().wait();
    assert_eq!((outcome.cause, outcome.committed_blocks), (None, blocks.len() as u32));
    local.assert_holds(blocks);
}

fn tiers_of(local: &Local, blocks: Range<u32>) -> Vec<Option<Tier>> {
    local.engine().query(blocks.map(u32::to_be_bytes)).unwrap()
}

/// What left the tiers and what entered them are each accounted for, in blocks and in bytes.
fn assert_ledger_balances(local: &Local) {
    let store = local.engine().stats().store;
    let sum = |all: [Traffic; 3]| {
        all.iter().fold((0, 0), |sum, it| (sum.0 + it.blocks, sum.1 + it.bytes))
    };
    let of_tiers = |side: fn(TierStats) -> Traffic| sum(TIERS.map(|tier| side(store.tier(tier))));
    assert_eq!(
        of_tiers(|tier| tier.written),
        sum([store.deposit, store.promotion, store.demotion])
    );
    assert_eq!(of_tiers(|tier| tier.read), sum([store.delivery, store.promotion, store.demotion]));
    assert_eq!(TIERS.map(|tier| store.tier(tier).lost), [0; 3]);
}

fn blocks_sink_to_disk_and_rise_again(pool_device: Option<u32>) {
    let folder = tempfile::tempdir().unwrap();
    let store = Some(([2, 2, 8], folder.path().into()));
    Side { store, ..side(Way::Packed).on(pool_device) }.start().run(|local| {
        (0..6).for_each(|block| deposit(local, block..block + 1));
        let expected = [Tier::Disk, Tier::Host, Tier::Device].map(|tier| [Some(tier); 2]);
        assert_eq!(tiers_of(local, 0..6), expected.as_flattened());
        let store = local.engine().stats().store;
        assert_eq!((store.deposit.bytes, store.demotion.bytes), (6 * BLOCK_BYTES, 6 * BLOCK_BYTES));
        assert_ledger_balances(local);

        // A hit raises a block by one tier.
        for (block, tier) in [(5, Tier::Device), (3, Tier::Device), (0, Tier::Host)] {
            deliver(local, block..block + 1);
            assert_eq!(tiers_of(local, block..block + 1), [Some(tier)]);
        }
        let store = local.engine().stats().store;
        assert_eq!((TIERS.map(|tier| store.tier(tier).hits), store.promotion.blocks), ([1; 3], 2));
        deliver(local, 0..6);
        assert_ledger_balances(local);
    });
}

#[test]
fn blocks_of_a_device_pool_sink_to_disk_and_rise_again() {
    blocks_sink_to_disk_and_rise_again(Some(0));
}

#[test]
fn blocks_of_a_host_pool_sink_to_disk_and_rise_again() {
    blocks_sink_to_disk_and_rise_again(None);
}

fn a_peer_is_served_from_the_device_tier(way: Way) {
    // The store serves from host memory, so no lane between two devices can be forced.
    let side = Side { forces_lane: !matches!(way, Way::Mapped | Way::Staged), ..side(way) };
    let mut source = Side { store: Some(([8, 0, 0], "".into())), ..side.clone() }.start();
    let mut target = side.start();
    source.run(|local| {
        deposit(local, 0..8);
        assert_eq!(tiers_of(local, 0..8), [Some(Tier::Device); 8]);
    });
    target.with(source.address, |local, source| {
        local.deliver("r", Request::new("r").stored(), &[source], 0..8)
    });
    target.outcome("r").assert("success", 8, None);
    target.assert_holds_only(0..8);
    source.assert_settles();
    source.run(|local| {
        assert_eq!(local.engine().stats().store.tier(Tier::Device).read.bytes, 8 * BLOCK_BYTES);
        assert_ledger_balances(local);
    });
}
