//! Keeps UCX from running out of `/dev/shm` or descriptors.
//!
//! UCX keeps a queue in each kind of shared memory for each peer. Version 1.22 allocates that only
//! once the peer connects, and crashes if the memory is full.

use std::ops::RangeInclusive;

use super::Inventory;
use crate::machine::{self, SharedMemory, Shortage};

/// The descriptors that a worker with a few devices needs, plus a margin.
const DESCRIPTORS: u64 = 32;
/// The free bytes that a new worker requires. This covers several workers' queues, since other
/// ranks may be counting on the same free bytes.
const SHARED_BYTES: u64 = 64 << 20;

/// What to use in place of the user's `UCX_TLS`, which is `asked`, to leave `/dev/shm` alone.
///
/// System V memory is as fast, and UCX prefers it. With both, each worker also fills 5 MiB of
/// `/dev/shm` that it never uses, which is most of the cost of connecting to a peer.
pub(super) fn transports(asked: &str) -> Option<String> {
    let allowed = without_posix(asked);
    let Some(reason) = SharedMemory::shortage() else {
        return (asked == "all" && machine::has_ample_system_v_memory()).then_some(allowed);
    };
    match asked != "all" && asked != allowed {
        true => tracing::warn!(%reason, "UCX_TLS loses `posix`"),
        false => tracing::info!(%reason, "UCX keeps to System V shared memory"),
    }
    Some(allowed)
}

pub(super) fn check_descriptors() -> Result<(), Shortage> {
    machine::too_few_descriptors_for(DESCRIPTORS).map_or(Ok(()), Err)
}

/// Fails if a new worker might run out of descriptors, ports or shared memory.
pub(super) fn check_for_a_worker(
    inventory: &Inventory,
    ports: Option<&(&'static str, RangeInclusive<u16>)>,
) -> Result<(), Shortage> {
    let uses_posix = inventory.has(&["posix"]);
    check_descriptors()?;
    // With every port of its range taken, UCX would try them at random for ever.
    if let Some((setting, ports)) = ports.filter(|_| inventory.has(&["tcp"])) {
        machine::no_free_port(setting, *ports.start(), *ports.end()).map_or(Ok(()), Err)?;
    }
    uses_posix.then_some(SHARED_BYTES).and_then(SharedMemory::too_little_for).map_or(Ok(()), Err)
}

fn without_posix(allowed: &str) -> String {
    let replace = |name| if ["posix", "mm", "sm", "shm"].contains(&name) { "sysv" } else { name };
    match allowed {
        "all" => "^posix".into(),
        _ if allowed.starts_with('^') => format!("{allowed},posix"),
        _ => allowed.split(',').map(replace).collect::<Vec<_>>().join(","),
    }
}
