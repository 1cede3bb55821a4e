//! How a rank and rank 0 check each other, before either says what job it is of.

use std::time::Instant;

use kvferry_actors::credentials::Credentials;
use kvferry_actors::{Prover, Trial};

use super::GroupError;
use super::channel::Channel;

/// The magic, the version and the challenge are sent before the peer's version is known, so no
/// release may change their form.
const MAGIC: [u8; 7] = *b"kvgroup";
/// Ranks that have TLS send this alone, and all the rest inside TLS.
const TLS_MAGIC: [u8; 7] = *b"kvgrtls";
/// The newest version that this release speaks. Two ranks use the lower of their versions, so no
/// version is refused.
const VERSION: u8 = 1;

pub(super) const STRANGER: &str = "the other end is not a rank of this job; check the address";
const ONE_HAS_TLS: &str = "only one side has TLS; give every rank the KVFERRY_TLS_* variables";

pub(super) fn handshake(
    channel: &mut Channel,
    credentials: &Credentials,
    own: Prover,
    by: Instant,
) -> Result<(), GroupError> {
    let dialed = matches!(own, Prover::Dialer);
    // A local socket admits only its own user, and leaves no host.
    if let Some(identity) = credentials.tls.as_ref().filter(|_| channel.local_ip().is_some()) {
        channel.write(&TLS_MAGIC, by)?;
        expect(channel, TLS_MAGIC, by)?;
        channel.start_tls(identity, dialed, by)?;
    }
    let ours = credentials.authentication.challenge();
    let ours = ours.map_err(|error| GroupError::Rendezvous(error.to_string()))?;
    channel.write(&[&MAGIC[..], &[VERSION], &ours].concat(), by)?;
    expect(channel, MAGIC, by)?;
    let [_their_version] = channel.read_array(by)?;
    let theirs = channel.read_array(by)?;
    let (dialer, listener) = if dialed { (&ours, &theirs) } else { (&theirs, &ours) };
    let trial = credentials.authentication.trial(dialer, listener).map_err(refused)?;
    let Some(trial) = trial else { return Ok(()) };
    let accepted = if dialed {
        channel.write(&trial.response(own), by)?;
        trial.accepts_answer(&channel.read_array(by)?)
    } else {
        let answer = trial.answer(&channel.read_array(by)?);
        channel.write(&answer.unwrap_or_default(), by)?;
        answer.is_some()
    };
    if accepted { Ok(()) } else { Err(refused(Trial::FAILED)) }
}

fn expect(channel: &mut Channel, magic: [u8; 7], by: Instant) -> Result<(), GroupError> {
    if channel.is_another_users() {
        return Err(refused(STRANGER));
    }
    match channel.read_array(by)? {
        theirs if theirs == magic => Ok(()),
        MAGIC | TLS_MAGIC => Err(refused(ONE_HAS_TLS)),
        _ => Err(refused(STRANGER)),
    }
}

fn refused(reason: &str) -> GroupError {
    GroupError::Refused(reason.into())
}
