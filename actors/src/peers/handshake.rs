//! How two engines greet each other over TCP, and check each other (S6).
//!
//! Each side sends a preamble, proves the shared secret, and sends a `Hello`. All of it needs only
//! bytes, so it can be fuzzed.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::formatter::first_difference;
use crate::wire::WIRE_VERSIONS;
use crate::wire::codec::{Wire, append, parse};
use crate::wire::handshake::Attach;
pub(crate) use crate::wire::handshake::Hello;
use crate::{Authentication, Cause, Mismatch, Prover, Transport, Trial};

/// The preamble is this, then the oldest and the newest version. No release may change that form.
const MAGIC: [u8; 8] = *b"kvferry\n";
const MAX_STEP_BYTES: u32 = 1 << 20;

/// What two engines have learnt of each other, and agreed on.
pub(crate) struct Greeting {
    pub(crate) version: u16,
    pub(crate) theirs: Hello,
    pub(crate) transport: Transport,
}

pub(crate) async fn greet(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    address: SocketAddr,
    authentication: &Authentication,
    ours: &Hello,
    dialed: bool,
) -> Result<Greeting, Cause> {
    socket.write_all(&preamble()).await.map_err(lost)?;
    let mut magic = [0; MAGIC.len()];
    socket.read_exact(&mut magic).await.map_err(lost)?;
    if magic != MAGIC {
        return Err(Cause::Refused(format!(
            "{address} is not a kvferry engine; check the address"
        )));
    }
    let versions =
        socket.read_u16().await.map_err(lost)?..=socket.read_u16().await.map_err(lost)?;
    let version = newest_common(&versions).map_err(Cause::Mismatch)?;
    prove_secret(socket, authentication, dialed).await?;
    let theirs = swap(socket, ours).await?;
    let transport = agree(ours, &theirs)?;
    Ok(Greeting { version, theirs, transport })
}

/// The peer's `Attach`, or `None` if either side calls the connection a duplicate.
pub(crate) async fn attach(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ours: Attach,
) -> Result<Option<Attach>, Cause> {
    let theirs = swap(socket, &ours).await?;
    if ours.duplicate || theirs.duplicate {
        return Ok(None);
    }
    if ours.ucx.is_some() == theirs.ucx.is_some() { Ok(Some(theirs)) } else { Err(malformed()) }
}

pub(crate) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &WIRE_VERSIONS.start().to_be_bytes(), &WIRE_VERSIONS.end().to_be_bytes()].concat()
}

pub(crate) fn framed(step: &impl Wire) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(step, &mut bytes);
    [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()
}

pub(crate) async fn prove_secret(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    authentication: &Authentication,
    dialed: bool,
) -> Result<(), Cause> {
    let refused = |reason: &str| Cause::Refused(reason.into());
    let (ours, mut theirs) = (authentication.challenge().map_err(lost)?, [0; _]);
    socket.write_all(&ours).await.map_err(lost)?;
    socket.read_exact(&mut theirs).await.map_err(lost)?;
    let (dialer, listener) = if dialed { (&ours, &theirs) } else { (&theirs, &ours) };
    let Some(trial) = authentication.trial(dialer, listener).map_err(refused)? else {
        return Ok(());
    };
    let mut response = [0; _];
    if dialed {
        socket.write_all(&trial.response(Prover::Dialer)).await.map_err(lost)?;
    }
    socket.read_exact(&mut response).await.map_err(lost)?;
    let accepted = trial.accepts(if dialed { Prover::Listener } else { Prover::Dialer }, &response);
    if !dialed {
        let answer = if accepted { trial.response(Prover::Listener) } else { [0; _] };
        socket.write_all(&answer).await.map_err(lost)?;
    }
    if accepted { Ok(()) } else { Err(refused(Trial::FAILED)) }
}

fn newest_common(theirs: &RangeInclusive<u16>) -> Result<u16, Mismatch> {
    if let Some(version) = WIRE_VERSIONS.into_iter().rfind(|version| theirs.contains(version)) {
        return Ok(version);
    }
    let [ours, theirs] = [&WIRE_VERSIONS, theirs].map(|range| match (range.start(), range.end()) {
        (oldest, newest) if oldest == newest => oldest.to_string(),
        (oldest, newest) => format!("{oldest} to {newest}"),
    });
    Err(Mismatch { field: "wire version".into(), ours, theirs })
}

fn agree(ours: &Hello, theirs: &Hello) -> Result<Transport, Cause> {
    first_difference(&ours.model, &theirs.model).map_err(Cause::Mismatch)?;
    theirs.shard.check(&ours.model).map_err(|error| Cause::Refused(error.to_string()))?;
    let common = ours.transports.iter().find(|transport| theirs.transports.contains(transport));
    common.copied().ok_or_else(|| {
        let [ours, theirs] =
            [ours, theirs].map(|hello| hello.transports.first().map(ToString::to_string));
        let (ours, theirs) = (ours.unwrap_or_default(), theirs.unwrap_or_default());
        Cause::Mismatch(Mismatch { field: "transport".into(), ours, theirs })
    })
}

/// Sends one step, and reads the peer's.
pub(crate) async fn swap<T: Wire>(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ours: &T,
) -> Result<T, Cause> {
    let (framed, mut bytes) = (framed(ours), Vec::new());
    let (mut reader, mut writer) = tokio::io::split(socket);
    let read = async {
        let len = reader.read_u32().await?.min(MAX_STEP_BYTES);
        reader.take(len.into()).read_to_end(&mut bytes).await
    };
    tokio::try_join!(writer.write_all(&framed), read).map_err(lost)?;
    parse(&bytes).ok_or_else(malformed)
}

pub(crate) fn lost(error: impl ToString) -> Cause {
    Cause::PeerLost(format!("the handshake failed: {}", error.to_string()))
}

pub(crate) fn malformed() -> Cause {
    lost("the peer's part of it was cut short or malformed")
}
