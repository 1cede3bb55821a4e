//! Where an end's secrets and certificates come from.

use std::env;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use kvferry_actors::credentials::Credentials;
use kvferry_actors::{Authentication, limits};
use kvferry_transports::tls::Pem;

use super::file::{read_text, unusable};
use super::tls_config::TlsConfig;
use crate::Error;
use crate::environment::path_in;

#[derive(Debug, Clone)]
pub(crate) enum Secret {
    Given(Authentication),
    File(PathBuf),
}

#[derive(Debug, Clone)]
pub(crate) struct Sources {
    secret: Secret,
    pub(crate) tls: Option<TlsConfig>,
}

/// What the files held at one time.
#[derive(Clone, PartialEq)]
pub(super) struct Contents {
    secrets: String,
    pem: Pem,
}

impl Sources {
    /// What is not given comes from the environment.
    pub(crate) fn new(secret: Option<Secret>, tls: Option<TlsConfig>) -> Result<Self, Error> {
        let secret = secret.map_or_else(secret_in_environment, Ok)?;
        Ok(Self { secret, tls: tls.map_or_else(TlsConfig::from_environment, |it| Ok(Some(it)))? })
    }

    pub(crate) fn load(&self) -> Result<Credentials, Error> {
        self.parse(&self.read()?)
    }

    pub(super) fn has_files(&self) -> bool {
        self.tls.is_some() || matches!(self.secret, Secret::File(_))
    }

    pub(super) fn read(&self) -> Result<Contents, Error> {
        let secrets = match &self.secret {
            Secret::File(path) => read_text(path)?,
            Secret::Given(_) => String::new(),
        };
        let pem = self.tls.as_ref().map(TlsConfig::read).transpose()?.unwrap_or_default();
        Ok(Contents { secrets, pem })
    }

    pub(super) fn parse(&self, contents: &Contents) -> Result<Credentials, Error> {
        let tls = self.tls.as_ref().map(|tls| tls.identity(&contents.pem)).transpose()?;
        let authentication = match &self.secret {
            Secret::File(path) => secrets_in(&contents.secrets, path)?,
            // A certificate proves as much as a secret.
            Secret::Given(Authentication::Loopback) if tls.is_some() => Authentication::Anyone,
            Secret::Given(given) => given.clone(),
        };
        Ok(Credentials { authentication, tls })
    }
}

fn secret_in_environment() -> Result<Secret, Error> {
    let secret = env::var_os("KVFERRY_SECRET").filter(|secret| !secret.is_empty());
    Ok(Secret::Given(match (secret, path_in("KVFERRY_SECRET_FILE")) {
        (Some(_), Some(_)) => {
            let reason = "both KVFERRY_SECRET and KVFERRY_SECRET_FILE are set; unset one";
            return Err(Error::Config(reason.into()));
        }
        (None, Some(path)) => return Ok(Secret::File(path)),
        // A secret that was read from a file often keeps that file's last newline.
        (Some(secret), None) => {
            Authentication::Secrets(vec![secret.into_vec().trim_ascii().into()])
        }
        _ if env::var_os("KVFERRY_INSECURE").is_some_and(|set| set == "1") => {
            Authentication::Anyone
        }
        _ => Authentication::Loopback,
    }))
}

fn secrets_in(text: &str, path: &Path) -> Result<Authentication, Error> {
    let lines = text.split(['\r', '\n']).map(str::trim_ascii).filter(|line| !line.is_empty());
    // A comment that counted as a secret would be one that anybody can guess.
    let secrets: Vec<_> = lines.filter(|line| !line.starts_with('#')).map(Vec::from).collect();
    if !(1..=limits::SECRETS).contains(&secrets.len()) {
        let (found, most) = (secrets.len(), limits::SECRETS);
        return Err(unusable(
            path,
            format!("it has {found} secrets; give 1 to {most}, one a line"),
        ));
    }
    let secrets = Authentication::Secrets(secrets);
    match secrets.check(Ipv4Addr::LOCALHOST.into()) {
        Err(Error::Config(reason)) => Err(unusable(path, reason)),
        checked => checked.map(|()| secrets),
    }
}
