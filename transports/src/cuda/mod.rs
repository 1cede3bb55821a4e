//! Wrappers for the CUDA driver's handles. Regions and copies on a GPU are in `memory::cuda`.
//!
//! The unsafe code here rests on two rules.
//!
//! - C1. No driver call is made before `driver::load` has found a driver of CUDA 12 or later.
//! - C2. Every call that needs a context runs with its device's primary context pushed. That
//!   context is never released, so a [`Device`]'s handles are valid for ever.

mod device;
pub(crate) mod driver;
mod event;
mod inventory;
mod ipc_export;
mod options;
mod pinned;
pub(crate) mod sys;

pub use device::Device;
pub use event::Event;
pub use inventory::{current_device, device_names, pci_address};
pub use ipc_export::IpcExport;
pub use options::CopyOptions;
pub(crate) use pinned::Pinned;
