//! S2, S3, S4 and S8 while kernels are late, stalled or failing.

use std::time::Duration;

use kvferry::{Cause, Lane, Request};

use super::driver::{self, Allocator, Stream};
use super::side::Side;
use super::{on_gpu_ways, on_scattering_ways};
use crate::fallback::assert_warned_once;
use crate::late_writes::{canary, reuse_free_slots, reuse_the_rest};
use crate::rank::{BLOCK_BYTES, KV, Local, Rank, Way, until};
use crate::{cache, warnings};

const POISON: u64 = u64::from_ne_bytes([0xA5; 8]);

on_gpu_ways!(
    a_commit_is_visible_at_once_however_late_the_kernels,
    a_cancel_at_the_target_outlasts_the_sources_stalled_kernels,
    a_cancelled_source_commits_nothing_that_its_kernels_read_later,
    a_source_killed_with_kernels_stalled_frees_the_slots,
    a_failed_launch_at_the_source_commits_nothing,
    a_source_that_shuts_down_keeps_the_memory_that_its_kernels_read,
);
on_scattering_ways!(
    a_stalled_target_holds_up_its_source_and_quarantines_its_slots,
    a_failed_launch_at_the_target_commits_nothing,
    a_chunk_that_is_damaged_on_its_way_commits_nothing,
    a_target_that_shuts_down_keeps_the_memory_that_its_kernels_write,
);

/// Starts a transfer of eight blocks, and returns once the source has a kernel that cannot run.
fn stalled_at_source(way: Way) -> (Rank, Rank) {
    let (mut source, mut target) = Side::new(way).pair();
    source.run(|_| driver::stall(true));
    source.offer("r", 0..8);
    target.deliver("r", &[source.address], 0..8);
    source.run(|_| until(|| driver::launches() > 0));
    (source, target)
}

/// The slots that a source's kernel may still write.
fn exposed(way: Way) -> usize {
    if way == Way::Mapped { 8 } else { 0 }
}

/// The address of a word that a transfer of block 0 changes.
fn first_word(local: &Local) -> usize {
    let slot = u64::from(local.slot(0)) * local.pool().planes()[0].strides.slot;
    local.pool().address(KV, 0, "k").unwrap().addr() + slot as usize
}

fn until_written(target: &mut Rank, word: usize) {
    target.with(word, |_, word| {
        let stream = Stream::new();
        until(|| stream.peek(word) != POISON);
    });
}

/// Reuses each slot as soon as it is allowed, while `stalled` resumes. None may then change.
fn assert_no_late_write(
    source: &mut Rank,
    target: &mut Rank,
    resume: impl FnOnce(&mut Rank, &mut Rank),
) {
    target.run(reuse_free_slots);
    resume(source, target);
    target.run(reuse_the_rest);
    // Launches are reported in order, so this one ends after all that were stalled.
    source.offer("fence", 0..1);
    target.fetch("fence", &[source.address], 0..1).assert("success", 1, None);
    target.run(|local| {
        local.assert_holds(0..1);
        for slot in 0..local.slot(0) {
            assert_eq!(cache::find_fault(local.pool(), KV, slot, &canary(slot)).unwrap(), None);
        }
    });
    source.assert_settles();
    target.assert_settles();
}

fn resume_source(source: &mut Rank, _: &mut Rank) {
    source.run(|_| driver::stall(false));
}

fn a_commit_is_visible_at_once_however_late_the_kernels(way: Way) {
    let (mut source, mut target) = Side::new(way).pair();
    for rank in [&mut source, &mut target] {
        rank.run(|_| driver::delay(Duration::from_millis(150)));
    }
    source.offer("r", 0..8);
    target.with(source.address, |local, source| {
        local.deliver("r", Request::new("r"), &[source], 0..8);
        assert_eq!(local.outcome("r").committed_blocks, 8);
        local.assert_holds(0..8);
    });
}

fn a_cancel_at_the_target_outlasts_the_sources_stalled_kernels(way: Way) {
    let (mut source, mut target) = stalled_at_source(way);
    target.run(|local| local.transfers["r"].cancel());
    let ended = target.outcome("r");
    ended.assert("failed", 0, Some(Cause::Cancelled));
    assert_eq!(ended.quarantined.len(), exposed(way));
    assert_no_late_write(&mut source, &mut target, resume_source);
}

fn a_cancelled_source_commits_nothing_that_its_kernels_read_later(way: Way) {
    let (mut source, mut target) = stalled_at_source(way);
    source.run(|local| {
        local.transfers["r"].cancel();
        assert_eq!(local.outcome("r").cause, Some(Cause::Cancelled));
        (1..9).for_each(|slot| cache::fill(local.pool(), KV, slot, &canary(0)).unwrap());
    });
    let ended = target.outcome("r");
    ended.assert("failed", 0, Some(Cause::Cancelled));
    assert_eq!(ended.quarantined.len(), exposed(way));
    assert_no_late_write(&mut source, &mut target, resume_source);
}

fn a_source_killed_with_kernels_stalled_frees_the_slots(way: Way) {
    let (mut source, mut target) = stalled_at_source(way);
    source.kill();
    let ended = target.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))) && ended.blocks == 0, "{ended:?}");
    assert_no_late_write(&mut Side::new(way).start(), &mut target, |_, _| ());
}

fn a_source_that_shuts_down_keeps_the_memory_that_its_kernels_read(way: Way) {
    let (mut source, mut target) = stalled_at_source(way);
    source.run(|local| {
        local.pool = None;
        assert_eq!(local.engine.take().unwrap().shutdown(Duration::ZERO).pinned_slots, 0);
        assert_eq!(local.outcome("r").cause, Some(Cause::Shutdown));
    });
    let ended = target.outcome("r");
    assert_eq!((ended.blocks, ended.quarantined.len()), (0, exposed(way)), "{ended:?}");
    // The engine is gone, but neither its goodbye nor its silence proves that its kernel is.
    assert_eq!(target.run(|local| local.engine().stats().quarantined_slots), exposed(way));
    // The stand-in aborts if the kernel finds its memory gone.
    source.run(|_| {
        driver::stall(false);
        until(|| driver::unfinished() == 0);
    });
    source.kill();
    target.assert_settles();
}

#[test]
fn a_target_that_shuts_down_keeps_the_memory_that_its_source_writes() {
    let (mut source, mut target) = stalled_at_source(Way::Mapped);
    let word = shut_down_with_quarantine(&mut target);
    source.run(|_| driver::stall(false));
    until_written(&mut target, word);
    source.assert_settles();
}

fn shut_down_with_quarantine(target: &mut Rank) -> usize {
    let word = target.run(|local| {
        let word = first_word(local);
        local.pool = None;
        assert_eq!(local.engine.take().unwrap().shutdown(Duration::ZERO).quarantined_slots, 8);
        word
    });
    target.outcome("r").assert("failed", 0, Some(Cause::Shutdown));
    word
}

fn a_target_that_shuts_down_keeps_the_memory_that_its_kernels_write(way: Way) {
    let (mut source, mut target) = Side::new(way).pair();
    target.run(|_| driver::stall(true));
    source.offer("r", 0..8);
    target.deliver("r", &[source.address], 0..8);
    target.run(|_| until(|| driver::launches() > 0));
    let word = shut_down_with_quarantine(&mut target);
    target.run(|_| driver::stall(false));
    until_written(&mut target, word);
    source.assert_settles();
}

fn a_stalled_target_holds_up_its_source_and_quarantines_its_slots(way: Way) {
    /// 48 MiB.
    const BLOCKS: u32 = 384;
    // The stand-in stalls only what the engine's thread launches, so no data stream may take the bytes.
    let mut side = Side::new(way).slots(BLOCKS + 1);
    side.setup.tcp_streams = 0;
    let (mut source, mut target) = side.pair();
    source.offer("connect", 0..1);
    target.fetch("connect", &[source.address], 0..1).assert("success", 1, None);
    source.offer("r", 0..BLOCKS);
    target.with(source.address, |local, source| {
        driver::stall(true);
        local.deliver("r", Request::new("r").timeout(Duration::from_secs(2)), &[source], 0..BLOCKS);
    });
    let ended = target.outcome("r");
    ended.assert("failed", 0, Some(Cause::Deadline));
    assert_eq!(ended.quarantined.len() as u32, BLOCKS);
    let sent = source.outcome("r").bytes;
    assert!(sent <= u64::from(BLOCKS) * BLOCK_BYTES / 2, "the target took {sent} bytes");
    assert_no_late_write(&mut source, &mut target, |_, target| {
        target.run(|_| driver::stall(false))
    });
}

/// Fails the first launch of the source, which is end 0, or of the target.
fn assert_failed_launch_commits_nothing(way: Way, end: usize) {
    let failures =
        [(701, "LAUNCH_OUT_OF_RESOURCES"), (700, "ILLEGAL_ADDRESS"), (987, "FROM_A_LATER_DRIVER")];
    for (code, name) in failures {
        let checksums = code == 987 && way != Way::Mapped;
        let mut ranks: [Rank; 2] = Side { checksums, ..Side::new(way) }.pair().into();
        ranks[0].offer("r", 0..8);
        ranks[end].with(code, |_, code| driver::fail_launch(code));
        let source = ranks[0].address;
        let ended = ranks[1].fetch("r", &[source], 0..8);
        assert!(matches!(ended.cause, Some(Cause::Device(_))), "{ended:?}");
        assert!(ended.blocks == 0 && ended.reason().contains(name), "{ended:?}");
        for rank in &mut ranks {
            rank.run(|local| {
                local.until(|now| [now.sessions, now.pinned_slots, now.quarantined_slots] == [0; 3])
            });
        }
        // A refusal leaves the context working, and so must leave the engine working.
        if code != 700 {
            ranks[0].offer("next", 0..8);
            ranks[1].fetch("next", &[source], 0..8).assert("success", 8, None);
            ranks[1].assert_holds_only(0..8);
        }
    }
}

fn a_failed_launch_at_the_source_commits_nothing(way: Way) {
    assert_failed_launch_commits_nothing(way, 0);
}

fn a_failed_launch_at_the_target_commits_nothing(way: Way) {
    assert_failed_launch_commits_nothing(way, 1);
}

/// A target takes only so many chunks of one source at a time.
#[test]
fn cancelled_chunks_do_not_pile_up_behind_the_buffers_of_a_stalled_source() {
    const EACH: u32 = 200;
    let (mut source, mut target) = Side::new(Way::Staged).slots(EACH + 2).pair();
    source.run(|_| driver::stall(true));
    source.offer("lasting", EACH..EACH + 1);
    target.deliver("lasting", &[source.address], EACH..EACH + 1);
    for round in 0..6 {
        let ids = Vec::from_iter((0..EACH).map(|block| (format!("{round}/{block}"), block)));
        ids.iter().for_each(|(id, block)| source.offer(id, *block..block + 1));
        ids.iter().for_each(|(id, block)| target.deliver(id, &[source.address], *block..block + 1));
        for (id, _) in &ids {
            target.with(id.clone(), |local, id| local.transfers[&id].cancel());
            target.outcome(id).assert("failed", 0, Some(Cause::Cancelled));
        }
    }
    source.run(|_| driver::stall(false));
    target.outcome("lasting").assert("success", 1, None);
}

fn a_chunk_that_is_damaged_on_its_way_commits_nothing(way: Way) {
    let (mut source, mut target) = Side { checksums: true, ..Side::new(way) }.pair();
    source.offer("r", 0..8);
    target.run(|_| driver::damage());
    target.fetch("r", &[source.address], 0..8).assert("failed", 0, Some(Cause::Corrupt));
    target.assert_settles();
}

#[test]
fn a_ring_that_cannot_be_replaced_fails_what_waits_and_serves_again_when_a_buffer_returns() {
    let side = Side {
        forces_lane: false,
        registered_at: Some(0),
        allocator: Allocator::Virtual,
        ..Side::new(Way::Mapped)
    };
    let (mut healthy, mut target) = side.pair();
    target.run(|_| {
        warnings::collect();
        // This is less than a ring.
        driver::take_memory_but(16 << 20);
    });
    let mut stalled = [0, 4].map(|first| {
        let mut source = side.start();
        source.run(|_| driver::stall(true));
        for block in first..first + 4 {
            source.offer(&block.to_string(), block..block + 1);
            target.deliver(&block.to_string(), &[source.address], block..block + 1);
        }
        source.run(|_| until(|| driver::launches() == 4));
        source
    });
    let mut fetch = |target: &mut Rank| {
        healthy.offer("r", 8..9);
        let ended = target.fetch("r", &[healthy.address], 8..9);
        healthy.outcome("r");
        ended
    };
    assert!(fetch(&mut target).reason().contains("a retry takes the packed lane"));
    assert_eq!(fetch(&mut target).ways[0].0, Lane::Packed);
    stalled.iter_mut().for_each(|source| source.run(|_| driver::stall(false)));
    (0..8).for_each(|block| target.outcome(&block.to_string()).assert("success", 1, None));
    assert_eq!(fetch(&mut target).ways[0].0, Lane::Staged);
    target.assert_holds_only(0..9);
    assert_warned_once(&mut target, "hold the staged lane's ring", "no memory");
}
