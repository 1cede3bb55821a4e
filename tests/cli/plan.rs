//! `kvferry plan`, run as a user runs it.

use std::process::{Command, Output, Stdio};
use std::{fs, io};

use serde_json::{Value, json};

fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
    command.arg("plan").args(args.split_whitespace());
    command
}

#[track_caller]
fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn plan(args: &str) -> Value {
    let plan: Value = serde_json::from_str(&stdout(command(args).arg("--json"))).unwrap();
    assert_eq!(plan["total_bytes"], transfers(&plan).iter().map(|row| row[2]).sum::<u64>());
    plan
}

fn transfers(plan: &Value) -> Vec<[u64; 3]> {
    let row = |row: &Value| ["source", "target", "bytes"].map(|key| row[key].as_u64().unwrap());
    plan["transfers"].as_array().unwrap().iter().map(row).collect()
}

#[track_caller]
fn assert_refused(command: &mut Command, words: &str) {
    let Output { status, stdout, stderr } = command.arg("--json").output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert_eq!((status.code(), stdout.len()), (Some(2), 0), "{command:?}: {stderr}");
    assert!(stderr.contains(words), "{command:?}: {stderr}");
}

#[test]
fn works_with_no_flags() {
    let plan = plan("");
    assert_eq!([&plan["bytes_per_token"], &plan["state_bytes"]], [114_688, 0]);
    assert_eq!(transfers(&plan), [[0, 0, 51_380_224]]);
    assert_eq!(plan["notes"], json!([]));
}

#[test]
fn two_stages_feed_one_wider_stage() {
    let args = "--model llama-3.1-8b --tokens 64 --prefill tp=2,pp=2 --decode tp=4";
    let pairs = [(0, 0), (0, 1), (1, 2), (1, 3), (2, 0), (2, 1), (3, 2), (3, 3)];
    assert_eq!(transfers(&plan(args)), pairs.map(|(source, target)| [source, target, 1 << 20]));
    let text = stdout(&mut command(args));
    let rows: Vec<_> =
        text.lines().map(|l| l.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(rows.contains(&"3 2 attention 16-31 4-5 1,048,576 2,048 512 B".into()), "{text}");
    assert!(rows.contains(&"total 8,388,608 bytes (8 MiB)".into()), "{text}");
}

#[test]
fn every_copy_is_counted_and_idle_replicas_are_left_out() {
    let fan_out = plan("--model qwen3-30b-a3b --tokens 1000 --prefill tp=2 --decode tp=8");
    assert_eq!(fan_out["total_bytes"], 2 * 98_304_000);
    assert!(fan_out["notes"].to_string().contains("2.00 times"));
    let latent = plan("--model deepseek-v3 --tokens 1000 --prefill tp=4 --decode tp=2");
    assert_eq!(transfers(&latent), [[0, 0, 70_272_000], [2, 1, 70_272_000]]);
    assert!(latent["notes"].to_string().contains("Only 2 of the 4 sources"));
}

#[test]
fn only_valid_tokens_and_the_live_window_move() {
    let total = |args| plan(args)["total_bytes"].as_u64().unwrap();
    assert_eq!(total("--tokens 1001 --prefill block=48 --decode block=64"), 1001 * 114_688);
    assert_eq!(total("--model gpt-oss-20b --tokens 1000"), 1000 * 24_576 + 3_145_728);
    assert_eq!(total("--model gpt-oss-20b --tokens 5"), 5 * 2 * 24_576);
    assert_eq!(total("--model qwen3.5-35b-a3b --tokens 7 --decode tp=2"), 7 * 20_480 + 64_389_120);
}

#[test]
fn attention_dp_shows_one_request_and_says_so() {
    let plan = plan("--tokens 1 --prefill tp=4,dp=2,pp=2 --decode tp=2,dp=2");
    assert_eq!(transfers(&plan), [0, 1, 4, 5].map(|source| [source, 0, 114_688 / 4]));
    assert!(plan["notes"][0].as_str().unwrap().contains("group 0 to group 0"));
}

#[test]
fn an_overloaded_stage_is_named() {
    let plan = plan("--tokens 16 --prefill layers=3+0+25");
    assert_eq!(transfers(&plan), [[0, 0, 3 << 16], [2, 0, 25 << 16]]);
    assert!(plan["notes"].to_string().contains("source 2 sends"));
}

#[test]
fn run_lengths_follow_the_layouts_and_the_shorter_block() {
    // A head of one token is 256 bytes, and each target takes 4 of the 8.
    for (prefill, decode, run) in [
        ("layout=nhd", "layout=nhd", 4 * 256),
        ("layout=hnd", "layout=trtllm", 4 * 16 * 256),
        ("layout=hnd", "layout=hnd,block=64", 16 * 256),
        ("layout=nhd", "layout=hnd", 256),
        ("layout=nhd", "layout=candle", 16),
    ] {
        let plan = plan(&format!("--prefill {prefill} --decode tp=2,{decode}"));
        let keys = &plan["transfers"][1]["parts"][0];
        assert_eq!([&keys["longest_run_bytes"], &keys["runs"]], [run, 448 * 28 * 4 * 256 / run]);
        assert_eq!(keys["heads"], json!([4, 8]));
    }
}

#[test]
fn the_remedy_for_short_runs_works() {
    let slow = plan("--decode tp=8")["notes"].to_string();
    assert!(slow.contains("average 256 B") && slow.contains("layout=hnd on both"), "{slow}");
    assert_eq!(plan("--prefill layout=hnd --decode tp=8,layout=hnd")["notes"], json!([]));
}

#[test]
fn plans_64_ranks_to_64() {
    let plan =
        plan("--model llama-3.1-70b --tokens 131072 --prefill tp=8,pp=8 --decode tp=4,pp=16");
    assert_eq!(transfers(&plan).len(), 128);
    assert_eq!(plan["total_bytes"], 131_072_u64 * 327_680);
}

#[test]
fn a_config_without_a_dtype_asks_for_the_flag() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({"model_type": "llama", "num_hidden_layers": 5, "num_attention_heads": 12,
        "num_key_value_heads": 6, "hidden_size": 96});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    assert_refused(command("--model").arg(folder.path()), "--kv-dtype");
    let args = "--json --kv-dtype fp8 --tokens 1 --prefill tp=2 --decode tp=3 --model";
    let plan = serde_json::from_str(&stdout(command(args).arg(folder.path()))).unwrap();
    assert_eq!(transfers(&plan), [[0, 0, 160], [0, 1, 80], [1, 1, 80], [1, 2, 160]]);
}

#[test]
fn mlas_parts_share_their_runs() {
    for (decode, run) in [("", 16 * 1152), ("cp=2", 1152), ("cp=2,interleave=4", 4 * 1152)] {
        let found = plan(&format!("--model deepseek-v3 --decode={decode}"));
        let parts = found["transfers"][0]["parts"].as_array().unwrap();
        assert!(parts.iter().all(|part| part["longest_run_bytes"] == run), "{found}");
    }
}

#[test]
fn bad_input_exits_with_2_and_a_remedy() {
    for (args, words) in [
        ("--model gpt-9", "qwen3-0.6b"),
        ("--kv-dtype fp4", "bf16"),
        ("--tokens 0", "at least 1"),
        ("--tokens 4294967295", "tokens a prompt"),
        ("--tokens 2000000 --decode block=1", "blocks a request"),
        ("--prefill ep=2", "unknown key"),
        ("--decode tp=3", "--decode tp=3"),
        ("--prefill tp=4294967295,dp=4294967295", "4096 ranks"),
        ("--prefill layers=10+10", "28 layers"),
        ("--decode block=4294967295", "a block must hold"),
        ("--decode block=600000,layout=packed-nhd", "interleaved runs"),
        ("--model tiny --decode layout=candle", "use another layout"),
        ("--prefill tp=4096 --decode pp=28", "pairs of ranks"),
    ] {
        assert_refused(&mut command(args), words);
    }
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = command("").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    let full = fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
    let status = command("").stdout(full).stderr(Stdio::null()).status().unwrap();
    assert_eq!(status.code(), Some(1));
}
