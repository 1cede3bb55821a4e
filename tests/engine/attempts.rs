//! An attempt that has ended leaves nothing behind that a retry with the same id could meet (S5).

use std::time::Duration;

use kvferry::{Cause, Component, Dtype, Engine, Lane, Model, PoolSpec, Request};

use crate::process::PATIENCE;
use crate::rank::{BLOCK_TOKENS, Rank, Setup, Way, named, on_every_way};

on_every_way!(
    a_dropped_offer_takes_no_request,
    a_cancelled_delivery_takes_no_later_offer,
    the_waiting_request_of_a_dead_target_takes_no_offer,
);

/// Both engines are in one process, so that their calls follow each other within microseconds.
fn repeat_in_one_process(way: Way, cancels_offer: bool) {
    let setup = Setup::new(way);
    setup.start().with((setup, cancels_offer), |local, (setup, cancels_offer)| {
        let source = Engine::start(setup.config()).unwrap();
        let pool = source.allocate(&PoolSpec::new(1, BLOCK_TOKENS)).unwrap();
        let offer = |id: &str| source.offer(id, named(&pool, 0..1, |_| 0)).unwrap();
        let deliver = |id: &str, block| {
            local.engine().hint(id, &[source.address()]).unwrap();
            local.engine().deliver(id, named(local.pool(), 0..1, |_| block)).unwrap()
        };
        for round in 0..300 {
            let id = round.to_string();
            let first = if cancels_offer { offer(&id) } else { deliver(&id, 0) };
            let (release, waits) = (first.release(), !cancels_offer && round % 2 == 0);
            if !cancels_offer && !waits {
                // Without its outcome, only a request that has arrived is known to be older.
                crate::rank::until(|| source.stats().waiting_requests == 1);
            }
            drop(first);
            assert!(!waits || release.wait_timeout(PATIENCE));
            let (offered, delivered) = (offer(&id), deliver(&id, 1));
            assert!(
                delivered.wait_timeout(PATIENCE / 4),
                "round {round}: the retry found no offer"
            );
            let ends = [delivered.wait(), offered.wait()].map(|it| (it.committed_blocks, it.cause));
            assert_eq!(ends, [(1, None), (1, None)], "round {round}");
            assert!(release.wait_timeout(PATIENCE));
        }
    });
}

fn a_dropped_offer_takes_no_request(way: Way) {
    repeat_in_one_process(way, true);
}

fn a_cancelled_delivery_takes_no_later_offer(way: Way) {
    repeat_in_one_process(way, false);
}

fn await_requests(source: &mut Rank, count: usize) {
    source.with(count, |local, count| local.until(|now| now.waiting_requests == count));
}

fn the_waiting_request_of_a_dead_target_takes_no_offer(way: Way) {
    let (mut source, mut old) = Setup::new(way).pair();
    old.deliver("r", &[source.address], 0..2);
    await_requests(&mut source, 1);
    old.freeze();
    source.offer("r", 0..2);
    await_requests(&mut source, 0);
    old.kill();

    let mut new = Setup::new(way).start();
    new.fetch("r", &[source.address], 0..2).assert("success", 2, None);
    new.assert_holds_only(0..2);
    source.outcome("r").assert("success", 2, None);
    source.assert_settles();
}

/// Two source ranks hold the model's one head, so one of them sends nothing.
fn replicas() -> ([Rank; 2], Rank) {
    let model = Model::new("test", 4, [Component::attention(0..4, 1, 128, Dtype::Bf16)]).unwrap();
    let setup = Setup { model, ..Setup::new(Way::Packed) };
    ([0, 1].map(|rank| setup.shard(2, 1, rank).start()), setup.start())
}

#[test]
fn a_cancelled_delivery_has_left_every_replica_when_it_ends() {
    let (mut sources, mut target) = replicas();
    target.deliver("r", &sources.each_ref().map(|it| it.address), 0..2);
    sources.iter_mut().for_each(|source| await_requests(source, 1));
    target.run(|local| local.transfers["r"].cancel());
    target.outcome("r").assert("failed", 0, Some(Cause::Cancelled));

    sources.iter_mut().for_each(|source| source.offer("r", 0..2));
    target.fetch("r", &sources.each_ref().map(|it| it.address), 0..2).assert("success", 2, None);
    sources.iter_mut().for_each(|source| assert_eq!(source.outcome("r").cause, None));
}

#[test]
fn a_delivery_that_providers_serve_leaves_no_request_at_a_replica() {
    let (mut sources, mut target) = replicas();
    for source in &mut sources {
        source.run(|local| {
            drop(local.filled(0..2));
            let pool = local.pool().clone();
            let grant = move |it: kvferry::PinRequest| {
                it.grant(named(&pool, 0..2, |n| n + 1), drop).unwrap()
            };
            local.engine().set_pin_provider(grant).unwrap();
        });
    }
    for _ in 0..2 {
        target.with(sources.each_ref().map(|it| it.address), |local, sources| {
            local.deliver(
                "r",
                Request::new("r").timeout(Duration::from_secs(3600)),
                &sources,
                0..2,
            );
        });
        target.outcome("r").assert("success", 2, None);
    }
    sources.iter_mut().for_each(Rank::assert_settles);
}

#[test]
fn a_source_that_dies_with_nothing_to_put_holds_no_slots() {
    for way in [Way::Put, Way::PutIntoCallers, Way::PutOverTcp] {
        let (mut source, mut target) = Setup::new(way).pair();
        source.stream("unready", 2, 0);
        target.deliver("unready", &[source.address], 0..2);
        target.deliver("waiting", &[source.address], 2..4);
        await_requests(&mut source, 1);
        // A frozen source gives no proof, as one that dies on another host gives none.
        source.freeze();
        for id in ["unready", "waiting"] {
            target.with(id.to_owned(), |local, id| local.transfers[&id].cancel());
            let ended = target.outcome(id);
            ended.assert("failed", 0, Some(Cause::Cancelled));
            assert_eq!((ended.quarantined.len(), ended.ways[0].0), (0, Lane::Put));
        }
        target.assert_settles();

        source.thaw();
        source.finish("unready");
        source.outcome("unready").assert("failed", 0, Some(Cause::Cancelled));
        target.assert_holds_only(0..0);
    }
}

#[test]
fn a_dropped_delivery_releases_its_slots_only_with_proof() {
    let (mut source, mut target) = Setup::new(Way::Mapped).pair();
    target.deliver("r", &[source.address], 0..2);
    await_requests(&mut source, 1);
    source.freeze();
    target.with(source.pid(), |local, source| {
        let transfer = local.transfers.remove("r").unwrap();
        let release = transfer.release();
        drop(transfer);
        local.until(|now| now.quarantined_slots == 2 && now.sessions == 0);
        assert!(!release.is_done());
        let source = rustix::process::Pid::from_raw(source as i32).unwrap();
        rustix::process::kill_process(source, rustix::process::Signal::CONT).unwrap();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(release);
        drop(local.pool().write(crate::rank::KV, local.slot(0)).unwrap());
    });
}

#[test]
fn a_rank_that_cancels_before_its_sibling_asks_leaves_its_place_to_the_retry() {
    let setup = Setup::new(Way::Packed);
    let (mut source, mut targets) =
        (setup.start(), [0, 1].map(|rank| setup.shard(2, 1, rank).start()));
    source.stream("r", 2, 1);
    targets[0].deliver("r", &[source.address], 0..2);
    targets[0].run(|local| {
        crate::rank::until(|| crate::streaming::has_landed(local, 0, 3));
        local.transfers["r"].cancel();
    });
    assert_eq!(targets[0].outcome("r").cause, Some(Cause::Cancelled));

    source.finish("r");
    for target in targets.iter_mut().rev() {
        target.fetch("r", &[source.address], 0..2).assert("success", 2, None);
    }
    source.outcome("r").assert("success", 2, None);
}
