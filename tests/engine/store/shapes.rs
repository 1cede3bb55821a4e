//! Pools that differ from the store in block size or layout, partial blocks, and recurrent state.

use std::net::SocketAddr;
use std::ops::Range;

use kvferry::{
    Blocks, Cause, Component, Dtype, Engine, Layout, Model, Packing, Part, Pool, PoolSpec, Request,
    Retention,
};

use super::stocked::{Tiers, homes, key};
use crate::cache;
use crate::process::Process;
use crate::rank::{BLOCK_BYTES, KV, Local, Rank, Setup, Way, on_every_way};

on_every_way!(store_pool_and_peer_may_differ_in_shape, a_fetch_leaves_the_state_with_the_peer);

const TOKEN_BYTES: u64 = BLOCK_BYTES / 16;
/// Eleven whole blocks of the store's, and a part of one more.
const END: u32 = 11 * 16 + 5;
const STATE: &str = "state";

/// Some tokens of the one prompt, in a pool of their own, with keys of 16 tokens.
struct Piece {
    pool: Pool,
    tokens: Range<u32>,
}

impl Piece {
    fn poisoned(local: &Local, (block, layout): (u32, Layout), tokens: Range<u32>) -> Self {
        let mut spec = PoolSpec::new(tokens.len().div_ceil(block as usize) as u32, block);
        if local.engine().model().state_bytes() > 0 {
            spec = spec.component_slots(STATE, 1);
        }
        let piece = Self { pool: local.engine().allocate(&spec.layout(layout)).unwrap(), tokens };
        piece.slots().for_each(|slot| cache::fill(&piece.pool, KV, slot, cache::POISONED).unwrap());
        piece
    }

    fn filled(local: &Local, layout: Layout, tokens: Range<u32>) -> Self {
        let piece = Self::poisoned(local, (16, layout), tokens);
        piece.slots().for_each(|it| cache::fill(&piece.pool, KV, it, &piece.rows(it)).unwrap());
        piece
    }

    fn slots(&self) -> Range<u32> {
        0..(self.tokens.len() as u32).div_ceil(self.pool.block_tokens())
    }

    fn rows(&self, slot: u32) -> impl Fn(u32) -> Option<u64> {
        let first = self.tokens.start + slot * self.pool.block_tokens();
        move |row| (first + row < self.tokens.end).then(|| cache::hash([(first + row).into()]))
    }

    fn blocks(&self) -> Blocks {
        let keys = (self.tokens.start / 16..self.tokens.end.div_ceil(16)).map(key);
        Blocks::new(&self.pool, keys, self.slots()).tokens(self.tokens.clone()).key_tokens(16)
    }

    #[track_caller]
    fn assert_holds(&self, slots: Range<u32>) {
        for slot in slots {
            assert_eq!(cache::find_fault(&self.pool, KV, slot, &self.rows(slot)).unwrap(), None);
        }
    }
}

fn start(setup: &Setup, tiers: &Tiers, head_major: bool) -> Rank {
    let mut process = Process::spawn(&[], setup.way.variables());
    let arguments = (setup.clone(), tiers.clone(), head_major);
    let address = process.with(arguments, |local, (setup, tiers, head_major)| {
        let store = tiers.config().layout(if head_major { Layout::Hnd } else { Layout::Nhd });
        local.engine.insert(Engine::start(setup.config().store(store)).unwrap()).address()
    });
    Rank { process, address }
}

/// Returns the bytes that were new to the store.
fn deposit(local: &Local, layout: Layout, tokens: Range<u32>) -> u64 {
    let blocks = Piece::filled(local, layout, tokens).blocks();
    let outcome = local.engine().deposit("d", blocks).unwrap().wait();
    assert_eq!(outcome.cause, None);
    outcome.bytes
}

fn deliver(local: &Local, sources: &[SocketAddr], blocks: Blocks) -> kvferry::Outcome {
    local.hint("r", sources);
    local.engine().deliver(Request::new("r").stored(), blocks).unwrap().wait()
}

fn store_pool_and_peer_may_differ_in_shape(way: Way) {
    let ((theirs, _a), (ours, _b), setup) = (Tiers::new(4, 12), Tiers::new(3, 12), Setup::new(way));
    let (mut peer, mut target) = (start(&setup, &theirs, false), start(&setup, &ours, true));
    peer.run(|local| deposit(local, Layout::Sglang, 0..END));
    target.with(peer.address, |local, peer| {
        for tokens in [6 * 16..10 * 16, 0..3 * 16] {
            deposit(local, Layout::Candle, tokens);
        }
        assert_eq!(homes(local.engine(), 0..12), "hhh---dddd--");
        for (shape, start) in [
            ((16, Layout::Nhd), 0),
            ((8, Layout::TrtLlm), 8),
            ((32, Layout::Candle), 0),
            ((24, Layout::PackedHnd), 24),
            ((5, Layout::Hnd), 0),
        ] {
            let piece = Piece::poisoned(local, shape, start..END);
            let outcome = deliver(local, &[peer], piece.blocks());
            assert_eq!((&outcome.cause, outcome.usable_tokens), (&None, END - start), "{shape:?}");
            assert_eq!(outcome.bytes, u64::from(END - start) * TOKEN_BYTES);
            piece.assert_holds(piece.slots());

            let piece = Piece::poisoned(local, shape, start..END);
            let (outcome, whole) = (deliver(local, &[], piece.blocks()), (48 - start) / shape.0);
            assert_eq!((outcome.committed_blocks, outcome.cause), (whole, Some(Cause::NotFound)));
            assert_eq!(outcome.bytes, u64::from(whole * shape.0) * TOKEN_BYTES);
            piece.assert_holds(0..whole);
        }
    });
}

/// Each request needs more than a quarter of the staging memory before it can send anything.
#[test]
fn requests_for_large_blocks_do_not_starve_each_other_of_staging() {
    const BLOCK: u32 = 65 * 16;
    let ((theirs, _a), (ours, _b)) = (Tiers::new(0, 260), Tiers::new(1, 0));
    let setup = Setup::new(Way::Mapped);
    let (mut peer, mut target) = (start(&setup, &theirs, false), start(&setup, &ours, false));
    peer.run(|local| deposit(local, Layout::Nhd, 0..BLOCK));
    target.with(peer.address, |local, peer| {
        let pieces = [(); 8].map(|()| Piece::poisoned(local, (BLOCK, Layout::Nhd), 0..BLOCK));
        let deliveries = pieces.each_ref().map(|piece| {
            local.hint("r", &[peer]);
            local.engine().deliver(Request::new("r").stored(), piece.blocks()).unwrap()
        });
        assert_eq!(deliveries.map(|delivery| delivery.wait().cause), [const { None }; 8]);
        pieces.iter().for_each(|piece| piece.assert_holds(0..1));
    });
}

#[test]
fn a_partial_block_serves_only_its_tokens_until_a_longer_one_replaces_it() {
    for (host, disk) in [(4, 0), (0, 4)] {
        let (tiers, _folder) = Tiers::new(host, disk);
        start(&Setup::new(Way::BuiltInTcp), &tiers, false).run(|local| {
            let served = |end| {
                let piece = Piece::poisoned(local, (16, Layout::Nhd), 0..end);
                let outcome = deliver(local, &[], piece.blocks());
                piece.assert_holds(0..outcome.committed_blocks);
                outcome.usable_tokens
            };
            assert_eq!(deposit(local, Layout::Nhd, 0..21), 21 * TOKEN_BYTES);
            assert_eq!([18, 21, 22].map(served), [18, 21, 16]);
            assert_eq!(deposit(local, Layout::Nhd, 0..19), 0);
            assert_eq!(deposit(local, Layout::Nhd, 0..32), 16 * TOKEN_BYTES);
            assert_eq!([21, 32].map(served), [21, 32]);
        });
    }
}

fn a_fetch_leaves_the_state_with_the_peer(way: Way) {
    let (state, parts) = (Retention::State { rows: 1 }, [Part::new("x", 1, 1000, Dtype::Int8)]);
    let state = Component::new(STATE, state, [4], Packing::Row, parts);
    let model = Model::new("hybrid", 5, [Component::attention(0..4, 4, 128, Dtype::Bf16), state]);
    let setup = Setup { model: model.unwrap(), ..Setup::new(way) };
    let ((theirs, _a), (ours, _b)) = (Tiers::new(4, 12), Tiers::new(12, 0));
    let (mut peer, mut target) = (start(&setup, &theirs, false), start(&setup, &ours, false));
    peer.run(|local| {
        let piece = Piece::filled(local, Layout::Nhd, 0..END);
        cache::fill(&piece.pool, STATE, 0, &|_| Some(7)).unwrap();
        let blocks = piece.blocks().component(STATE, [0]);
        let deposited = local.engine().deposit("d", blocks.clone()).unwrap().wait();
        assert_eq!(deposited.bytes, u64::from(END) * TOKEN_BYTES + BLOCK_BYTES);
        local.transfers.insert("offered".into(), local.engine().offer("offered", blocks).unwrap());
    });
    target.with(peer.address, |local, peer| {
        local.hint("f", &[peer]);
        let fetch = local.engine().fetch(Request::new("f").stored(), (0..12).map(key), 0..END);
        let fetched = fetch.unwrap().0.wait();
        assert_eq!((fetched.cause, fetched.bytes), (None, u64::from(END) * TOKEN_BYTES));

        for (sources, usable, cause) in
            [(&[][..], 0, Some(Cause::StateMissing)), (&[peer], END, None)]
        {
            let piece = Piece::poisoned(local, (16, Layout::Nhd), 0..END);
            let outcome = deliver(local, sources, piece.blocks().component(STATE, [0]));
            let ended = (outcome.committed_blocks, outcome.usable_tokens, outcome.cause);
            assert_eq!(ended, (12, usable, cause));
            piece.assert_holds(0..12);
        }
        let piece = Piece::poisoned(local, (16, Layout::Nhd), 0..END);
        local.hint("offered", &[peer]);
        let delivery = local.engine().deliver("offered", piece.blocks().component(STATE, [0]));
        let outcome = delivery.unwrap().wait();
        assert_eq!((outcome.usable_tokens, outcome.cause), (END, None));
        piece.assert_holds(0..12);
        assert_eq!(cache::find_fault(&piece.pool, STATE, 0, &|_| Some(7)).unwrap(), None);
    });
    // The state comes with the last block.
    assert_eq!(peer.outcome("offered").bytes, 5 * TOKEN_BYTES + 1000);
}
