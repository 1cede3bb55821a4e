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

    /// Takes a certificate, its key and an authority, and returns the URL.
    #[allow(dead_code, reason = "only the engine's tests use it")]
    pub(crate) fn open_tls_port(&mut self, [certificate, key, authority]: &[&str; 3]) -> String {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        let files =
            ["tls-cert-file", certificate, "tls-key-file", key, "tls-ca-cert-file", authority];
        // These ports lie below those that the kernel picks.
        let mut ports = (20_000..30_000).filter(|port| {
            redis::cmd("CONFIG")
                .arg("SET")
                .arg(&files)
                .arg("tls-port")
                .arg(port)
                .exec(&mut connection)
                .is_ok()
        });
        format!("rediss://127.0.0.1:{}", ports.next().unwrap())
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
    command
        .args(["--bind", "127.0.0.1", "--port", "0", "--unixsocket", "socket", "--save", ""])
        .current_dir(folder);
    // SAFETY: the call is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL))) };
    let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.to_lowercase().contains("ready to accept")), "the server failed");
    process
}
