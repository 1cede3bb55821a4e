//! What engines say to each other once they have met, and its encoding.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::MAX_MESSAGE_BYTES;
use kvferry_transports::memory::cuda::IpcExport;
use kvferry_transports::ucx::Export;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::formatter::layout::PoolLayout;
use crate::formatter::{BlockTable, Slice};
use crate::trace::TraceContext;
use crate::{Cause, Lane};

/// The versions that this release speaks. Two engines use the newest that both do.
///
/// Fields and variants are known by position, so any change to a type on the wire is a new version,
/// even a new variant. The oldest stays 1, and a peer is sent only what its version has.
/// Version 2 differs from 1 in how a handshake sets up the link, and in no message.
pub(crate) const WIRE_VERSIONS: RangeInclusive<u16> = 1..=2;

/// Names one attempt, whatever its request id (S5). The target chooses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SessionId {
    pub(crate) incarnation: u64,
    pub(crate) counter: u64,
}

/// A link delivers these in order. The wire names a variant by its position, so new ones go last.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// Target to source, once a pool: how it is laid out, the lanes that it allows, best first, and
    /// the keys that those need.
    Pool {
        id: u64,
        layout: Arc<PoolLayout>,
        lanes: Vec<Lane>,
        exports: Vec<Export>,
        /// Present if it is on a GPU, and then empty if that memory cannot be mapped.
        on_device: Option<Vec<IpcExport>>,
    },
    /// The answer to `Pool`: the lane by which the source will write to it.
    PoolLane {
        id: u64,
        lane: Result<Lane, Cause>,
    },
    PoolRetired {
        id: u64,
    },
    RequestInfo(RequestInfo),
    WriteDone(WriteDone),
    /// Target to source, on the packed lane: the burst that a `WriteDone` ended has arrived.
    Received {
        session: SessionId,
    },
    /// Target to source: stop, and say so with a last `WriteDone`.
    Probe {
        session: SessionId,
        cause: Cause,
    },
    /// The sender is shutting down, and will start no more writes.
    Goodbye,
    /// Source to target, before the `WriteDone` that covers the slice, if either end asked for it.
    Checksum {
        session: SessionId,
        slice: Slice,
        sum: u32,
    },
    /// The answer to `PoolRetired`: the source no longer maps it, so device memory may be freed.
    PoolUnmapped {
        id: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RequestInfo {
    pub(crate) session: SessionId,
    pub(crate) request_id: String,
    pub(crate) pool: u64,
    pub(crate) table: Arc<BlockTable>,
    /// Picks among replicas.
    pub(crate) turn: u32,
    /// The source may use this lane or the packed one.
    pub(crate) lane: Lane,
    pub(crate) priority: i8,
    /// What is left of the target's timeout, so that no shared clock is needed.
    pub(crate) timeout: Duration,
    /// The delivery's span.
    pub(crate) trace: Option<TraceContext>,
    /// With no offer for it, take what the source's store holds instead of waiting for one.
    pub(crate) stored: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct WriteDone {
    pub(crate) session: SessionId,
    /// The lane that the source took, once it has chosen.
    pub(crate) lane: Option<Lane>,
    /// Whole target blocks written so far.
    pub(crate) completed_count: u32,
    /// Bytes moved so far, whether or not they complete a block.
    pub(crate) bytes: u64,
    /// Set when the source has run out of things to send: how long it was sending for.
    pub(crate) burst: Option<Duration>,
    pub(crate) last: Option<Ending>,
    #[serde(with = "serde_bytes")]
    pub(crate) payload: Vec<u8>,
}

/// What only the last `WriteDone` says.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ending {
    /// Every write of the session has landed, and no other will start (S3).
    pub(crate) quiesced: bool,
    /// The windows and state were written whole.
    pub(crate) state: bool,
    pub(crate) cause: Option<Cause>,
}

impl WriteDone {
    /// The answer to a request that nothing was written for, or to a probe once all has landed.
    pub(crate) fn nothing(session: SessionId, cause: Cause) -> Self {
        let last = Some(Ending { quiesced: true, state: false, cause: Some(cause) });
        Self {
            session,
            lane: None,
            completed_count: 0,
            bytes: 0,
            burst: None,
            last,
            payload: Vec::new(),
        }
    }
}

#[cfg(any(test, feature = "fuzzing"))]
impl RequestInfo {
    /// A request for the fuzzers, with everything else at a plain value.
    pub(crate) fn sample(session: SessionId, table: BlockTable, lane: Lane) -> Self {
        Self {
            session,
            request_id: "request".into(),
            pool: 0,
            table: Arc::new(table),
            turn: 0,
            lane,
            priority: 0,
            timeout: Duration::from_secs(1),
            trace: Some(TraceContext { trace_id: [1; 16], span_id: [2; 8], sampled: true }),
            stored: false,
        }
    }
}

/// Leads each chunk of the packed lane. A slice's chunks follow one another.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChunkHeader {
    pub(crate) session: SessionId,
    pub(crate) slice: Slice,
}

/// Replaces the contents of `bytes`.
pub(crate) fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) {
    bytes.clear();
    // Our types always serialise, and a vector takes every write.
    let encoded = bincode::serde::encode_into_std_write(value, bytes, bincode::config::standard());
    debug_assert!(encoded.is_ok());
}

/// `None` unless `bytes` are exactly one `T`, of a bounded size (S6).
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    // bincode counts decoded sizes, which for variable-length integers exceed the encoded ones.
    let config = bincode::config::standard().with_limit::<{ 2 * MAX_MESSAGE_BYTES }>();
    let (value, used) = bincode::serde::decode_from_slice(bytes, config).ok()?;
    (used == bytes.len()).then_some(value)
}
