//! A real Valkey or Redis server for one test, on a socket in a folder of its own.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// Dropping it kills the server.
pub(crate) struct DirectoryServer {
    pub(crate) process: Child,
    folder: TempDir,
}

impl DirectoryServer {
    pub(crate) fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { process: spawn(&folder), folder }
    }

    pub(crate) fn url(&self) -> String {
        format!("unix://{}/socket", self.folder.path().display())
    }

    pub(crate) fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// The new server has only what the old one was told to save.
    pub(crate) fn restart(&mut self) {
        self.kill();
        self.process = spawn(&self.folder);
    }
}

impl Drop for DirectoryServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(folder: &TempDir) -> Child {
    let program = std::env::var_os("KVFERRY_TEST_DIRECTORY");
    let mut command = Command::new(program.expect("scripts/test installs a server, and names it"));
    command.args(["--port", "0", "--unixsocket", "socket", "--save", ""]).current_dir(folder);
    // SAFETY: the call is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL))) };
    let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.to_lowercase().contains("ready to accept")), "the server failed");
    process
}
