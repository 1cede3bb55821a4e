//! Builds the stand-in driver.

use std::process::Command;
use std::sync::LazyLock;

/// The `LD_LIBRARY_PATH` under which a process finds the stand-in before any real driver.
pub(crate) static LIBRARY_PATH: LazyLock<String> = LazyLock::new(|| {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/stand-in");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/build");
    assert!(Command::new(script).arg(folder).status().unwrap().success());
    std::env::var("LD_LIBRARY_PATH").map_or(folder.into(), |rest| format!("{folder}:{rest}"))
});
