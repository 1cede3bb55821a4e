//! Why a call was refused. A refused call has moved nothing and holds nothing.

mod disk;
mod model;
mod slot_use;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use kvferry_transports::machine::RAISE_DESCRIPTORS;
use rustix::io::Errno;

pub use disk::DiskError;
pub use model::ModelError;
pub use slot_use::SlotUse;

/// Why a call was refused. A transfer that fails once accepted has a [`Cause`](crate::Cause).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model cannot be described.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The model cannot be split this way. The text says what would fit.
    #[error("invalid parallelism: {0}")]
    Parallelism(String),
    /// A pool's sizes, addresses or strides are unusable. The text says which.
    #[error("invalid pool: {0}")]
    Pool(String),
    /// A token range or layer range does not fit the blocks. The text says how.
    #[error("invalid blocks: {0}")]
    Blocks(String),
    /// Settings or environment variables are unusable. The text says which.
    #[error("invalid configuration: {0}")]
    Config(String),
    /// A component, part or layer that this rank does not hold.
    #[error("this rank holds no {0}; `Pool::planes` lists what it holds")]
    NotHeld(String),
    /// A slot number beyond the pool.
    #[error(
        "slot {slot} is out of range: the pool has {slots} `{component}` slots, counted from 0"
    )]
    #[non_exhaustive]
    SlotOutOfRange {
        /// The component that the slot was named for.
        component: String,
        /// The slot.
        slot: u32,
        /// How many there are.
        slots: u32,
    },
    /// A slot named for two blocks.
    #[error("`{component}` slot {slot} is named twice; give each block a slot of its own")]
    #[non_exhaustive]
    DuplicateSlot {
        /// The component that the slot was named for.
        component: String,
        /// The slot.
        slot: u32,
    },
    /// A slot that something else is using.
    #[error("`{component}` slot {slot} is {used}; wait for that to end, or use another slot")]
    #[non_exhaustive]
    SlotBusy {
        /// The component that the slot was named for.
        component: String,
        /// The slot.
        slot: u32,
        /// What has it.
        used: SlotUse,
    },
    /// A key that is empty, too long, or named twice.
    #[error("key {index} is {problem}; each block needs a key of its own, of 1 to 256 bytes")]
    #[non_exhaustive]
    Key {
        /// The key's position in the list.
        index: usize,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// Lists that must match in length do not.
    #[error("got {found} {what}, but the tokens need {expected}; give one for each block")]
    #[non_exhaustive]
    LengthMismatch {
        /// Which list.
        what: String,
        /// The length that it needs.
        expected: usize,
        /// The length that it has.
        found: usize,
    },
    /// Something is larger, or there is more of it, than the engine takes.
    #[error("over the limit of {limit} {what}; use fewer")]
    #[non_exhaustive]
    Limit {
        /// What is counted.
        what: &'static str,
        /// The most allowed.
        limit: usize,
    },
    /// A delivery whose sources are unknown.
    #[error("no sources are known for request `{0}`; call `Engine::hint` before each delivery")]
    NoHint(String),
    /// UCX was asked for and cannot be loaded.
    #[error(
        "{0}; install UCX 1.13 or later (`apt-get install libucx0`), or set KVFERRY_UCX_LIB \
        to the path of a libucp"
    )]
    UcxMissing(String),
    /// UCX loaded but cannot start. The text says why, and what to do.
    #[error("{0}")]
    Ucx(String),
    /// The engine cannot listen on its address.
    #[error("cannot listen on {address}: {source}; {}", errors::listen_remedy(source))]
    #[non_exhaustive]
    Listen {
        /// The address asked for.
        address: SocketAddr,
        /// The system's error.
        source: io::Error,
    },
    /// A pool or a tier cannot be allocated, or pinned for RDMA.
    #[error(
        "cannot take {bytes} bytes of memory: {reason}; use a smaller pool or tier, or free some"
    )]
    #[non_exhaustive]
    Memory {
        /// The size asked for.
        bytes: u64,
        /// What failed.
        reason: String,
    },
    /// The folder for timings or a capture is unusable.
    #[error("cannot write to {}: {source}; name a writable folder", path.display())]
    #[non_exhaustive]
    Output {
        /// The folder.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// A GPU, or memory on it, cannot be used.
    #[error(transparent)]
    Cuda(#[from] crate::CudaError),
    /// The disk tier's folder is unusable.
    #[error("cannot keep the disk tier in {}: {source}", path.display())]
    #[non_exhaustive]
    Disk {
        /// The folder.
        path: PathBuf,
        /// What is wrong with it.
        source: DiskError,
    },
    /// The system refused a thread or a descriptor.
    #[error("the system refused a thread or descriptor: {0}; {remedy}", remedy = remedy(.0, "raise the process's limits"))]
    System(#[source] io::Error),
    /// The engine has stopped.
    #[error("the engine has shut down; start a new one")]
    Shutdown,
    /// The directory's server cannot be reached, or has refused. The text has its address.
    #[error("the directory failed at {0}; check its URL and password, and that its server runs")]
    Directory(String),
}

fn remedy(error: &io::Error, otherwise: &'static str) -> &'static str {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE) => RAISE_DESCRIPTORS,
        _ => otherwise,
    }
}

/// Constructors for the other crates of the workspace, which cannot build non-exhaustive variants.
pub mod errors {
    /// Why a GPU's bytes take the packed lane to other hosts, and the remedy.
    pub const NO_GPUDIRECT: &str = "RDMA cannot reach the GPU, so its bytes pass through the host; \
                                    install UCX 1.16 or later with CUDA support, and load the \
                                    nvidia_peermem module";
    /// Why a pool on a GPU takes the staged lane on one host, and the remedy.
    pub const NO_IPC: &str = "CUDA IPC cannot share memory from `cuMemAllocAsync` or `cuMemCreate`, \
                              such as PyTorch's expandable segments, so the GPUs copy its bytes \
                              twice; for one copy, take the cache from `cudaMalloc` or \
                              `Engine::allocate`";
    use kvferry_transports::TransportError;

    use super::{Error, PathBuf, io};

    /// Refuses a `count` over its `limit`.
    pub fn check_limit(what: &'static str, count: usize, limit: usize) -> Result<(), Error> {
        if count > limit { Err(Error::Limit { what, limit }) } else { Ok(()) }
    }

    /// What to do about a failure to listen.
    pub fn listen_remedy(error: &io::Error) -> &'static str {
        super::remedy(error, "choose another address or port")
    }

    /// The error for a failed copy to or from a device.
    pub fn device(error: TransportError) -> Error {
        match error {
            TransportError::Cuda(error) => error.into(),
            other => Error::Pool(other.to_string()),
        }
    }

    /// The error for a UCX library that did not load or start.
    pub fn ucx(error: TransportError) -> Error {
        match error {
            TransportError::Load { .. } => Error::UcxMissing(error.to_string()),
            _ if error.has_remedy() => Error::Ucx(error.to_string()),
            _ => Error::Ucx(format!(
                "{error}; check UCX_NET_DEVICES, UCX_TLS and the other UCX_* variables, or choose \
                 the built-in TCP transport"
            )),
        }
    }

    /// [`Error::Listen`].
    pub fn listen(address: super::SocketAddr, source: io::Error) -> Error {
        Error::Listen { address, source }
    }

    /// [`Error::Output`].
    pub fn output(path: PathBuf, source: io::Error) -> Error {
        Error::Output { path, source }
    }
}
