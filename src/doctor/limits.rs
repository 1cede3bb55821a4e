//! Memory, shared memory, and this process's limits.

use kvferry_transports::machine::{self, SharedMemory, Shortage, Size};
use kvferry_transports::ucx::Context;
use rustix::thread::{CapabilitySet, capabilities};

use super::Finding;

/// The most host memory that this process could still take, in bytes, if the kernel says. It allows
/// for the limits of its control group and of those above that.
///
/// An engine refuses a pool or a host tier that is larger. Ranks that start together each see the
/// same free bytes, so whatever launches them should compare their sum with this.
pub fn available_memory() -> Option<u64> {
    machine::available_memory()
}

/// A limit is a problem only if UCX would run into it.
pub(super) fn examine(context: Option<&Context>) -> [Finding; 4] {
    let inventory = context.map(Context::inventory);
    let memory = available_memory().map(|bytes| format!("{} available", Size(bytes)));

    let shared = SharedMemory::measure()
        .map(|SharedMemory { size, free }| format!("{free} free of {size} in /dev/shm"));
    let is_shared = inventory.is_some_and(|inventory| inventory.has_shared_memory());

    let lockable = machine::locked_memory_limit().filter(|_| !may_lock_any_amount()).map(Size);
    let locks = context.is_some_and(Context::has_rdma);
    [
        Finding::new("memory", memory.as_deref().unwrap_or("unknown")),
        Finding::new("shared_memory", or_unlimited(shared))
            .warning(SharedMemory::shortage().filter(|_| is_shared)),
        Finding::new("locked_memory", or_unlimited(lockable))
            .warning(lockable.filter(|_| locks).map(Shortage::LockedMemory)),
        Finding::new("descriptors", or_unlimited(machine::descriptor_limit()))
            .warning(machine::descriptor_shortage()),
    ]
}

/// The capability counts only in the first user namespace, which maps every user id.
fn may_lock_any_amount() -> bool {
    let ids = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    ids.contains(&u32::MAX.to_string())
        && capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK))
}

fn or_unlimited(limit: Option<impl ToString>) -> String {
    limit.map_or("unlimited".into(), |limit| limit.to_string())
}
