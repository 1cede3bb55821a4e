//! The steps of a handshake that follow the preamble and the proof of the secret.

use std::sync::Arc;

use bincode::de::read::Reader;
use bincode::de::{Decode, Decoder};
use bincode::enc::{Encode, Encoder};
use bincode::error::{DecodeError, EncodeError};
use kvferry_transports::{Invitation, ProcessIdentity, RouteKind, TransportError};

use crate::formatter::TokenSplit;
use crate::{Component, Dtype, Model, Retention, Shard, Transport};

/// The first step: what an engine says about itself.
pub(crate) struct Hello {
    pub(crate) incarnation: u64,
    pub(crate) port: u16,
    pub(crate) model: Arc<Model>,
    pub(crate) shard: Shard,
    pub(crate) process: Option<ProcessIdentity>,
    pub(crate) checksums: bool,
    /// The transports that it accepts, best first.
    pub(crate) transports: Vec<Transport>,
}

impl Hello {
    /// What it has that wire version 1 cannot express.
    pub(crate) fn beyond_version_1(&self) -> Option<&'static str> {
        let components = self.model.components();
        let mut dtypes = components.iter().flat_map(|it| it.parts()).map(|part| part.dtype());
        let kind = |component: &Component| match component.retention() {
            Retention::Chunk { .. } => Some("chunked attention"),
            Retention::Compressed { .. } => Some("a compressed cache"),
            _ => None,
        };
        let has_context = self.shard.parallelism.context != TokenSplit::NONE;
        (has_context.then_some("context parallelism"))
            .or_else(|| components.iter().find_map(kind))
            .or_else(|| dtypes.any(Dtype::is_packed).then_some("a packed dtype"))
    }

    /// Nothing is added without context parallelism, so that version 1's bytes stay as they are.
    pub(super) fn write_context(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        match self.shard.parallelism.context {
            TokenSplit::NONE => Ok(()),
            TokenSplit { ranks, interleave } => (ranks, interleave).encode(to),
        }
    }

    pub(super) fn read_context(mut self, from: &mut impl Decoder) -> Result<Self, DecodeError> {
        if from.reader().peek_read(1).is_some() {
            let (ranks, interleave) = Decode::decode(from)?;
            self.shard.parallelism.context = TokenSplit { ranks, interleave };
        }
        Ok(self)
    }
}

/// The last step of wire version 1.
pub(crate) struct Attach {
    /// Two engines may dial each other at once. The one with the lower incarnation keeps the first
    /// connection, and sets this on any other.
    pub(crate) duplicate: bool,
    pub(crate) ucx: Option<Invitation>,
}

/// The step after `Hello` from wire version 2 on.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Terms {
    /// The same as [`Attach::duplicate`]. If it is set, neither side makes a UCX worker.
    pub(crate) duplicate: bool,
    /// Whether this side takes the socket if UCX fails, or has no better way than TCP.
    pub(crate) may_fall_back: bool,
    pub(crate) has_rdma: bool,
    pub(crate) network_namespace: Option<u64>,
    /// The most data streams that this side wants, if the link uses the socket.
    pub(crate) streams: u32,
    /// It is set if this socket is no link of its own.
    pub(crate) stream_of: Option<StreamOf>,
}

/// Names one data stream of a link that is being set up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct StreamOf {
    pub(crate) token: u64,
    pub(crate) index: u32,
}

/// What one side knows of the path in a round.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum PathState {
    Waiting,
    /// The other side's test frame has arrived, and this side's takes this route.
    Heard(RouteKind),
    Failed(UcxFailure),
    /// The shared worker would take TCP, so both start again on workers of their own.
    NotRdma,
}

/// Why UCX cannot link two engines.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct UcxFailure {
    pub(crate) reason: String,
    /// Whether the reason ends with what to do about it.
    pub(crate) has_remedy: bool,
}

impl From<TransportError> for UcxFailure {
    fn from(error: TransportError) -> Self {
        Self { reason: error.to_string(), has_remedy: error.has_remedy() }
    }
}
