//! Made-up hosts with eight GPUs, four on each of two sockets.

use std::os::unix::fs::symlink;

use super::*;

const ACTIVE: &str = "4: ACTIVE";

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(host.0.path().join("bus/pci/devices")).unwrap();
        host
    }

    fn write(&self, folder: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.0.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        for (name, text) in files {
            fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
        folder
    }

    fn add_device(
        &self,
        bridges: &str,
        bus: usize,
        node: i32,
        [vendor, class]: [&str; 2],
    ) -> PathBuf {
        let (address, cpus) = (address(bus), if node == 1 { "4-7,12" } else { "0-3,8" });
        let node = node.to_string();
        let files =
            [("vendor", vendor), ("class", class), ("numa_node", &node), ("local_cpulist", cpus)];
        let folder = self.write(&format!("devices/{bridges}/{address}"), &files);
        symlink(&folder, self.0.path().join("bus/pci/devices").join(address)).unwrap();
        folder
    }

    /// GPU `n` is on bus `n`.
    fn add_gpu(&self, bridges: &str, gpu: usize, node: i32) {
        self.add_device(bridges, gpu, node, [NVIDIA, "0x030200"]);
    }

    fn add_adapter(&self, bridges: &str, (name, bus): (&str, usize), node: i32, port: [&str; 2]) {
        let adapter = self.add_device(bridges, bus, node, ["0x15b3", "0x020700"]);
        self.write(
            &format!("class/infiniband/{name}/ports/1"),
            &[("state", port[0]), ("rate", port[1])],
        );
        symlink(adapter, self.0.path().join(format!("class/infiniband/{name}/device"))).unwrap();
    }

    fn placement(&self, gpu: usize) -> Placement {
        Placement::find(self.0.path(), &address(gpu))
    }

    fn choices(&self) -> [String; 8] {
        std::array::from_fn(|gpu| self.placement(gpu).ports.join(","))
    }
}

fn address(bus: usize) -> String {
    format!("0000:{bus:02x}:00.0")
}

/// The bridges above one port of a PCIe switch.
fn switch(index: usize, port: usize) -> String {
    format!("pci0000:{index:02x}/root-port/upstream/downstream-{port}")
}

/// Each switch has `gpus_a_switch` GPUs and as many adapters. Each socket also has a slower adapter
/// for storage, and the first has an NVLink switch.
fn infiniband_host(gpus_a_switch: usize, down: Option<usize>) -> Host {
    let host = Host::new();
    for gpu in 0..8 {
        let (index, node) = (gpu / gpus_a_switch, gpu as i32 / 4);
        let state = if down == Some(gpu) { "1: DOWN" } else { ACTIVE };
        host.add_gpu(&switch(index, gpu), gpu, node);
        let adapter = (&*format!("mlx5_{}", gpu + 4), 0x10 + gpu);
        host.add_adapter(&switch(index, 8 + gpu), adapter, node, [state, "400 Gb/sec (4X NDR)"]);
    }
    for node in 0..2 {
        let adapter = (&*format!("mlx5_{node}"), 0x20 + node);
        host.add_adapter(
            &switch(8 + node, 0),
            adapter,
            node as i32,
            [ACTIVE, "100 Gb/sec (4X EDR)"],
        );
    }
    host.add_device(&switch(0, 20), 0x30, 0, [NVIDIA, "0x068000"]);
    host
}

#[test]
fn on_an_infiniband_host_each_gpu_gets_an_adapter_of_its_own_switch_and_its_sockets_cpus() {
    for gpus_a_switch in [1, 2] {
        let host = infiniband_host(gpus_a_switch, None);
        assert_eq!(host.choices(), [4, 5, 6, 7, 8, 9, 10, 11].map(|n| format!("mlx5_{n}:1")));
        let Placement { numa_node, cpus, .. } = host.placement(5);
        assert_eq!((numa_node, cpus), (Some(1), vec![4, 5, 6, 7, 12]));
    }
}

#[test]
fn a_gpu_whose_port_is_down_gets_the_next_nearest_that_are_as_fast() {
    assert_eq!(infiniband_host(2, Some(5)).choices()[4..6], ["mlx5_8:1", "mlx5_8:1"]);
    assert_eq!(infiniband_host(1, Some(5)).choices()[5], "mlx5_8:1,mlx5_10:1,mlx5_11:1");
}

#[test]
fn a_port_of_another_link_layer_is_not_chosen_however_near() {
    let host = infiniband_host(2, None);
    host.add_adapter(&switch(0, 0), ("roce", 0x40), 0, [ACTIVE, "400 Gb/sec (4X NDR)"]);
    assert_eq!(host.choices()[0], "roce:1");
    host.write("class/infiniband/roce/ports/1", &[("link_layer", "Ethernet")]);
    assert_eq!(host.choices()[..2], ["mlx5_4:1", "mlx5_5:1"]);
}

#[test]
fn on_an_efa_host_each_gpu_gets_its_share_of_the_adapters() {
    for (gpus_a_switch, adapters) in [(1, 32), (2, 16), (2, 4)] {
        let (host, name) = (Host::new(), |adapter| format!("rdmap{}s0", 79 + adapter));
        (0..8).for_each(|gpu| host.add_gpu(&switch(gpu / gpus_a_switch, gpu), gpu, gpu as i32 / 4));
        for adapter in 0..adapters {
            let gpu = adapter * 8 / adapters;
            let (bridges, port) =
                (switch(gpu / gpus_a_switch, 10 + adapter), [ACTIVE, "100 Gb/sec (4X EDR)"]);
            host.add_adapter(&bridges, (&name(adapter), 0x10 + adapter), gpu as i32 / 4, port);
        }
        let own = |gpu: usize| (gpu * adapters / 8..).take((adapters / 8).max(1));
        let listed = |gpu| Vec::from_iter(own(gpu).map(|it| name(it) + ":1")).join(",");
        assert_eq!(host.choices(), std::array::from_fn(listed), "{adapters} adapters");
    }
}

#[test]
fn a_virtual_machine_that_hides_its_bridges_still_spreads_the_gpus_and_pins_nothing() {
    let host = Host::new();
    (0..8).for_each(|gpu| host.add_gpu("pci0000:00", gpu, -1));
    assert_eq!(host.placement(3), Placement::default());
    for adapter in 0..4 {
        let port = [ACTIVE, "2.5 Gb/sec (1X SDR)"];
        host.add_adapter("pci0000:00", (&format!("a{adapter}"), 0x10 + adapter), -1, port);
    }
    assert_eq!(host.choices(), [0, 0, 1, 1, 2, 2, 3, 3].map(|n| format!("a{n}:1")));
    assert_eq!(host.placement(0x77), Placement::default(), "no GPU has that address");
}
