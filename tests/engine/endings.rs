//! Every way for a transfer to end short has its own cause, and leaves nothing behind.

use std::os::fd::AsRawFd;
use std::time::Duration;

use kvferry::{Cause, Error, Request};

use crate::rank::{KV, Rank, Setup, Way, on_every_way, until};
use crate::streaming::has_landed;

const SOON: Duration = Duration::from_millis(100);

on_every_way!(
    either_end_can_cancel_or_drop_and_the_confirmed_prefix_stays,
    a_deadline_ends_a_request_with_no_offer_and_an_offer_with_no_request,
    a_cancel_at_any_moment_leaves_the_id_and_the_slots_fit_for_reuse,
    a_restarted_peer_fails_old_sessions_and_serves_new_ones,
    shutdown_lets_running_sessions_finish,
    a_damaged_chunk_ends_the_prefix_before_it,
);

/// Four of eight blocks have arrived, and the source is waiting for prefill.
fn half_way(source: &mut Rank, target: &mut Rank) {
    target.run(|local| {
        drop((0..16).try_for_each(|slot| {
            crate::cache::fill(local.pool(), KV, slot, crate::cache::POISONED)
        }))
    });
    source.stream("r", 8, 4);
    target.deliver("r", &[source.address], 0..8);
    target.run(|local| until(|| has_landed(local, 3, 3)));
    // This queues behind the first burst's `write_done`.
    source.offer("fence", 9..10);
    target.fetch("fence", &[source.address], 9..10);
}

fn either_end_can_cancel_or_drop_and_the_confirmed_prefix_stays(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    for how in ["target cancels", "source cancels", "source drops", "target drops"] {
        half_way(&mut source, &mut target);
        match how {
            "target cancels" => target.run(|local| local.transfers["r"].cancel()),
            "source cancels" => {
                source.run(|local| local.streams.remove("r").unwrap().cancel().detach())
            }
            "source drops" => source.run(|local| local.streams.clear()),
            _ => target.run(|local| local.transfers.clear()),
        }
        source.assert_settles();
        target.assert_settles();
        if how != "target drops" {
            target.outcome("r").assert("partial", 4, Some(Cause::Cancelled));
        }
        if how.starts_with("target") {
            source.finish("r");
            source.outcome("r").assert("partial", 4, Some(Cause::Cancelled));
        }
        target.run(|local| local.assert_holds(0..4));
    }
}

fn a_deadline_ends_a_request_with_no_offer_and_an_offer_with_no_request(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source.run(|local| {
        let offer =
            local.engine().offer(Request::new("unclaimed").timeout(SOON), local.filled(0..4));
        local.transfers.insert("unclaimed".into(), offer.unwrap());
    });
    target.with(source.address, |local, source| {
        local.deliver("unoffered", Request::new("unoffered").timeout(SOON), &[source], 0..4);
    });
    source.outcome("unclaimed").assert("failed", 0, Some(Cause::Deadline));
    target.outcome("unoffered").assert("failed", 0, Some(Cause::Deadline));
    source.assert_settles();
    target.assert_settles();
}

/// The cancel lands later each round: before the connection, before the request, and so on.
fn a_cancel_at_any_moment_leaves_the_id_and_the_slots_fit_for_reuse(way: Way) {
    let (mut source, mut target) = Setup::new(way).slots(70).pair();
    for round in 0..40_u64 {
        source.offer("r", 0..64);
        target.with((source.address, round), |local, (source, round)| {
            local.deliver("r", "r".into(), &[source], 0..64);
            local.transfers["r"].wait_timeout(Duration::from_micros(4 * round * round));
            local.transfers["r"].cancel();
            let outcome = local.outcome("r").clone();
            assert!(matches!(outcome.cause, None | Some(Cause::Cancelled)), "{outcome:?}");
            local.assert_holds(0..outcome.committed_blocks);
        });
        target.assert_settles();
        source.run(|local| local.transfers.clear());
        source.assert_settles();
    }
    source.offer("r", 3..9);
    target.fetch("r", &[source.address], 3..9).assert("success", 6, None);
}

fn a_restarted_peer_fails_old_sessions_and_serves_new_ones(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    let again = |rank: &Rank| Setup { listen: rank.address, ..Setup::new(way) }.start();
    half_way(&mut source, &mut target);
    target.with(source.address, |local, source| local.engine().hint("old", &[source]).unwrap());
    source.offer("fence", 9..10);
    target.fetch("fence", &[source.address], 9..10);
    source.kill();
    let ended = target.outcome("r");
    assert!(matches!(ended.cause, Some(Cause::PeerLost(_))) && ended.blocks == 4, "{ended:?}");
    target.assert_settles();

    let mut source = again(&source);
    let stale =
        target.run(|local| local.engine().deliver("old", local.wanted(0..2)).unwrap().wait().cause);
    assert_eq!(stale, Some(Cause::StaleRoute(source.address)));
    half_way(&mut source, &mut target);
    target.kill();
    source.assert_settles();

    let mut target = again(&target);
    source.offer("new", 0..8);
    target.fetch("new", &[source.address], 0..8).assert("success", 8, None);
    target.assert_holds_only(0..8);
}

fn shutdown_lets_running_sessions_finish(way: Way) {
    let (mut source, mut target) = Setup::new(way).slots(500).pair();
    target.deliver("r", &[source.address], 0..490);
    target.deliver("unoffered", &[source.address], 490..492);
    let left = source.run(|local| {
        local.until(|stats| stats.waiting_requests == 2);
        local.engine().offer("r", local.filled(0..490)).unwrap().detach();
        let stats = local.engine.take().unwrap().shutdown(crate::process::PATIENCE);
        [stats.sessions, stats.pinned_slots, stats.waiting_requests]
    });
    assert_eq!(left, [0; 3]);
    target.outcome("r").assert("success", 490, None);
    target.outcome("unoffered").assert("failed", 0, Some(Cause::Shutdown));
    target.assert_holds_only(0..490);
}

/// Only the target asks for checksums. Two pages of its block 21 are made one, as faulty memory
/// might, so whichever way they are written the block reads back wrong.
fn a_damaged_chunk_ends_the_prefix_before_it(way: Way) {
    let setup = Setup::new(way).slots(64);
    let (mut source, mut target) = setup.pair();
    target.with(setup, |local, setup| {
        local.start(&setup, setup.config().checksums(true));
        let page = rustix::param::page_size();
        let at = local
            .pool()
            .address(KV, 2, "k")
            .unwrap()
            .wrapping_add(local.slot(21) as usize * (16 << 10));
        let file = tempfile::tempfile().unwrap();
        file.set_len(page as u64).unwrap();
        for at in [at, at.wrapping_add(page)] {
            let (access, flags) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
            // SAFETY: both pages lie in the pool, which nothing is using, and stay writable.
            let mapped = unsafe { libc::mmap(at.cast(), page, access, flags, file.as_raw_fd(), 0) };
            assert_eq!(mapped, at.cast());
        }
    });
    source.offer("sound", 30..60);
    target.fetch("sound", &[source.address], 30..60).assert("success", 30, None);
    source.offer("r", 0..30);
    // A checked chunk is 1 or 2 MiB, which here is 8 or 16 blocks.
    target.fetch("r", &[source.address], 0..30).assert("partial", 16, Some(Cause::Corrupt));
    target.assert_settles();
    target.run(|local| local.assert_holds(0..16));
    source.assert_settles();
}

#[test]
fn sessions_and_waiting_requests_past_the_limit_are_refused() {
    let mut source = Setup { max_sessions: 2, ..Setup::new(Way::Mapped) }.start();
    let mut target = Setup::new(Way::Mapped).start();
    for (id, block) in [("a", 0), ("b", 1)] {
        target.deliver(id, &[source.address], block..block + 1);
    }
    source.run(|local| local.until(|stats| stats.waiting_requests == 2));
    let refused = target.fetch("c", &[source.address], 2..3);
    assert!(
        matches!(refused.cause, Some(Cause::Refused(_)))
            && refused.reason().contains("max_sessions")
    );
    source.offer("x", 0..1);
    source.offer("y", 0..1);
    source.run(|local| {
        assert!(matches!(
            local.engine().offer("z", local.filled(0..1)),
            Err(Error::Limit { limit: 2, .. })
        ))
    });
}
