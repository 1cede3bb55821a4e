//! How kvferry moves bytes: memory regions, strided copies, and links over UCX or TCP.
//!
//! This crate knows nothing of keys or models. It is a part of `kvferry`, with no stable API of
//! its own.

mod activity;
pub mod addresses;
pub mod background;
mod cgroup;
mod confined;
mod cuda;
mod emulated_put;
mod error;
mod frame;
#[cfg(test)]
mod hex;
mod host;
mod interfaces;
mod link;
pub mod machine;
pub mod memory;
mod network;
pub mod reads;
mod syscalls;
pub mod tasks;
mod tcp;
pub mod tls;
pub mod topology;
pub mod ucx;

pub use activity::Activity;
pub use confined::{ConfinePermit, Confined};
pub use error::TransportError;
pub use host::{ExitWatch, ProcessIdentity, network_namespace};
pub use link::{Link, MAX_MESSAGE_BYTES, Receiver};
pub use network::Network;
pub use ucx::{Invitation, LocalEnd, PendingLink, RouteKind};
