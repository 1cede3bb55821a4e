//! S3 when a source stalls, dies or is cut off in the middle of a transfer: no late write, and no
//! slot or pin lost.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry::{Cause, Error, Request, SlotUse};

use crate::cache;
use crate::hosts::{ADDRESSES, Hosts, SECRET};
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, KV, Local, Rank, Setup, Way, on_every_way, until};
use crate::streaming::has_landed;

/// 125 MiB, which is eight `write_done`s.
const BLOCKS: u32 = 1000;
const TIMEOUT: Duration = Duration::from_secs(3);

on_every_way!(
    a_frozen_source_outlasts_every_timeout_and_writes_to_no_reused_slot,
    a_killed_source_leaves_a_prefix_that_a_second_source_completes,
    a_killed_target_frees_the_sources_pins,
    a_frozen_target_costs_the_source_nothing_past_its_deadline,
    one_failed_shard_holds_the_slots_until_its_sibling_has_stopped,
    shutdown_reports_what_is_unresolved_and_keeps_its_memory,
);

fn setup(way: Way) -> Setup {
    Setup::new(way).slots(BLOCKS + 2)
}

/// Starts a delivery of which the last block is held back, so that it cannot end first, and has
/// the target send `signal` to `victim` the moment that block `when` has landed.
fn interrupt(source: &mut Rank, target: &mut Rank, when: u32, (victim, signal): (u32, i32)) {
    source.stream("r", BLOCKS, BLOCKS - 1);
    target.with((source.address, when, victim, signal), |local, (source, when, victim, signal)| {
        local.deliver("r", Request::new("r"), &[source], 0..BLOCKS);
        until(|| has_landed(local, when, 3));
        // SAFETY: the process is one that this test started, and has not been reaped.
        unsafe { libc::kill(victim as i32, signal) };
    });
}

pub(crate) fn canary(slot: u32) -> impl Fn(u32) -> Option<u64> {
    move |row| Some(cache::hash([u64::MAX, slot.into(), row.into()]))
}

/// Checks the prefix, then does as an allocator would: reuses every slot that came back.
pub(crate) fn reuse_free_slots(local: &mut Local) -> Vec<u32> {
    let outcome = local.outcome("r").clone();
    local.assert_holds(0..outcome.committed_blocks);
    let held = outcome.quarantine.as_ref().map_or(&[][..], |held| held.slots(KV));
    let stats = local.engine().stats();
    assert_eq!(
        (stats.quarantined_slots, stats.oldest_quarantine.is_zero()),
        (held.len(), held.is_empty())
    );
    let reused = (0..local.slots).filter(|slot| {
        match cache::fill(local.pool(), KV, *slot, &canary(*slot)) {
            Ok(()) => !held.contains(slot) || panic!("slot {slot} is quarantined, yet writable"),
            Err(Error::SlotBusy { used: SlotUse::Quarantined, .. }) if held.contains(slot) => false,
            Err(error) => panic!("{error}"),
        }
    });
    reused.collect()
}

/// Reuses the other slots the moment that their quarantine is lifted.
pub(crate) fn reuse_the_rest(local: &mut Local) {
    let Some(held) = local.outcome("r").quarantine.clone() else { return };
    until(|| held.is_lifted());
    held.slots(KV)
        .iter()
        .for_each(|&slot| cache::fill(local.pool(), KV, slot, &canary(slot)).unwrap());
}

/// A later transfer queues behind all that the source had left to write.
fn assert_canaries_whole(source: &mut Rank, target: &mut Rank) {
    source.run(|local| local.streams.clear());
    source.assert_settles();
    source.offer("fence", BLOCKS..BLOCKS + 1);
    target.fetch("fence", &[source.address], BLOCKS..BLOCKS + 1).assert("success", 1, None);
    target.run(|local| {
        for slot in (0..local.slots).filter(|&slot| slot != local.slot(BLOCKS)) {
            assert_eq!(cache::find_fault(local.pool(), KV, slot, &canary(slot)).unwrap(), None);
        }
    });
    target.assert_settles();
}

fn a_frozen_source_outlasts_every_timeout_and_writes_to_no_reused_slot(way: Way) {
    let (mut source, mut target) = setup(way).pair();
    source.stream("r", BLOCKS, BLOCKS - 1);
    target.with((source.address, source.pid()), |local, (source, pid)| {
        local.deliver("r", Request::new("r").timeout(TIMEOUT), &[source], 0..BLOCKS);
        until(|| has_landed(local, 200, 3) || local.transfers["r"].wait_timeout(Duration::ZERO));
        // SAFETY: the process is one that this test started, and has not been reaped.
        unsafe { libc::kill(pid as i32, libc::SIGSTOP) };
    });
    let ended = target.outcome("r");
    assert_eq!(ended.cause, Some(Cause::Deadline));
    let exposed = if way.source_writes() { BLOCKS - ended.blocks } else { 0 };
    assert_eq!(ended.quarantined.len() as u32, exposed);
    assert_eq!(target.run(reuse_free_slots).len() as u32, BLOCKS + 2 - exposed);

    source.thaw();
    target.run(reuse_the_rest);
    assert_canaries_whole(&mut source, &mut target);
}

fn a_killed_source_leaves_a_prefix_that_a_second_source_completes(way: Way) {
    let (mut source, mut target) = setup(way).pair();
    let mut second = setup(way).start();
    second.offer("r", 0..BLOCKS);
    let victim = (source.pid(), libc::SIGKILL);
    interrupt(&mut source, &mut target, BLOCKS * 7 / 10, victim);
    let ended = target.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))), "{ended:?}");
    let least = 640 - way.unconfirmed_blocks();
    assert!((least..BLOCKS).contains(&ended.blocks) && ended.status == "partial", "{ended:?}");
    target.assert_settles();

    let rest = BLOCKS - ended.blocks;
    target.fetch("r", &[second.address], ended.blocks..BLOCKS).assert("success", rest, None);
    assert_eq!(second.outcome("r").bytes, u64::from(rest) * BLOCK_BYTES);
    target.assert_holds_only(0..BLOCKS);
}

fn a_killed_target_frees_the_sources_pins(way: Way) {
    let (mut source, mut target) = setup(way).pair();
    let victim = (source.pid(), libc::SIGSTOP);
    interrupt(&mut source, &mut target, 200, victim);
    target.kill();
    source.thaw();
    source.assert_settles();
    source.finish("r");
    let ended = source.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))), "{ended:?}");

    let mut next = setup(way).start();
    source.offer("r", 0..9);
    next.fetch("r", &[source.address], 0..9).assert("success", 9, None);
}

fn a_frozen_target_costs_the_source_nothing_past_its_deadline(way: Way) {
    let (mut source, mut target) = setup(way).pair();
    let mut other = setup(way).start();
    target.deliver("r", &[source.address], 0..BLOCKS);
    source.run(|local| local.until(|stats| stats.waiting_requests == 1));
    target.freeze();
    source.run(|local| {
        let mut stream = local
            .engine()
            .stream(Request::new("r").timeout(TIMEOUT), local.filled(0..BLOCKS))
            .unwrap();
        stream.ready(0..4, (BLOCKS - 1) * 16).unwrap();
        local.streams.insert("r".into(), stream);
    });
    source.offer("other", 0..BLOCKS);
    other.fetch("other", &[source.address], 0..BLOCKS).assert("success", BLOCKS, None);
    // What the source now writes over its slots must never be committed (S4).
    source.assert_settles();
    source.run(|local| {
        (0..local.slots).for_each(|slot| cache::fill(local.pool(), KV, slot, &canary(0)).unwrap())
    });

    target.thaw();
    assert_eq!(target.outcome("r").cause, Some(Cause::Deadline));
    target.run(|local| {
        let outcome = local.outcome("r").clone();
        local.assert_holds(0..outcome.committed_blocks);
    });
    target.assert_settles();
}

/// Has the source write only the last layer of a delivery of eight blocks, so that none commits.
fn begin_writing(source: &mut Rank, target: &mut Rank) {
    source.run(|local| {
        let mut stream = local.engine().stream("r", local.filled(0..8)).unwrap();
        stream.ready(3..4, 8 * BLOCK_TOKENS).unwrap();
        local.streams.insert("r".into(), stream);
    });
    target.run(|local| until(|| has_landed(local, 7, 3)));
}

fn one_failed_shard_holds_the_slots_until_its_sibling_has_stopped(way: Way) {
    let [mut failing, mut stalled] = [0, 1].map(|rank| Setup::new(way).shard(2, 1, rank).start());
    let mut target = Setup::new(way).start();
    target.deliver("r", &[failing.address, stalled.address], 0..8);
    begin_writing(&mut stalled, &mut target);
    stalled.freeze();
    failing.kill();
    let ended = target.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))), "{ended:?}");
    assert_eq!(ended.quarantined.len(), if way.source_writes() { 8 } else { 0 });
    stalled.thaw();
    target.assert_settles();
    stalled.assert_settles();
}

fn shutdown_reports_what_is_unresolved_and_keeps_its_memory(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    target.deliver("r", &[source.address], 0..8);
    begin_writing(&mut source, &mut target);
    source.freeze();
    let (unresolved, word) = target.run(|local| {
        let word = local.pool.take().unwrap().address(KV, 0, "k").unwrap();
        let stats = local.engine.take().unwrap().shutdown(Duration::from_millis(50));
        // SAFETY: with slots in quarantine, the pool's memory stays alive for good.
        (
            stats.quarantined_slots,
            (stats.quarantined_slots > 0).then(|| unsafe { word.read_volatile() }),
        )
    });
    assert_eq!((unresolved, word), if way.source_writes() { (8, Some(0xA5)) } else { (0, None) });
    let ended = target.outcome("r");
    assert_eq!((ended.cause, ended.quarantined.len()), (Some(Cause::Shutdown), unresolved));
    source.thaw();
    source.assert_settles();
}

pub(crate) fn on_two_hosts(hosts: &Hosts, way: Way) -> [Rank; 2] {
    [0, 1].map(|host| {
        let wrapper = hosts.wrapper(host);
        let listen = SocketAddr::new(ADDRESSES[host].parse().unwrap(), 0);
        let wrapper: Vec<_> = wrapper.iter().map(String::as_str).collect();
        Setup { listen, ..setup(way) }.start_with(&wrapper, &[("KVFERRY_SECRET", SECRET)])
    })
}

/// Returns once the target has given up on the connection.
fn cut_in_mid_transfer(hosts: &Hosts, source: &mut Rank, target: &mut Rank) {
    // Slow enough that bytes are always on their way.
    hosts.shell(0, "tc qdisc add dev wire root tbf rate 200mbit burst 256k latency 200ms");
    source.stream("r", BLOCKS, BLOCKS - 1);
    target.deliver("r", &[source.address], 0..BLOCKS);
    // Over data streams, only the end of the second slice is sure to follow the first `write_done`.
    target.run(|local| until(|| has_landed(local, 255, 3)));
    hosts.shell(1, "ip link set wire down");
    hosts.shell(0, "tc qdisc delete dev wire root");
    let ended = target.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))) && ended.blocks >= 128, "{ended:?}");
}

fn a_cut_link_holds_the_slots_until_it_is_mended(way: Way) {
    let hosts = Hosts::new();
    let [mut source, mut target] = on_two_hosts(&hosts, way);
    cut_in_mid_transfer(&hosts, &mut source, &mut target);
    let reused = target.run(reuse_free_slots).len() as u32;
    assert_eq!(reused == BLOCKS + 2, !way.source_writes());
    hosts.mend();
    target.run(reuse_the_rest);
    assert_canaries_whole(&mut source, &mut target);
}

mod a_cut_link_holds_the_slots_until_it_is_mended {
    crate::rank::on_every_way!(@ a_cut_link_holds_the_slots_until_it_is_mended:
        packed PackedOverTcp, put PutOverTcp, built_in_tcp BuiltInTcp);
}

/// UCX's TCP transport would use a closed endpoint after freeing it.
#[test]
fn a_source_survives_the_reset_of_a_socket_that_it_gave_up_in_mid_message() {
    let setup = Setup::new(Way::PackedOverTcp).slots(BLOCKS + 2);
    let small_buffers = [("UCX_TCP_SNDBUF", "64k"), ("UCX_TCP_RCVBUF", "64k")];
    let mut source = setup.start_with(&[], &small_buffers);
    for _ in 0..3 {
        let mut target = setup.start_with(&[], &small_buffers);
        let incarnation = target.run(|local| local.engine().incarnation());
        source.stream("r", BLOCKS, 1);
        target.deliver("r", &[source.address], 0..BLOCKS);
        target.run(|local| until(|| has_landed(local, 0, 3)));
        target.freeze();
        source.finish("r");
        source.with(incarnation, |local, incarnation| {
            assert!(!local.transfers["r"].wait_timeout(std::time::Duration::from_millis(100)));
            // SAFETY: it is this engine's target only, so none of its slots is quarantined here.
            unsafe { local.engine().confirm_dead(incarnation) };
            local.until(|now| now.peers == 0);
        });
        source.outcome("r");
        target.kill();
    }
    source.offer("after", 0..3);
    setup.start().fetch("after", &[source.address], 0..3).assert("success", 3, None);
}

#[test]
fn a_source_on_another_host_holds_its_slots_until_the_caller_confirms_its_death() {
    let hosts = Hosts::new();
    let [mut source, mut target] = on_two_hosts(&hosts, Way::PutOverTcp);
    let incarnation = source.run(|local| local.engine().incarnation());
    source.stream("r", BLOCKS, BLOCKS - 1);
    target.deliver("r", &[source.address], 0..BLOCKS);
    target.run(|local| until(|| has_landed(local, 200, 3)));
    source.kill();
    let ended = target.outcome("r");
    assert_eq!(ended.quarantined.len() as u32, BLOCKS - ended.blocks);
    target.with((source.address, incarnation), |local, (address, incarnation)| {
        let [silent] = local.engine().silent_sources()[..] else { panic!("no source is listed") };
        assert_eq!((silent.address, silent.incarnation), (address, incarnation));
        // SAFETY: the test has killed it.
        unsafe { local.engine().confirm_dead(incarnation) };
        until(|| local.engine().silent_sources().is_empty());
    });
    target.assert_settles();
}
