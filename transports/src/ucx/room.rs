//! Keeps UCX from running out of `/dev/shm` or descriptors.
//!
//! It keeps a queue in each kind of shared memory for each peer. Version 1.22 allocates that only
//! once the peer connects, and crashes if there is no room.

use std::env;

use super::Context;
use crate::machine::{self, SharedMemory, Shortage};

/// What a worker takes with a few devices, and some to spare.
const DESCRIPTORS: u64 = 32;
/// Several workers' queues, since other ranks may be counting on the same free bytes.
const SHARED_BYTES: u64 = 64 << 20;

/// A value for `UCX_TLS` that leaves a short `/dev/shm` alone. System V memory is as fast.
pub(super) fn transports() -> Option<String> {
    let reason = SharedMemory::shortage()?;
    let asked = env::var("UCX_TLS").ok();
    let allowed = without_posix(asked.as_deref().unwrap_or("all"));
    match asked {
        Some(asked) if asked != allowed => tracing::warn!(%reason, "UCX_TLS loses `posix`"),
        _ => tracing::info!(%reason, "UCX keeps to System V shared memory"),
    }
    Some(allowed)
}

/// Refuses a worker that might not fit.
pub(super) fn check_for_a_worker(context: &Context) -> Result<(), Shortage> {
    let uses_posix = context.inventory().has(&["posix"]);
    let shared = || uses_posix.then_some(SHARED_BYTES).and_then(SharedMemory::too_little_for);
    machine::too_few_descriptors_for(DESCRIPTORS).or_else(shared).map_or(Ok(()), Err)
}

fn without_posix(allowed: &str) -> String {
    let replace = |name| if ["posix", "mm", "sm", "shm"].contains(&name) { "sysv" } else { name };
    match allowed {
        "all" => "^posix".into(),
        _ if allowed.starts_with('^') => format!("{allowed},posix"),
        _ => allowed.split(',').map(replace).collect::<Vec<_>>().join(","),
    }
}
