//! Where a peer listens, as a hint gives it.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use smol_str::SmolStr;

use crate::Error;

/// DNS has no longer name, with its last dot.
const NAME_BYTES: usize = 254;

/// An IP address or a host name, with a port.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Address {
    /// It is dialed as it is.
    Ip(SocketAddr),
    /// It is looked up for each attempt to connect.
    Name(SmolStr, u16),
}

impl Address {
    /// Its port.
    pub fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Name(_, port) => *port,
        }
    }

    /// The same host, with `port` if it has 0.
    pub(crate) fn or_port(self, port: u16) -> Self {
        match self {
            _ if self.port() != 0 => self,
            Self::Ip(address) => Self::Ip((address.ip(), port).into()),
            Self::Name(name, _) => Self::Name(name, port),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Ip(address)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = || {
            let (name, port) = text.rsplit_once(':')?;
            let is_label = |label: &str| {
                let is_allowed = |it: u8| it.is_ascii_alphanumeric() || b"-_".contains(&it);
                !label.is_empty() && label.bytes().all(is_allowed)
            };
            let labels = name.strip_suffix('.').unwrap_or(name).split('.');
            // The resolver would take a mistyped IP address, such as `10.1`, for another.
            let is_number = |label: &str| label.bytes().all(|it| it.is_ascii_digit());
            let is_name = labels.clone().all(is_label) && !labels.clone().all(is_number);
            let port = port.parse().ok().filter(|_| is_name && name.len() <= NAME_BYTES)?;
            Some(Self::Name(name.into(), port))
        };
        text.parse().ok().map(Self::Ip).or_else(named).ok_or_else(|| {
            let shown = text[..text.floor_char_boundary(NAME_BYTES)].escape_debug();
            Error::Config(format!(
                "`{shown}` is not a host and a port; write it as in prefill-0.example:7000, \
                 10.0.0.5:7000 or [fd00::5]:7000"
            ))
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Name(name, port) => write!(f, "{name}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_with_a_port_is_an_address() {
        for good in ["10.0.0.5:7000", "[fd00::5]:1", "a:1", "p-0.p.svc.:7000", "0_a.b:65535"] {
            assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
        }
        let long = format!("{}:1", "a".repeat(255));
        for bad in ["", "a", "a:", ":1", "a:65536", "a..b:1", "10.1:1", "fd00::5:1", "a b:1"] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
        for bad in ["http://a:1", "a\0:1", "é:1", "10.0.0.256:1", &long] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
