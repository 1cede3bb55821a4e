//! A real Prometheus that scrapes some engines, with the shipped rules.

use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::setting::{get, in_repository};
use crate::rank::until;

/// Dropping it kills the server.
pub(super) struct Prometheus {
    process: Child,
    address: SocketAddr,
    _folder: TempDir,
}

pub(super) fn program(name: &str) -> Command {
    let folder = std::env::var_os("KVFERRY_TEST_PROMETHEUS");
    Command::new(
        Path::new(&folder.expect("scripts/test installs Prometheus, and names it")).join(name),
    )
}

impl Prometheus {
    pub(super) fn start(targets: &[SocketAddr]) -> Self {
        let config = json!({
            "global": { "scrape_interval": "500ms", "evaluation_interval": "500ms" },
            "rule_files": [in_repository("deploy/alerts.yml")],
            "scrape_configs": [{ "job_name": "kvferry", "static_configs": [{ "targets": targets }] }],
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config"), config.to_string()).unwrap();
        // No other test uses this address, so its port stays free.
        let address = TcpListener::bind("127.0.9.90:0").unwrap().local_addr().unwrap();
        let mut command = program("prometheus");
        command.args(["--config.file=config", "--storage.tsdb.path=data"]).current_dir(&folder);
        command.arg(format!("--web.listen-address={address}")).stderr(Stdio::null());
        // SAFETY: the call is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL))) };
        Self { process: command.spawn().unwrap(), address, _folder: folder }
    }

    /// The values of the series that a query gives now.
    pub(super) fn query(&self, expression: &str) -> Vec<f64> {
        let encoded = String::from_iter(expression.bytes().map(|byte| format!("%{byte:02x}")));
        let Some((status, body)) = get(self.address, &format!("/api/v1/query?query={encoded}"))
        else {
            return Vec::new();
        };
        assert!([200, 503].contains(&status), "{expression}: {body}");
        let answer: Value = serde_json::from_str(&body).unwrap_or_default();
        let series = answer["data"]["result"].as_array().into_iter().flatten();
        series.map(|it| it["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }

    /// Waits until a query gives a number.
    #[track_caller]
    pub(super) fn wait_for(&self, expression: &str) {
        println!("waiting for {expression}");
        until(|| {
            let holds = self.query(expression).iter().any(|value| !value.is_nan());
            // Asking without a pause would take the CPU from the scrapes.
            std::thread::sleep(Duration::from_millis(if holds { 0 } else { 50 }));
            holds
        });
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
