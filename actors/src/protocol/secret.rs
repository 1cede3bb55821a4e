//! Authentication by a shared secret, proved both ways by challenge and response.
//!
//! Each side sends a challenge. The dialer proves itself first, so a stranger who merely connects
//! gets nothing to guess the secret from. The listener answers under whichever of its secrets the
//! dialer used, which lets a cluster change its secret one rank at a time.

use std::net::IpAddr;
use std::{fmt, io};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::Error;

const MIN_SECRET_BYTES: usize = 16;

/// Whether its sender has a secret, then 32 random bytes.
type Challenge = [u8; 33];
/// An HMAC-SHA256 of both challenges.
type Response = [u8; 32];

/// Whom a listener admits.
#[derive(Clone)]
pub enum Authentication {
    /// Whoever reaches it, which must then be on loopback.
    Loopback,
    /// Whoever reaches it, on any address.
    Anyone,
    /// Whoever knows one of these secrets. It dials with the first.
    Secrets(Vec<Vec<u8>>),
}

/// The end of a connection that gives a response.
#[derive(Debug, Clone, Copy)]
pub enum Prover {
    /// The one that connected.
    Dialer,
    /// The one that accepted.
    Listener,
}

/// The two challenges of one connection, under each secret.
pub struct Trial(Vec<Hmac<Sha256>>);

impl Authentication {
    /// Refuses a weak secret, and the lack of a secret on any address but loopback.
    pub fn check(&self, address: IpAddr) -> Result<(), Error> {
        match self {
            Self::Secrets(all) if all.iter().any(|it| it.len() < MIN_SECRET_BYTES) => {
                Err(Error::Config(format!(
                    "the shared secret needs at least {MIN_SECRET_BYTES} bytes; make one with \
                 `openssl rand -hex 32`"
                )))
            }
            Self::Loopback if !address.to_canonical().is_loopback() => Err(Error::Config(format!(
                "{address} is not loopback, so it needs a shared secret or TLS; set KVFERRY_SECRET \
                 to the same value on every rank, or KVFERRY_INSECURE=1 to admit anyone"
            ))),
            _ => Ok(()),
        }
    }

    /// A fresh challenge.
    pub fn challenge(&self) -> io::Result<Challenge> {
        let mut challenge = [u8::from(matches!(self, Self::Secrets(_))); _];
        getrandom::fill(&mut challenge[1..])
            .map_err(|error| io::Error::other(error.to_string()))?;
        Ok(challenge)
    }

    /// `None` if neither side has a secret. The error says what to change.
    pub fn trial(
        &self,
        dialer: &Challenge,
        listener: &Challenge,
    ) -> Result<Option<Trial>, &'static str> {
        match (self, dialer[0], listener[0]) {
            (Self::Secrets(secrets), 1, 1) => {
                let macs = secrets.iter().filter_map(|secret| Hmac::new_from_slice(secret).ok());
                let macs = macs.map(|mac: Hmac<_>| mac.chain_update(dialer).chain_update(listener));
                Some(Trial(macs.collect()))
                    .filter(|it| !it.0.is_empty())
                    .map(Some)
                    .ok_or(Trial::FAILED)
            }
            (Self::Loopback | Self::Anyone, 0, 0) => Ok(None),
            _ => Err(
                "only one side has a shared secret; give both the same KVFERRY_SECRET or secret file",
            ),
        }
    }
}

impl fmt::Debug for Authentication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loopback => "Loopback",
            Self::Anyone => "Anyone",
            Self::Secrets(_) => "Secrets(..)",
        })
    }
}

impl Trial {
    /// The error message for a wrong response.
    pub const FAILED: &str =
        "the shared secrets differ; give both sides the same KVFERRY_SECRET or secret file";

    /// The response of `prover` under the first secret.
    pub fn response(&self, prover: Prover) -> Response {
        of(&self.0[0], prover).finalize().into_bytes().into()
    }

    /// The listener's answer, if it accepts the dialer's response. It compares in constant time.
    pub fn answer(&self, response: &Response) -> Option<Response> {
        let mac =
            self.0.iter().find(|mac| of(mac, Prover::Dialer).verify_slice(response).is_ok())?;
        Some(of(mac, Prover::Listener).finalize().into_bytes().into())
    }

    /// Whether the dialer accepts the listener's answer.
    pub fn accepts_answer(&self, answer: &Response) -> bool {
        of(&self.0[0], Prover::Listener).verify_slice(answer).is_ok()
    }
}

fn of(mac: &Hmac<Sha256>, prover: Prover) -> Hmac<Sha256> {
    mac.clone().chain_update([prover as u8])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(byte: u8) -> Authentication {
        Authentication::Secrets(vec![vec![byte; 16]])
    }

    #[test]
    fn a_response_fits_one_secret_one_connection_and_one_direction() {
        let [dialer, listener, later] = [(); 3].map(|()| secret(1).challenge().unwrap());
        let trial = |byte, listener| secret(byte).trial(&dialer, listener).unwrap().unwrap();
        let response = trial(1, &listener).response(Prover::Dialer);
        assert!(trial(1, &listener).answer(&response).is_some());
        assert!(trial(2, &listener).answer(&response).is_none());
        assert!(trial(1, &later).answer(&response).is_none());
        assert!(!trial(1, &listener).accepts_answer(&response));
    }

    #[test]
    fn ranks_that_are_one_step_apart_in_a_rotation_admit_each_other() {
        let [dialer, listener] = [(); 2].map(|()| secret(1).challenge().unwrap());
        let steps = [&[1][..], &[1, 2], &[2, 1], &[2]].map(|bytes| {
            let secrets = Authentication::Secrets(bytes.iter().map(|&it| vec![it; 16]).collect());
            secrets.trial(&dialer, &listener).unwrap().unwrap()
        });
        let admits = |from: usize, to: usize| {
            let answer = steps[to].answer(&steps[from].response(Prover::Dialer));
            answer.is_some_and(|answer| steps[from].accepts_answer(&answer))
        };
        assert!((0..3).all(|step| admits(step, step + 1) && admits(step + 1, step)));
        assert!(!admits(0, 3) && !admits(2, 0));
    }

    #[test]
    fn a_peer_cannot_talk_the_secret_away() {
        let [with, without] =
            [secret(1), Authentication::Anyone].map(|side| side.challenge().unwrap());
        assert!(secret(1).trial(&without, &with).is_err());
        assert!(secret(1).trial(&without, &without).is_err());
        assert!(Authentication::Anyone.trial(&with, &without).is_err());
    }

    #[test]
    fn only_loopback_is_open_by_default() {
        let allows = |authentication: Authentication, ip: &str| {
            authentication.check(ip.parse().unwrap()).is_ok()
        };
        assert!(
            allows(Authentication::Loopback, "127.0.0.2")
                && allows(Authentication::Loopback, "::1")
        );
        assert!(
            !allows(Authentication::Loopback, "0.0.0.0") && !allows(Authentication::Loopback, "::")
        );
        assert!(allows(Authentication::Anyone, "0.0.0.0") && allows(secret(1), "0.0.0.0"));
        assert!(!allows(Authentication::Secrets(vec![b"short".into()]), "127.0.0.1"));
    }
}
