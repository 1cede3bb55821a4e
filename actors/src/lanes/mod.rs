//! The ways in which a transfer's bytes travel. `docs/protocol.md` says when each is chosen.
//!
//! A lane is one file that implements [`sender::Sender`], and one line in `outbound::LANES`. Only
//! the packed lane has work to do at the target, in [`PackedReceiver`].

mod cache;
mod checksum;
mod gpus;
mod kernel;
mod mapped;
mod outbound;
mod packed;
mod packed_receiver;
mod put;
mod remote_pool;
mod sender;
mod staged;

pub(crate) use cache::Cache;
pub(crate) use checksum::checksum;
pub(crate) use gpus::{Gpu, Gpus};
pub(crate) use outbound::Outbound;
pub(crate) use packed_receiver::PackedReceiver;
pub(crate) use remote_pool::{Announced, Reachability, RemotePool, allowed_lanes, unavailable};
pub(crate) use sender::{Pairing, Scratch, can_send, flush_puts};
