//! How two engines meet over TCP, check each other (S6), and swap UCX addresses.
//!
//! Each side sends a preamble, proves the shared secret, then sends a `Hello` and an `Attach`.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::{Invitation, ProcessIdentity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::connection::{Connection, PeerInfo};
use super::driver::Core;
use super::peer::Peer;
use crate::formatter::first_difference;
use crate::protocol::{WIRE_VERSIONS, decode, encode};
use crate::{Admission, Cause, Mismatch, Model, Prover, Shard, Transport, Trial};

/// With the oldest and newest version after it, this is the one thing that no release may change.
const MAGIC: [u8; 8] = *b"kvferry\n";
const MAX_STEP_BYTES: u32 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) incarnation: u64,
    pub(crate) port: u16,
    pub(crate) model: Arc<Model>,
    pub(crate) shard: Shard,
    pub(crate) process: Option<ProcessIdentity>,
    pub(crate) checksums: bool,
    /// The transports that it accepts, best first.
    pub(crate) transports: Vec<Transport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Attach {
    /// Two engines may dial each other at once. The one with the lower incarnation keeps the first
    /// connection, and sets this on any other.
    pub(crate) duplicate: bool,
    pub(crate) ucx: Option<Invitation>,
}

/// Returns the peer's incarnation. Its connection is in the directory, or about to be.
pub(super) async fn meet(
    core: &Rc<Core>,
    mut socket: TcpStream,
    dialed: bool,
) -> Result<u64, Cause> {
    socket.set_nodelay(true).map_err(lost)?;
    let address = socket.peer_addr().map_err(lost)?;
    let ours = own_hello(core);
    let admission = &core.settings().admission;
    let (theirs, transport) = greet(&mut socket, address, admission, &ours, dialed).await?;
    let decides = ours.incarnation < theirs.incarnation;
    let reservation = decides.then(|| core.directory.reserve(theirs.incarnation));
    let duplicate = matches!(reservation, Some(None));
    let processes = ours.process.zip(theirs.process).filter(|_| transport == Transport::Ucx);
    let neighbour = processes.as_ref().is_none_or(|(own, peer)| own.shares_host_with(peer));
    let needs_ucx = transport == Transport::Ucx && !duplicate;
    let doorway = if needs_ucx { core.network.doorway(neighbour).map_err(lost)? } else { None };
    let ucx = doorway.as_ref().map(|doorway| doorway.invitation());
    let Some(attach) = attach(&mut socket, Attach { duplicate, ucx }).await? else {
        return Ok(theirs.incarnation);
    };

    let peer = PeerInfo {
        incarnation: theirs.incarnation,
        address: SocketAddr::new(address.ip(), theirs.port),
        shard: theirs.shard,
        transport,
        checksums: ours.checksums || theirs.checksums,
        exit: processes.and_then(|(own, peer)| own.watch(&peer)).map(Rc::new),
    };
    let link = core.network.open(socket, doorway.zip(attach.ucx)).map_err(lost)?;
    let connection = Connection::new(link, peer);
    Peer::launch(core, &connection);
    core.directory.insert(core, connection, dialed);
    Ok(theirs.incarnation)
}

/// Everything up to the `Hello`s. Like `attach`, it needs only bytes, so it can be fuzzed.
pub(crate) async fn greet(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    address: SocketAddr,
    admission: &Admission,
    ours: &Hello,
    dialed: bool,
) -> Result<(Hello, Transport), Cause> {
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
    check_versions(&versions).map_err(Cause::Mismatch)?;
    prove_secret(socket, admission, dialed).await?;
    let theirs = swap(socket, ours).await?;
    let transport = agree(ours, &theirs)?;
    Ok((theirs, transport))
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

pub(crate) fn framed(step: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(step, &mut bytes);
    [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()
}

pub(crate) async fn prove_secret(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    admission: &Admission,
    dialed: bool,
) -> Result<(), Cause> {
    let refused = |reason: &str| Cause::Refused(reason.into());
    let (ours, mut theirs) = (admission.challenge().map_err(lost)?, [0; _]);
    socket.write_all(&ours).await.map_err(lost)?;
    socket.read_exact(&mut theirs).await.map_err(lost)?;
    let (dialer, listener) = if dialed { (&ours, &theirs) } else { (&theirs, &ours) };
    let Some(trial) = admission.trial(dialer, listener).map_err(refused)? else { return Ok(()) };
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

fn check_versions(theirs: &RangeInclusive<u16>) -> Result<(), Mismatch> {
    if WIRE_VERSIONS.into_iter().any(|version| theirs.contains(&version)) {
        return Ok(());
    }
    let [ours, theirs] = [&WIRE_VERSIONS, theirs].map(|range| match (range.start(), range.end()) {
        (oldest, newest) if oldest == newest => oldest.to_string(),
        (oldest, newest) => format!("{oldest} to {newest}"),
    });
    Err(Mismatch { field: "wire version".into(), ours, theirs })
}

fn own_hello(core: &Core) -> Hello {
    let settings = core.settings();
    let ucx = core.has_ucx.then_some(Transport::Ucx);
    let tcp = (settings.transport != Some(Transport::Ucx)).then_some(Transport::Tcp);
    Hello {
        incarnation: core.shared.incarnation,
        port: core.shared.address.port(),
        model: Arc::clone(&settings.model),
        shard: settings.shard.clone(),
        process: ProcessIdentity::own(),
        checksums: settings.checksums,
        transports: ucx.into_iter().chain(tcp).collect(),
    }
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

async fn swap<T: Serialize + DeserializeOwned>(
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
    decode(&bytes).ok_or_else(malformed)
}

fn lost(error: impl ToString) -> Cause {
    Cause::PeerLost(format!("the handshake failed: {}", error.to_string()))
}

fn malformed() -> Cause {
    lost("the peer's part of it was cut short or malformed")
}
