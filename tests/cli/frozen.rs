//! The flags and JSON fields that scripts rely on are those of `tests/golden/commands.txt`.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::command::{finish, kvferry};

const COMMANDS: [&str; 10] = [
    "run",
    "plan",
    "bench",
    "launch",
    "replay",
    "trace check",
    "trace sqlite",
    "trace report",
    "doctor",
    "completions",
];

fn flags(command: &str) -> Vec<String> {
    let help = finish(&mut kvferry(&format!("{command} -h")));
    assert_eq!(help.status, 0, "{help:#?}");
    // Flags are listed at the margin, and wrapped descriptions far to its right.
    let listed =
        help.stdout.lines().filter(|it| it.starts_with("  -") || it.starts_with("      --"));
    let names =
        listed.flat_map(|line| line.split_whitespace().take_while(|it| it.starts_with('-')));
    names.map(|name| format!("{command} {}", name.trim_end_matches(','))).collect()
}

fn fields(at: String, value: &Value) -> Vec<String> {
    match value {
        Value::Object(all) => {
            all.iter().flat_map(|(k, v)| fields(format!("{at}.{k}"), v)).collect()
        }
        Value::Array(all) => all.iter().flat_map(|item| fields(format!("{at}[]"), item)).collect(),
        _ => vec![at],
    }
}

#[test]
fn no_flag_or_field_goes_or_comes_unnoticed() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("trace"), r#"{"timestamp": 0, "hash_ids": [1, 2]}"#).unwrap();
    let mut found: BTreeSet<_> = COMMANDS.into_iter().flat_map(flags).collect();
    for (command, words) in [
        ("run", "--tokens 16 --transport ucx --capture capture"),
        ("plan", ""),
        ("bench", "--workload block --in-flight 2 --requests 2"),
        ("bench", "--workload block --against-untraced --requests 2"),
        ("replay", "trace --disk-bytes 1MiB"),
        ("trace check", "capture"),
        ("doctor", ""),
    ] {
        let mut process = kvferry(&format!("{command} {words} --json"));
        let finished = finish(process.current_dir(&folder).env("CUDA_VISIBLE_DEVICES", ""));
        found.extend(fields(format!("{command} --json "), &finished.assert_json(0, &json!({}))));
    }
    let golden = include_str!("../golden/commands.txt").lines().map(String::from).collect();
    let lacking = |a: &BTreeSet<String>, b| a.difference(b).map(|it| it.clone() + "\n").collect();
    let (gone, new): (String, String) = (lacking(&golden, &found), lacking(&found, &golden));
    assert!(gone.is_empty() && new.is_empty(), "scripts would miss:\n{gone}\nnew lines:\n{new}");
}
