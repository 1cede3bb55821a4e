//! Bytes and words that come late, out of order or never.

use std::time::Duration;

use kvferry::{Cause, Error, Request};

use crate::cache;
use crate::confine;
use crate::hosts::Hosts;
use crate::late_writes::{canary, on_two_hosts, reuse_free_slots, reuse_the_rest};
use crate::rank::{KV, Rank, Setup, Way, named, on_every_way, until};
use crate::relay::Relay;
use crate::streaming::has_landed;

on_every_way!(
    two_target_ranks_cancel_under_a_frozen_source_and_both_get_their_slots_back,
    a_used_hint_and_a_recycled_offer_commit_nothing,
);

fn two_target_ranks_cancel_under_a_frozen_source_and_both_get_their_slots_back(way: Way) {
    const BLOCKS: u32 = 300;
    let setup = Setup::new(way).slots(BLOCKS + 2);
    let mut source = setup.start();
    let mut targets = [0, 1].map(|rank| setup.shard(2, 1, rank).start());
    targets.iter_mut().for_each(|target| target.deliver("r", &[source.address], 0..BLOCKS));
    source.run(|local| local.until(|stats| stats.waiting_requests == 2));
    source.stream("r", BLOCKS, BLOCKS - 1);
    targets.iter_mut().for_each(|target| target.run(|local| until(|| has_landed(local, 20, 3))));
    source.freeze();
    for target in &mut targets {
        target.run(|local| local.transfers["r"].cancel());
        let ended = target.outcome("r");
        let exposed = if way.source_writes() { BLOCKS - ended.blocks } else { 0 };
        assert_eq!(
            (ended.cause, ended.quarantined.len() as u32),
            (Some(Cause::Cancelled), exposed)
        );
        target.run(reuse_free_slots);
    }

    source.thaw();
    targets.iter_mut().for_each(|target| target.run(reuse_the_rest));
    source.assert_settles();
    // This queues behind all that the source had left to write.
    source.offer("fence", BLOCKS..BLOCKS + 1);
    for target in &mut targets {
        target.fetch("fence", &[source.address], BLOCKS..BLOCKS + 1).assert("success", 1, None);
        target.run(|local| {
            for slot in (0..BLOCKS).map(|block| local.slot(block)) {
                assert_eq!(cache::find_fault(local.pool(), KV, slot, &canary(slot)).unwrap(), None);
            }
        });
        target.assert_settles();
    }
}

fn a_used_hint_and_a_recycled_offer_commit_nothing(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source.offer("r", 0..4);
    target.fetch("r", &[source.address], 0..2).assert("success", 2, None);
    target.run(|local| {
        assert!(matches!(local.engine().deliver("r", local.wanted(2..4)), Err(Error::NoHint(_))));
    });
    source.outcome("r");
    // The same id and the same slots now stand for other keys.
    source.run(|local| {
        let recycled = named(local.pool(), 8..12, |block| block - 7);
        local.engine().offer("r", recycled).unwrap().detach();
    });
    target.fetch("r", &[source.address], 2..4).assert("failed", 0, Some(Cause::NotFound));
    target.assert_holds_only(0..2);
}

/// Block 0 has been delivered, and the relay holds whatever the source says next.
pub(crate) fn behind_a_relay(setup: &Setup) -> (Rank, Rank, Relay) {
    let (mut source, mut target) = Setup { tcp_streams: 0, ..setup.clone() }.pair();
    let relay = Relay::to(source.address);
    source.offer("first", 0..1);
    target.fetch("first", &[relay.address], 0..1).assert("success", 1, None);
    source.outcome("first");
    relay.hold();
    (source, target, relay)
}

fn has_ended(rank: &mut Rank) -> bool {
    rank.run(|local| local.transfers["r"].wait_timeout(Duration::ZERO))
}

#[test]
fn bytes_that_have_only_left_the_source_are_a_success_at_neither_end() {
    let (mut source, mut target, relay) = behind_a_relay(&Setup::new(Way::BuiltInTcp));
    source.offer("r", 1..9);
    target.deliver("r", &[relay.address], 1..9);
    let frames = relay.take_through_message();
    assert!(!has_ended(&mut source) && !has_ended(&mut target));
    relay.pass(&frames);
    target.run(|local| {
        local.outcome("r");
        local.assert_holds(0..9);
    });
    source.outcome("r").assert("success", 8, None);
}

#[test]
fn a_write_done_that_overtakes_its_data_commits_nothing() {
    let (mut source, mut target, relay) = behind_a_relay(&Setup::new(Way::BuiltInTcp));
    source.offer("r", 1..9);
    target.deliver("r", &[relay.address], 1..9);
    let mut frames = relay.take_through_message();
    frames.rotate_right(1);
    relay.pass(&frames[..1]);
    let ended = target.outcome("r");
    assert!(ended.blocks == 0 && ended.reason().contains("had not sent"), "{ended:?}");
    relay.pass(&frames[1..]);
    relay.release();
    source.offer("fence", 1..2);
    target.fetch("fence", &[relay.address], 1..2).assert("success", 1, None);
    target.assert_holds_only(0..2);
}

#[test]
fn the_data_and_write_done_of_a_cancelled_attempt_do_not_end_the_next_with_its_id() {
    let (mut source, mut target, relay) = behind_a_relay(&Setup::new(Way::BuiltInTcp));
    source.offer("r", 2..6);
    target.deliver("r", &[relay.address], 2..6);
    let stale = relay.take_through_message();
    target.run(|local| local.transfers["r"].cancel());
    target.outcome("r").assert("failed", 0, Some(Cause::Cancelled));
    source.outcome("r");

    target.deliver("r", &[relay.address], 2..6);
    source.run(|local| local.until(|stats| stats.waiting_requests == 1));
    relay.pass(&stale);
    relay.release();
    source.offer("fence", 1..2);
    target.fetch("fence", &[relay.address], 1..2).assert("success", 1, None);
    assert!(!has_ended(&mut target) && !target.run(|local| has_landed(local, 2, 3)));
    source.offer("r", 2..6);
    target.outcome("r").assert("success", 4, None);
    target.assert_holds_only(0..6);
}

/// The first four of the eight blocks that the target wants are confirmed, of `offered`.
pub(crate) fn confirm_four(source: &mut Rank, target: &mut Rank, offered: u32) {
    source.stream("r", offered, 4);
    target.with(source.address, |local, source| {
        local.deliver("r", Request::new("r"), &[source], 0..8);
        until(|| has_landed(local, 3, 3));
    });
    // This queues behind their `write_done`.
    source.offer("fence", 9..10);
    target.fetch("fence", &[source.address], 9..10).assert("success", 1, None);
}

fn a_write_that_the_kernel_refuses_ends_the_delivery_with_its_prefix(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    confirm_four(&mut source, &mut target, 8);
    source.run(|_| confine::deny([libc::SYS_sendto, libc::SYS_sendmsg]));
    source.finish("r");
    for ended in [target.outcome("r"), source.outcome("r")] {
        assert!(matches!(ended.cause, Some(Cause::PeerLost(_))) && ended.blocks >= 4, "{ended:?}");
    }
    assert_eq!(target.outcome("r").blocks, 4);
    source.assert_settles();
    source.kill();
    target.assert_settles();
    target.run(|local| local.assert_holds(0..4));
}

mod a_write_that_the_kernel_refuses_ends_the_delivery_with_its_prefix {
    crate::rank::on_every_way!(@ a_write_that_the_kernel_refuses_ends_the_delivery_with_its_prefix:
        packed PackedOverTcp, put PutOverTcp, built_in_tcp BuiltInTcp);
}

#[test]
fn a_lost_last_write_done_is_recovered_by_a_probe() {
    let hosts = Hosts::new();
    let [mut source, mut target] = on_two_hosts(&hosts, Way::PutOverTcp);
    confirm_four(&mut source, &mut target, 4);
    hosts.shell(1, "ip link set wire down");
    source.finish("r");
    source.outcome("r").assert("partial", 4, Some(Cause::NotFound));
    let ended = target.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))), "{ended:?}");
    assert_eq!((ended.blocks, ended.quarantined.len()), (4, 4));
    hosts.mend();
    target.assert_settles();
}
