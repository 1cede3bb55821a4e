//! Connects to a directory's server.

use std::net::IpAddr;
use std::time::Duration;

use redis::{Client, Connection, ConnectionAddr, RedisError, RedisResult};

use crate::{Error, TlsConfig};

pub(super) struct Server {
    client: Client,
    #[cfg_attr(not(feature = "tls"), allow(dead_code, reason = "no URL can then ask for TLS"))]
    tls: Option<TlsConfig>,
}

impl Server {
    /// It does not connect. With `tls`, a server on another host must be reached over TLS.
    pub(super) fn new(url: &str, tls: Option<TlsConfig>) -> Result<Self, Error> {
        let client = Client::open(url).map_err(|error| {
            Error::Config(format!(
                "the directory's URL cannot be used ({error}); write it as redis://HOST:6379 or unix:///PATH"
            ))
        })?;
        let is_local = |host: &str| {
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        let reason = match client.get_connection_info().addr() {
            ConnectionAddr::Tcp(host, _) if tls.is_some() && !is_local(host) => {
                "TLS is on, but the directory would be reached without it; use rediss://"
            }
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                "the directory's certificate must be checked; take `#insecure` off its URL"
            }
            _ => return Ok(Self { client, tls }),
        };
        Err(Error::Config(reason.into()))
    }

    pub(super) fn connect(&self, timeout: Duration) -> RedisResult<Connection> {
        let client = match self.client.get_connection_info().addr() {
            #[cfg(feature = "tls")]
            ConnectionAddr::TcpTls { .. } => &self.client_with_tls()?,
            _ => &self.client,
        };
        let connection = client.get_connection_with_timeout(timeout)?;
        connection.set_read_timeout(Some(timeout))?;
        connection.set_write_timeout(Some(timeout))?;
        Ok(connection)
    }

    pub(super) fn failure(&self, error: &RedisError) -> Error {
        let address = self.client.get_connection_info().addr();
        let reason =
            if error.is_timeout() { "it did not answer in time".into() } else { error.to_string() };
        Error::Directory(format!("{address}: {reason}"))
    }

    /// The files are read for each connection, since they may have been replaced.
    #[cfg(feature = "tls")]
    fn client_with_tls(&self) -> RedisResult<Client> {
        // The client takes the process's provider, and panics if a program has several and no default.
        let _ = kvferry_transports::tls::crypto_provider().install_default();
        let Some(tls) = &self.tls else { return Ok(self.client.clone()) };
        let pem = tls.read().map_err(std::io::Error::other)?;
        let own = redis::ClientTlsConfig { client_cert: pem.certificate, client_key: pem.key };
        let all = redis::TlsCertificates { client_tls: Some(own), root_cert: Some(pem.authority) };
        Client::build_with_tls(self.client.get_connection_info().clone(), all)
    }
}
