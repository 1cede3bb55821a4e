//! Recognising a peer process on this host, and seeing it exit.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::background::Queue;

/// Names one process among all that have ever run, on any host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    boot_id: String,
    pid_namespace: u64,
    pid: i32,
    start_ticks: u64,
}

impl ProcessIdentity {
    /// This process's identity, unless `/proc` is missing or shows another PID namespace.
    pub fn own() -> Option<Self> {
        let pid = rustix::process::getpid().as_raw_nonzero().get();
        (fs::read_link("/proc/self").ok()?.to_str()? == pid.to_string()).then_some(())?;
        Some(Self {
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?,
            pid_namespace: fs::metadata("/proc/self/ns/pid").ok()?.ino(),
            pid,
            start_ticks: start_ticks(pid)?,
        })
    }

    /// Whether both run on one kernel, and so might share memory.
    pub fn shares_host_with(&self, peer: &Self) -> bool {
        self.boot_id == peer.boot_id
    }

    /// The peer's PID, if both are in one PID namespace.
    pub fn pid_of(&self, peer: &Self) -> Option<i32> {
        let is_visible = self.shares_host_with(peer) && self.pid_namespace == peer.pid_namespace;
        (is_visible && peer.pid > 0).then_some(peer.pid)
    }

    /// Watches `peer`, if its PID provably names that same process here.
    pub async fn watch(&self, peer: &Self, queue: &Queue) -> Option<ExitWatch> {
        let (pid, started) = (self.pid_of(peer)?, peer.start_ticks);
        // Reading another process's state waits for a lock that it holds as it exits or executes.
        let open = move || {
            let pidfd = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
            // Read after opening: had the PID been reused before, the start time would differ.
            (start_ticks(pid)? == started).then_some(pidfd)
        };
        let pidfd = queue.run(open).await??;
        // SAFETY: the `AsyncFd` owns the descriptor, so it stays open for as long.
        unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }.ok().map(ExitWatch)
    }
}

/// Names this thread's network namespace among those of its host.
pub fn network_namespace() -> Option<u64> {
    fs::metadata("/proc/thread-self/ns/net").ok().map(|namespace| namespace.ino())
}

/// A verified pidfd. Its process's exit proves that it will never write again (S3).
#[derive(Debug)]
pub struct ExitWatch(AsyncFd<OwnedFd>);

impl ExitWatch {
    /// Resolves once every thread of the process has ended, and never otherwise.
    pub async fn exited(&self) {
        if self.0.readable().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

fn start_ticks(pid: i32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name may hold anything, so fields are counted from its closing bracket.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_whitespace().nth(19)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[tokio::test]
    async fn only_the_named_process_is_watched_and_its_exit_is_seen() {
        let own = ProcessIdentity::own().unwrap();
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = child.id() as i32;
        let peer = ProcessIdentity { pid, start_ticks: start_ticks(pid).unwrap(), ..own.clone() };

        let queue = Queue::new("peer");
        for other in [
            ProcessIdentity { pid_namespace: 1, ..peer.clone() },
            ProcessIdentity { boot_id: "other".into(), ..peer.clone() },
            ProcessIdentity { start_ticks: 1, ..peer.clone() },
            ProcessIdentity { pid: -1, ..peer.clone() },
        ] {
            assert!(own.watch(&other, &queue).await.is_none(), "{other:?}");
        }

        let watch = own.watch(&peer, &queue).await.unwrap();
        drop(child.stdin.take());
        watch.exited().await;
        assert!(child.try_wait().unwrap().is_some());
    }
}
