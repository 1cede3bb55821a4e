//! The engine's thread, and the handle through which callers command it.

pub(crate) mod command;
pub(crate) mod event_loop;
pub(crate) mod handle;
pub(crate) mod memory_calls;
#[cfg(test)]
mod panics;
pub(crate) mod store_calls;
#[cfg(test)]
mod store_lock;
#[cfg(test)]
mod test_rank;
pub(crate) mod watchdog;

pub use crate::settings::Settings;
pub use command::{Hint, OfferUpdate, PinAnswer, PinQuery};
pub use handle::Handle;

pub use crate::promise::Promise;
pub use crate::sessions::responder::{RequestOptions, Submitted};
