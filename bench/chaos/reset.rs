//! Resets a process's own TCP connections, as a proxy or a firewall that loses its state would.

use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};

use fastrand::Rng;
use rustix::net::{AddressFamily, connect_unspec, getpeername};

use crate::Result;

/// Resets each connection with even odds, so that a peer may lose UCX's socket and keep the
/// engine's, or the reverse. Returns how many it reset.
pub(crate) fn some(rng: &mut Rng) -> Result<u64> {
    let mut count = 0;
    for entry in fs::read_dir("/proc/self/fd")?.collect::<Vec<_>>() {
        let entry = entry?;
        let is_socket = |link: std::path::PathBuf| link.to_string_lossy().starts_with("socket:");
        if !fs::read_link(entry.path()).is_ok_and(is_socket) {
            continue;
        }
        let number = entry.file_name().to_string_lossy().parse()?;
        // SAFETY: duplicating a descriptor does not affect its owner, and fails if it has closed.
        let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) };
        if copy < 0 {
            continue;
        }
        // SAFETY: the duplicate is open, and nothing else knows of it.
        let socket = unsafe { OwnedFd::from_raw_fd(copy) };
        let peer = getpeername(&socket).ok().flatten();
        if peer.is_some_and(|peer| peer.address_family() == AddressFamily::INET) && rng.bool() {
            count += u64::from(connect_unspec(&socket).is_ok());
        }
    }
    Ok(count)
}
