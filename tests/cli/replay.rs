//! `kvferry replay`, on traces made here.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::command::{Finished, finish, kvferry};

/// 512 tokens of `tiny`.
const BLOCK: u64 = 512 * 32;
/// Of 12 blocks, 5 are distinct. The lines find 0, 2, 3, 0 and 2, and two find all of theirs.
const SMALL: [&[u32]; 5] = [&[0, 1, 2], &[0, 1, 3], &[0, 1, 2], &[4], &[0, 1]];

fn small_counts() -> Value {
    json!({
        "requests": 5, "blocks": 12, "hit_blocks": 7, "distinct_blocks": 5,
        "fully_cached_requests": 2, "verified": true,
    })
}

pub(crate) fn lines(chains: &[impl AsRef<[u32]>]) -> String {
    let line = |(time, ids): (usize, &[u32])| json!({"timestamp": time, "hash_ids": ids});
    chains.iter().map(AsRef::as_ref).enumerate().map(|it| format!("{}\n", line(it))).collect()
}

/// Sixty prompts, each of which goes on from a part of an earlier one.
pub(crate) fn conversations() -> Vec<Vec<u32>> {
    let (mut random, mut fresh, mut chains) = (fastrand::Rng::with_seed(6), 1.., vec![vec![0]]);
    while chains.len() < 60 {
        let mut chain = chains[random.usize(..chains.len())].clone();
        chain.truncate(random.usize(..8));
        chain.extend(fresh.by_ref().take(random.usize(usize::from(chain.is_empty())..4)));
        chains.push(chain);
    }
    chains
}

/// What a cache that forgets nothing would count.
pub(crate) fn unlimited(chains: &[Vec<u32>]) -> Value {
    let (mut seen, mut hits, mut whole) = (HashSet::<u32>::new(), 0, 0);
    for chain in chains {
        let found = chain.iter().take_while(|id| seen.contains(id)).count();
        (hits, whole) = (hits + found, whole + usize::from(found == chain.len()));
        seen.extend(chain);
    }
    json!({
        "requests": chains.len(), "blocks": chains.concat().len(), "hit_blocks": hits,
        "distinct_blocks": seen.len(), "fully_cached_requests": whole, "verified": true,
    })
}

pub(crate) fn replay(trace: impl AsRef<[u8]>, flags: &str) -> Finished {
    replay_in(tempfile::tempdir().unwrap().path(), trace, flags)
}

/// `folder` is the current and the temporary folder too.
pub(crate) fn replay_in(folder: &Path, trace: impl AsRef<[u8]>, flags: &str) -> Finished {
    fs::write(folder.join("trace.jsonl"), trace).unwrap();
    let mut command = kvferry(&format!("replay trace.jsonl {flags}"));
    finish(command.current_dir(folder).env("TMPDIR", folder))
}

pub(crate) fn number(report: &Value, pointer: &str) -> u64 {
    report.pointer(pointer).and_then(Value::as_u64).expect(pointer)
}

#[test]
fn with_room_for_everything_the_counts_are_those_of_an_unlimited_cache() {
    let chains = conversations();
    for transport in ["auto", "tcp"] {
        let flags = format!("--json --host-bytes 8GiB --transport {transport}");
        let report = replay(lines(&chains), &flags).assert_json(0, &unlimited(&chains));
        let bytes = |blocks| BLOCK * number(&report, blocks);
        assert_eq!(number(&report, "/tiers/host/bytes_written"), bytes("/distinct_blocks"));
        assert_eq!(number(&report, "/tiers/host/bytes_read"), bytes("/hit_blocks"));
        assert_eq!(number(&report, "/paths/transfer/bytes"), bytes("/blocks"));
        assert_eq!(report["tiers"].as_object().unwrap().len(), 1);
    }
    replay(lines(&chains) + "not read", "--json --requests 20")
        .assert_json(0, &unlimited(&chains[..20]));
}

#[test]
fn a_small_host_tier_spills_to_a_temporary_disk_and_loses_no_hit() {
    let (chains, folder) = (conversations(), tempfile::tempdir().unwrap());
    let flags = "--json --host-bytes 256KiB --disk-bytes 1.5g";
    let report =
        replay_in(folder.path(), lines(&chains), flags).assert_json(0, &unlimited(&chains));
    let [deposit, delivery, promotion, demotion, written_behind] =
        ["deposit", "delivery", "promotion", "demotion", "write_behind"]
            .map(|path| number(&report, &format!("/paths/{path}/bytes")));
    assert!(promotion > 0 && demotion + written_behind > 0, "{report}");
    assert_eq!(number(&report, "/tiers/disk/bytes_written"), demotion + written_behind);
    assert_eq!(number(&report, "/tiers/disk/bytes_read"), promotion);
    assert_eq!(number(&report, "/tiers/host/bytes_written"), deposit + promotion);
    assert_eq!(number(&report, "/tiers/host/bytes_read"), delivery + demotion + written_behind);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "only the trace is left");
}

#[test]
fn a_store_smaller_than_a_request_keeps_its_head() {
    let flags = format!("--json --host-bytes {}", 2 * BLOCK);
    replay(lines(&[[0, 1, 2, 3]; 3]), &flags)
        .assert_json(0, &json!({"hit_blocks": 4, "fully_cached_requests": 0, "verified": true}));
}

#[test]
fn without_a_tier_nothing_is_found() {
    replay(lines(&SMALL), "--json --host-bytes 0")
        .assert_json(0, &json!({"blocks": 12, "hit_blocks": 0, "tiers": {}, "verified": true}));
}

#[test]
fn a_kept_folder_serves_the_next_replay_of_the_same_model() {
    let folder = tempfile::tempdir().unwrap();
    let again = |flags: &str| {
        let flags = format!("--json --host-bytes 0 --disk-bytes 64MiB --disk-dir kept {flags}");
        replay_in(folder.path(), lines(&SMALL), &flags)
    };
    again("").assert_json(0, &small_counts());
    again("--kv-dtype fp32").assert_error(2, "use another folder");
    again("").assert_json(0, &json!({"hit_blocks": 12, "verified": true}));
}

#[test]
fn two_configs_of_one_shape_do_not_share_a_kept_folder() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1,
        "hidden_size": 8, "torch_dtype": "float16",
    });
    for name in ["base.json", "tuned.json"] {
        fs::write(folder.path().join(name), config.to_string()).unwrap();
    }
    let with = |model: &str| {
        let flags =
            format!("--json --host-bytes 0 --disk-bytes 8MiB --disk-dir kept --model {model}");
        replay_in(folder.path(), lines(&SMALL), &flags)
    };
    with("base.json").assert_json(0, &small_counts());
    with("tuned.json").assert_error(2, "use another folder");
    with("./base.json").assert_json(0, &json!({"hit_blocks": 12, "verified": true}));
}

#[test]
fn an_open_loop_serves_every_request_whatever_the_order_of_its_timestamps() {
    let chains = conversations();
    let backwards: Vec<_> = lines(&chains).lines().rev().map(String::from).collect();
    let mut expected = unlimited(&chains);
    // Overlapping requests may miss what the other is still storing.
    let most = expected.as_object_mut().unwrap().remove("hit_blocks").unwrap();
    expected.as_object_mut().unwrap().remove("fully_cached_requests");
    for flags in ["--speed 1", "--speed 1000x --host-bytes 100k --disk-bytes 500k"] {
        let finished = replay(backwards.join("\n"), &format!("--json {flags}"));
        let report = finished.assert_json(0, &expected);
        assert!(report["hit_blocks"].as_u64() <= most.as_u64(), "{report}");
        assert_eq!(report["paths"]["transfer"]["blocks"], report["blocks"]);
    }
}

#[test]
fn only_the_paged_components_of_a_hybrid_model_move() {
    for (model, token_bytes) in [("gpt-oss-20b", 24_576), ("nemotron-3-nano", 6_144)] {
        let report = replay(lines(&[[0], [0]]), &format!("--json --model {model}"))
            .assert_json(0, &json!({"hit_blocks": 1, "verified": true}));
        assert_eq!(number(&report, "/paths/transfer/bytes"), 2 * 512 * token_bytes);
    }
}

#[test]
fn it_prints_a_table_and_its_capture_is_valid() {
    let folder = tempfile::tempdir().unwrap();
    let table = replay_in(folder.path(), lines(&SMALL), "--capture spans").stdout;
    for words in ["7 of 12 blocks (58.3%)", "\nhost ", "\ndemotion ", "p99", "verified every"] {
        assert!(table.contains(words), "{table}");
    }
    let checked = finish(kvferry("trace check").arg(folder.path().join("spans")));
    assert_eq!(checked.status, 0, "{checked:#?}");
}

#[test]
fn traces_are_read_as_people_save_them() {
    let saved = format!("\u{feff}\r\n{}", lines(&SMALL).trim().replace('\n', " \r\n\r\n"));
    let wide = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect();
    let spelled = r#"{"hash_ids": [-1, 340282366920938463463374607431768211456000, "a"], "x": [{}]}
        {"hash_ids": ["-1", 340282366920938463463374607431768211456000, 3], "timestamp": "noon"}
        {"hash_ids": [-1.0, "340282366920938463463374607431768211456000", "\u0061"]}
        {"hash_ids": [340282366920938463463374607431768211456001]}
        {"hash_ids": [-1e0, 340282366920938463463374607431768211456000]}"#;
    let traces: [Vec<u8>; 4] =
        [wide(u16::to_le_bytes), wide(u16::to_be_bytes), saved.clone().into(), spelled.into()];
    for trace in traces {
        replay(trace, "--json").assert_json(0, &small_counts());
    }
    replay(lines(&[&[][..], &[0], &[]]), "--json --requests 9")
        .assert_json(0, &json!({"requests": 3, "blocks": 1, "fully_cached_requests": 0}));
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    let too_many = lines(&[(0..=1 << 16).collect::<Vec<_>>()]);
    for (line, flags, words) in [
        (r#"{"hash_ids": [0, 1"#, "", "it is not valid JSON"),
        (r#"{"hash_ids": [0], "hash_ids": [1]}"#, "", "it is not valid JSON: duplicate field"),
        (r#"[{"hash_ids": [0]}]"#, "", "it is a JSON array"),
        ("{\"hash_ids\": [0]}\r{\"hash_ids\": [1]}", "", "lines end in CR alone"),
        ("timestamp,hash_ids", "", "it is not a JSON object"),
        (r#"{"ids": [0]}"#, "", "it has no `hash_ids`"),
        (r#"{"hash_ids": 7}"#, "", "`hash_ids` is 7; make it a list"),
        (r#"{"hash_ids": [0.5]}"#, "", "`hash_ids` holds 0.5;"),
        (r#"{"hash_ids": [1e30]}"#, "", "`hash_ids` holds 1e30;"),
        (r#"{"hash_ids": [null]}"#, "", "`hash_ids` holds null;"),
        (&too_many, "", "`hash_ids` has 65537 ids, over the limit of 65536"),
        (&"x".repeat(17 << 20), "", "it is over the limit of 16 MiB"),
        (r#"{"hash_ids": [0]}"#, "--speed 1", "it has no `timestamp`"),
        (r#"{"hash_ids": [0], "timestamp": "noon"}"#, "--speed 1", r#"`timestamp` is "noon""#),
        (r#"{"hash_ids": [0], "timestamp": 1e300}"#, "--speed 1", "it would arrive over a week"),
    ] {
        let finished = replay(format!("{}\n{line}", lines(&[[0]])), flags);
        finished.assert_error(2, &format!("trace.jsonl: line 3: {words}"));
    }
}

#[test]
fn a_file_that_is_no_trace_is_named_for_what_it_is() {
    for (bytes, words) in [
        (&b" \n\n"[..], "holds no requests"),
        (b"\x1F\x8B\x08\0", "gunzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"{\0\"\0", "without a byte-order mark"),
    ] {
        replay(bytes, "").assert_error(2, words);
    }
    let folder = tempfile::tempdir().unwrap();
    finish(kvferry("replay").arg(folder.path())).assert_error(2, "not a regular file");
    finish(kvferry("replay").arg(folder.path().join("absent"))).assert_error(2, "check its path");
}

#[test]
fn bad_flags_are_refused_with_a_remedy() {
    for (flags, words) in [
        ("--host-bytes lots", "such as 8GiB"),
        ("--host-bytes -1", "such as 8GiB"),
        ("--disk-bytes 99999999TiB", "too large"),
        ("--host-bytes 8", "one block of `tiny` takes 16384"),
        ("--speed 0", "above 0"),
        ("--speed nan", "above 0"),
        ("--disk-dir kept", "--disk-bytes 8GiB"),
        ("--disk-bytes 1MiB --disk-dir trace.jsonl/kept", "cannot keep the disk tier"),
    ] {
        replay(lines(&SMALL), flags).assert_error(2, words);
    }
    let long = lines(&[(0..1 << 16).collect::<Vec<_>>()]);
    replay(long, "--model llama-3.1-70b").assert_error(2, "a smaller --model");
}
