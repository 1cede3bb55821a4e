//! The CUDA driver and its devices.

use kvferry_transports::memory::cuda::{self, Device};

use super::Finding;

/// Opening the first device shows that the driver takes kvferry's kernel. A host with no driver
/// has no problem, since it is not meant to use a GPU.
pub(super) fn examine() -> (Option<&'static Device>, Finding) {
    if !cuda::has_driver() {
        return (None, Finding::new("cuda", "no driver, so only host memory"));
    }
    let names = cuda::device_names().unwrap_or_default().into_iter().enumerate();
    let names: Vec<_> = names.map(|(ordinal, name)| format!("{name} (cuda:{ordinal})")).collect();
    let found = if names.is_empty() { "no device".into() } else { names.join(", ") };
    let opened = Device::open(0);
    (opened.as_ref().ok().copied(), Finding::new("cuda", found).warning(opened.err()))
}
