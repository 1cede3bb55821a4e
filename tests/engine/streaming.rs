//! Offers that grow as prefill runs.

use std::time::{Duration, Instant};

use kvferry::{Cause, Error};

use crate::cache;
use crate::rank::{
    BLOCK_BYTES, BLOCK_TOKENS, KV, Local, Setup, Way, contents, named, on_every_way, until,
};

on_every_way!(
    chunks_move_as_they_are_made_and_the_wait_between_is_not_charged,
    layers_move_as_they_are_made_and_nothing_is_confirmed_before_the_last,
);

/// Whether a block's last byte in `layer` has changed from poison. It reads a slot that is being
/// delivered into, as only a test may.
pub(crate) fn has_landed(local: &Local, block: u32, layer: u32) -> bool {
    let plane = local.pool().planes().last().unwrap();
    let end = u64::from(local.slot(block) + 1) * plane.strides.slot;
    let word = local.pool().address(KV, layer, "v").unwrap().wrapping_add(end as usize - 8);
    // SAFETY: the word lies in the pool, and a torn value only means asking again.
    unsafe { word.cast::<u64>().read_volatile() != u64::from_ne_bytes([0xA5; 8]) }
}

fn chunks_move_as_they_are_made_and_the_wait_between_is_not_charged(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source.stream("r", 3, 3);
    target.deliver("r", &[source.address], 0..8);
    target.run(|local| until(|| has_landed(local, 2, 3)));
    // A later request's round trip shows that both ends have closed the first burst.
    source.offer("fence", 8..9);
    target.fetch("fence", &[source.address], 8..9);
    source.outcome("fence");

    // This pause stands for prefill, and is the thing measured.
    let pause = Instant::now();
    std::thread::sleep(Duration::from_millis(200));
    let pause = pause.elapsed();
    source.run(|local| {
        (3..8)
            .for_each(|block| cache::fill(local.pool(), KV, block + 1, &contents(block)).unwrap());
        let mut stream = local.streams.remove("r").unwrap();
        stream.extend(named(local.pool(), 0..8, |block| block + 1)).unwrap();
        stream.set_payload("first token").unwrap();
        local.transfers.insert("r".into(), stream.finish());
    });
    for rank in [&mut source, &mut target] {
        rank.outcome("r").assert("success", 8, None);
        rank.with(pause, |local, pause| {
            let (fence, stats) = (local.outcomes["fence"].moving_time, local.engine().stats());
            let outcome = &local.outcomes["r"];
            assert!(
                !outcome.moving_time.is_zero() && outcome.moving_time + pause <= outcome.duration
            );
            assert!(outcome.transmissions[0].duration >= pause);
            let rate = (8 * BLOCK_BYTES) as f64 / outcome.moving_time.as_secs_f64();
            assert_eq!(outcome.bytes_per_second(), Some(rate));
            let ledger = stats.source_write.moving_time + stats.remote_deliver.moving_time;
            assert_eq!(ledger, outcome.moving_time + fence);
        });
    }
    assert_eq!(target.run(|local| local.outcome("r").payload.clone()), b"first token");
    target.assert_holds_only(0..9);
}

fn layers_move_as_they_are_made_and_nothing_is_confirmed_before_the_last(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    for (id, blocks, finished) in [("cut", 4..8, false), ("whole", 0..4, true)] {
        source.stream(id, 8, 0);
        target.deliver(id, &[source.address], blocks.clone());
        for layer in 0..3 {
            source.with((id.to_owned(), layer), |local, (id, layer)| {
                let stream = local.streams.get_mut(&id).unwrap();
                stream.ready(layer..layer + 1, 8 * BLOCK_TOKENS).unwrap();
                let mut slot = stream.write(KV, 1).unwrap();
                assert!(matches!(slot.plane_mut(layer, "k"), Err(Error::Blocks(_))));
                assert!(slot.plane_mut(layer + 1, "k").is_ok());
            });
            target.with((blocks.end - 1, layer), |local, (block, layer)| {
                until(|| has_landed(local, block, layer));
                assert!(!has_landed(local, block, layer + 1));
            });
        }
        if finished {
            source.finish(id);
            target.outcome(id).assert("success", 4, None);
        } else {
            source.run(|local| local.streams.clear());
            target.outcome(id).assert("failed", 0, Some(Cause::Cancelled));
        }
        source.assert_settles();
    }
    target.run(|local| local.assert_holds(0..4));
    let ([committed @ .., discarded], written) = (target.ledger(), source.ledger()[1]);
    assert_eq!((committed, written), ([0, 0, 4, 4 * BLOCK_BYTES], 4 * BLOCK_BYTES + discarded));
    // The cancel may overtake the target's answers for the layers that have landed.
    let least = if way.unconfirmed_blocks() > 0 { 0 } else { 3 * BLOCK_BYTES };
    assert!((least..=3 * BLOCK_BYTES).contains(&discarded), "{discarded}");
}
