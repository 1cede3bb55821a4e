//! The engine's loop goes on while another thread holds the store's lock.

use std::sync::mpsc;
use std::time::Duration;

use super::RequestOptions;
use super::Submitted;
use super::test_rank::{PATIENCE, Rank, options, outcome, table};
use crate::{Cause, Lane, StoreConfig, Tier, Transport};

fn plain_rank() -> Rank {
    Rank::start(Transport::Tcp, Lane::Packed)
}

fn rank_with_store() -> Rank {
    let rank = plain_rank();
    rank.0.open_store(&StoreConfig::new(16).host(4 << 20)).unwrap();
    rank
}

fn lock_store(rank: &Rank) -> impl Sized {
    rank.0.shared.store.get().unwrap().hold_lock()
}

/// Returns once `source` has the request, so the fetch has left the store's workers.
fn fetch(target: &Rank, id: &str, slot: u32, source: &Rank) -> Submitted {
    let (asked, question) = mpsc::channel();
    source.0.install_provider(move |query| asked.send(query.id).unwrap());
    target.0.hint(id, [source.0.address().into()].into()).unwrap();
    let (fetch, _) = target.0.fetch(options(id), (table(slot).keys, 0..16)).unwrap();
    source.0.answer_pin(question.recv_timeout(PATIENCE).unwrap(), super::PinAnswer::Defer);
    fetch
}

fn assert_serves(source: &Rank, target: &Rank) {
    let (offer, delivery) = (source.offer("plain", 3), target.deliver("plain", 3, source));
    assert_eq!([outcome(&offer).cause, outcome(&delivery).cause], [None, None]);
}

#[test]
fn fetches_do_not_make_the_engine_wait_for_the_lock() {
    let (rank, peer) = (rank_with_store(), plain_rank());
    let [cancelled, received] =
        [("a", 0), ("b", 1)].map(|(id, slot)| fetch(&rank, id, slot, &peer));

    let lock = lock_store(&rank);
    cancelled.cancel();
    assert_eq!(outcome(&cancelled).cause, Some(Cause::Cancelled));
    assert_eq!(outcome(&peer.offer("b", 1)).cause, None);
    assert_serves(&rank, &peer);
    assert!(!received.completion.outcome.is_set(), "its block cannot be in the store yet");
    drop(lock);

    assert_eq!(outcome(&received).committed_blocks, 1);
    let host = rank.0.stats().store.tier(Tier::Host);
    assert_eq!((host.blocks, host.written.blocks), (1, 1));
    [rank, peer].iter().for_each(|rank| _ = rank.0.shutdown(Duration::ZERO));
}

#[test]
fn requests_for_stored_blocks_do_not_make_the_engine_wait_for_the_lock() {
    for has_provider in [false, true] {
        let (rank, peer) = (rank_with_store(), plain_rank());
        assert_eq!(outcome(&rank.0.deposit(options("d"), &rank.1, table(0)).unwrap()).cause, None);
        if has_provider {
            rank.0.install_provider(|_| {});
        }

        let lock = lock_store(&rank);
        let [cancelled, served] = [("a", 1), ("b", 0)].map(|(id, slot)| {
            peer.0.hint(id, [rank.0.address().into()].into()).unwrap();
            peer.0
                .deliver(RequestOptions { stored: true, ..options(id) }, &peer.1, table(slot))
                .unwrap()
        });
        assert_serves(&rank, &peer);
        cancelled.cancel();
        assert_eq!(outcome(&cancelled).cause, Some(Cause::Cancelled));
        assert_serves(&rank, &peer);
        drop(lock);

        assert_eq!(outcome(&served).committed_blocks, 1);
        [rank, peer].iter().for_each(|rank| _ = rank.0.shutdown(Duration::ZERO));
    }
}
