//! The CUDA driver, its devices, and what is nearest to each.

use kvferry_transports::memory::cuda::{self, Device};
use kvferry_transports::topology::Placement;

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

/// What an engine picks for each GPU, unless its adapters and CPUs are named.
pub(super) fn placements() -> Finding {
    let describe = |ordinal| {
        let Placement { ports, numa_node, .. } = Placement::near(&cuda::pci_address(ordinal).ok()?);
        let ports = if ports.is_empty() { "no RDMA port".into() } else { ports.join(" and ") };
        let node = numa_node.map_or("any CPU".into(), |node| format!("NUMA node {node}"));
        Some(format!("cuda:{ordinal} has {ports} nearby and runs on {node}"))
    };
    Finding::new("gpu_placement", Vec::from_iter((0..).map_while(describe)).join("; "))
}
