//! This host's network interfaces.

use std::ffi::CStr;
use std::net::IpAddr;
use std::ptr;

/// Each address of each interface that has the `flag`.
pub(crate) fn interfaces(flag: libc::c_int) -> Vec<(String, IpAddr)> {
    let (mut first, mut found) = (ptr::null_mut(), Vec::new());
    // SAFETY: the list is only read, each address as its own family, before its one release (U3).
    unsafe {
        if libc::getifaddrs(&raw mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let at = entry.ifa_addr;
            let address: IpAddr = match at.as_ref().map(|address| address.sa_family.into()) {
                Some(libc::AF_INET) => {
                    (*at.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into()
                }
                Some(libc::AF_INET6) => (*at.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into(),
                _ => continue,
            };
            if entry.ifa_flags & flag.cast_unsigned() != 0 {
                // An alias is labelled as in `eth0:1`.
                let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
                found.extend(label.split(':').next().map(|name| (name.to_owned(), address)));
            }
        }
        libc::freeifaddrs(first);
    }
    found
}
