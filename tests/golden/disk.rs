//! A disk tier of format 1.

use std::fs;
use std::ops::Range;
use std::path::Path;

use kvferry::{Blocks, Component, Config, Dtype, Engine, Layout, Model, Packing, Part, Plane};
use kvferry::{Pool, PoolSpec, Retention, Status, StoreConfig, Tier, Transport};
use sha2::{Digest, Sha256};

use crate::hex::Golden;
use crate::{copy_of, files_in};

const KEYS: [&str; 3] = ["first", "second", "third"];
const BLOCK_TOKENS: u32 = 2;
/// The golden tier's last block is half full.
const GOLDEN_TOKENS: u32 = 5;
const SLOT_BYTES: u64 = 1024;

#[test]
fn the_golden_tier_opens_and_delivers_every_byte() {
    let folder = copy_of("disk-1");
    let (engine, pool) = start(folder.path(), Layout::Nhd);
    assert_eq!(engine.query(KEYS).unwrap(), [Some(Tier::Disk); 3]);
    let whole = engine.deliver("whole", Blocks::new(&pool, KEYS, 0..3)).unwrap().wait();
    assert_eq!((whole.status, whole.committed_blocks), (Status::Partial, 2));

    let valid = Blocks::new(&pool, KEYS, 0..3).tokens(0..GOLDEN_TOKENS);
    assert_eq!(engine.deliver("valid", valid).unwrap().wait().status, Status::Success);
    for (plane, slot, bytes, expected) in heads(&pool, GOLDEN_TOKENS) {
        let guard = pool.read(&plane.component, slot).unwrap();
        assert_eq!(guard.plane(plane.layer, plane.part.name()).unwrap()[bytes], expected);
    }
}

/// A tier of each layout would be too much to keep, so the files are known by their SHA-256.
#[test]
fn a_tier_of_any_layout_is_written_as_it_was() {
    let mut golden = Golden::new(include_str!("disk-1.hex"));
    for layout in Layout::all() {
        let folder = tempfile::tempdir().unwrap();
        // Only whole blocks: the rest of a partial one is unspecified.
        write_tier(folder.path(), layout, 3 * BLOCK_TOKENS);
        let mut digest = Sha256::new();
        for file in files_in(folder.path()) {
            digest.update(file.file_name().unwrap().as_encoded_bytes());
            digest.update(fs::read(file).unwrap());
        }
        golden.compare(&layout.to_string(), &digest.finalize());
    }
    golden.finish();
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

/// Each head of each token: its plane, its slot, where it lies in those, and what it should hold.
fn heads(pool: &Pool, tokens: u32) -> Vec<(&Plane, u32, Range<usize>, Vec<u8>)> {
    let mut heads = Vec::new();
    for plane in pool.planes() {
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
