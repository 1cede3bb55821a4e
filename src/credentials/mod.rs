//! Secrets and certificates: where they come from, and following their files.

mod file;
mod sources;
mod tls_config;
mod watcher;

#[cfg(feature = "tls")]
pub(crate) use file::read_text;
pub(crate) use sources::{Secret, Sources};
pub use tls_config::TlsConfig;
pub(crate) use watcher::Watcher;
