//! Handshakes, connections, and the actor that reads each peer's messages.

pub(crate) mod connection;
pub(crate) mod connections;
pub(crate) mod establish;
pub(crate) mod handshake;
pub(crate) mod link_setup;
pub(crate) mod peer;
pub(crate) mod proof;
pub(crate) mod routing;
pub(crate) mod warnings;
