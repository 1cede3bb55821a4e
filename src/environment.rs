//! Reads environment variables. One that is empty counts as unset.

use std::env;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::Error;

/// What follows `KVFERRY_` in the variables that are read.
const KNOWN: [&str; 18] = [
    "ADVERTISE",
    "CAPTURE_PATH",
    "GROUP_ADDR",
    "GROUP_TIMEOUT",
    "HTTP",
    "INSECURE",
    "PORTS",
    "RANK",
    "SECRET",
    "SECRET_FILE",
    "TIME_OUTPUT_PATH",
    "TLS_AUTHORITY",
    "TLS_CERTIFICATE",
    "TLS_KEY",
    "TLS_PEER_NAME",
    "TRACE_LEVEL",
    "UCX_LIB",
    "WORLD_SIZE",
];
/// These parts mark the variables of the project's tools, and those that Kubernetes sets for a Service.
const NOT_SETTINGS: [&str; 6] = ["_TEST_", "_BENCH_", "_FUZZ_", "_REPLAY_", "_SERVICE_", "_PORT_"];

/// Names the variables that look like settings, but are none. A mistyped one could leave a check off.
pub(crate) fn unknown_variables() -> Option<String> {
    let unknown = env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok()?;
        let is_known = KNOWN.contains(&name.strip_prefix("KVFERRY_")?)
            || NOT_SETTINGS.iter().any(|part| name.contains(part))
            || value.as_encoded_bytes().starts_with(b"tcp://");
        (!is_known).then_some(name)
    });
    let names = Some(Vec::from_iter(unknown).join(", ")).filter(|names| !names.is_empty())?;
    Some(format!("kvferry reads no {names}; check the spelling"))
}

pub(crate) fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

pub(crate) fn path_in(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The address in `KVFERRY_HTTP`, or why it is none.
pub(crate) fn http_address() -> Result<Option<SocketAddr>, String> {
    let invalid = |text| format!("KVFERRY_HTTP is `{text}`; write it as in 0.0.0.0:9470");
    variable("KVFERRY_HTTP").map(|text| text.parse().map_err(|_| invalid(text))).transpose()
}

/// The range that is `given`, or else that of `KVFERRY_PORTS`.
pub(crate) fn ports(
    given: Option<RangeInclusive<u16>>,
) -> Result<Option<RangeInclusive<u16>>, Error> {
    let invalid = |setting: &str, text: &str| {
        Error::Config(format!("{setting} is `{text}`; give ports from 1 to 65535, as in 7000-7031"))
    };
    let is_valid = |ports: &RangeInclusive<u16>| !ports.is_empty() && *ports.start() > 0;
    if let Some(ports) = given {
        let error = invalid("`Config::ports`", &format!("{}-{}", ports.start(), ports.end()));
        return Some(ports).filter(is_valid).map(Some).ok_or(error);
    }
    let Some(text) = variable("KVFERRY_PORTS") else { return Ok(None) };
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
    let ports = ends.map(|(first, last)| first..=last).filter(is_valid);
    ports.map(Some).ok_or_else(|| invalid("KVFERRY_PORTS", &text))
}
