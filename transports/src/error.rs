//! What can go wrong below the protocol.

use crate::machine::{RAISE_LOCKED_MEMORY, Shortage};

/// A failure of memory, UCX or a socket.
#[derive(Debug, Clone, thiserror::Error)]
pub enum TransportError {
    /// libucp is absent or unusable.
    #[error("cannot load {library}: {reason}")]
    Load {
        /// The name or path tried.
        library: String,
        /// The loader's message.
        reason: String,
    },
    /// A UCX call failed.
    #[error("UCX could not {action}: {reason}")]
    Ucx {
        /// What was attempted.
        action: &'static str,
        /// The status, and what UCX logged about it.
        reason: String,
    },
    /// A system call failed.
    #[error("could not {action}: {reason}")]
    System {
        /// What was attempted.
        action: &'static str,
        /// The system's message.
        reason: String,
    },
    /// The kernel does not let this process read the peer.
    #[error("may not read the source's memory: {0}")]
    Forbidden(String),
    /// UCX failed on a host with RDMA and a limit on locked memory.
    #[error(
        "{error}; RDMA must lock at least {needed} more bytes, and this process may lock {limit} \
         in all; {RAISE_LOCKED_MEMORY}"
    )]
    LockedMemory {
        /// UCX's own error.
        error: Box<Self>,
        /// The limit in bytes.
        limit: u64,
        /// What was being locked.
        needed: usize,
    },
    /// UCX would run out of something.
    #[error(transparent)]
    Short(#[from] Shortage),
    /// None of the network devices that the user named can be used.
    #[error(transparent)]
    Devices(#[from] AbsentDevices),
    /// UCX has been told to take over the program's heap.
    #[error(
        "with UCX_MEM_MMAP_HOOK_MODE=reloc, UCX replaces `malloc` in the running program, and hangs \
         or crashes it; unset that, or also set UCX_MEM_MALLOC_RELOC=no"
    )]
    MallocHooks,
    /// TLS keeps UCX off the network, and it has no other way to a peer.
    #[error(
        "with TLS, UCX may use only shared memory, and it has none; let UCX_TLS include `sm`, or \
         choose the built-in TCP transport"
    )]
    NoSharedMemory,
    /// The peer has stopped taking messages.
    #[error("the peer has left more than 256 MiB of messages unread")]
    Backlog,
    /// The peer answers on the socket, but nothing reaches it over UCX any more.
    #[error(
        "UCX has carried nothing for ten seconds, though the peer answers on its own port; check \
         that no firewall or NAT drops UCX's connections"
    )]
    Stalled,
    /// A ring has no buffer left, and could not be replaced.
    #[error(
        "stalled or lost peers hold every buffer of the staged lane; a retry takes the packed lane"
    )]
    NoBuffer,
    /// The source has not filled a chunk's buffer.
    #[error("the peer left a buffer empty")]
    Unfilled,
    /// A copy reaches outside its region (M2).
    #[error("a copy reaches outside its memory region")]
    OutOfBounds,
    /// A copy would have the host touch device memory, or a device or a process what it cannot reach.
    #[error("a copy cannot reach its memory from where it runs")]
    OutOfReach,
    /// A GPU or its driver failed.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// The peer sent something that no kvferry sends.
    #[error("the peer sent {0}")]
    Malformed(&'static str),
    /// The peer's end of the socket closed.
    #[error("the peer closed the connection")]
    Closed,
}

impl TransportError {
    /// Whether the text ends with what to do about it.
    pub fn has_remedy(&self) -> bool {
        matches!(
            self,
            Self::LockedMemory { .. }
                | Self::Short(_)
                | Self::Devices(_)
                | Self::MallocHooks
                | Self::NoSharedMemory
                | Self::Stalled
                | Self::Cuda(_)
        )
    }

    pub(crate) fn system<E: ToString>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::System { action, reason: error.to_string() }
    }
}

/// Why a GPU, or memory on it, cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// The driver's library is absent, too old or cannot start.
    #[error(
        "there is no usable NVIDIA driver: {0}; install driver 525 or later, and give a container its GPUs, or use host memory"
    )]
    NoDriver(String),
    /// The driver does not show that device.
    #[error(
        "there is no CUDA device {device}: the driver shows {count}; check the number and CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    NoDevice {
        /// The device asked for.
        device: u32,
        /// How many there are.
        count: u32,
    },
    /// An address is not in the kind of memory that it was said to be in.
    #[error(
        "the address {address:#x} {problem}; check the pool's addresses, strides and `PoolSpec::device`"
    )]
    #[non_exhaustive]
    WrongPointer {
        /// The first of the range.
        address: u64,
        /// What is wrong with it.
        problem: String,
    },
    /// The device, or pinned host memory, has no room.
    #[error("CUDA has no memory to {0}; use a smaller pool or tier, or free some")]
    OutOfMemory(&'static str),
    /// Any other failure of a call or a kernel.
    #[error(
        "CUDA could not {action}: {reason}; check `nvidia-smi`, and restart the process if its context has failed"
    )]
    #[non_exhaustive]
    Failed {
        /// What was attempted.
        action: &'static str,
        /// The driver's name for the error.
        reason: String,
    },
}

/// Network devices that the user named, and that do not exist or are down.
#[derive(Debug, Clone, thiserror::Error)]
#[error(
    "{setting} names `{}`, but this host has no such network device up; name some of {}, or \
     leave it unset",
    absent.join("`, `"),
    present.join(",")
)]
pub struct AbsentDevices {
    pub(crate) setting: &'static str,
    pub(crate) absent: Vec<String>,
    pub(crate) present: Vec<String>,
    /// Whether no named device is left to use.
    pub(crate) all: bool,
}
