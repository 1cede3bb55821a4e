//! The UCX transport: frames as eager active messages, and peers' pools mapped or put into.
//!
//! The unsafe code here rests on five rules.
//!
//! - U1. libucp is never unloaded, and every parameter struct starts zeroed, with a mask naming
//!   the fields that are set.
//! - U2. Only the thread that has the engine's loop uses a worker, its endpoints and their keys: the
//!   types that wrap them are not `Send`, and the worker is in serialized mode. Another thread may create a worker, and destroy one that has no request
//!   open. The context is created for use from any thread.
//! - U3. Each handle is released once, by its wrapper, which keeps the handle's parent alive.
//! - U4. A posted send or put owns everything that UCX may read, until UCX completes it.
//! - U5. Bytes from a peer reach UCX only through `Envelope`, since UCX reads them unchecked.

mod context;
mod devices;
mod endpoint;
mod envelope;
mod exit;
#[cfg(test)]
mod golden;
mod inbox;
mod inventory;
mod library;
mod link_setup;
mod logging;
mod mapping;
mod one_sided;
mod packed_key;
mod path_monitor;
mod put;
mod read_back;
mod registration;
mod remote_key;
mod requests;
mod resource_check;
mod send;
mod settings;
mod worker;
mod worker_handle;

pub use context::{Context, NetOptions};
use envelope::Envelope;
pub use inventory::Inventory;
pub use link_setup::{Invitation, LocalEnd, PendingLink, RouteKind};
pub use one_sided::OneSided;
pub use put::RemoteRegion;
pub use registration::Export;
pub(crate) use worker::Worker;

pub use crate::error::AbsentDevices;
pub use crate::topology::rdma_ports;
