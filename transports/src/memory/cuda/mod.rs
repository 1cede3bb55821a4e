//! GPU memory, and strided copies on a GPU.
//!
//! The unsafe code here rests on M1 to M3, on C1 and C2 of the crate's `cuda` module, and on
//! two rules of its own.
//!
//! - C3. A kernel reaches only addresses that a `Table` has checked against regions (M2), and
//!   whoever launches it keeps those regions until the stream has finished.
//! - C4. The host touches a staging buffer's pinned memory only while the staging buffer's stream
//!   is idle.

mod blocking;
mod copy_queue;
mod deferred_free;
mod ipc;
mod regions;
mod scatter;
mod staging_buffer;
mod table;
mod transfers;

pub use blocking::{PinnedBuffer, copy, copy_repeated, download, upload};
pub use copy_queue::{CopyBuffers, CopyQueue, Fence, KernelSum, Mark};
pub use regions::refuse_device_memory;
pub use scatter::ScatterQueue;
pub use table::Repeated;

pub use crate::cuda::driver::has_driver;
pub use crate::cuda::{
    CopyOptions, Device, Event, IpcExport, current_device, device_names, pci_address,
};
pub use crate::error::CudaError;

/// The size of a pinned buffer, and so the most that one gather or scatter moves through the host.
pub const STAGED_BYTES: usize = 2 << 20;
