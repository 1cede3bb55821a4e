//! What engines say to each other after the handshake.

use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::memory::Strided;
use kvferry_transports::memory::cuda::IpcExport;
use kvferry_transports::ucx::Export;

use crate::formatter::layout::PoolLayout;
use crate::formatter::{BlockTable, Slice};
use crate::vocabulary::TraceContext;
use crate::{Cause, Lane, RequestId};

/// Bytes that are not a valid message in the connection's wire version.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Malformed;

/// Names one attempt, whatever its request id (S5). The target chooses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SessionId {
    pub(crate) incarnation: u64,
    pub(crate) counter: u64,
}

/// A link delivers these in order. Those from `Matched` on need wire version 2.
#[derive(Debug, Clone, PartialEq)]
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
    /// Source to target: a waiting request has met an offer. Is the attempt still alive?
    Matched {
        session: SessionId,
    },
    /// The answer to `Matched`. It is sent after any `Probe` for that attempt.
    Confirm {
        session: SessionId,
    },
    /// Source to target, on the put lane: it has something to write, and asks for the right.
    ReadyToWrite {
        session: SessionId,
    },
    /// The answer to `ReadyToWrite`.
    Grant {
        session: SessionId,
    },
    /// Source to target: a pin provider or the store serves the request, so no replica offers it.
    NoOffer {
        session: SessionId,
    },
    /// Either way: the request is over for good.
    Abort {
        request_id: String,
        /// How much longer the id is refused, so that passing an abort on does not prolong it.
        remaining: Duration,
    },
    /// Target to source: restart the offer's timeout.
    Renew {
        request_id: String,
    },
    /// Source to target: read this chunk.
    Readable(Readable),
    /// Target to source: the session's first `chunks` have been read.
    Read {
        session: SessionId,
        chunks: u64,
    },
    /// Target to source: a ring of the staged lane. It comes just before each `Pool` that allows that
    /// lane, and before the first `Buffer` in it. `PoolRetired` ends it.
    Ring {
        id: u64,
        export: RingExport,
    },
    /// Target to source: write the staged chunk of this number here.
    Buffer {
        chunk: u64,
        ring: u64,
        offset: usize,
    },
    /// The answer to `Buffer`: the source will not write it again. If it is `filled`, the chunk can be
    /// read there (S2).
    Filled {
        chunk: u64,
        filled: bool,
    },
    /// The sender will make no more offers. It still serves those that it has.
    Draining,
}

/// How a source reaches a ring.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum RingExport {
    Puts(Vec<Export>),
    Ipc(Vec<IpcExport>),
}

/// The next bytes of a slice, in packed order, which the target is to read for itself.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Readable {
    pub(crate) session: SessionId,
    pub(crate) slice: Slice,
    pub(crate) bytes: usize,
    /// Where they lie in the source's memory. It is empty unless the target is to read that.
    pub(crate) boxes: Vec<Strided<1>>,
    /// On the staged lane, the chunk's number on its connection. The source waits for a `Buffer`.
    pub(crate) staged: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct RequestInfo {
    pub(crate) session: SessionId,
    pub(crate) request_id: RequestId,
    pub(crate) pool: u64,
    pub(crate) table: Arc<BlockTable>,
    /// Selects which of the replicas sends.
    pub(crate) turn: u32,
    /// The source may use this lane or the packed one, and in place of the put lane the staged one.
    pub(crate) lane: Lane,
    pub(crate) priority: i8,
    /// What is left of the target's timeout, so that no shared clock is needed.
    pub(crate) timeout: Duration,
    /// The delivery's span.
    pub(crate) trace: Option<TraceContext>,
    /// With no offer for it, take what the source's store holds instead of waiting for one.
    pub(crate) stored: bool,
    /// The target's ring is exhausted, so the source should not take the staged lane.
    pub(crate) avoids_ring: bool,
}

#[derive(Debug, Clone, PartialEq)]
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
    pub(crate) payload: Vec<u8>,
}

/// What only the last `WriteDone` says.
#[derive(Debug, Clone, PartialEq)]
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
            trace: Some(TraceContext {
                trace_id: [1; 16],
                span_id: [2; 8],
                sampled: true,
                state: None,
            }),
            stored: false,
            avoids_ring: false,
        }
    }
}

/// Leads each chunk of the packed lane. A slice's chunks follow one another.
#[derive(Debug, PartialEq)]
pub(crate) struct ChunkHeader {
    pub(crate) session: SessionId,
    pub(crate) slice: Slice,
}
