//! The network devices that UCX may use, unless the user has named them.
//!
//! Left alone, UCX takes the TCP interface that claims the best speed, even one that no peer can
//! reach, such as a container bridge. Peers are known to reach the one that the engine listens on.

use std::ffi::CStr;
use std::net::IpAddr;
use std::path::Path;
use std::{fs, ptr};

const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// A value for `UCX_NET_DEVICES`, or `None` if `listen` names no interface, as 0.0.0.0 does.
pub(super) fn for_address(listen: IpAddr) -> Option<String> {
    if listen.to_canonical().is_loopback() {
        return Some("lo".into());
    }
    let mut devices = rdma_ports();
    devices.push(interface_with(listen.to_canonical())?);
    Some(devices.join(","))
}

/// The active ones, as UCX names them.
pub(super) fn rdma_ports() -> Vec<String> {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut active = Vec::new();
    for device in list(Path::new(RDMA_DEVICES)) {
        for port in list(&device.path().join("ports")) {
            if fs::read_to_string(port.path().join("state")).is_ok_and(|it| it.contains("ACTIVE")) {
                active.push(format!(
                    "{}:{}",
                    device.file_name().display(),
                    port.file_name().display()
                ));
            }
        }
    }
    active
}

fn interface_with(wanted: IpAddr) -> Option<String> {
    let (mut first, mut found) = (ptr::null_mut(), None);
    // SAFETY: the list is only read, each address as its own family, before its one release (U3).
    unsafe {
        (libc::getifaddrs(&raw mut first) == 0).then_some(())?;
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let at = entry.ifa_addr;
            let address: IpAddr = match at.as_ref().map(|address| address.sa_family.into()) {
                Some(libc::AF_INET) => {
                    (*at.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into()
                }
                Some(libc::AF_INET6) => (*at.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into(),
                _ => continue,
            };
            if address == wanted {
                // An alias is labelled as in `eth0:1`.
                let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
                found = label.split(':').next().map(str::to_owned);
            }
        }
        libc::freeifaddrs(first);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_names_its_interface_and_a_wildcard_none() {
        assert_eq!(interface_with([127, 0, 0, 1].into()).as_deref(), Some("lo"));
        assert_eq!(for_address([127, 0, 0, 2].into()).as_deref(), Some("lo"));
        assert_eq!(for_address([0; 4].into()), None);
    }
}
