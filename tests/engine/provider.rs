//! A source that serves requests from the stack's own prefix cache.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use kvferry::Cause;

use crate::rank::{BLOCK_BYTES, KV, Rank, Setup, Way, named, on_every_way, until};

/// In the source's process.
static RELEASES: AtomicUsize = AtomicUsize::new(0);
static DEFERRED: AtomicUsize = AtomicUsize::new(0);

on_every_way!(a_provider_grants_what_it_has_and_hears_of_each_release_once);

/// The request's id says what the provider does.
fn source(way: Way) -> Rank {
    let mut source = Setup::new(way).start();
    source.run(|local| {
        drop(local.filled(0..5));
        let pool = local.pool().clone();
        let provider = move |request: kvferry::PinRequest| match request.request_id() {
            "refuse" => request.refuse("evicted"),
            "panic" => panic!("this provider panics on purpose"),
            "drop" => {}
            "defer" => {
                request.defer();
                DEFERRED.fetch_add(1, SeqCst);
            }
            _ => {
                let held = request.keys().take_while(|key| key[3] < 5).count() as u32;
                let (blocks, pool) = (named(&pool, 0..held, |block| block + 1), pool.clone());
                let released = move |outcome: kvferry::Outcome| {
                    assert_eq!(outcome.bytes, u64::from(held) * BLOCK_BYTES);
                    drop(pool.write(KV, 1).unwrap());
                    RELEASES.fetch_add(1, SeqCst);
                };
                request.grant(blocks, released).unwrap();
            }
        };
        local.engine().set_pin_provider(provider).unwrap();
    });
    source
}

fn a_provider_grants_what_it_has_and_hears_of_each_release_once(way: Way) {
    let (mut source, mut target) = (source(way), Setup::new(way).start());
    target.fetch("whole", &[source.address], 0..3).assert("success", 3, None);
    source.run(|_| until(|| RELEASES.load(SeqCst) == 1));
    target.fetch("more", &[source.address], 0..8).assert("partial", 5, Some(Cause::NotFound));
    target.assert_holds_only(0..5);
    source.assert_settles();
    let releases = source.run(|local| {
        local.engine = None;
        RELEASES.load(SeqCst)
    });
    assert_eq!(releases, 2);
}

#[test]
fn a_provider_that_refuses_drops_or_panics_fails_that_request_only() {
    let (mut source, mut target) = (source(Way::Mapped), Setup::new(Way::Mapped).start());
    for (id, reason) in [
        ("refuse", "evicted"),
        ("drop", "the pin provider dropped the request"),
        ("panic", "the pin provider panicked"),
    ] {
        let cause = Cause::PinFailed(reason.into());
        target.fetch(id, &[source.address], 0..3).assert("failed", 0, Some(cause));
    }
    target.fetch("next", &[source.address], 0..3).assert("success", 3, None);
    source.assert_settles();
}

#[test]
fn a_deferred_request_waits_for_its_offer() {
    let (mut source, mut target) = (source(Way::Mapped), Setup::new(Way::Mapped).start());
    target.deliver("defer", &[source.address], 6..9);
    source.run(|_| until(|| DEFERRED.load(SeqCst) == 1));
    source.offer("defer", 6..9);
    target.outcome("defer").assert("success", 3, None);
    target.assert_holds_only(6..9);
}
