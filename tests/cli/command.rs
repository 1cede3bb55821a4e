//! Runs the real binary.

use std::process::{Command, Output};

use serde_json::Value;

pub(crate) const KVFERRY: &str = env!("CARGO_BIN_EXE_kvferry");

/// `kvferry` with these words, after a `wrapper` such as `mpirun`. A hang ends in status 124.
pub(crate) fn wrapped(wrapper: &[impl AsRef<str>], words: &str) -> Command {
    let mut command = Command::new("timeout");
    command.arg("200").args(wrapper.iter().map(AsRef::as_ref)).arg(KVFERRY);
    command.args(words.split_whitespace()).env("UCX_NET_DEVICES", "lo");
    command
}

pub(crate) fn kvferry(words: &str) -> Command {
    wrapped(&[""; 0], words)
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) fn finish(command: &mut Command) -> Finished {
    command.output().unwrap().into()
}

impl From<Output> for Finished {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8_lossy(&text).into());
        Self { status: status.code().unwrap(), stdout, stderr }
    }
}

impl Finished {
    /// Checks the status, and that stdout is JSON with at least the `expected` fields.
    #[track_caller]
    pub(crate) fn assert_json(&self, status: i32, expected: &Value) -> Value {
        assert_eq!(self.status, status, "{self:#?}");
        let found: Value = serde_json::from_str(&self.stdout).unwrap();
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&found[field], value, "`{field}` of {found}");
        }
        found
    }

    #[track_caller]
    pub(crate) fn assert_error(&self, status: i32, words: &str) {
        assert!(self.status == status && self.stderr.contains(words), "{self:#?}");
        assert!(!self.stderr.contains("panicked"), "{self:#?}");
    }
}
