//! Pools whose components share one storage, and windows of which the target holds a part.

use std::ops::Range;

use kvferry::{Blocks, Cause, Component, Dtype, Engine, Error, Model, Packing, Part, Plane, Pool};
use kvferry::{Config, PoolSpec, Retention, SlotUse, Status, StoreConfig, Strides};

use crate::process::Process;

const PAGES: u32 = 8;
const PAGE_BYTES: u64 = 256;
const TOKEN_BYTES: u64 = 16;

fn config() -> Config {
    let component = |name, retention, layer, bytes| {
        Component::new(
            name,
            retention,
            [layer],
            Packing::Row,
            [Part::new("x", 1, bytes, Dtype::Int8)],
        )
    };
    let components = [
        component("full", Retention::Paged, 0, TOKEN_BYTES as u32),
        component("window", Retention::Window { tokens: 20 }, 1, TOKEN_BYTES as u32),
        component("state", Retention::State { rows: 1 }, 2, 100),
    ];
    Config::new(Model::new("hybrid", 3, components).unwrap())
}

/// A page holds one state, or two blocks of 8 tokens.
fn spec() -> PoolSpec {
    PoolSpec::new(2 * PAGES, 8).component_slots("state", PAGES)
}

/// `place` gives each plane's offset in the one storage, and the bytes between its slots.
fn register(
    engine: &Engine,
    spec: &PoolSpec,
    place: fn(&Plane) -> (u64, u64),
) -> Result<Pool, Error> {
    let mut memory = vec![0_u8; 4 * (PAGES as usize) * PAGE_BYTES as usize];
    let base = memory.as_mut_ptr();
    // SAFETY: the vector is longer than any plane here, and the pool now owns it.
    unsafe {
        engine.register(spec, memory, |plane| {
            let (offset, stride) = place(plane);
            (base.add(offset as usize), Strides::new(stride, 0, TOKEN_BYTES))
        })
    }
}

fn overlaid(plane: &Plane) -> (u64, u64) {
    (0, u64::from(PAGES) * PAGE_BYTES / u64::from(plane.slots))
}

fn fill(pool: &Pool, (component, layer): (&str, u32), slot: u32, byte: u8) {
    pool.write(component, slot).unwrap().plane_mut(layer, "x").unwrap().fill(byte);
}

/// The first byte of each row of a slot.
fn rows(pool: &Pool, (component, layer): (&str, u32), slot: u32) -> Vec<u8> {
    let guard = pool.read(component, slot).unwrap();
    guard.plane(layer, "x").unwrap().iter().step_by(TOKEN_BYTES as usize).copied().collect()
}

fn busy<T>(result: Result<T, Error>) -> Option<SlotUse> {
    match result {
        Ok(_) => None,
        Err(Error::SlotBusy { used, .. }) => Some(used),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn components_overlap_only_if_asked_and_if_their_slots_divide_one_range() {
    Process::spawn(&[], &[]).run(|_| {
        let (engine, shared) = (Engine::start(config()).unwrap(), spec().shared_slots());
        let is_refused =
            |spec, place| matches!(register(&engine, spec, place), Err(Error::Pool(_)));
        assert!(!is_refused(&shared, overlaid));
        let unshared = spec();
        assert!(is_refused(&unshared, overlaid));
        // The state's slots cover half of the range.
        assert!(is_refused(&shared, |_| (0, PAGE_BYTES / 2)));
        // Each state reaches into the next page.
        assert!(is_refused(&shared, |it| (200 * u64::from(it.layer == 2), overlaid(it).1)));
    });
}

#[test]
fn a_slot_is_busy_while_another_component_uses_its_bytes() {
    Process::spawn(&[], &[]).run(|_| {
        let engine = Engine::start(config()).unwrap();
        let pool = register(&engine, &spec().shared_slots(), overlaid).unwrap();
        let state = pool.write("state", 3).unwrap();
        let uses: Vec<_> = (5..9).map(|slot| busy(pool.read("full", slot))).collect();
        assert_eq!(uses, [None, Some(SlotUse::Written), Some(SlotUse::Written), None]);
        drop(state);

        let window = pool.read("window", 7).unwrap();
        assert_eq!(busy(pool.read("state", 3)), None);
        assert_eq!(busy(pool.write("state", 3)), Some(SlotUse::Read));
        assert_eq!(busy(pool.write("full", 6)), None);
        drop(window);

        engine.hint("r", &[engine.address()]).unwrap();
        let twice = Blocks::new(&pool, ["a"], [7]).component("state", [3]);
        assert_eq!(busy(engine.deliver("r", twice)), Some(SlotUse::Delivered));
        assert_eq!(busy(pool.write("state", 3)), None, "a refused call holds nothing");
    });
}

#[test]
fn components_that_lie_side_by_side_in_a_slot_use_it_at_once() {
    Process::spawn(&[], &[]).run(|_| {
        let engine = Engine::start(config()).unwrap();
        let spec = PoolSpec::new(PAGES, 8).component_slots("state", PAGES).shared_slots();
        let place = |it: &Plane| (PAGE_BYTES / 2 * u64::from(it.layer == 1), PAGE_BYTES);
        let pool = register(&engine, &spec, place).unwrap();
        let _full = pool.write("full", 2).unwrap();
        assert_eq!(busy(pool.write("window", 2)), None);
        assert_eq!(busy(pool.write("state", 2)), Some(SlotUse::Written));
    });
}

/// Offers 29 tokens, so that the window starts in the second block. Block `n` of it holds `10 + n`.
fn offer(engine: &Engine, pool: &Pool, window: Range<u32>) {
    (0..4).for_each(|slot| fill(pool, ("full", 0), slot, 1 + slot as u8));
    window.clone().for_each(|block| fill(pool, ("window", 1), 4 + block, 10 + block as u8));
    fill(pool, ("state", 2), 7, 99);
    let blocks =
        Blocks::new(pool, ["a", "b", "c", "d"], 0..4).tokens(0..29).component("state", [7]);
    let blocks = blocks.windows_from(8 * window.start).component("window", window.map(|it| 4 + it));
    engine.offer("r", blocks).unwrap().detach();
}

#[test]
fn a_target_that_holds_the_start_of_a_window_gets_only_the_rest() {
    Process::spawn(&[], &[]).run(|_| {
        for config in [config(), config().store(StoreConfig::new(8).host(1 << 20))] {
            let [source, target] = [self::config(), config].map(|it| Engine::start(it).unwrap());
            let [from, to] = [&source, &target]
                .map(|it| register(it, &spec().shared_slots(), overlaid).unwrap());
            offer(&source, &from, 1..4);
            target.hint("r", &[source.address()]).unwrap();
            let wanted = Blocks::new(&to, ["c", "d"], [15, 14]).tokens(16..29).windows_from(16);
            let wanted = wanted.component("window", [9, 2]).component("state", [0]);
            let outcome = target.deliver("r", wanted).unwrap().wait();
            assert_eq!((outcome.cause, outcome.usable_tokens), (None, 13));
            assert_eq!(outcome.bytes, 2 * 13 * TOKEN_BYTES + 100);
            assert_eq!(rows(&to, ("full", 0), 15), [3; 8]);
            assert_eq!(rows(&to, ("window", 1), 9), [12; 8]);
            assert_eq!(rows(&to, ("window", 1), 2), [13, 13, 13, 13, 13, 0, 0, 0]);
            assert_eq!(rows(&to, ("state", 2), 0), [99; 7]);
        }
    });
}

#[test]
fn a_source_that_lacks_the_start_of_a_window_says_so() {
    Process::spawn(&[], &[]).run(|_| {
        let [source, target] = [(); 2].map(|()| Engine::start(config()).unwrap());
        let [from, to] = [&source, &target].map(|it| it.allocate(&spec()).unwrap());
        offer(&source, &from, 2..4);
        let wanted = || Blocks::new(&to, ["c", "d"], [0, 1]).tokens(16..29);
        target.hint("r", &[source.address()]).unwrap();
        for start in [12, 32] {
            let refused = target.deliver("r", wanted().windows_from(start));
            assert!(matches!(refused, Err(Error::Blocks(_))));
        }
        let outcome = target.deliver("r", wanted().component("window", 0..3)).unwrap().wait();
        assert_eq!((outcome.status, outcome.cause), (Status::Partial, Some(Cause::StateMissing)));
        assert_eq!(outcome.usable_tokens, 0);
    });
}
