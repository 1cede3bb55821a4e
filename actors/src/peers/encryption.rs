//! The first step of a handshake, which puts TLS on the socket if this end has certificates.

use std::net::SocketAddr;

use kvferry_transports::Network;
use kvferry_transports::tls::{MaybeTls, TlsError};
use tokio::net::TcpStream;

use super::handshake::{Failure, MAGIC, lost, needs_tls};
use crate::credentials::Credentials;
use crate::ledger::Refusal;

pub(super) async fn secure(
    socket: TcpStream,
    address: SocketAddr,
    credentials: &Credentials,
    dialed: bool,
) -> Result<MaybeTls, Failure> {
    Network::prepare(&socket).map_err(lost)?;
    let mut socket = MaybeTls::plain(socket);
    let Some(identity) = &credentials.tls else { return Ok(socket) };
    // A listener has the peer's first bytes by now. An HTTP probe is no fault in the credentials.
    let mut first = [0; MAGIC.len()];
    let is_stranger = !dialed
        && socket.get_ref().peek(&mut first).await.is_ok_and(|len| first[..len] != MAGIC[..len]);
    let handshake = async {
        socket.start_tls(identity, dialed)?;
        socket.handshake(&if dialed { Vec::new() } else { needs_tls() }).await
    };
    handshake.await.map_err(|error| {
        let refusal = match error {
            TlsError::Certificate(_) => Refusal::Certificate,
            TlsError::NotTls if !is_stranger => Refusal::Tls,
            TlsError::NotTls | TlsError::Protocol(_) => Refusal::Protocol,
            TlsError::Socket(_) => return lost(error).into(),
        };
        // The listener's warning has the address in a field, so that repeats look alike.
        Failure::refused(
            refusal,
            if dialed { format!("{address}: {error}") } else { error.to_string() },
        )
    })
}
