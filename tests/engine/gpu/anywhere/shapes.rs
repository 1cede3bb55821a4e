//! Ends that differ in shards, block size and layout, and a model with state.

use kvferry::{Blocks, Component, Dtype, Model, Packing, Part, Retention};

use super::side;
use crate::cache;
use crate::gpu::on_gpu_ways;
use crate::gpu::side::Side;
use crate::rank::{KV, Local, Rank, Setup, Way, contents};

/// It ends within a block of every size.
const TOKENS: u32 = 77;

on_gpu_ways!(two_shards_join_into_candles_layout, state_of_an_odd_size_moves_with_its_blocks);

fn group(way: Way, [tp, pp]: [u32; 2], block_tokens: u32, layout: &str) -> Vec<Rank> {
    let start = |rank| {
        let setup = Setup::new(way).slots(12).shard(tp, pp, rank);
        Side { setup, block_tokens, layout: layout.into(), ..side(way) }.start()
    };
    (0..tp * pp).map(start).collect()
}

/// What the slot for `block` holds, whatever the size of a block.
fn rows(local: &Local, block: u32) -> impl Fn(u32) -> Option<u64> {
    let first = block * local.pool().block_tokens();
    move |row| (first + row < TOKENS).then(|| cache::hash([(first + row).into()]))
}

fn prompt(local: &Local, key_tokens: u32) -> Blocks {
    let keys = (0..TOKENS.div_ceil(key_tokens)).map(u32::to_be_bytes);
    let slots = (0..TOKENS.div_ceil(local.pool().block_tokens())).map(|block| local.slot(block));
    Blocks::new(local.pool(), keys, slots).key_tokens(key_tokens).tokens(0..TOKENS)
}

fn assert_reshards(mut sources: Vec<Rank>, mut targets: Vec<Rank>) {
    let addresses: Vec<_> = sources.iter().map(|rank| rank.address).collect();
    let offer = |source: &mut Rank| {
        source.run(|local| {
            for block in 0..local.slots {
                cache::fill(local.pool(), KV, local.slot(block), &rows(local, block)).unwrap();
            }
            let key_tokens = local.pool().block_tokens();
            local.engine().offer("r", prompt(local, key_tokens)).unwrap().detach();
            key_tokens
        })
    };
    let key_tokens = sources.iter_mut().map(offer).max().unwrap();
    for target in &mut targets {
        target.with((addresses.clone(), key_tokens), |local, (sources, key_tokens)| {
            local.engine().hint("r", &sources).unwrap();
            let outcome = local.engine().deliver("r", prompt(local, key_tokens)).unwrap().wait();
            assert_eq!((outcome.cause, outcome.usable_tokens), (None, TOKENS));
            for block in 0..local.slots {
                let fault =
                    cache::find_fault(local.pool(), KV, local.slot(block), &rows(local, block));
                assert_eq!(fault.unwrap(), None);
            }
        });
    }
    sources.iter_mut().for_each(Rank::assert_settles);
}

fn two_shards_join_into_candles_layout(way: Way) {
    assert_reshards(group(way, [2, 1], 16, "hnd"), group(way, [1, 1], 32, "candle"));
}

#[test]
fn candles_layout_splits_into_shards_with_smaller_blocks() {
    for way in [Way::Mapped, Way::Packed] {
        assert_reshards(group(way, [1, 1], 32, "candle"), group(way, [2, 1], 8, "flashinfer-hnd"));
    }
}

#[test]
fn pipeline_stages_become_tensor_shards_across_layers() {
    for way in [Way::Mapped, Way::Packed] {
        assert_reshards(
            group(way, [1, 2], 16, "packed-nhd"),
            group(way, [2, 1], 24, "cross-layer-hnd"),
        );
    }
}

fn state_of_an_odd_size_moves_with_its_blocks(way: Way) {
    /// Larger than a pinned buffer.
    const STATE_BYTES: u32 = 1_200_001;
    let state = [Part::new("x", 1, STATE_BYTES, Dtype::Int8)];
    let components = [
        Component::attention(0..3, 3, 5, Dtype::Int8),
        Component::new("state", Retention::State { rows: 1 }, [3], Packing::Row, state),
    ];
    let model = Model::new("hybrid", 4, components).unwrap();
    let (mut source, mut target) =
        Side { setup: Setup { model, ..Setup::new(way).slots(4) }, ..side(way) }.pair();
    source.run(|local| {
        cache::fill(local.pool(), "state", 1, &contents(99)).unwrap();
        local.engine().offer("r", local.filled(0..3).component("state", [1])).unwrap().detach();
    });
    target.with(source.address, |local, source| {
        local.engine().hint("r", &[source]).unwrap();
        let wanted = local.wanted(0..3).component("state", [2]);
        let outcome = local.engine().deliver("r", wanted).unwrap().wait();
        assert_eq!((outcome.cause, outcome.usable_tokens), (None, 48));
        for (slot, rows) in [(1, cache::POISONED), (2, &contents(99)), (3, cache::POISONED)] {
            assert_eq!(cache::find_fault(local.pool(), "state", slot, rows).unwrap(), None);
        }
    });
    target.assert_holds_only(0..3);
}
