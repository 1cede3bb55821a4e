//! A span of device memory, as it is described to another process.

use serde::{Deserialize, Serialize};

use super::sys::IPC_HANDLE_BYTES;

/// What a peer needs to map one span: its allocation's handle, and its place in that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpcExport {
    #[serde(with = "serde_bytes")]
    pub(crate) handle: [u8; IPC_HANDLE_BYTES],
    pub(crate) offset: u64,
    pub(crate) len: u64,
}
