//! What the kernel says of this machine's memory, and this process's.

use crate::Failure;

/// Refuses what would get a rank killed for want of memory.
pub(crate) fn check_memory(bytes: u64, remedy: &str) -> Result<(), Failure> {
    let free = number("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    match free.into_iter().chain(number("/sys/fs/cgroup/memory.max", "")).min() {
        Some(free) if free < bytes => {
            let [bytes, free] = [bytes, free].map(indicatif::HumanBytes);
            Err(Failure::Input(format!("the pools need {bytes}, and {free} is free; {remedy}")))
        }
        _ => Ok(()),
    }
}

/// The most that this process has had resident, with peers' pools that it has mapped.
pub(crate) fn peak_bytes() -> Option<u64> {
    number("/proc/self/status", "VmHWM:").map(|kib| kib << 10)
}

fn number(path: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}
