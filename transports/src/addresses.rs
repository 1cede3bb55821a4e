//! This host's addresses and ports, and other hosts' names.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::ops::RangeInclusive;

use tokio::sync::oneshot;

use crate::background::spawn_thread;
use crate::interfaces::interfaces;

/// Listens on `address`. If its port is 0, that is the first free one of `ports`.
pub fn listen(address: SocketAddr, ports: Option<&RangeInclusive<u16>>) -> io::Result<TcpListener> {
    let Some(ports) = ports.filter(|_| address.port() == 0) else {
        return TcpListener::bind(address);
    };
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let mut attempts = ports.clone().map(|port| TcpListener::bind((address.ip(), port)));
    attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken)).unwrap_or_else(|| {
        let (first, last) = (ports.start(), ports.end());
        let reason = format!("every port from {first} to {last} is taken, which is all that the range of ports allows");
        Err(io::Error::new(io::ErrorKind::AddrInUse, reason))
    })
}

/// Where other hosts are most likely to reach a socket that is bound to `bound`. For a wildcard that
/// is the address of the default route, or else of the first interface, or else loopback.
pub fn reachable_ip(bound: IpAddr) -> IpAddr {
    if !bound.is_unspecified() {
        return bound;
    }
    // A socket on `::` also takes IPv4.
    let is_usable = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => bound.is_ipv6() && !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    // These are reserved for documents, so only a default route leads to them.
    let elsewhere: [IpAddr; 2] =
        [Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(), [203, 0, 113, 1].into()];
    let routed = elsewhere.into_iter().filter_map(|ip| ip_towards((ip, 9).into()).ok());
    let listed = std::iter::once_with(|| interfaces(libc::IFF_RUNNING)).flatten().map(|(_, ip)| ip);
    routed.chain(listed).find(is_usable).unwrap_or(match bound {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    })
}

/// Connecting a UDP socket sends nothing, and has the kernel look the route up.
fn ip_towards(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// Looks a name up on a thread of its own, which keeps `permit`. The lookup cannot be cancelled, so
/// nothing waits for that thread.
pub async fn resolve(
    (host, port): (String, u16),
    permit: impl Send + 'static,
) -> io::Result<Vec<SocketAddr>> {
    let (reply, resolved) = oneshot::channel();
    spawn_thread("resolve", move || {
        let _ = reply.send((host, port).to_socket_addrs().map(Vec::from_iter));
        drop(permit);
    })?;
    resolved.await.map_err(io::Error::other)?
}
