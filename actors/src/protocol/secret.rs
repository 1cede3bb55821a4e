//! Authentication by a shared secret, proved both ways by challenge and response.
//!
//! Each side sends a challenge. The dialer proves itself first, so a stranger who merely connects
//! gets nothing to guess the secret from.

use std::net::IpAddr;
use std::os::unix::ffi::OsStringExt;
use std::{env, fmt, io};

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
    /// Whoever knows this secret.
    Secret(Vec<u8>),
}

/// The end of a connection that gives a response.
#[derive(Debug, Clone, Copy)]
pub enum Prover {
    /// The one that connected.
    Dialer,
    /// The one that accepted.
    Listener,
}

/// The two challenges of one connection, under the secret.
pub struct Trial(Hmac<Sha256>);

impl Authentication {
    /// What `KVFERRY_SECRET` and `KVFERRY_INSECURE` ask for.
    pub fn from_environment() -> Self {
        match env::var_os("KVFERRY_SECRET").filter(|secret| !secret.is_empty()) {
            // A secret read from a file often keeps that file's last newline.
            Some(secret) => Self::Secret(secret.into_vec().trim_ascii().to_vec()),
            None if env::var_os("KVFERRY_INSECURE").is_some_and(|set| set == "1") => Self::Anyone,
            None => Self::Loopback,
        }
    }

    /// Refuses a weak secret, and the lack of a secret on any address but loopback.
    pub fn check(&self, address: IpAddr) -> Result<(), Error> {
        match self {
            Self::Secret(secret) if secret.len() < MIN_SECRET_BYTES => Err(Error::Config(format!(
                "the shared secret needs at least {MIN_SECRET_BYTES} bytes; make one with \
                 `openssl rand -hex 32`"
            ))),
            Self::Loopback if !address.to_canonical().is_loopback() => Err(Error::Config(format!(
                "{address} is not loopback, so it needs a shared secret; set KVFERRY_SECRET to \
                 the same value on every rank, or KVFERRY_INSECURE=1 to admit anyone"
            ))),
            _ => Ok(()),
        }
    }

    /// A fresh challenge.
    pub fn challenge(&self) -> io::Result<Challenge> {
        let mut challenge = [u8::from(matches!(self, Self::Secret(_))); _];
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
            (Self::Secret(secret), 1, 1) => {
                let mac = Hmac::new_from_slice(secret).map_err(|_| Trial::FAILED)?;
                Ok(Some(Trial(mac.chain_update(dialer).chain_update(listener))))
            }
            (Self::Loopback | Self::Anyone, 0, 0) => Ok(None),
            _ => Err("only one side has a shared secret; give both the same KVFERRY_SECRET"),
        }
    }
}

impl fmt::Debug for Authentication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loopback => "Loopback",
            Self::Anyone => "Anyone",
            Self::Secret(_) => "Secret(..)",
        })
    }
}

impl Trial {
    /// The error message for a wrong response.
    pub const FAILED: &str = "the shared secrets differ; give both sides the same KVFERRY_SECRET";

    /// The response that `prover` must send.
    pub fn response(&self, prover: Prover) -> Response {
        self.of(prover).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn accepts(&self, prover: Prover, response: &Response) -> bool {
        self.of(prover).verify_slice(response).is_ok()
    }

    fn of(&self, prover: Prover) -> Hmac<Sha256> {
        self.0.clone().chain_update([prover as u8])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(byte: u8) -> Authentication {
        Authentication::Secret(vec![byte; 16])
    }

    #[test]
    fn a_response_fits_one_secret_one_connection_and_one_direction() {
        let [dialer, listener, later] = [(); 3].map(|()| secret(1).challenge().unwrap());
        let trial = |byte, listener| secret(byte).trial(&dialer, listener).unwrap().unwrap();
        let response = trial(1, &listener).response(Prover::Dialer);
        assert!(trial(1, &listener).accepts(Prover::Dialer, &response));
        assert!(!trial(2, &listener).accepts(Prover::Dialer, &response));
        assert!(!trial(1, &later).accepts(Prover::Dialer, &response));
        assert!(!trial(1, &listener).accepts(Prover::Listener, &response));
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
        assert!(!allows(Authentication::Secret(b"short".to_vec()), "127.0.0.1"));
    }
}
