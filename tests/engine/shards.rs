//! Several ranks on a side, and components of their own size.

use kvferry::{Blocks, Cause, Component, Dtype, Engine, Model, Packing, Part, PoolSpec, Retention};

use crate::process::Process;
use crate::rank::{BLOCK_BYTES, Rank, Setup, Way, on_every_way};

on_every_way!(
    two_sources_with_different_prefixes_commit_the_shorter,
    each_copy_to_a_replica_is_counted,
    each_component_is_charged_its_own_size,
);

fn group(setup: &Setup, tp: u32, pp: u32) -> (Vec<Rank>, Vec<std::net::SocketAddr>) {
    let ranks: Vec<_> = (0..tp * pp).map(|rank| setup.shard(tp, pp, rank).start()).collect();
    let addresses = ranks.iter().map(|rank| rank.address).collect();
    (ranks, addresses)
}

fn one_head(way: Way) -> Setup {
    let model = Model::new("test", 4, [Component::attention(0..4, 1, 512, Dtype::Bf16)]).unwrap();
    Setup { model, ..Setup::new(way) }
}

fn two_sources_with_different_prefixes_commit_the_shorter(way: Way) {
    const HALF: u64 = BLOCK_BYTES / 2;
    for (tp, pp) in [(2, 1), (1, 2)] {
        let (mut sources, addresses) = group(&Setup::new(way), tp, pp);
        let mut target = Setup::new(way).start();
        sources[0].offer("r", 0..7);
        sources[1].offer("r", 0..4);
        target.fetch("r", &addresses, 0..9).assert("partial", 4, Some(Cause::NotFound));
        target.run(|local| {
            local.assert_holds(0..4);
            local.assert_poisoned(7..16);
        });
        assert_eq!([0, 1].map(|rank| sources[rank].outcome("r").bytes), [7 * HALF, 4 * HALF]);
        assert_eq!(target.ledger(), [0, 0, 4, 8 * HALF, 3 * HALF]);
    }
}

fn each_copy_to_a_replica_is_counted(way: Way) {
    let mut source = one_head(way).start();
    source.offer("r", 0..5);
    for mut target in group(&one_head(way), 3, 1).0 {
        target.fetch("r", &[source.address], 0..5).assert("success", 5, None);
        target.assert_holds_only(0..5);
    }
    assert_eq!(source.outcome("r").bytes, 3 * 5 * BLOCK_BYTES);
    assert_eq!(source.ledger(), [15, 15 * BLOCK_BYTES, 0, 0, 0]);
}

#[test]
fn replicas_send_once_and_share_the_load() {
    let (mut sources, addresses) = group(&one_head(Way::Mapped), 3, 1);
    let mut target = one_head(Way::Mapped).start();
    for block in 0..6 {
        sources.iter_mut().for_each(|source| source.offer("r", block..block + 1));
        assert_eq!(target.fetch("r", &addresses, block..block + 1).bytes, BLOCK_BYTES);
        sources.iter_mut().for_each(|source| assert_eq!(source.outcome("r").status, "success"));
    }
    target.assert_holds_only(0..6);
    sources.iter_mut().for_each(|source| assert_eq!(source.ledger()[1], 2 * BLOCK_BYTES));
}

/// Three blocks of 10 bytes, and a state of 1,000 that each end may leave out.
fn each_component_is_charged_its_own_size(way: Way) {
    let component = |name, retention, bytes| {
        Component::new(name, retention, [0], Packing::Row, [Part::new("x", 1, bytes, Dtype::Int8)])
    };
    let components = [
        component("pages", Retention::Paged, 10),
        component("state", Retention::State { rows: 1 }, 1000),
    ];
    let setup = Setup { model: Model::new("hybrid", 1, components).unwrap(), ..Setup::new(way) };
    let [mut source, mut target] = [(); 2].map(|()| Process::spawn(&[], way.variables()));
    let [address, _] = [&mut source, &mut target].map(|rank| {
        rank.with(setup.clone(), |local, setup| {
            let engine = local.engine.insert(Engine::start(setup.config()).unwrap());
            local.pool =
                Some(engine.allocate(&PoolSpec::new(3, 1).component_slots("state", 1)).unwrap());
            engine.address()
        })
    });
    fn blocks(local: &crate::rank::Local, state: bool) -> Blocks {
        let blocks = Blocks::new(local.pool(), ["a", "b", "c"], 0..3);
        if state { blocks.component("state", [0]) } else { blocks }
    }
    for (offered, wanted, expected) in [
        (true, true, (None, 3, 1030, 3, b"token".to_vec())),
        (true, false, (None, 3, 30, 0, b"token".to_vec())),
        (false, true, (Some(Cause::StateMissing), 3, 30, 0, Vec::new())),
    ] {
        source.with(offered, |local, state| {
            let offer = local.engine().offer("r", blocks(local, state).payload("token"));
            local.transfers.insert("r".into(), offer.unwrap());
        });
        let got = target.with((address, wanted), |local, (source, state)| {
            local.engine().hint("r", &[source]).unwrap();
            let end = local.engine().deliver("r", blocks(local, state)).unwrap().wait();
            (end.cause, end.committed_blocks, end.bytes, end.usable_tokens, end.payload)
        });
        assert_eq!(got, expected);
        assert_eq!(source.run(|local| local.outcome("r").bytes), expected.2);
    }
}
