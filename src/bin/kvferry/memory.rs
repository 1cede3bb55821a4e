//! What the kernel says of this machine's memory, and this process's.

use crate::Failure;

/// Fails if `bytes` exceeds the available memory, since the kernel would then kill a rank.
pub(crate) fn check_memory(bytes: u64, remedy: &str) -> Result<(), Failure> {
    match kvferry::available_memory() {
        Some(free) if free < bytes => {
            let [bytes, free] = [bytes, free].map(indicatif::HumanBytes);
            Err(Failure::Input(format!("the pools need {bytes}, and {free} is free; {remedy}")))
        }
        _ => Ok(()),
    }
}

/// The most that this process has had resident, with peers' pools that it has mapped.
pub(crate) fn peak_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}
