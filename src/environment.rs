//! Reads environment variables. One that is empty counts as unset.

use std::env;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::Error;

pub(crate) fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

pub(crate) fn path_in(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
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
