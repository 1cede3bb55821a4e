//! `kvferry replay` with restarts, several prefill processes and a directory.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::command::{Finished, kvferry};
use crate::directory_server::DirectoryServer;
use crate::replay::{conversations, lines, number, replay, replay_in, unlimited};

#[test]
fn a_clean_restart_loses_no_hit_within_one_replay_or_between_two() {
    let (chains, folder) = (conversations(), tempfile::tempdir().unwrap());
    let flags = "--json --host-bytes 512KiB --disk-bytes 8MiB --write-behind 0";
    let whole = replay(lines(&chains), &format!("{flags} --restart-after 20,40"))
        .assert_json(0, &unlimited(&chains));
    assert_eq!(
        (number(&whole, "/restarts"), number(&whole, "/tiers/host/capacity_blocks")),
        (2, 32)
    );

    let part = |which| {
        let finished =
            replay_in(folder.path(), lines(&chains), &format!("{flags} --disk-dir kept {which}"));
        number(&finished.assert_json(0, &json!({"requests": 30, "verified": true})), "/hit_blocks")
    };
    assert_eq!(part("--requests 30") + part("--skip 30"), number(&whole, "/hit_blocks"));
}

#[test]
fn a_kill_keeps_only_what_has_reached_the_disk() {
    for (tiers, hits) in [("--host-bytes 1MiB --write-behind 0", 0), ("--host-bytes 0", 3)] {
        let flags = format!("--json {tiers} --disk-bytes 1MiB --restart-after 1 --restart-by kill");
        replay(lines(&[[0, 1, 2]; 2]), &flags)
            .assert_json(0, &json!({"hit_blocks": hits, "restarts": 1}));
    }
}

/// Each prompt is repeated once, much later, at the next process.
fn repeated(prompts: u32) -> Vec<Vec<u32>> {
    let prompt = |at: u32| Vec::from_iter(at * 4..at * 4 + 4);
    (0..prompts).chain([prompts]).chain(0..prompts).map(prompt).collect()
}

#[test]
fn prefill_processes_find_each_others_blocks_only_through_a_directory() {
    let (server, trace) = (DirectoryServer::start(), lines(&repeated(300)));
    replay(&trace, "--json --prefills 3")
        .assert_json(0, &json!({"hit_blocks": 0, "prefills": 3, "verified": true}));
    let report = replay(&trace, &format!("--json --prefills 3 --directory {}", server.url()));
    let report = report.assert_json(0, &json!({"verified": true}));
    // Entries are published, and looked up, within times that a busy machine can miss.
    assert!(number(&report, "/hit_blocks") > 0, "{report}");
    assert_eq!(report["peer_blocks"], report["hit_blocks"]);
}

#[test]
fn every_byte_verifies_while_a_prefill_process_and_then_the_server_are_killed() {
    let (mut server, folder) = (DirectoryServer::start(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("trace.jsonl"), lines(&repeated(1500))).unwrap();
    let flags =
        format!("--json --prefills 3 --speed 0.5 --disk-bytes 1GiB --directory {}", server.url());
    let mut command = kvferry(&format!("replay trace.jsonl {flags}"));
    command
        .current_dir(&folder)
        .env("TMPDIR", folder.path())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let running = command.spawn().unwrap();
    let until_listed = |server: &DirectoryServer| {
        let (client, started) = (redis::Client::open(server.url()).unwrap(), Instant::now());
        let mut connection = client.get_connection().unwrap();
        let script = "local name = redis.call('KEYS', '*:entries')[1] return name and redis.call('HLEN', name) or 0";
        while redis::cmd("EVAL").arg(script).arg(0).query::<u32>(&mut connection).unwrap() < 500 {
            assert!(started.elapsed() < Duration::from_secs(60), "nothing is listed");
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    until_listed(&server);
    // The time limit runs the launcher, which runs a supervisor, which runs decode.
    let first_child = |pid: u32| -> u32 {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        children.split_whitespace().next().unwrap().parse().unwrap()
    };
    let prefill = (0..4).fold(running.id(), |pid, _| first_child(pid));
    kill_process(Pid::from_raw(prefill as i32).unwrap(), Signal::KILL).unwrap();
    server.restart();
    until_listed(&server);
    let finished = Finished::from(running.wait_with_output().unwrap());
    let report =
        finished.assert_json(0, &json!({"requests": 3001, "restarts": 1, "verified": true}));
    assert!(number(&report, "/peer_blocks") > 0, "{report}");
    assert!(finished.stderr.contains("prefill process 0 was killed"), "{}", finished.stderr);
}

#[test]
fn a_hybrid_models_hits_count_up_to_a_checkpoint() {
    let trace = lines(&[&[0, 1, 2, 3][..], &[0, 1, 2, 3], &[0, 1, 2, 4], &[0, 5], &[0, 6]]);
    let config = json!({
        "model_type": "gemma3_text", "num_hidden_layers": 2, "num_attention_heads": 1, "head_dim": 8,
        "num_key_value_heads": 1, "hidden_size": 8, "torch_dtype": "float16", "sliding_window": 700,
        "layer_types": ["sliding_attention", "full_attention"],
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.json"), config.to_string()).unwrap();
    // The fourth request finds a block with no checkpoint, and stores one there for the fifth.
    for (flags, usable_blocks, stored) in [("", 8, 6), ("--checkpoint-every 1", 9, 7)] {
        let finished =
            replay_in(folder.path(), &trace, &format!("--json --model model.json {flags}"));
        let expected =
            json!({"hit_blocks": 9, "usable_tokens": usable_blocks * 512, "verified": true});
        let report = finished.assert_json(0, &expected);
        assert_eq!(number(&report, "/checkpoints/stored"), stored);
        assert_eq!(report["checkpoints"]["bytes_written"], report["checkpoints"]["bytes_held"]);
        assert!(number(&report, "/checkpoints/bytes_read") > 0, "{report}");
    }
}

#[test]
fn flags_that_cannot_work_are_refused_and_a_missing_server_costs_only_hits() {
    for (flags, words) in [
        ("--skip 9", "--skip leaves none"),
        ("--restart-after 2", "leaves none of the 2 requests"),
        ("--directory http://127.0.0.1", "write it as redis://"),
        ("--directory unix:///nowhere --host-bytes 0", "--directory needs a store"),
    ] {
        replay(lines(&[[0]; 2]), flags).assert_error(2, words);
    }
    let finished = replay(lines(&[[0]; 3]), "--json --prefills 2 --directory unix:///nowhere");
    finished.assert_json(0, &json!({"hit_blocks": 1, "verified": true}));
    assert!(finished.stderr.contains("the directory failed at /nowhere"), "{}", finished.stderr);
}
