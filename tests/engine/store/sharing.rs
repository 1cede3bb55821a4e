//! Fetches of the same keys at the same time.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry::{Cause, Request};

use super::stocked::Tiers;
use crate::rank::{Rank, Setup, Way};

fn begin(target: &mut Rank, id: u32, source: SocketAddr, blocks: u32) {
    target.with((id, source, blocks), |local, (id, source, blocks)| {
        let id = id.to_string();
        local.begin_fetch(&id, Request::new(&id).stored(), &[source], 0..blocks);
    });
}

fn crossed(target: &mut Rank) -> u64 {
    target.run(|local| local.engine().stats().remote_fetch.blocks)
}

/// A source that has 8 blocks and is frozen, and a target whose first fetch has its slots for 6.
fn ranks(setup: &Setup) -> (Rank, Rank, impl Sized + use<>) {
    let ((theirs, a), (ours, b)) = (Tiers::new(8, 0), Tiers::new(14, 0));
    let (mut source, mut target) = (theirs.start(setup), ours.start(setup));
    source.deposit(0..8);
    source.freeze();
    begin(&mut target, 0, source.address, 6);
    target.run(|local| local.until(|now| now.store.misses == 6));
    (source, target, (a, b))
}

#[test]
fn a_prefix_crosses_once_and_takes_one_set_of_slots() {
    let (source, mut target, _folders) = ranks(&Setup::new(Way::Mapped));
    (1..8).for_each(|id| begin(&mut target, id, source.address, 1 + id));
    source.thaw();
    target.outcome("0").assert("success", 6, None);
    (1..8).for_each(|id| target.outcome(&id.to_string()).assert("success", 1 + id, None));
    assert_eq!(crossed(&mut target), 8);
    target.deliver_stored(&[], 0..8).assert("success", 8, None);
    target.assert_holds_only(0..8);
    target.release();
    target.assert_nothing_is_claimed();
}

#[test]
fn cancelling_any_of_them_leaves_the_others() {
    for cancelled in [0, 1] {
        let (source, mut target, _folders) = ranks(&Setup::new(Way::Packed));
        (1..4).for_each(|id| begin(&mut target, id, source.address, 6));
        target.with(cancelled, |local, id| local.transfers[&id.to_string()].cancel());
        target.outcome(&cancelled.to_string()).assert("failed", 0, Some(Cause::Cancelled));
        source.thaw();
        for id in (0..4).filter(|&id| id != cancelled) {
            target.outcome(&id.to_string()).assert("success", 6, None);
        }
        assert_eq!(crossed(&mut target), 6);
        target.release();
        target.assert_nothing_is_claimed();
    }
}

#[test]
fn a_fetch_whose_source_has_stalled_holds_up_another_for_only_half_of_that_ones_time() {
    let (setup, (tiers, _folder)) = (Setup::new(Way::Packed), Tiers::new(8, 0));
    let ((_frozen, mut target, _folders), mut healthy) = (ranks(&setup), tiers.start(&setup));
    healthy.deposit(0..6);
    target.deliver_stored(&[healthy.address], 0..1);
    target.with(healthy.address, |local, source| {
        let request = Request::new("r").stored().timeout(Duration::from_secs(6));
        local.begin_fetch("r", request, &[source], 0..6);
    });
    target.outcome("r").assert("success", 6, None);
}
