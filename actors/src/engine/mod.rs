//! The engine's thread, and the handle through which callers command it.
//!
//! Everything below the handle lives on that one thread, with the UCX workers, so it is shared
//! through `Rc` and never locked. Only this folder knows all the others.

mod command;
mod dispatch;
mod event_loop;
mod handle;
mod memory_calls;
#[cfg(test)]
mod panics;
mod request_calls;
mod shared;
mod store_calls;
#[cfg(test)]
mod store_lock;
#[cfg(test)]
mod test_rank;
mod thread;
mod watchdog;

pub use handle::Handle;
pub use shared::Submitted;

pub use crate::promise::Promise;
pub use crate::protocol::{PinAnswer, PinQuery};
pub use crate::sessions::{Completion, OfferUpdate, RequestOptions};
pub use crate::settings::Settings;
