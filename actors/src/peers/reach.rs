//! Opens a TCP connection to an address, which may be a name.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::addresses::resolve;
use kvferry_transports::machine::RAISE_DESCRIPTORS;
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::handshake::{Failure, GREETING_TIMEOUT, unanswered};
use crate::{Address, Cause, limits};

/// The least time that each of a name's addresses gets. It outlasts one lost SYN.
const LEAST_TIMEOUT: Duration = Duration::from_secs(2);

/// Bounds the threads that look names up (S8).
pub(super) struct Resolver(Arc<Semaphore>);

impl Default for Resolver {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(limits::NAME_LOOKUPS)))
    }
}

impl Resolver {
    /// Nothing is cached, so a name that has moved is followed after any failure. Its addresses are
    /// tried in the system's order.
    pub(super) async fn connect(&self, address: &Address) -> Result<TcpStream, Failure> {
        let found = self.resolve(address).await?;
        let patience = LEAST_TIMEOUT.max(GREETING_TIMEOUT / found.len().max(1) as u32);
        let mut failure = unresolved(address, &io::ErrorKind::NotFound.into());
        for at in found {
            failure = match timeout(patience, TcpStream::connect(at)).await {
                Ok(Ok(socket)) => return Ok(socket),
                Ok(Err(error)) => cannot_connect(address, at, &error),
                Err(_) => unanswered(address).into(),
            };
        }
        Err(failure)
    }

    async fn resolve(&self, address: &Address) -> Result<Vec<SocketAddr>, Failure> {
        let name = match address {
            Address::Ip(address) => return Ok(vec![*address]),
            Address::Name(name, port) => (name.to_string(), *port),
        };
        let lookup = async { resolve(name, Arc::clone(&self.0).acquire_owned().await).await };
        let late =
            |_| Cause::PeerLost(format!("{address} was not resolved in time; check the DNS"));
        let found = timeout(GREETING_TIMEOUT, lookup).await.map_err(late)?;
        found.map_err(|error| unresolved(address, &error))
    }
}

fn unresolved(address: &Address, error: &io::Error) -> Failure {
    Failure::unreachable(format!("cannot resolve {address}: {error}; check the name and the DNS"))
}

fn cannot_connect(address: &Address, at: SocketAddr, error: &io::Error) -> Failure {
    let remedy = match at.ip().to_canonical() {
        _ if Errno::from_io_error(error) == Some(Errno::MFILE) => RAISE_DESCRIPTORS,
        ip if ip.is_unspecified() => "that means this host, so hint at the source's own address",
        ip if ip.is_loopback() => "is it running, and on this host?",
        _ => "is it running, and does it listen beyond loopback (`Config::listen`)?",
    };
    let resolved = if *address == at.into() { String::new() } else { format!(" at {at}") };
    Failure::unreachable(format!("cannot connect to {address}{resolved}: {error}; {remedy}"))
}
