//! How two engines greet each other over TCP, and check each other (S6).
//!
//! Each side sends a preamble, proves the shared secret, and sends a `Hello`. All of it needs only
//! bytes, so it can be fuzzed.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::formatter::first_difference;
use crate::ledger::Refusal;
use crate::wire::WIRE_VERSIONS;
use crate::wire::codec::{Wire, append, parse};
use crate::wire::handshake::Attach;
pub(crate) use crate::wire::handshake::Hello;
use crate::{Authentication, Cause, Mismatch, Prover, Transport, Trial};

/// The preamble is this, then the oldest and the newest version. No release may change that form.
pub(super) const MAGIC: [u8; 8] = *b"kvferry\n";
/// The versions with which an engine that needs TLS answers a peer that has none.
const ONLY_TLS: RangeInclusive<u16> = u16::MAX..=u16::MAX;
/// How a TLS handshake begins.
const TLS_RECORD: [u8; 2] = [0x16, 3];
const MAX_STEP_BYTES: u32 = 1 << 20;
/// How long anyone may take to say something, and again to be admitted.
pub(super) const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

const LACKS_TLS: &str = "the peer uses TLS and this end does not; give it certificates too, with \
                         KVFERRY_TLS_CERTIFICATE, KVFERRY_TLS_KEY and KVFERRY_TLS_AUTHORITY";

/// Why no connection was made.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) cause: Cause,
    /// Whether the peer was slow or cut the handshake short, which load alone can explain.
    pub(super) is_transient: bool,
    /// What the ledger counts it as, if a handshake had begun.
    pub(super) refusal: Refusal,
}

impl Failure {
    pub(super) fn refused(refusal: Refusal, reason: impl Into<String>) -> Self {
        Self { cause: Cause::Refused(reason.into()), is_transient: false, refusal }
    }

    pub(super) fn unreachable(reason: String) -> Self {
        Self { is_transient: false, ..Cause::PeerLost(reason).into() }
    }
}

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        let is_transient = matches!(cause, Cause::PeerLost(_));
        let refusal = if is_transient { Refusal::Incomplete } else { Refusal::Mismatch };
        Self { cause, is_transient, refusal }
    }
}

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
) -> Result<Greeting, Failure> {
    socket.write_all(&preamble()).await.map_err(lost)?;
    greet_after_preamble(socket, address, authentication, ours, dialed).await
}

pub(super) async fn greet_after_preamble(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    address: SocketAddr,
    authentication: &Authentication,
    ours: &Hello,
    dialed: bool,
) -> Result<Greeting, Failure> {
    let version = admit(socket, address, authentication, dialed).await?;
    if let Some(feature) = ours.beyond_version_1().filter(|_| version == 1) {
        let reason = format!("{address} speaks wire version 1, which lacks {feature}; upgrade it");
        return Err(Failure::refused(Refusal::Mismatch, reason));
    }
    let theirs = swap(socket, ours).await?;
    let transport = agree(ours, &theirs)?;
    Ok(Greeting { version, theirs, transport })
}

/// The steps between our preamble and the `Hello`s. Returns the wire version.
pub(super) async fn admit(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    address: SocketAddr,
    authentication: &Authentication,
    dialed: bool,
) -> Result<u16, Failure> {
    let mut magic = [0; MAGIC.len()];
    socket.read_exact(&mut magic).await.map_err(lost)?;
    if magic.starts_with(&TLS_RECORD) {
        return Err(Failure::refused(Refusal::Tls, LACKS_TLS));
    }
    if magic != MAGIC {
        let reason = format!("{address} is not a kvferry engine; check the address");
        return Err(Failure::refused(Refusal::Protocol, reason));
    }
    let versions =
        socket.read_u16().await.map_err(lost)?..=socket.read_u16().await.map_err(lost)?;
    if versions == ONLY_TLS {
        return Err(Failure::refused(Refusal::Tls, LACKS_TLS));
    }
    let version = newest_common(&versions).map_err(Cause::Mismatch)?;
    prove_secret(socket, authentication, dialed).await.map(|()| version)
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
    preamble_of(&WIRE_VERSIONS)
}

/// A preamble that every release refuses, and that later ones know the meaning of.
pub(super) fn needs_tls() -> Vec<u8> {
    preamble_of(&ONLY_TLS)
}

fn preamble_of(versions: &RangeInclusive<u16>) -> Vec<u8> {
    [&MAGIC[..], &versions.start().to_be_bytes(), &versions.end().to_be_bytes()].concat()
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
) -> Result<(), Failure> {
    let refused = |reason: &str| Failure::refused(Refusal::Secret, reason);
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
    let accepted = if dialed {
        trial.accepts_answer(&response)
    } else {
        let answer = trial.answer(&response);
        socket.write_all(&answer.unwrap_or_default()).await.map_err(lost)?;
        answer.is_some()
    };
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
    let (mut reader, mut writer) = tokio::io::split(socket);
    Ok(tokio::try_join!(send(&mut writer, ours), receive(&mut reader))?.1)
}

pub(super) async fn send(
    to: &mut (impl AsyncWrite + Unpin),
    step: &impl Wire,
) -> Result<(), Cause> {
    to.write_all(&framed(step)).await.map_err(lost)
}

pub(super) async fn receive<T: Wire>(from: &mut (impl AsyncRead + Unpin)) -> Result<T, Cause> {
    let (len, mut bytes) = (from.read_u32().await.map_err(lost)?.min(MAX_STEP_BYTES), Vec::new());
    from.take(len.into()).read_to_end(&mut bytes).await.map_err(lost)?;
    parse(&bytes).ok_or_else(malformed)
}

/// Bounds a part of the handshake, and names the peer if that part is cut short.
pub(super) async fn within<T, E: Into<Failure>>(
    limit: Duration,
    address: SocketAddr,
    part: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    let ended = timeout(limit, part).await.map_err(|_| unanswered(address))?;
    ended.map_err(|failure| match failure.into() {
        Failure { cause: Cause::PeerLost(why), .. } => {
            Cause::PeerLost(format!("{address}: {why}")).into()
        }
        other => other,
    })
}

pub(super) fn unanswered(address: impl Display) -> Cause {
    Cause::PeerLost(format!(
        "{address} did not answer in time; check that it is not stopped or overloaded, and that no \
         firewall drops its port"
    ))
}

pub(crate) fn lost(error: impl ToString) -> Cause {
    Cause::PeerLost(format!("the handshake failed: {}", error.to_string()))
}

pub(crate) fn malformed() -> Cause {
    lost("the peer's part of it was cut short or malformed")
}
