//! A disk tier's folder: reopening it, growing it, and refusing it with no byte changed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use kvferry::{Cause, Engine, Error, Model};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::stocked::{HEADER_BYTES, Tiers};
use crate::hosts::is_root;
use crate::process::Process;
use crate::rank::{Setup, Way};

fn setup() -> Setup {
    Setup::new(Way::BuiltInTcp)
}

/// A folder of 8 blocks that holds blocks 0..6, and that no engine has open.
fn used() -> (Tiers, TempDir) {
    let (tiers, folder) = Tiers::new(0, 8);
    tiers.start(&setup()).deposit(0..6).assert("success", 6, None);
    (tiers, folder)
}

fn digests(folder: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
    files
        .map(|it| (it.file_name(), Sha256::digest(fs::read(it.path()).unwrap()).to_vec()))
        .collect()
}

#[track_caller]
fn assert_refused(setup: &Setup, tiers: &Tiers, words: &str) {
    let before = digests(&tiers.folder);
    let error = Engine::start(setup.config().store(tiers.config())).unwrap_err();
    let text = error.to_string();
    assert!(matches!(error, Error::Disk { .. }), "{text}");
    assert!(text.contains(words) && text.contains(tiers.folder.to_str().unwrap()), "{text}");
    assert_eq!(digests(&tiers.folder), before);
}

fn assert_serves_its_blocks(tiers: &Tiers) {
    let mut rank = tiers.start(&setup());
    rank.deliver_stored(&[], 0..6).assert("success", 6, None);
    rank.assert_holds_only(0..6);
}

#[test]
fn a_folder_in_use_is_refused_until_its_engine_ends() {
    let (tiers, _folder) = used();
    let mut first = tiers.start(&setup());
    assert_refused(&setup(), &tiers, "another engine is using it");
    first.kill();
    assert_serves_its_blocks(&tiers);
}

#[test]
fn a_folder_of_another_model_revision_or_shard_is_refused() {
    let (tiers, _folder) = used();
    let other = Model::new("other", 4, setup().model.components().to_vec()).unwrap();
    let words = "its `model` is `test`, and this engine's is `other`";
    assert_refused(&Setup { model: other, ..setup() }, &tiers, words);
    let revised = setup().model.with_revision("v2");
    assert_refused(&Setup { model: revised, ..setup() }, &tiers, "its `revision`");
    assert_refused(&setup().shard(2, 1, 1), &tiers, "its `components`");
    assert_serves_its_blocks(&tiers);
}

#[test]
fn a_later_version_and_a_damaged_manifest_or_header_are_refused() {
    type Edit = fn(Vec<u8>) -> Vec<u8>;
    let later: Edit = |bytes| {
        String::from_utf8(bytes).unwrap().replace("\"format\": 2", "\"format\": 3").into_bytes()
    };
    let flipped: Edit = |mut bytes| {
        bytes[20] ^= 1;
        bytes
    };
    let (tiers, _folder) = used();
    for (file, edit, words) in [
        ("kvferry.json", later, "format version 3"),
        ("kvferry.json", |bytes| bytes[..30].to_vec(), "`kvferry.json` is missing, damaged"),
        ("kvferry.index", flipped, "`kvferry.index` is missing, damaged"),
        ("kvferry.keys", flipped, "`kvferry.keys` is missing, damaged"),
        ("kvferry.blocks.0", flipped, "`kvferry.blocks.0` is missing, damaged"),
    ] {
        let path = tiers.folder.join(file);
        let sound = fs::read(&path).unwrap();
        fs::write(&path, edit(sound.clone())).unwrap();
        assert_refused(&setup(), &tiers, words);
        assert_refused(&setup(), &Tiers { disk: 12, ..tiers.clone() }, words);
        fs::write(&path, sound).unwrap();
    }
    assert_serves_its_blocks(&tiers);
}

#[test]
fn a_damaged_record_or_block_is_a_miss_now_and_after_reopening() {
    let (tiers, _folder) = used();
    let path = tiers.folder.join("kvferry.index");
    let mut index = fs::read(&path).unwrap();
    // The last block's count of tokens.
    index[HEADER_BYTES + 5 * 64 + 40] ^= 1;
    fs::write(&path, index).unwrap();
    tiers.damage(2);
    let mut rank = tiers.start(&setup());
    assert_eq!(rank.homes(0..6), "ddddd-");
    rank.deliver_stored(&[], 0..3).assert("partial", 2, Some(Cause::NotFound));
    rank.assert_holds_only(0..2);
    drop(rank);
    assert_eq!(tiers.start(&setup()).homes(0..6), "dd-dd-");
}

#[test]
fn a_tier_that_grows_keeps_its_blocks_and_none_shrinks() {
    let (small, _folder) = used();
    let large = Tiers { disk: 14, ..small.clone() };
    let mut rank = large.start(&setup());
    rank.deposit(6..14).assert("success", 8, None);
    rank.deliver_stored(&[], 0..14).assert("success", 14, None);
    rank.assert_holds_only(0..14);
    drop(rank);
    assert_refused(&setup(), &small, "give the tier at least that");
    assert_serves_its_blocks(&large);
}

#[test]
fn a_full_disk_is_refused_and_keeps_what_it_had() {
    let (tiers, _folder) = Tiers::new(0, 8);
    let script = "mount -t tmpfs -o size=2m small \"$0\" && exec \"$@\"";
    let user: &[_] = if is_root() { &[] } else { &["--user", "--map-root-user"] };
    let mount = ["--mount", "sh", "-c", script, tiers.folder.to_str().unwrap()];
    let mut process = Process::spawn(&[&["unshare"], user, &mount].concat(), &[]);
    process.with(tiers, |local, tiers| {
        let too_large = Tiers { disk: 32, ..tiers.clone() };
        assert_refused(&setup(), &too_large, "the disk has room for");
        local.start(&setup(), setup().config().store(tiers.config()));
        local.deposit(0..6).assert("success", 6, None);
        local.engine = None;
        assert_refused(&setup(), &too_large, "the disk has room for");
        local.start(&setup(), setup().config().store(tiers.config()));
        assert_eq!(local.engine().deliver("r", local.wanted(0..6)).unwrap().wait().cause, None);
        local.assert_holds(0..6);
    });
}
