//! A span of device memory, as it is described to another process.

use cudarc::driver::sys::CUipcMemHandle;
use serde::{Deserialize, Serialize};

pub(crate) const HANDLE_BYTES: usize = size_of::<CUipcMemHandle>();

/// What a peer needs to map one span: its allocation's handle, and its place in that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpcExport {
    #[serde(with = "serde_bytes")]
    pub(crate) handle: [u8; HANDLE_BYTES],
    pub(crate) offset: u64,
    pub(crate) len: u64,
}
