//! Disk tiers of each released format.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use kvferry::{Blocks, Component, Config, Dtype, Engine, Layout, Model, Packing, Part, Plane};
use kvferry::{Pool, PoolSpec, Retention, Status, StoreChange, StoreConfig, Tier, Transport};
use sha2::{Digest, Sha256};

use crate::hex::Golden;
use crate::{copy_of, files_in};

const KEYS: [&str; 3] = ["first", "second", "third"];
const BLOCK_TOKENS: u32 = 2;
/// The golden tier's last block is half full.
const GOLDEN_TOKENS: u32 = 5;
const SLOT_BYTES: u64 = 1024;

#[test]
fn the_golden_tiers_open_and_deliver_every_byte() {
    for (name, has_keys) in [("disk-1", false), ("disk-2", true)] {
        let folder = copy_of(name);
        // The first opening has migrated the folder, and its requests have named the keys.
        for has_keys in [has_keys, true] {
            assert_opens_whole(folder.path(), has_keys);
        }
    }
}

/// A migration makes the file of keys, and then replaces the manifest.
#[test]
fn a_migration_that_was_killed_at_any_step_loses_nothing() {
    let migrated = copy_of("disk-1");
    drop(start(migrated.path(), Layout::Nhd));
    let [keys, manifest] =
        ["keys", "json"].map(|it| fs::read(migrated.path().join(format!("kvferry.{it}"))).unwrap());
    let unfinished_keys = [0, 48, keys.len() / 2].map(|len| (len, None));
    let drafts = [None, Some(0), Some(20), Some(manifest.len())].map(|len| (keys.len(), len));
    for (keys_len, draft_len) in unfinished_keys.into_iter().chain(drafts) {
        let folder = copy_of("disk-1");
        fs::write(folder.path().join("kvferry.keys"), &keys[..keys_len]).unwrap();
        draft_len.inspect(|&len| {
            fs::write(folder.path().join("kvferry.new"), &manifest[..len]).unwrap()
        });
        assert_opens_whole(folder.path(), false);
        assert_eq!(fs::read(folder.path().join("kvferry.json")).unwrap(), manifest);
    }
}

#[test]
fn the_golden_checkpoint_is_delivered() {
    let folder = copy_of("disk-2-hybrid");
    let (engine, pool) = start_hybrid(folder.path());
    assert_eq!(engine.lookup(KEYS, 0..6).unwrap().checkpoints, [6]);
    assert_eq!(engine.deliver("r", with_state(&pool)).unwrap().wait().usable_tokens, 6);
    assert_holds(&pool, 6);
}

fn assert_opens_whole(folder: &Path, has_keys: bool) {
    let (engine, pool) = start(folder, Layout::Nhd);
    let announced = engine.store_events().unwrap().wait(Duration::ZERO).unwrap().events;
    let announced = announced.iter().filter_map(|event| match &event.change {
        StoreChange::Stored(entry) => Some(entry.key()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(announced), KEYS.map(|key| has_keys.then_some(key.as_bytes())));
    assert_eq!(engine.query(KEYS).unwrap(), [Some(Tier::Disk); 3]);
    let whole = engine.deliver("whole", Blocks::new(&pool, KEYS, 0..3)).unwrap().wait();
    assert_eq!((whole.status, whole.committed_blocks), (Status::Partial, 2));

    let valid = Blocks::new(&pool, KEYS, 0..3).tokens(0..GOLDEN_TOKENS);
    assert_eq!(engine.deliver("valid", valid).unwrap().wait().status, Status::Success);
    assert_holds(&pool, GOLDEN_TOKENS);
}

fn assert_holds(pool: &Pool, tokens: u32) {
    for (plane, slot, bytes, expected) in heads(pool, tokens) {
        let guard = pool.read(&plane.component, slot).unwrap();
        assert_eq!(guard.plane(plane.layer, plane.part.name()).unwrap()[bytes], expected);
    }
}

/// A tier of each layout would be too much to keep, so the files are known by their SHA-256.
#[test]
fn a_tier_of_any_layout_is_written_as_it_was() {
    let [mut first, mut second] =
        [include_str!("disk-1.hex"), include_str!("disk-2.hex")].map(Golden::new);
    for layout in Layout::all() {
        let folder = tempfile::tempdir().unwrap();
        // Only whole blocks: the rest of a partial one is unspecified.
        write_tier(folder.path(), layout, 3 * BLOCK_TOKENS);
        second.compare(&layout.to_string(), &digest_of(folder.path()));
        // Format 2 is format 1 with one more file.
        let manifest = folder.path().join("kvferry.json");
        let older =
            fs::read_to_string(&manifest).unwrap().replace("\"format\": 2", "\"format\": 1");
        fs::write(manifest, older)
            .and(fs::remove_file(folder.path().join("kvferry.keys")))
            .unwrap();
        first.compare(&layout.to_string(), &digest_of(folder.path()));
    }
    [first, second].into_iter().for_each(Golden::finish);
}

fn digest_of(folder: &Path) -> [u8; 32] {
    let mut digest = Sha256::new();
    for file in files_in(folder) {
        digest.update(file.file_name().unwrap().as_encoded_bytes());
        digest.update(fs::read(file).unwrap());
    }
    digest.finalize().into()
}

fn write_tier(folder: &Path, layout: Layout, tokens: u32) {
    let (engine, pool) = start(folder, layout);
    for (plane, slot, bytes, value) in heads(&pool, tokens) {
        let mut guard = pool.write(&plane.component, slot).unwrap();
        guard.plane_mut(plane.layer, plane.part.name()).unwrap()[bytes].copy_from_slice(&value);
    }
    let blocks = Blocks::new(&pool, KEYS, 0..3).tokens(0..tokens);
    assert_eq!(engine.deposit("deposit", blocks).unwrap().wait().status, Status::Success);
}

/// Every packing and dtype, in a block with no padding.
fn model() -> Model {
    let paged = |name, packing, parts: [_; 2]| {
        let parts = parts.map(|(name, head_dim, dtype)| Part::new(name, 2, head_dim, dtype));
        Component::new(name, Retention::Paged, 0..2, packing, parts)
    };
    let components = [
        paged("attention", Packing::Attention, [("k", 16, Dtype::Bf16), ("v", 16, Dtype::F16)]),
        paged("latent", Packing::Row, [("c", 16, Dtype::Fp8E4m3), ("r", 16, Dtype::Fp8E5m2)]),
        paged("indexer", Packing::Block, [("k", 16, Dtype::Int8), ("scale", 4, Dtype::F32)]),
    ];
    Model::new("golden", 2, components).unwrap().with_revision("r1")
}

fn start(folder: &Path, layout: Layout) -> (Engine, Pool) {
    let store = StoreConfig::new(BLOCK_TOKENS).layout(layout).disk(folder, 4 * SLOT_BYTES);
    let engine =
        Engine::start(Config::new(model()).transport(Transport::Tcp).store(store)).unwrap();
    let pool = engine.allocate(&PoolSpec::new(3, BLOCK_TOKENS)).unwrap();
    (engine, pool)
}

/// The same blocks, with a window of three of them and a state of two rows.
fn start_hybrid(folder: &Path) -> (Engine, Pool) {
    let other = |name, retention| {
        Component::new(name, retention, 0..2, Packing::Row, [Part::new("x", 2, 32, Dtype::Int8)])
    };
    let others = [
        other("window", Retention::Window { tokens: 6 }),
        other("state", Retention::State { rows: 2 }),
    ];
    let model = Model::new("golden", 2, [model().components(), &others].concat()).unwrap();
    let store = StoreConfig::new(BLOCK_TOKENS).disk(folder, 8 * SLOT_BYTES);
    let config = Config::new(model.with_revision("r1")).transport(Transport::Tcp);
    let engine = Engine::start(config.store(store)).unwrap();
    let spec =
        PoolSpec::new(3, BLOCK_TOKENS).component_slots("window", 3).component_slots("state", 1);
    let pool = engine.allocate(&spec).unwrap();
    (engine, pool)
}

fn with_state(pool: &Pool) -> Blocks {
    Blocks::new(pool, KEYS, 0..3).component("window", 0..3).component("state", [0])
}

/// Each head of each token: its plane, its slot, where it lies in those, and what it should hold.
fn heads(pool: &Pool, tokens: u32) -> Vec<(&Plane, u32, Range<usize>, Vec<u8>)> {
    let mut heads = Vec::new();
    for plane in pool.planes() {
        let tokens = if plane.component == "state" { plane.rows } else { tokens };
        for (token, head) in (0..tokens).flat_map(|token| [(token, 0), (token, 1)]) {
            let Plane { component, layer, part, strides, .. } = plane;
            let name = format!("{component} {layer} {} {token} {head}", part.name());
            let start =
                (u64::from(token % BLOCK_TOKENS) * strides.token + head * strides.head) as usize;
            let value = Sha256::digest(name)[..part.head_bytes() as usize].to_vec();
            heads.push((plane, token / BLOCK_TOKENS, start..start + value.len(), value));
        }
    }
    heads
}
