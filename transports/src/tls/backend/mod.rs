//! TLS by rustls.

mod identity;
mod reasons;
mod session;
mod verifier;

pub use identity::{Identity, crypto_provider};
pub(super) use session::Session;
