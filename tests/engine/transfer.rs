//! The prefix protocol between two ranks.

use std::time::Duration;

use kvferry::{Cause, Lane, Layout, PoolSpec, Status, TransferSet};

use crate::cache;
use crate::process::PATIENCE;
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, KV, Setup, Way, contents, on_every_way};

on_every_way!(
    a_whole_request_arrives_and_both_ledgers_agree,
    exactly_the_prefix_before_the_first_missing_key_is_committed,
    none_of_the_keys_is_a_failure_at_both_ends,
    a_request_may_come_before_its_offer,
    a_target_that_holds_six_of_ten_blocks_gets_the_last_four,
    a_thousand_sessions_run_each_way_at_once,
    a_peer_that_exits_fails_its_sessions,
    a_partly_filled_block_moves_only_its_tokens,
);

fn a_whole_request_arrives_and_both_ledgers_agree(way: Way) {
    let (mut source, mut target) = Setup::new(way).slots(300).pair();
    source.offer("r", 0..290);
    let got = target.fetch("r", &[source.address], 0..290);
    for ended in [&got, &source.outcome("r")] {
        ended.assert("success", 290, None);
        assert_eq!(ended.bytes, 290 * BLOCK_BYTES);
        let [(lane, path)] = &ended.ways[..] else { panic!("{ended:?}") };
        assert_eq!(*lane, way.lane());
        match way {
            Way::BuiltInTcp => assert_eq!(path, "socket"),
            _ if !way.variables().is_empty() => assert_eq!(path, "tcp/lo"),
            _ => assert!(path.ends_with("/memory"), "{path}"),
        }
    }
    assert_eq!(got.usable_tokens, 290 * BLOCK_TOKENS);
    target.assert_holds_only(0..290);
    assert_eq!(source.ledger(), [290, 290 * BLOCK_BYTES, 0, 0, 0]);
    assert_eq!(target.ledger(), [0, 0, 290, 290 * BLOCK_BYTES, 0]);
    source.assert_settles();
}

fn exactly_the_prefix_before_the_first_missing_key_is_committed(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source.run(|local| {
        drop(local.filled(0..7));
        let keys = [0_u32, 1, 2, 99, 4, 5, 6].map(u32::to_be_bytes);
        let offer = local.engine().offer("r", kvferry::Blocks::new(local.pool(), keys, 1..8));
        local.transfers.insert("r".into(), offer.unwrap());
    });
    for ended in [target.fetch("r", &[source.address], 0..7), source.outcome("r")] {
        ended.assert("partial", 3, Some(Cause::NotFound));
        assert_eq!(ended.bytes, 3 * BLOCK_BYTES);
    }
    target.assert_holds_only(0..3);
}

fn none_of_the_keys_is_a_failure_at_both_ends(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source.offer("r", 1..4);
    for ended in [target.fetch("r", &[source.address], 0..4), source.outcome("r")] {
        ended.assert("failed", 0, Some(Cause::NotFound));
        assert_eq!(ended.bytes, 0);
    }
    target.assert_holds_only(0..0);
}

fn a_request_may_come_before_its_offer(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    target.deliver("early", &[source.address], 0..4);
    // Requests arrive in order, so once this one is served the first is waiting.
    source.offer("later", 4..6);
    target.fetch("later", &[source.address], 4..6).assert("success", 2, None);
    source.offer("early", 0..4);
    target.outcome("early").assert("success", 4, None);
    target.assert_holds_only(0..6);
}

fn a_target_that_holds_six_of_ten_blocks_gets_the_last_four(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source.offer("r", 0..10);
    target.fetch("r", &[source.address], 6..10).assert("success", 4, None);
    assert_eq!(source.outcome("r").bytes, 4 * BLOCK_BYTES);
    target.assert_holds_only(6..10);
}

fn a_thousand_sessions_run_each_way_at_once(way: Way) {
    let model = kvferry::Model::load("tiny", None).unwrap();
    let (mut left, mut right) = Setup { model, ..Setup::new(way).slots(2100) }.pair();
    let addresses = [right.address, left.address];
    for (rank, peer) in [&mut left, &mut right].into_iter().zip(addresses) {
        rank.with(peer, |local, peer| {
            for block in 0..1000 {
                let (id, blocks) = (block.to_string(), block..block + 1);
                local.engine().offer(&id, local.filled(blocks.clone())).unwrap().detach();
                local.deliver(&id, (&id).into(), &[peer], blocks);
            }
        });
    }
    for rank in [&mut left, &mut right] {
        rank.run(|local| {
            let (mut set, mut ended) = (TransferSet::new(), Vec::new());
            local.transfers.drain().for_each(|(id, transfer)| set.insert(id, transfer));
            while !set.is_empty() {
                ended.extend(set.wait(PATIENCE));
            }
            assert_eq!(ended.len(), 1000);
            assert!(
                ended
                    .iter()
                    .all(|(id, end)| end.request_id == *id && end.status == Status::Success)
            );
            local.assert_holds(0..1000);
        });
    }
    for rank in [&mut left, &mut right] {
        rank.assert_settles();
        assert_eq!(rank.ledger(), [1000, 512_000, 1000, 512_000, 0]);
        assert_eq!(rank.run(|local| local.engine().stats().peers), 1);
    }
}

fn a_peer_that_exits_fails_its_sessions(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    target.deliver("waiting", &[source.address], 0..4);
    source.offer("served", 4..6);
    target.fetch("served", &[source.address], 4..6).assert("success", 2, None);
    source.kill();
    for ended in [target.outcome("waiting"), target.fetch("again", &[source.address], 6..8)] {
        assert!(matches!(ended.cause, Some(Cause::PeerLost(_))), "{ended:?}");
        assert!(ended.reason().contains(&source.address.to_string()));
    }
    target.assert_settles();
    target.assert_holds_only(4..6);
}

fn a_partly_filled_block_moves_only_its_tokens(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source
        .run(|local| local.engine().offer("r", local.filled(0..2).tokens(0..21)).unwrap().detach());
    target.with(source.address, |local, source| {
        local.engine().hint("r", &[source]).unwrap();
        let outcome = local.engine().deliver("r", local.wanted(0..2).tokens(0..21)).unwrap().wait();
        assert_eq!((outcome.usable_tokens, outcome.bytes), (21, 21 * BLOCK_BYTES / 16));
        let five_rows = |row| contents(1)(row).filter(|_| row < 5);
        assert_eq!(cache::find_fault(local.pool(), KV, local.slot(1), &five_rows).unwrap(), None);
    });
}

#[test]
fn a_callers_tensors_with_k_and_v_in_different_orders_take_the_packed_lane() {
    let setup = Setup::new(Way::Packed);
    let (mut source, mut target) = setup.pair();
    source.offer("r", 0..5);
    target.with((setup, source.address), |local, (setup, source)| {
        local.start(&setup, kvferry::Config::new(setup.model.clone()));
        let mut tensors = vec![vec![0xA5_u8; 16 * 16 * 4 * 256]; 8];
        let mut addresses: Vec<_> = tensors.iter_mut().map(Vec::as_mut_ptr).collect();
        let locate = |plane: &kvferry::Plane| {
            let head_major = kvferry::Strides::new(16 * 4 * 256, 16 * 256, 256);
            (
                addresses.pop().unwrap(),
                if plane.part.name() == "k" { plane.strides } else { head_major },
            )
        };
        let spec = PoolSpec::new(16, BLOCK_TOKENS).layout(Layout::Nhd);
        // SAFETY: each tensor holds 16 slots of one plane, and the pool now owns them.
        local.pool = Some(unsafe { local.engine().register(&spec, tensors, locate) }.unwrap());
        local.deliver("r", "r".into(), &[source], 0..5);
        assert_eq!(local.outcome("r").transmissions[0].lane, Lane::Packed);
    });
    target.assert_holds_only(0..5);
}

#[test]
fn a_transfer_can_be_awaited_or_waited_for_inside_a_runtime() {
    let (mut source, mut target) = Setup::new(Way::Mapped).pair();
    target.with(source.address, |local, source| {
        local.deliver("a", "a".into(), &[source], 0..2);
        local.deliver("b", "b".into(), &[source], 2..4);
        assert!(!local.transfers["a"].wait_timeout(Duration::ZERO));
    });
    source.offer("a", 0..2);
    source.offer("b", 2..4);
    target.run(|local| {
        let [a, b] = ["a", "b"].map(|id| local.transfers.remove(id).unwrap());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let outcomes = runtime.block_on(async { [tokio::spawn(a).await.unwrap(), b.wait()] });
        assert_eq!(outcomes.map(|outcome| outcome.status), [Status::Success; 2]);
    });
    target.assert_holds_only(0..4);
}
