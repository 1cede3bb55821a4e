//! `kvferry replay` on traces with other block sizes, units and ids, and cut short.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::command::{Finished, KVFERRY};
use crate::replay::{lines, number, replay, replay_in};

fn timed(timestamps: &[&str]) -> String {
    timestamps
        .iter()
        .map(|time| format!("{{\"timestamp\": {time}, \"hash_ids\": [0]}}\n"))
        .collect()
}

#[test]
fn the_block_size_comes_from_a_flag_and_must_fit_the_trace() {
    let line = |ids: u32| {
        format!("{}\n", json!({"input_length": 502, "hash_ids": Vec::from_iter(0..ids)}))
    };
    let trace = line(32) + &line(31);
    replay(&trace, "").assert_error(2, "line 1: it has 32 ids for an `input_length` of 502");
    replay(&trace, "--block-tokens 8").assert_error(2, "`--block-tokens 16`");
    replay(r#"{"input_length": 300, "hash_ids": [1, 2]}"#, "")
        .assert_error(2, "`--block-tokens 256`");
    replay(r#"{"input_length": 0, "hash_ids": [1, 2]}"#, "").assert_error(0, "");
    let expected = json!({"block_bytes": 16 * 32, "hit_blocks": 31, "usable_tokens": 31 * 16});
    replay(&trace, "--json --block-tokens 16").assert_json(0, &expected);
}

#[test]
fn the_unit_of_time_comes_from_a_flag_and_must_fit_the_trace() {
    for (timestamps, flags, words) in [
        (["0.0", "4.0"], "", "look like seconds; pass `--time-unit s`"),
        (["1790000000", "1790000900"], "", "seconds since 1970"),
        (["1790000000000", "1790000000900"], "--time-unit s", "a smaller --time-unit"),
        (["0", "3600000"], "--time-unit s", "check --time-unit"),
    ] {
        replay(timed(&timestamps), &format!("--speed 1 {flags}")).assert_error(2, words);
        replay(timed(&timestamps), flags).assert_error(0, "");
    }
    let in_seconds = replay(timed(&["0.0", "4.0"]), "--json --speed 20 --time-unit s");
    assert!(
        in_seconds.assert_json(0, &json!({}))["seconds"].as_f64() >= Some(0.2),
        "{in_seconds:?}"
    );
    assert_eq!(in_seconds.stderr, "");
    let doubtful = replay(timed(&["0", "30"]), "--speed 1");
    assert_eq!((doubtful.status, doubtful.stderr.matches("--time-unit s").count()), (0, 1));
}

#[test]
fn a_hit_needs_the_same_whole_prefix_whatever_the_ids() {
    let chains: [&[u32]; 4] = [&[1, 7, 7], &[2], &[2, 7, 7], &[1, 7, 8]];
    let expected = json!({"hit_blocks": 3, "distinct_blocks": 7, "verified": true});
    replay(lines(&chains), "--json").assert_json(0, &expected);

    let folder = tempfile::tempdir().unwrap();
    let flags = "--json --disk-bytes 1MiB --disk-dir kept";
    replay_in(folder.path(), lines(&chains[..2]), flags).assert_json(0, &json!({"hit_blocks": 0}));
    replay_in(folder.path(), lines(&chains[2..3]), flags).assert_json(0, &json!({"hit_blocks": 1}));
}

#[test]
fn ctrl_c_prints_the_report_so_far() {
    // An open loop is interrupted while it waits for the last request, which is a day away.
    let line =
        |id: u32| format!("{}\n", json!({"timestamp": id / 40_000 * 86_400_000, "hash_ids": [id]}));
    let trace: String = (0..=40_000).map(line).collect();
    for flags in ["", "--speed 1", "--speed 1 --skip 39900", "--prefills 2"] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("trace"), &trace).unwrap();
        let mut command = Command::new(KVFERRY);
        command.args(format!("replay trace --json --capture spans {flags}").split_whitespace());
        command.current_dir(&folder).env("UCX_NET_DEVICES", "lo").process_group(0);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // A captured span shows that a request has been played, and raises no event.
        let started = Instant::now();
        let has_span =
            |file: fs::DirEntry| fs::read_to_string(file.path()).unwrap().contains("spanId");
        while !fs::read_dir(folder.path().join("spans")).is_ok_and(|it| it.flatten().any(has_span))
        {
            assert!(started.elapsed() < Duration::from_secs(100), "no request was played");
            std::thread::sleep(Duration::from_millis(5));
        }
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        let finished = Finished::from(child.wait_with_output().unwrap());
        let report = finished.assert_json(130, &json!({"interrupted": true, "verified": true}));
        assert!((1..=40_000).contains(&number(&report, "/requests")), "{report}");
        assert_eq!(report["blocks"], report["requests"]);
        assert_eq!(report["paths"]["transfer"]["blocks"], report["requests"]);
    }
}
