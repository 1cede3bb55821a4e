//! The RDMA adapters and the CPUs that are nearest to a GPU, as `sysfs` shows them.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

const SYSFS: &str = "/sys";
const NVIDIA: &str = "0x10de";
/// How the PCI classes of display and 3D controllers begin. NVIDIA's switches have another.
const GPU_CLASS: &str = "0x03";

/// Where a rank that serves one GPU should run, and send from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Placement {
    /// RDMA ports, as UCX names them. It is empty if there is none, or `sysfs` lacks the GPU.
    pub ports: Vec<String>,
    /// `None` if the host does not say.
    pub numa_node: Option<u32>,
    /// Those of that node.
    pub cpus: Vec<usize>,
}

/// A device on the PCI bus.
struct PciDevice {
    /// Its folder, which lies inside that of each bridge above it.
    folder: PathBuf,
    numa_node: Option<u32>,
}

struct Port {
    name: String,
    /// `None` for a device in software.
    adapter: Option<PciDevice>,
    gigabits: u32,
    /// InfiniBand, Ethernet, or for EFA neither.
    link_layer: String,
}

/// The active RDMA ports, as UCX names them.
pub fn rdma_ports() -> Vec<String> {
    active_ports(Path::new(SYSFS)).into_iter().map(|port| port.name).collect()
}

impl Placement {
    /// For the GPU at a PCI address, such as `0000:18:00.0`.
    pub fn near(gpu: &str) -> Self {
        Self::find(Path::new(SYSFS), gpu)
    }

    /// Those of its CPUs that this thread may use. It is empty if that would be no restriction.
    pub fn usable_cpus(&self) -> Vec<usize> {
        let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
        let is_allowed = |&cpu: &usize| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu);
        let usable: Vec<_> = self.cpus.iter().copied().filter(is_allowed).collect();
        if usable.len() < allowed.count() as usize { usable } else { Vec::new() }
    }

    fn find(sysfs: &Path, gpu: &str) -> Self {
        let (bus, ports) = (sysfs.join("bus/pci/devices"), main_fabric(active_ports(sysfs)));
        let Some(gpu) = PciDevice::at(&bus.join(gpu)) else { return Self::default() };
        let nearest = gpu.nearest(&ports);
        // GPUs that have the same nearest ports divide them, so that all are used and none twice.
        let is_gpu = |folder: &PathBuf| {
            read(folder, "vendor") == NVIDIA && read(folder, "class").starts_with(GPU_CLASS)
        };
        let gpus = entries(&bus).into_iter().filter(is_gpu).filter_map(|it| PciDevice::at(&it));
        let sharers: Vec<_> = gpus.filter(|other| other.nearest(&ports) == nearest).collect();
        let index = sharers.iter().position(|other| other.folder == gpu.folder).unwrap_or(0);
        let [first, end] = [index, index + 1].map(|at| at * nearest.len() / sharers.len().max(1));
        let ports = nearest.iter().skip(first).take((end - first).max(1)).map(|&it| it.into());
        let cpus = gpu.numa_node.and_then(|_| parse_cpus(&read(&gpu.folder, "local_cpulist")));
        Self { ports: ports.collect(), numa_node: gpu.numa_node, cpus: cpus.unwrap_or_default() }
    }
}

impl PciDevice {
    fn at(link: &Path) -> Option<Self> {
        let folder = link.canonicalize().ok()?;
        Some(Self { numa_node: read(&folder, "numa_node").parse().ok(), folder })
    }

    /// The ports with the most bridges in common, or else on this NUMA node; and of those the fastest.
    fn nearest<'a>(&self, ports: &'a [Port]) -> Vec<&'a str> {
        let rank = |port: &Port| {
            let nearness = port.adapter.as_ref().map(|adapter| {
                let shared = self.folder.iter().zip(&adapter.folder).take_while(|(a, b)| a == b);
                (adapter.numa_node == self.numa_node, shared.count())
            });
            (nearness, port.gigabits)
        };
        let best = ports.iter().map(rank).max();
        ports.iter().filter(|port| Some(rank(port)) == best).map(|port| &*port.name).collect()
    }
}

/// The ports of the link layer that has the most bandwidth. Others are for storage or management, and
/// may not reach the adapter that a peer has chosen.
fn main_fabric(mut ports: Vec<Port>) -> Vec<Port> {
    let bandwidth = |layer: &&String| -> u32 {
        ports.iter().filter(|port| port.link_layer == **layer).map(|port| port.gigabits).sum()
    };
    let main = ports.iter().map(|port| &port.link_layer).max_by_key(bandwidth).cloned();
    ports.retain(|port| Some(&port.link_layer) == main.as_ref());
    ports
}

/// They are in the order of the bus.
fn active_ports(sysfs: &Path) -> Vec<Port> {
    let mut active = Vec::new();
    for device in entries(&sysfs.join("class/infiniband")) {
        for port in entries(&device.join("ports")) {
            let [device_name, number] =
                [&device, &port].map(|it| it.file_name().unwrap_or_default().display());
            // The file reads like `400 Gb/sec (4X NDR)`, or `2.5 Gb/sec (1X SDR)`.
            let gigabits =
                read(&port, "rate").split([' ', '.']).next().and_then(|it| it.parse().ok());
            active.extend(read(&port, "state").contains("ACTIVE").then(|| Port {
                name: format!("{device_name}:{number}"),
                adapter: PciDevice::at(&device.join("device")),
                gigabits: gigabits.unwrap_or(0),
                link_layer: read(&port, "link_layer"),
            }));
        }
    }
    active.sort_by_key(|port| port.adapter.as_ref().map(|adapter| adapter.folder.clone()));
    active
}

/// Reads a list such as `0-55,112-167`.
fn parse_cpus(list: &str) -> Option<Vec<usize>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let ranges: Vec<_> = list.split(',').map(range).collect::<Option<_>>()?;
    Some(ranges.into_iter().flatten().map(usize::from).collect())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let listed = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = listed.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// It is empty if the file cannot be read.
fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests;
