//! Bad input gets a typed error that names the cause, before any byte moves.

use kvferry::{
    Blocks, Cause, Component, Dtype, Error, Model, Parallelism, PoolSpec, SlotUse, StoreConfig,
    Strides,
};

use crate::rank::{KV, Setup, Way, on_every_way};

on_every_way!(peers_whose_models_differ_are_refused_with_the_field_and_both_values);

fn peers_whose_models_differ_are_refused_with_the_field_and_both_values(way: Way) {
    let model = |name, heads, dtype| {
        Model::new(name, 4, [Component::attention(0..4, heads, 128, dtype)]).unwrap()
    };
    let mut target = Setup::new(way).start();
    for (model, expected) in [
        (model("other", 4, Dtype::Bf16), ["model", "test", "other"]),
        (model("test", 4, Dtype::Bf16).with_revision("v2"), ["revision", "", "v2"]),
        (model("test", 4, Dtype::F16), ["attention dtype", "bf16,bf16", "fp16,fp16"]),
        (model("test", 2, Dtype::Bf16), ["attention heads", "4,4", "2,2"]),
    ] {
        let mut source = Setup { model, ..Setup::new(way) }.start();
        source.offer("r", 0..4);
        let ended = target.fetch("r", &[source.address], 0..4);
        let Some(Cause::Mismatch(found)) = ended.cause else { panic!("{ended:?}") };
        assert_eq!([found.field, found.ours, found.theirs], expected);
        assert_eq!(source.ledger(), [0; 5]);
    }
    target.assert_holds_only(0..0);
}

#[test]
fn bad_lists_are_refused_at_either_end_and_hold_nothing() {
    let mut rank = Setup::new(Way::Mapped).start();
    rank.run(|local| {
        let (engine, pool) = (local.engine(), local.pool());
        engine.hint("r", &[engine.address()]).unwrap();
        let refused = |blocks: Blocks, expected: fn(&Error) -> bool| {
            for result in [engine.offer("r", blocks.clone()), engine.deliver("r", blocks)] {
                let error = result.unwrap_err();
                assert!(expected(&error), "{error}");
            }
        };
        let two = |slots: &[u32]| Blocks::new(pool, ["a", "b"], slots.to_vec());
        refused(two(&[0, 16]), |e| matches!(e, Error::SlotOutOfRange { slot: 16, slots: 16, .. }));
        refused(two(&[3, 3]), |e| matches!(e, Error::DuplicateSlot { slot: 3, .. }));
        refused(two(&[3]), |e| matches!(e, Error::LengthMismatch { expected: 2, found: 1, .. }));
        refused(two(&[1, 2]).tokens(0..33), |e| matches!(e, Error::LengthMismatch { .. }));
        refused(two(&[1, 2]).tokens(3..30), |e| matches!(e, Error::Blocks(_)));
        refused(two(&[1, 2]).component("mla", [1]), |e| matches!(e, Error::NotHeld(_)));
        for keys in [["a", "a"], ["a", ""], ["a", &"k".repeat(257)]] {
            refused(Blocks::new(pool, keys, [1, 2]), |e| matches!(e, Error::Key { index: 1, .. }));
        }
        let endless = Blocks::new(pool, (0_u64..).map(u64::to_be_bytes), 0..);
        refused(endless, |e| matches!(e, Error::Limit { .. }));
        assert!(matches!(engine.offer("i".repeat(1025), two(&[1, 2])), Err(Error::Limit { .. })));
        assert!(matches!(engine.deliver("unhinted", two(&[1, 2])), Err(Error::NoHint(_))));
    });
    rank.assert_settles();
}

#[test]
fn a_slot_in_use_refuses_guards_and_other_transfers() {
    let (source, mut target) = Setup::new(Way::Mapped).pair();
    target.deliver("r", &[source.address], 0..2);
    target.offer("pinned", 0..1);
    target.run(|local| {
        let (engine, pool) = (local.engine(), local.pool());
        let used =
            |error| if let Error::SlotBusy { used, .. } = error { used } else { panic!("{error}") };
        engine.hint("again", &[engine.address()]).unwrap();
        assert_eq!(used(pool.read(KV, local.slot(0)).unwrap_err()), SlotUse::Delivered);
        assert_eq!(
            used(engine.deliver("again", local.wanted(1..3)).unwrap_err()),
            SlotUse::Delivered
        );
        assert_eq!(used(pool.write(KV, 1).unwrap_err()), SlotUse::Read);
        let guard = pool.write(KV, local.slot(2)).unwrap();
        assert_eq!(used(engine.offer("o", local.wanted(2..3)).unwrap_err()), SlotUse::Written);
        drop(guard);
    });
}

#[test]
fn planes_that_overlap_cannot_be_registered() {
    Setup::new(Way::Packed).start().run(|local| {
        let (spec, mut memory) = (PoolSpec::new(2, 16), vec![0_u8; 1 << 20]);
        let base = memory.as_mut_ptr();
        let own = |plane: &kvferry::Plane| base.wrapping_add(plane.offset as usize);
        // SAFETY: every plane lies in `memory`, which outlives any pool made here.
        let results = unsafe {
            [
                local.engine().register(&spec, (), |plane| (base, plane.strides)),
                local
                    .engine()
                    .register(&spec, (), |plane| (own(plane), Strides::new(16_384, 256, 256))),
            ]
        };
        assert!(results.iter().all(|result| matches!(result, Err(Error::Pool(_)))));
    });
}

#[test]
fn a_hint_that_misnames_the_group_is_refused() {
    let setup = Setup::new(Way::Mapped);
    let [first, second] = [0, 1].map(|rank| setup.shard(2, 1, rank).start());
    let mut target = setup.start();
    let too_few = target.fetch("r", &[first.address], 0..2);
    assert!(too_few.reason().contains("1 addresses for a group of 2"), "{too_few:?}");
    let swapped = target.fetch("r", &[second.address, first.address], 0..2);
    assert!(swapped.reason().contains("out of place"), "{swapped:?}");
}

#[test]
fn a_forced_lane_that_cannot_be_had_is_refused_not_downgraded() {
    let source = Setup::new(Way::Packed).start();
    let ended = Setup::new(Way::Mapped).start().fetch("r", &[source.address], 0..2);
    assert!(matches!(ended.cause, Some(Cause::Refused(_))) && ended.reason().contains("mapped"));
}

#[test]
fn descriptions_that_do_not_fit_together_are_refused() {
    let [small, large] = ["tiny", "llama-3.1-8b"].map(|name| Model::load(name, None).unwrap());
    let foreign = Parallelism::new(8, 4).shard(&large, 31).unwrap();
    assert!(matches!(PoolSpec::new(1, 16).bytes(&small, &foreign), Err(Error::Parallelism(_))));
    let block = StoreConfig::new(16).block_bytes(&small, &foreign);
    assert!(matches!(block, Err(Error::Parallelism(_))));
    assert!(Parallelism::new(u32::MAX, 1).attention_dp(u32::MAX).dp_groups().is_empty());

    let mut saved = serde_json::to_value(&large).unwrap();
    assert_eq!(serde_json::from_value::<Model>(saved.clone()).unwrap(), large);
    saved["layers"] = 0.into();
    let refusal = serde_json::from_value::<Model>(saved).unwrap_err();
    assert!(refusal.to_string().contains("`layers` must be"), "{refusal}");
}
