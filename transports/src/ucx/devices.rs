//! The network devices that UCX may use, unless the user has named them.
//!
//! By default, UCX takes the TCP interface that claims the best speed, even one that no peer can
//! reach, such as a container bridge. Peers are known to reach the one that the engine listens on.

use std::env;
use std::net::IpAddr;

use crate::error::AbsentDevices;
use crate::interfaces::interfaces;
use crate::topology::rdma_ports;

impl AbsentDevices {
    /// UCX only logs this, and goes on without a network. `known` are the devices that it uses.
    pub(super) fn find(configured: Option<&str>, known: &[&str]) -> Option<Self> {
        let (setting, named) = match configured {
            Some(named) => ("`Config::net_devices`", named.into()),
            None => ("UCX_NET_DEVICES", env::var("UCX_NET_DEVICES").ok()?),
        };
        let mut present: Vec<_> =
            interfaces(libc::IFF_RUNNING).into_iter().map(|(name, _)| name).collect();
        present.extend(rdma_ports());
        present.sort();
        present.dedup();
        Self::among(setting, &named, present, known)
    }

    fn among(
        setting: &'static str,
        named: &str,
        present: Vec<String>,
        known: &[&str],
    ) -> Option<Self> {
        // Later versions of UCX take exclusions and patterns, which are left for UCX to check.
        if named.contains(['^', '[', '*']) {
            return None;
        }
        let exists = |name: &str| {
            let is = |device: &str| device == name || device.split(':').next() == Some(name);
            name == "all" || present.iter().any(|it| is(it)) || known.iter().any(|it| is(it))
        };
        let names = named.split(',').filter(|name| !name.is_empty());
        let absent: Vec<_> = names.clone().filter(|name| !exists(name)).map(Into::into).collect();
        let all = absent.len() == names.count();
        (!absent.is_empty()).then_some(Self { setting, absent, present, all })
    }
}

/// A value for `UCX_NET_DEVICES`, or `None` to let UCX use all. `nearest` are the RDMA ports to use,
/// unless it is empty.
pub(super) fn for_address(listen: IpAddr, nearest: &[String]) -> Option<String> {
    if listen.to_canonical().is_loopback() {
        return Some("lo".into());
    }
    let mut devices = if nearest.is_empty() { rdma_ports() } else { nearest.to_vec() };
    match interface_with(listen.to_canonical()) {
        Some(interface) => devices.push(interface),
        None if nearest.is_empty() => return None,
        None => devices.extend(interfaces(libc::IFF_RUNNING).into_iter().map(|(name, _)| name)),
    }
    devices.sort();
    devices.dedup();
    Some(devices.join(","))
}

fn interface_with(wanted: IpAddr) -> Option<String> {
    interfaces(libc::IFF_UP)
        .into_iter()
        .rfind(|&(_, address)| address == wanted)
        .map(|(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_names_its_interface_and_a_wildcard_none() {
        assert_eq!(interface_with([127, 0, 0, 1].into()).as_deref(), Some("lo"));
        assert_eq!(for_address([127, 0, 0, 2].into(), &[]).as_deref(), Some("lo"));
        assert_eq!(for_address([0; 4].into(), &[]), None);
        let near = for_address([0; 4].into(), &["mlx5_3:1".into()]).unwrap();
        assert!(
            ["lo", "mlx5_3:1"].iter().all(|it| near.split(',').any(|name| name == *it)),
            "{near}"
        );
    }

    #[test]
    fn only_plain_names_that_nothing_has_are_absent() {
        let find = |named| {
            let present = vec!["lo".into(), "mlx5_0:1".into()];
            let found = AbsentDevices::among("", named, present, &["virtual0"])?;
            Some((found.absent.join(","), found.all))
        };
        for fine in ["", "all", "lo,mlx5_0:1", "mlx5_0", "virtual0", "^eth9", "mlx5_[0-3]:1"] {
            assert_eq!(find(fine), None, "{fine}");
        }
        assert_eq!(find("lo,mlx5_0:2"), Some(("mlx5_0:2".into(), false)));
        assert_eq!(find("eth9,l,"), Some(("eth9,l".into(), true)));
    }
}
