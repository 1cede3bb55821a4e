//! The engine's loop and thread, and the handle through which callers command them.
//!
//! Everything below the handle lives in the loop, with the UCX workers. One thread at a time runs
//! that, so its parts are shared through `Rc` and never locked. Only this folder knows all the others.

mod alarm;
mod command;
mod dispatch;
mod driver;
mod event_loop;
mod handle;
mod health;
mod memory_calls;
#[cfg(test)]
mod panics;
mod request_calls;
mod ring_calls;
mod shared;
mod store_calls;
#[cfg(test)]
mod store_lock;
mod submitted;
#[cfg(test)]
mod test_rank;
mod thread;
mod watchdog;

pub use driver::Driver;
pub use handle::Handle;
pub use health::EngineHealth;
pub use store_calls::StoreDescription;
pub use submitted::Submitted;

pub use crate::locator::Locator;
pub use crate::peers::{Introduction, PathReport, introduce};
pub use crate::promise::{Promise, wake_task};
pub use crate::protocol::{Candidate, PinAnswer, PinQuery};
pub use crate::sessions::{Completion, OfferUpdate, RequestOptions};
pub use crate::settings::Settings;
