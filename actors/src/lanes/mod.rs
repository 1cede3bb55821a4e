//! The ways in which a transfer's bytes travel. `docs/protocol.md` says when each is chosen.
//!
//! A lane is one file that implements [`sender::Sender`], and one line in `outbound::LANES`. What
//! the target has to do for it, if anything, is in [`Receiver`].

mod cache;
mod checksum;
mod gpus;
mod kernel;
mod link_calls;
mod mapped;
mod outbound;
mod packed;
mod packed_device;
mod put;
mod read;
mod read_channel;
mod receiver;
mod remote_pool;
mod ring_inbox;
mod ring_outbox;
mod rings;
mod sender;
mod staged;

pub(crate) use cache::Cache;
pub(crate) use gpus::{Gpu, Gpus};
pub(crate) use link_calls::{can_send, flush_puts};
pub(crate) use outbound::Outbound;
pub(crate) use read_channel::{ReadChannel, Reader};
pub(crate) use receiver::{Destination, Receiver};
pub(crate) use remote_pool::{Announced, Reachability, RemotePool, RemoteRing, unavailable};
pub(crate) use ring_inbox::{Parting, RingInbox};
pub(crate) use ring_outbox::RingOutbox;
pub(crate) use rings::{Allocate, NewRings, RING_BYTES, RingKind, RingMemory, Rings};
pub(crate) use sender::{Pairing, Scratch};
