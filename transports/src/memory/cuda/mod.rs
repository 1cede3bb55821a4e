//! GPU memory, and strided copies on a GPU.
//!
//! The unsafe code here rests on M1 to M3, and on four rules of its own.
//!
//! - C1. No driver call is made before `driver::load` has found a driver of CUDA 12 or later.
//! - C2. Every call that needs a context runs with its device's primary context pushed. That
//!   context is never released, so a [`Device`]'s handles are valid for ever.
//! - C3. A kernel reaches only addresses that a `Table` has checked against regions (M2), and
//!   whoever launches it keeps those regions until the stream has finished.
//! - C4. The host touches a bay's pinned memory only while the bay's stream is idle.

mod blocking;
mod copy_queue;
mod deferred_free;
mod device;
mod driver;
mod event;
mod inventory;
mod ipc;
mod scatter;
mod staging_buffer;
mod table;

pub use blocking::{copy, copy_repeated, download, upload};
pub use copy_queue::{CopyBuffers, CopyQueue, Fence, Mark};
pub(super) use device::Pinned;
pub use device::{Device, refuse_device_memory};
pub use driver::has_driver;
pub use event::Event;
pub use inventory::device_names;
pub use ipc::IpcExport;
pub use scatter::ScatterQueue;
pub use table::Repeated;

pub use crate::error::CudaError;

/// The most that one gather or scatter moves.
pub const STAGED_BYTES: usize = 1 << 20;
