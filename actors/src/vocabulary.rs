//! Types that the wire, the outcome and the configuration share.
//!
//! The serde derives are public API, and name a variant by its position, so new ones go last.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Mismatch;

/// A request id. A short one is stored inline, and a copy of a long one shares its bytes.
pub(crate) type RequestId = smol_str::SmolStr;

/// How much of a request arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// All of it.
    Success,
    /// A prefix of at least one block. It may be all of them, if the state or a peer's answer is missing.
    Partial,
    /// No block.
    Failed,
}

impl Status {
    pub(crate) fn of(blocks: u32, cause: Option<&Cause>) -> Self {
        match (cause, blocks) {
            (None, _) => Self::Success,
            (Some(_), 0) => Self::Failed,
            (Some(_), _) => Self::Partial,
        }
    }
}

/// Why a transfer ended short.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The source lacks the key after the prefix, or a component that was asked for.
    #[error(
        "the source or the store lacks a key; compute the rest, or deliver it from another source"
    )]
    NotFound,
    /// Every block arrived, but the source or the store has no window or state for the request's last
    /// token. For a deposit, it named only a part of them.
    #[error(
        "the windows or recurrent state of the last token are missing; end a delivery where \
         `Engine::lookup` says, and give an offer or a deposit all of them"
    )]
    StateMissing,
    /// One end cancelled the transfer or dropped its handle.
    #[error("the transfer was cancelled")]
    Cancelled,
    /// One end's timeout ran out.
    #[error(
        "the deadline passed; check that the peer is running and that both ends use the same \
         request id, use `Request::stored` if no offer is coming, or allow longer"
    )]
    Deadline,
    /// The pin provider refused, panicked or dropped the request.
    #[error("the source could not pin the keys: {0}")]
    PinFailed(String),
    /// The peer could not be reached, or the connection to it ended.
    #[error("the peer was lost: {0}")]
    PeerLost(String),
    /// The peer has another model, revision, dtype or wire version (S6).
    #[error("the peer was refused: {0}")]
    Mismatch(Mismatch),
    /// The request cannot be served as made. The text says what to change.
    #[error("the request was refused: {0}")]
    Refused(String),
    /// One end's engine shut down.
    #[error("an engine shut down")]
    Shutdown,
    /// A source restarted after the hint, so the keys that the hint spoke of are gone.
    #[error("the route is stale: the engine at {0} has restarted since the hint; hint again")]
    StaleRoute(SocketAddr),
    /// A chunk's checksum differed between the two pools. The prefix ends before that chunk.
    #[error("a chunk was damaged on its way; deliver the rest again, and check memory and network")]
    Corrupt,
    /// A peer broke the protocol, or kvferry has a bug.
    #[error("internal error, please report it: {0}")]
    Internal(String),
    /// The store has no room for the next block or the checkpoint: it is too small, or all that it
    /// could evict is claimed.
    #[error("the store has no room that is not claimed; release some claims, or make it larger")]
    StoreFull,
    /// A store could not write or copy a block.
    #[error("the store failed: {0}")]
    Storage(String),
    /// A copy or an event on either end's GPU failed.
    #[error("a GPU failed: {0}")]
    Device(String),
    /// `Engine::abort` ended the request at either end.
    #[error("the request was aborted")]
    Aborted,
}

impl Cause {
    /// The variant's name in snake case, such as `peer_lost`, as traces give it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::NotFound => "not_found",
            Self::StateMissing => "state_missing",
            Self::Cancelled => "cancelled",
            Self::Deadline => "deadline",
            Self::PinFailed(_) => "pin_failed",
            Self::PeerLost(_) => "peer_lost",
            Self::Mismatch(_) => "mismatch",
            Self::Refused(_) => "refused",
            Self::Shutdown => "shutdown",
            Self::StaleRoute(_) => "stale_route",
            Self::Corrupt => "corrupt",
            Self::Internal(_) => "internal",
            Self::StoreFull => "store_full",
            Self::Storage(_) => "storage",
            Self::Device(_) => "device",
            Self::Aborted => "aborted",
        }
    }

    /// Whether the source simply has less, so that other sources should still finish.
    pub(crate) fn is_shortfall(&self) -> bool {
        matches!(self, Self::NotFound | Self::StateMissing)
    }
}

/// A way for a session's bytes to travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Lane {
    /// Gathered into messages at the source and placed by the target. It works everywhere.
    Packed,
    /// One copy straight into the target's pool. It needs UCX, one host and PID namespace, and
    /// either both pools on GPUs, or both on the host and the target's allocated by the engine.
    Mapped,
    /// One-sided writes into the target's pool, then a flush. It is chosen where UCX has RDMA to the
    /// peer and runs are long, and can be forced over any UCX transport.
    Put,
    /// One copy, which the target makes out of the source's memory. It is chosen on one host for
    /// large requests with long runs, where the target's pool cannot be mapped. It needs UCX, one
    /// PID namespace, host memory, and the kernel's leave to call `process_vm_readv`.
    Read,
    /// The source gathers a few MiB at a time, one put or kernel moves that into a ring at the target,
    /// and the target scatters it. On GPUs, no byte passes through the host.
    Staged,
}

/// What carries messages between engines.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// UCX, loaded at run time.
    Ucx,
    /// The built-in TCP transport, which has only the packed lane.
    Tcp,
}

/// Which threads run an engine's loop.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Progress {
    /// The engine's own. A caller that waits for a transfer does the work meanwhile, for up to half
    /// a millisecond.
    #[default]
    Thread,
    /// Those that call `Engine::poll_once` or wait for a transfer. The engine's own takes over
    /// whenever none has for a millisecond, and helps those that come rarely.
    Caller,
}

/// The fields of a W3C `traceparent`, and its `tracestate`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TraceContext {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub sampled: bool,
    pub state: Option<Arc<str>>,
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Thread => "thread",
            Self::Caller => "caller",
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Success => "success",
            Self::Partial => "partial",
            Self::Failed => "failed",
        })
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Packed => "packed",
            Self::Mapped => "mapped",
            Self::Put => "put",
            Self::Read => "read",
            Self::Staged => "staged",
        })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ucx => "ucx",
            Self::Tcp => "tcp",
        })
    }
}
