//! The transports and devices that a UCX context found, and what follows from them.

use std::fmt;

/// What a context may use.
#[derive(Debug, Default)]
pub struct Inventory {
    /// Pairs such as `rc_mlx5` and `mlx5_0:1`, in UCX's order.
    resources: Vec<(String, String)>,
    /// A bit for each memory domain that an RDMA transport uses.
    pub(super) rdma_domains: u64,
}

impl Inventory {
    /// How the names of UCX's RDMA transports begin.
    pub const RDMA: &[&str] = &["rc_", "dc_", "ud_", "srd"];

    /// Reads `ucp_context_print_info`, the only place where UCX 1.13 reports its resources.
    pub(super) fn read(report: &str) -> Self {
        let lines =
            report.lines().filter(|line| line.split_whitespace().nth(1) == Some("resource"));
        let mut inventory = Self::default();
        for words in lines.map(|line| line.split_whitespace()) {
            let resource = words.clone().last().and_then(|last| last.split_once('/'));
            let Some((transport, device)) = resource else { continue };
            let domain =
                words.skip_while(|&word| word != "md").nth(1).and_then(|it| it.parse().ok());
            if Self::RDMA.iter().any(|prefix| transport.starts_with(prefix)) {
                inventory.rdma_domains |= domain.and_then(|it| 1_u64.checked_shl(it)).unwrap_or(0);
            }
            inventory.resources.push((transport.into(), device.into()));
        }
        inventory
    }

    /// The distinct devices of the transports whose names start with one of these prefixes.
    pub fn devices_of(&self, transports: &[&str]) -> Vec<&str> {
        let mut devices = Vec::new();
        for (transport, device) in &self.resources {
            let wanted = transports.iter().any(|prefix| transport.starts_with(prefix));
            if wanted && !devices.contains(&&**device) {
                devices.push(device);
            }
        }
        devices
    }

    /// Whether some transport's name starts with one of these prefixes.
    pub fn has(&self, transports: &[&str]) -> bool {
        !self.devices_of(transports).is_empty()
    }

    /// Its transports that are known to use no network.
    pub(super) fn within_host(&self) -> Vec<&str> {
        let known = "self sysv posix cma knem xpmem cuda_copy cuda_ipc gdr_copy".split(' ');
        known.filter(|name| self.resources.iter().any(|(found, _)| found == name)).collect()
    }

    /// Whether peers on this host can map what UCX allocates.
    pub fn has_shared_memory(&self) -> bool {
        self.has(&["sysv", "posix"])
    }
}

impl fmt::Display for Inventory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut transports: Vec<(&str, Vec<&str>)> = Vec::new();
        for (transport, device) in &self.resources {
            match transports.iter_mut().find(|(known, _)| known == transport) {
                Some((_, devices)) => devices.push(device),
                None => transports.push((transport, vec![device])),
            }
        }
        let describe = |(transport, devices): (&str, Vec<&str>)| match &devices[..] {
            ["memory" | "memory0" | "cuda"] => transport.to_owned(),
            _ => format!("{transport} ({})", devices.join(", ")),
        };
        f.write_str(&transports.into_iter().map(describe).collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::Inventory;

    #[test]
    fn resources_are_read_and_grouped_by_transport() {
        let inventory = Inventory::read(
            "#            md 2  :  component 3  sysv\n\
             #      resource 0  :  md 1  dev 0  flags -- tcp/eth0\n\
             #      resource 1  :  md 1  dev 1  flags -- tcp/lo\n\
             #      resource 2  :  md 2  dev 2  flags -- sysv/memory\n\
             #      resource 3  :  md 4  dev 3  flags -- rc_verbs/mlx5_0:1\n\
             #      resource 10 :  md 4  dev 3  flags -- rc_mlx5/mlx5_0:1\n",
        );
        let listed = "tcp (eth0, lo), sysv, rc_verbs (mlx5_0:1), rc_mlx5 (mlx5_0:1)";
        assert_eq!(inventory.to_string(), listed);
        assert_eq!(inventory.devices_of(&["rc_"]), ["mlx5_0:1"]);
        assert_eq!(inventory.rdma_domains, 1 << 4);
        assert!(inventory.has_shared_memory() && !inventory.has(&["dc_", "cuda"]));
    }
}
