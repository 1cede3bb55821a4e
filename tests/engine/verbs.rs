//! Faults over a real RDMA device. `scripts/test-rdma` runs these, and names the device.

use kvferry::{Cause, Request};

use crate::cache;
use crate::delays::confirm_four;
use crate::late_writes::{canary, reuse_free_slots, reuse_the_rest};
use crate::rank::{KV, Rank, Setup, Way, until};
use crate::streaming::has_landed;

/// 37 MiB, with a `write_done` after each 128 blocks.
const BLOCKS: u32 = 300;

macro_rules! on_rdma_lanes {
    ($($test:ident),*) => {$(
        mod $test {
            on_rdma_lanes!(@ $test: put Put, staged Staged, packed Packed);
        }
    )*};
    (@ $test:ident: $($name:ident $way:ident),*) => {$(
        #[test]
        #[ignore = "needs an RDMA device; see scripts/test-rdma"]
        fn $name() {
            super::$test(crate::rank::Way::$way);
        }
    )*};
}

on_rdma_lanes!(
    a_cancel_keeps_the_prefix,
    a_killed_source_leaves_its_prefix_and_no_quarantine,
    a_frozen_source_writes_to_no_reused_slot,
    a_killed_target_frees_the_pins
);

fn start(way: Way) -> Rank {
    let device = std::env::var("UCX_NET_DEVICES").expect("scripts/test-rdma names the device");
    Setup::new(way).slots(BLOCKS + 2).start_with(&[], &[("UCX_NET_DEVICES", &device)])
}

/// The target sends the source `signal` once 128 blocks are sure to be confirmed. The last block is held back.
fn interrupted(way: Way, signal: i32) -> (Rank, Rank) {
    let (mut source, mut target) = (start(way), start(way));
    source.stream("r", BLOCKS, BLOCKS - 1);
    let (victim, block) = ((source.pid(), signal), 140 + way.unconfirmed_blocks());
    target.with((source.address, victim, block), |local, (source, (pid, signal), block)| {
        local.deliver("r", Request::new("r"), &[source], 0..BLOCKS);
        until(|| has_landed(local, block, 3));
        // SAFETY: the process is one that this test started, and has not been reaped.
        unsafe { libc::kill(pid as i32, signal) };
    });
    (source, target)
}

fn a_cancel_keeps_the_prefix(way: Way) {
    let (mut source, mut target) = (start(way), start(way));
    confirm_four(&mut source, &mut target, 8);
    target.run(|local| local.transfers["r"].cancel());
    let ended = target.outcome("r");
    ended.assert("partial", 4, Some(Cause::Cancelled));
    assert!(ended.ways[0].0 == way.lane() && ended.ways[0].1.starts_with("rc_verbs/"), "{ended:?}");
    source.assert_settles();
    target.assert_settles();
    target.run(|local| local.assert_holds(0..4));
}

fn a_killed_source_leaves_its_prefix_and_no_quarantine(way: Way) {
    let (_source, mut target) = interrupted(way, libc::SIGKILL);
    let ended = target.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))) && ended.blocks >= 128, "{ended:?}");
    assert!(ended.ways[0].0 == way.lane() && ended.ways[0].1.starts_with("rc_verbs/"), "{ended:?}");
    target.assert_settles();
    let mut second = start(way);
    second.offer("r", ended.blocks..BLOCKS);
    assert_eq!(target.fetch("r", &[second.address], ended.blocks..BLOCKS).cause, None);
    target.assert_holds_only(0..BLOCKS);
}

fn a_frozen_source_writes_to_no_reused_slot(way: Way) {
    let (mut source, mut target) = interrupted(way, libc::SIGSTOP);
    target.run(|local| local.transfers["r"].cancel());
    let ended = target.outcome("r");
    let exposed = if way.source_writes() { BLOCKS - ended.blocks } else { 0 };
    assert_eq!((ended.cause, ended.quarantined.len() as u32), (Some(Cause::Cancelled), exposed));
    target.run(reuse_free_slots);
    source.thaw();
    target.run(reuse_the_rest);
    source.assert_settles();
    // This queues behind all that the source had left to write.
    source.offer("fence", BLOCKS..BLOCKS + 1);
    target.fetch("fence", &[source.address], BLOCKS..BLOCKS + 1).assert("success", 1, None);
    target.run(|local| {
        for slot in (0..BLOCKS).map(|block| local.slot(block)) {
            assert_eq!(cache::find_fault(local.pool(), KV, slot, &canary(slot)).unwrap(), None);
        }
    });
}

fn a_killed_target_frees_the_pins(way: Way) {
    let (mut source, mut target) = interrupted(way, libc::SIGSTOP);
    target.kill();
    source.thaw();
    source.assert_settles();
    source.offer("next", 0..9);
    start(way).fetch("next", &[source.address], 0..9).assert("success", 9, None);
}
