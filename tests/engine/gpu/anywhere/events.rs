//! Nothing touches a slot before the caller's event, while a late copy is still to write to it.

use kvferry::{Cause, Pool, PoolSpec};

use super::side;
use crate::cache;
use crate::gpu::driver::Stream;
use crate::gpu::on_gpu_ways;
use crate::gpu::side::Side;
use crate::late_writes::canary;
use crate::rank::{BLOCK_TOKENS, KV, Local, Rank, Way, contents, named};

on_gpu_ways!(
    an_offer_waits_for_its_event,
    each_step_of_a_stream_waits_for_its_own_event,
    a_delivery_waits_for_its_event,
);

/// A pool like the rank's, with each slot's `rows`.
fn twin<R: Fn(u32) -> Option<u64>>(local: &Local, rows: impl Fn(u32) -> R) -> Pool {
    let pool =
        local.engine().allocate(&PoolSpec::new(local.slots, BLOCK_TOKENS).device(0)).unwrap();
    (0..local.slots).for_each(|slot| cache::fill(&pool, KV, slot, &rows(slot)).unwrap());
    pool
}

/// What prefill will have made of the rank's pool.
fn prefilled(local: &Local) -> Pool {
    twin(local, |slot| contents(slot.wrapping_sub(1)))
}

/// The target has asked, so an offer that did not wait would be sent at once.
fn with_waiting_target(way: Way) -> (Rank, Rank) {
    let (mut source, mut target) = side(way).pair();
    target.deliver("r", &[source.address], 0..8);
    source.run(|local| local.until(|stats| stats.waiting_requests == 1));
    (source, target)
}

fn an_offer_waits_for_its_event(way: Way) {
    let (mut source, mut target) = with_waiting_target(way);
    source.run(|local| {
        let (made, stream) = (prefilled(local), Stream::new());
        let blocks = named(local.pool(), 0..8, |block| block + 1).payload("token");
        let blocks = blocks.after(stream.prefill([&made, local.pool()], 0..4));
        assert_eq!(local.engine().offer("r", blocks).unwrap().wait().cause, None);
    });
    target.outcome("r").assert("success", 8, None);
    assert_eq!(target.run(|local| local.outcome("r").payload.clone()), b"token");
    target.assert_holds_only(0..8);
}

fn each_step_of_a_stream_waits_for_its_own_event(way: Way) {
    let (mut source, mut target) = with_waiting_target(way);
    source.run(|local| {
        let (made, stream) = (prefilled(local), Stream::new());
        let blocks = |count| named(local.pool(), 0..count, |block| block + 1);
        let mut offer = local.engine().stream("r", blocks(5)).unwrap();
        offer.after(stream.prefill([&made, local.pool()], 0..2));
        offer.ready(0..2, 5 * BLOCK_TOKENS).unwrap();
        offer.extend(blocks(8).after(stream.prefill([&made, local.pool()], 2..4))).unwrap();
        offer.ready(0..4, 6 * BLOCK_TOKENS).unwrap();
        assert_eq!(offer.finish().wait().cause, None);
    });
    target.outcome("r").assert("success", 8, None);
    target.assert_holds_only(0..8);
}

/// The slots' last user is still to write to them.
fn deliver_after_a_late_write(local: &mut Local) {
    let (stale, stream) = (twin(local, canary), Stream::new());
    let blocks = local.wanted(0..8).after(stream.prefill([&stale, local.pool()], 0..4));
    let outcome = local.engine().deliver("r", blocks).unwrap().wait();
    assert_eq!((outcome.cause, outcome.committed_blocks), (None, 8));
    drop(stream);
    local.assert_holds(0..8);
}

fn a_delivery_waits_for_its_event(way: Way) {
    let (mut source, mut target) = side(way).pair();
    source.offer("r", 0..8);
    target.with(source.address, |local, source| {
        local.engine().hint("r", &[source]).unwrap();
        deliver_after_a_late_write(local);
    });
}

#[test]
fn a_deposit_and_a_delivery_from_the_store_wait_for_their_events() {
    let mut rank = Side { store: Some(([4, 8, 0], "".into())), ..side(Way::Packed) }.start();
    rank.run(|local| {
        let (made, stream) = (prefilled(local), Stream::new());
        let blocks = named(local.pool(), 0..8, |block| block + 1);
        let blocks = blocks.after(stream.prefill([&made, local.pool()], 0..4));
        assert_eq!(local.engine().deposit("d", blocks).unwrap().wait().committed_blocks, 8);
        drop(stream);
        deliver_after_a_late_write(local);
    });
}

#[test]
fn sessions_can_be_cancelled_while_they_wait_for_an_event() {
    let mut rank = Side { store: Some(([4, 8, 0], "".into())), ..side(Way::Packed) }.start();
    rank.run(|local| {
        let (made, stream, engine) = (prefilled(local), Stream::new(), local.engine());
        engine.deposit("stored", local.filled(0..2)).unwrap().wait();
        let event = stream.prefill([&made, local.pool()], 0..0);
        let after = |blocks| named(local.pool(), blocks, |block| block + 1).after(event.clone());
        for transfer in [
            engine.offer("offer", after(4..6)),
            engine.deposit("deposit", after(6..8)),
            engine.deliver("delivery", local.wanted(0..2).after(event.clone())),
        ] {
            let transfer = transfer.unwrap();
            transfer.cancel();
            let outcome = transfer.wait();
            // On a slow machine the event may have come first.
            assert!(matches!(outcome.cause, None | Some(Cause::Cancelled)), "{outcome:?}");
            assert!(outcome.quarantine.is_none(), "{outcome:?}");
        }
    });
    rank.assert_settles();
}
