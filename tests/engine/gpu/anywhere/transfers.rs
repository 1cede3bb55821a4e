//! Whole transfers, on each lane and between each kind of memory.

use kvferry::{Cause, Lane, Request};

use super::side;
use crate::gpu::driver::Allocator;
use crate::gpu::side::Side;
use crate::gpu::{on_gpu_ways, on_packed_ways, on_scattering_ways};
use crate::rank::{BLOCK_BYTES, Rank, Way};

/// More than all of an engine's pinned buffers hold.
const BLOCKS: u32 = 80;

on_gpu_ways!(
    device_to_device,
    a_short_offer_commits_its_prefix,
    registered_layers_move_at_any_alignment
);
on_packed_ways!(
    host_to_device,
    device_to_host,
    kernels_and_the_host_agree_on_checksums,
    copy_engines_move_the_same_bytes
);
on_scattering_ways!(kernels_sum_what_they_gather_and_scatter);

/// The target reads its last block first, on another stream, the moment that it is committed.
fn assert_moves(source: &mut Rank, target: &mut Rank, blocks: u32, lane: Lane) {
    source.offer("r", 0..blocks);
    target.with((source.address, blocks), |local, (source, blocks)| {
        local.deliver("r", Request::new("r"), &[source], 0..blocks);
        assert_eq!(local.outcome("r").cause, None);
        local.assert_holds(blocks - 1..blocks);
    });
    for rank in [&mut *source, &mut *target] {
        let ended = rank.outcome("r");
        ended.assert("success", blocks, None);
        assert_eq!((ended.bytes, ended.ways[0].0), (u64::from(blocks) * BLOCK_BYTES, lane));
        rank.assert_settles();
    }
    target.assert_holds_only(0..blocks);
}

fn between(way: Way, devices: [Option<u32>; 2]) {
    let [mut source, mut target] =
        devices.map(|device| side(way).slots(BLOCKS + 2).on(device).start());
    assert_moves(&mut source, &mut target, BLOCKS, way.lane());
}

fn device_to_device(way: Way) {
    between(way, [Some(0), Some(0)]);
}

fn host_to_device(way: Way) {
    between(way, [None, Some(0)]);
}

fn device_to_host(way: Way) {
    between(way, [Some(0), None]);
}

#[test]
fn with_no_lane_forced_only_two_devices_take_the_mapped_one() {
    let free = Side { forces_lane: false, ..side(Way::Mapped) };
    for (from, to, lane) in [
        (Some(0), Some(0), Lane::Mapped),
        (None, Some(0), Lane::Packed),
        (Some(0), None, Lane::Packed),
    ] {
        assert_moves(&mut free.on(from).start(), &mut free.on(to).start(), 8, lane);
    }
}

#[test]
fn the_put_lane_can_be_forced_between_two_devices() {
    between(Way::Put, [Some(0), Some(0)]);
}

#[test]
fn every_allocators_pools_get_a_lane_that_stays_on_the_device() {
    for (allocator, lane) in [
        (Allocator::Plain, Lane::Mapped),
        (Allocator::StreamOrdered, Lane::Staged),
        (Allocator::Virtual, Lane::Staged),
    ] {
        let free =
            Side { forces_lane: false, registered_at: Some(512), allocator, ..side(Way::Mapped) };
        let (mut source, mut target) = free.slots(BLOCKS + 2).pair();
        assert_moves(&mut source, &mut target, BLOCKS, lane);
    }
}

fn kernels_sum_what_they_gather_and_scatter(way: Way) {
    let summed = Side { checksums: true, ..side(way).slots(BLOCKS + 2) };
    let (mut source, mut target) =
        (summed.start(), Side { layout: "hnd".into(), ..summed }.start());
    assert_moves(&mut source, &mut target, BLOCKS, way.lane());
}

fn kernels_and_the_host_agree_on_checksums(way: Way) {
    let summed = Side { checksums: true, ..side(way).slots(22) };
    let (mut on_device, mut on_host) = (summed.start(), summed.on(None).start());
    assert_moves(&mut on_device, &mut on_host, 20, way.lane());
    assert_moves(&mut summed.on(None).start(), &mut summed.start(), 20, way.lane());
}

#[test]
fn with_checksums_two_devices_take_the_staged_lane_and_the_mapped_one_is_refused() {
    let forced = Side { checksums: true, ..side(Way::Mapped) };
    let (mut source, mut target) = Side { forces_lane: false, ..forced.clone() }.pair();
    assert_moves(&mut source, &mut target, 8, Lane::Staged);
    let ended = forced.start().fetch("r", &[source.address], 0..8);
    assert!(
        matches!(&ended.cause, Some(Cause::Refused(why)) if why.contains("checksums")),
        "{ended:?}"
    );
}

fn copy_engines_move_the_same_bytes(way: Way) {
    let (mut source, mut target) =
        Side { copy_engines: true, ..side(way).slots(BLOCKS + 2) }.pair();
    assert_moves(&mut source, &mut target, BLOCKS, way.lane());
}

fn a_short_offer_commits_its_prefix(way: Way) {
    let (mut source, mut target) = side(way).pair();
    source.offer("r", 0..5);
    target.fetch("r", &[source.address], 0..9).assert("partial", 5, Some(Cause::NotFound));
    target.assert_holds_only(0..5);
    assert_eq!(target.ledger(), [0, 0, 5, 5 * BLOCK_BYTES, 0]);
}

fn registered_layers_move_at_any_alignment(way: Way) {
    let at = |offset| Side { registered_at: Some(offset), ..side(way).slots(6) }.start();
    let mut source = at(512);
    for offset in [4096 + 16, 4, 2] {
        assert_moves(&mut source, &mut at(offset), 4, way.lane());
    }
}
