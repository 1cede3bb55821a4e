//! What a caller says about a directory.

use std::fmt;
use std::time::Duration;

use kvferry_actors::errors::check_limit;

use super::server::Server;
use crate::{Error, TlsConfig};

const NAME_BYTES: usize = 256;
/// Renewing a shorter lease would keep the server busy.
const SHORTEST_LEASE: Duration = Duration::from_millis(100);
const LONGEST_TIME: Duration = Duration::from_secs(3600);

/// Where a directory's server is, and how an engine or a router uses it.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct DirectoryConfig {
    url: String,
    pub(super) tls: Option<TlsConfig>,
    pub(super) tenant: String,
    pub(super) group: Option<String>,
    pub(super) lease: Duration,
    pub(super) timeout: Duration,
    pub(super) holder_timeout: Duration,
}

impl DirectoryConfig {
    /// A Valkey or Redis server, as `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]` or `unix:///PATH`.
    /// With `rediss://` it is reached over TLS.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            tls: None,
            tenant: String::new(),
            group: None,
            lease: Duration::from_secs(10),
            timeout: Duration::from_millis(250),
            holder_timeout: Duration::from_secs(2),
        }
    }

    /// For `rediss://`, the authorities of the server's certificate, and this end's certificate.
    /// Defaults to the engine's or the environment's, or else to the system's authorities and none.
    /// The server's certificate must have the URL's host, whatever the peer name is.
    pub fn tls(self, tls: TlsConfig) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Only those that name the same tenant, model, revision and block size see each other's entries.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: tenant.into(), ..self }
    }

    /// The name that this rank shares with the others of its TP and PP group, and with no other
    /// group. A group of one rank needs none, and is then named by its address.
    pub fn group(self, name: impl Into<String>) -> Self {
        Self { group: Some(name.into()), ..self }
    }

    /// How long a rank's entries outlast it, unless it shuts down. Defaults to 10 seconds. The rank
    /// renews them three times as often.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How long a lookup waits for the server. Defaults to 250 milliseconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a holder may go without sending before the next is asked. Defaults to 2 seconds.
    pub fn holder_timeout(self, timeout: Duration) -> Self {
        Self { holder_timeout: timeout, ..self }
    }

    /// Checks the settings. It does not connect.
    pub(super) fn server(&self) -> Result<Server, Error> {
        let longest = self.tenant.len().max(self.group.as_ref().map_or(0, String::len));
        check_limit("bytes in a directory's tenant or group", longest, NAME_BYTES)?;
        let least = Duration::from_millis(1);
        let times = [
            ("lease", self.lease, SHORTEST_LEASE),
            ("timeout", self.timeout, least),
            ("holder timeout", self.holder_timeout, least),
        ];
        for (name, time, least) in times {
            if !(least..=LONGEST_TIME).contains(&time) {
                return Err(Error::Config(format!(
                    "the directory's {name} is {time:?}; give it between {least:?} and an hour"
                )));
            }
        }
        let tls = self.tls.clone().map_or_else(TlsConfig::from_environment, |it| Ok(Some(it)))?;
        Server::new(self.url.trim(), tls)
    }
}

/// The URL is left out, since it may hold a password.
impl fmt::Debug for DirectoryConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DirectoryConfig");
        fields.field("tenant", &self.tenant).field("group", &self.group).finish_non_exhaustive()
    }
}
