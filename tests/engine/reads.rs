//! How large requests reach the caller's memory: mapped, read, or over several sockets.

use kvferry::{Cause, Config, Engine, Error, Lane, Plane, PoolSpec};

use crate::fallback::{assert_warned_once, warnings_of};
use crate::process::Process;
use crate::rank::{BLOCK_TOKENS, Rank, Setup, Way};
use crate::relay::Relay;
use crate::{confine, warnings};

/// This is 4 MiB, in runs of 16 KiB.
const BLOCKS: u32 = 32;
const NOT_READ: &str = "cannot be read";

fn setup(way: Way) -> Setup {
    Setup::new(way).slots(3 * BLOCKS + 2)
}

/// A rank with default settings and memory of its own, which collects its warnings.
fn unforced() -> Rank {
    let mut process = Process::spawn(&[], &[]);
    let address = process.run(|local| {
        warnings::collect();
        local.start(&setup(Way::Read), Config::new(setup(Way::Read).model))
    });
    Rank { process, address }
}

fn forbid_reading(rank: &mut Rank) {
    rank.run(|_| confine::deny([libc::SYS_process_vm_readv; 2]));
}

fn lane_of(source: &mut Rank, target: &mut Rank, blocks: std::ops::Range<u32>) -> Lane {
    source.offer("r", blocks.clone());
    let ended = target.fetch("r", &[source.address], blocks.clone());
    ended.assert("success", blocks.len() as u32, None);
    assert_eq!(source.outcome("r").ways, ended.ways);
    target.with(blocks, |local, blocks| local.assert_holds(blocks));
    ended.ways[0].0
}

#[test]
fn a_large_request_is_read_and_a_small_one_is_packed() {
    let (mut source, mut target) = (unforced(), unforced());
    assert_eq!(lane_of(&mut source, &mut target, 0..BLOCKS), Lane::Read);
    assert_eq!(lane_of(&mut source, &mut target, BLOCKS..BLOCKS + 2), Lane::Packed);
    target.assert_holds_only(0..BLOCKS + 2);
    assert_eq!(warnings_of(&mut target, ""), [""; 0]);
}

#[test]
fn where_reading_is_forbidden_the_packed_lane_serves_and_says_why_once() {
    let (mut source, mut target) = (unforced(), unforced());
    forbid_reading(&mut target);
    for first in [0, BLOCKS] {
        assert_eq!(lane_of(&mut source, &mut target, first..first + BLOCKS), Lane::Packed);
    }
    assert_warned_once(&mut target, NOT_READ, "allocate_shared");

    let mut insisting = setup(Way::Read).start();
    forbid_reading(&mut insisting);
    let ended = insisting.fetch("r", &[source.address], 0..BLOCKS);
    assert!(ended.reason().contains("process_vm_readv"), "{ended:?}");
}

#[test]
fn a_read_that_is_refused_later_commits_nothing_and_the_retry_is_packed() {
    let (mut source, mut target) = (unforced(), unforced());
    assert_eq!(lane_of(&mut source, &mut target, 0..BLOCKS), Lane::Read);
    forbid_reading(&mut target);
    source.offer("refused", BLOCKS..2 * BLOCKS);
    let ended = target.fetch("refused", &[source.address], BLOCKS..2 * BLOCKS);
    let names_cause = |why: &str| why.contains("not permitted") && why.contains("retry");
    assert!(matches!(&ended.cause, Some(Cause::Refused(why)) if names_cause(why)), "{ended:?}");
    assert_eq!((ended.blocks, ended.quarantined.len()), (0, 0));
    source.assert_settles();
    assert_eq!(lane_of(&mut source, &mut target, BLOCKS..2 * BLOCKS), Lane::Packed);
}

/// Replaces the rank's pool by one with a tensor for each plane, of which `shared` are the engine's.
fn take_tensors(rank: &mut Rank, shared: usize) {
    rank.with(shared, |local, shared| {
        let (engine, spec) = (local.engine(), PoolSpec::new(local.slots, BLOCK_TOKENS));
        let bytes = spec.bytes(engine.model(), engine.shard()).unwrap() as usize / 8;
        let buffers =
            Vec::from_iter((0..shared).map(|_| engine.allocate_shared(bytes + 64).unwrap()));
        let mut own = vec![vec![0_u8; bytes]; 8 - shared];
        let starts = buffers.iter().map(|buffer| buffer.as_ptr().wrapping_add(64));
        let mut starts = Vec::from_iter(starts.chain(own.iter_mut().map(Vec::as_mut_ptr)));
        let locate = |plane: &Plane| (starts.pop().unwrap(), plane.strides);
        // SAFETY: each tensor holds one plane, and the pool now owns them.
        local.pool = Some(unsafe { engine.register(&spec, (buffers, own), locate) }.unwrap());
    });
}

#[test]
fn tensors_that_all_lie_in_shared_buffers_are_mapped() {
    let (mut source, mut target) = (unforced(), unforced());
    for (shared, lane) in [(8, Lane::Mapped), (7, Lane::Read)] {
        take_tensors(&mut target, shared);
        assert_eq!(lane_of(&mut source, &mut target, 0..BLOCKS), lane);
    }
    target.run(|local| {
        assert!(local.engine().allocate_shared(0).unwrap().is_empty());
        assert!(local.engine().allocate_shared(usize::MAX).is_err());
    });
}

/// The threads of a rank that send or receive on a data stream.
fn stream_threads(rank: &Rank) -> usize {
    let threads = std::fs::read_dir(format!("/proc/{}/task", rank.pid())).unwrap();
    let names = threads.map(|it| std::fs::read_to_string(it.unwrap().path().join("comm")));
    names.flatten().filter(|name| name.contains("-send") || name.contains("-receive")).count()
}

#[test]
fn two_engines_stripe_over_the_smaller_of_their_numbers_of_streams() {
    for (ours, theirs) in [(0, 4), (1, 16), (5, 3)] {
        let [mut source, mut target] = [ours, theirs]
            .map(|tcp_streams| Setup { tcp_streams, ..setup(Way::BuiltInTcp) }.start());
        assert_eq!(lane_of(&mut source, &mut target, 0..3 * BLOCKS), Lane::Packed);
        assert_eq!([&source, &target].map(stream_threads), [ours.min(theirs); 2]);
    }
    let too_many = Engine::start(setup(Way::BuiltInTcp).config().tcp_streams(17));
    assert!(matches!(too_many, Err(Error::Limit { .. })), "{too_many:?}");
}

#[test]
fn where_only_one_connection_gets_through_it_carries_everything() {
    let (mut source, mut target) = setup(Way::BuiltInTcp).pair();
    target.run(|_| warnings::collect());
    source.address = Relay::to(source.address).address;
    assert_eq!(lane_of(&mut source, &mut target, 0..BLOCKS), Lane::Packed);
    assert_eq!(stream_threads(&target), 0);
    assert_warned_once(&mut target, "one TCP stream", "");
}
