//! The engine thread: its actors (source, target and peer), and what they share.
//!
//! Callers hold a [`Handle`] and send commands. Everything else here lives on the one engine
//! thread, with the UCX worker, so it is shared through `Rc` and never locked.

mod checksum;
mod command;
mod connection;
mod desk;
mod directory;
mod driver;
mod gpus;
mod handle;
pub(crate) mod handshake;
mod join;
mod landing;
pub(crate) mod link_setup;
mod meeting;
mod memory_calls;
mod mover;
#[cfg(test)]
mod panics;
mod peer;
mod peer_pool;
mod peer_warnings;
mod promise;
mod proof;
mod roster;
mod routing;
mod serving;
mod source;
mod staging;
mod stocking;
mod store_calls;
#[cfg(test)]
mod store_lock;
mod target;
#[cfg(test)]
mod test_rank;
mod ticket;
mod turns;
mod watchdog;

pub use command::{Growth, Hint, PinAnswer, PinQuery};
pub use handle::{Handle, Settings};
pub use promise::Promise;
pub use ticket::{Label, Submitted};
