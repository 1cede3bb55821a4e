//! Starts the example, and reads what it prints.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde::Deserialize;

/// The answer of one process to the default prompt, which all others are compared with.
pub static SINGLE: LazyLock<Answer> = LazyLock::new(|| answer(&["--single"]));

#[derive(Deserialize)]
pub struct Answer {
    pub tokens: Vec<u32>,
    pub prompt: Vec<u32>,
    pub delivered_tokens: usize,
    pub delivered_first_token: Option<u32>,
    pub model_folder: PathBuf,
}

pub fn example() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_disaggregated"));
    command.env("UCX_NET_DEVICES", "lo");
    command
}

pub fn answer(flags: &[&str]) -> Answer {
    let output = example().arg("--json").args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Checks that `command` ends with an error, not a panic, and that the error says all of `words`.
#[track_caller]
pub fn assert_refused(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{said}");
    assert!(output.stdout.is_empty() && !said.contains("panicked"), "{said}");
    assert!(words.iter().all(|words| said.contains(words)), "expected {words:?} in: {said}");
}
