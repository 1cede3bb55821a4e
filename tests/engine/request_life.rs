//! Aborts, renewals, and the limits on sessions and hints.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use kvferry::{Cause, Error, Request};

use crate::rank::{Rank, Setup, Way, on_every_way, until};

on_every_way!(an_abort_at_either_end_ends_both_halves_in_any_order);

const SHORT: Duration = Duration::from_millis(400);

fn abort(rank: &mut Rank, id: &str) {
    rank.with(id.to_owned(), |local, id| local.engine().abort(&id).unwrap());
}

fn hint(target: &mut Rank, id: &str, source: &Rank) {
    target.with((id.to_owned(), source.address), |local, (id, source)| {
        local.engine().hint(&id, &[source]).unwrap();
    });
}

/// Every timeout here is longer than the wait for an outcome, so only an abort can end a session.
fn an_abort_at_either_end_ends_both_halves_in_any_order(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    let orders = [
        "Aod", "Ado", "oAd", "dAo", "sdA", "Bdo", "sBd", "dBo", "sdB", "hsB", "Bhs", "hBsu", "sdcB",
    ];
    for id in orders {
        for step in id.chars() {
            match step {
                'A' => abort(&mut source, id),
                'B' => abort(&mut target, id),
                'o' => source.offer(id, 0..2),
                's' => source.stream(id, 2, 0),
                'h' => hint(&mut target, id, &source),
                'd' => target.deliver(id, &[source.address], 0..2),
                // The abort has dropped the hint, and a delivery that relied on it must still end.
                'u' => target.with(id.to_owned(), |local, id| {
                    let transfer = local.engine().deliver(&id, local.wanted(0..2)).unwrap();
                    local.transfers.insert(id, transfer);
                }),
                _ => {
                    target.with(id.to_owned(), |local, id| local.transfers[&id].cancel());
                    target.outcome(id);
                }
            }
            if step == 'd' && id.starts_with('d') {
                source.run(|local| local.until(|now| now.waiting_requests == 1));
            }
            if step == 'B' && id == "dBo" {
                source.run(|local| local.until(|now| now.waiting_requests == 0));
            }
        }
        if id.contains('c') {
            source.stream(id, 2, 0);
        }
        if id.contains('s') {
            source.run(|local| local.until(|now| now.sessions == 0));
            source.finish(id);
        }
        assert_eq!(source.outcome(id).cause, Some(Cause::Aborted), "{id}");
        if id.contains(['d', 'u']) && !id.contains('c') {
            assert_eq!(target.outcome(id).cause, Some(Cause::Aborted), "{id}");
        }
    }
    target.assert_holds_only(0..0);
    // This hint came after its abort, so it has stayed.
    target.run(|local| local.engine().drop_hint("Bhs"));
    assert_eq!(target.run(|local| local.engine().stats().unused_hints), 0);
    source.offer("other", 0..2);
    target.fetch("other", &[source.address], 0..2).assert("success", 2, None);
    [source, target].iter_mut().for_each(Rank::assert_settles);
}

#[test]
fn one_ranks_abort_reaches_the_whole_request() {
    let setup = Setup::new(Way::Packed);
    let [mut first, mut second] = [0, 1].map(|rank| setup.shard(2, 1, rank).start());
    let mut target = setup.start();
    target.deliver("r", &[first.address, second.address], 0..2);
    second.stream("r", 2, 0);
    abort(&mut first, "r");
    target.outcome("r").assert("failed", 0, Some(Cause::Aborted));
    second.assert_settles();
    second.finish("r");
    second.outcome("r").assert("failed", 0, Some(Cause::Aborted));
}

#[test]
fn aborted_ids_and_unused_hints_are_forgotten_in_time() {
    let setup = Setup { max_sessions: 2, ..Setup::new(Way::BuiltInTcp) };
    setup.start().with(setup, |local, setup| {
        let address = local.start(&setup, setup.config().timeout(SHORT / 4));
        let (engine, started) = (local.engine(), Instant::now());
        engine.abort("r").unwrap();
        until(|| {
            engine.offer("r", local.filled(0..1)).unwrap().wait().cause == Some(Cause::Deadline)
        });
        assert!(started.elapsed() >= SHORT / 2, "an offer expired before the id was forgotten");

        let started = Instant::now();
        ["a", "b", "a"].iter().for_each(|id| engine.hint(id, &[address]).unwrap());
        until(|| engine.hint("c", &[address]).is_ok());
        assert!(started.elapsed() >= SHORT / 4, "a hint gave way before its timeout");
        local.until(|now| now.unused_hints == 0);
        assert!(started.elapsed() >= SHORT / 4 * 10);
        assert!(matches!(engine.deliver("c", local.wanted(0..1)), Err(Error::NoHint(_))));
    });
}

#[test]
fn renewals_from_either_end_keep_an_offer_alive() {
    let (mut source, mut target) = Setup::new(Way::Packed).pair();
    for renews_at_source in [true, false] {
        source.offer("warm", 0..1);
        target.fetch("warm", &[source.address], 0..1).assert("success", 1, None);
        hint(&mut target, "r", &source);
        source.run(|local| {
            let offer =
                local.engine().offer(Request::new("r").timeout(5 * SHORT), local.filled(0..2));
            local.transfers.insert("r".into(), offer.unwrap());
            // This one is never renewed, so its end shows that the other's first timeout is over.
            let clock =
                local.engine().offer(Request::new("clock").timeout(6 * SHORT), local.filled(0..1));
            local.transfers.insert("clock".into(), clock.unwrap());
        });
        while !source.run(|local| local.transfers["clock"].wait_timeout(SHORT / 8)) {
            let renewer = if renews_at_source { &mut source } else { &mut target };
            renewer.run(|local| local.engine().renew("r").unwrap());
        }
        target.fetch("r", &[source.address], 0..2).assert("success", 2, None);
        source.outcome("r").assert("success", 2, None);
    }

    source.run(|local| {
        let offer =
            local.engine().offer(Request::new("r").timeout(SHORT), local.filled(0..2)).unwrap();
        local.engine().renew("r").unwrap();
        assert_eq!(offer.wait().cause, Some(Cause::Deadline));
        let too_long = "x".repeat(1025);
        for refused in [local.engine().renew(&too_long), local.engine().abort(&too_long)] {
            assert!(matches!(refused, Err(Error::Limit { limit: 1024, .. })));
        }
    });
}

#[test]
fn threads_that_race_for_sessions_get_exactly_the_limit() {
    Setup { max_sessions: 4, ..Setup::new(Way::BuiltInTcp) }.start().run(|local| {
        let (engine, barrier) = (local.engine(), Barrier::new(8));
        for _ in 0..200 {
            let blocks = [(); 8].map(|()| local.filled(0..1));
            let admitted: Vec<_> = std::thread::scope(|scope| {
                let offer = |blocks| (barrier.wait(), engine.offer("r", blocks)).1.ok();
                let threads = blocks.map(|blocks| scope.spawn(move || offer(blocks)));
                threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
            });
            assert_eq!((admitted.len(), engine.stats().sessions), (4, 4));
            admitted.iter().for_each(kvferry::Transfer::cancel);
            admitted.into_iter().for_each(|offer| drop(offer.wait()));
        }
    });
}

#[test]
fn an_abort_reaches_the_ranks_that_outlive_another() {
    let setup = Setup::new(Way::Packed);
    let [mut dead, mut alive] = [0, 1].map(|rank| setup.shard(2, 1, rank).start());
    alive.offer("r", 0..2);
    dead.kill();
    let mut target = setup.start();
    let lost = target.fetch("r", &[dead.address, alive.address], 0..2);
    assert!(matches!(lost.cause, Some(Cause::PeerLost(_))), "{lost:?}");
    abort(&mut target, "r");
    alive.outcome("r").assert("failed", 0, Some(Cause::Aborted));
}

#[test]
fn retries_do_not_keep_an_id_aborted() {
    let setup = Setup::new(Way::BuiltInTcp);
    setup.start().with(setup, |local, setup| {
        let source = kvferry::Engine::start(setup.config().timeout(SHORT)).unwrap();
        local.start(&setup, setup.config().timeout(SHORT));
        local.engine().abort("r").unwrap();
        until(|| {
            local.deliver("r", Request::new("r").timeout(SHORT / 8), &[source.address()], 0..1);
            local.outcome("r").cause == Some(Cause::Deadline)
        });
    });
}

#[test]
fn a_target_that_only_renews_learns_of_an_abort() {
    let (mut source, mut target) = Setup::new(Way::Packed).pair();
    hint(&mut target, "r", &source);
    abort(&mut source, "r");
    target.run(|local| {
        until(|| local.engine().renew("r").is_ok() && local.engine().stats().unused_hints == 0);
        let delivery = local.engine().deliver("r", local.wanted(0..2)).unwrap();
        assert_eq!(delivery.wait().cause, Some(Cause::Aborted));
    });
}

#[test]
fn a_drain_sends_the_aborts_that_wait_for_a_connection() {
    let (mut source, mut target) = Setup::new(Way::BuiltInTcp).pair();
    source.offer("r", 0..2);
    target.with(source.address, |local, source| {
        let engine = local.engine.take().unwrap();
        engine.hint("r", &[source]).unwrap();
        engine.abort("r").unwrap();
        engine.shutdown(crate::process::PATIENCE);
    });
    source.outcome("r").assert("failed", 0, Some(Cause::Aborted));
}
