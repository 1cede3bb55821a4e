//! What a caller learns when a session ends.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Quarantine, StoreStats};
use crate::{Cause, Lane, Status, Transport};

/// What a session does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It offered or pinned the blocks.
    Source,
    /// It has them delivered into a pool.
    Target,
    /// It copies them from a pool into the store.
    Deposit,
    /// It brings them into the store's memory.
    Fetch,
}

/// How an offer, a delivery, a deposit or a fetch ended.
///
/// By the time a caller sees this, a source's pins are released, and a target's slots are the
/// caller's again, except for those in [`quarantine`](Self::quarantine).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The id that the caller gave.
    pub request_id: String,
    /// What the session was.
    pub role: Role,
    /// Whether all, some or none of the blocks arrived.
    pub status: Status,
    /// Why not all did. `None` exactly when the status is [`Status::Success`].
    pub cause: Option<Cause>,
    /// Blocks asked for, in the target's block size.
    pub requested_blocks: u32,
    /// The length of the prefix that is complete. At a source with several targets, the shortest.
    pub committed_blocks: u32,
    /// At a target, the delivered tokens that need not be computed again. It is 0, whatever was
    /// committed, unless every component that this rank holds arrived. The same goes for a deposit.
    pub usable_tokens: u32,
    /// Bytes that a source wrote or a target committed, or that were new to the store.
    pub bytes: u64,
    /// At a target, bytes that sources reported past the committed prefix.
    pub discarded_bytes: u64,
    /// At a target, the offer's payload, if all of the request arrived.
    pub payload: Vec<u8>,
    /// Slots that must not be reused yet: a delivery's, or a deposit's whose GPU has stalled.
    pub quarantine: Option<Quarantine>,
    /// When the call was made, or when the first request arrived if that was earlier.
    pub started: Instant,
    /// From `started` to the outcome. The five phases add up to it.
    pub duration: Duration,
    /// Where that time went.
    pub phases: Phases,
    /// The time in which bytes were moving: all chunks, none of the waiting between them, and
    /// overlapping peers counted once.
    pub moving_time: Duration,
    /// One entry for each peer that had a share to move.
    pub transmissions: Vec<Transmission>,
    pub(crate) store: Option<Box<StoreStats>>,
}

impl Outcome {
    /// What the store did for this session, if it had a part in it.
    pub fn store(&self) -> Option<&StoreStats> {
        self.store.as_deref()
    }

    /// Bytes moved, discarded ones included, over [`moving_time`](Self::moving_time).
    pub fn bytes_per_second(&self) -> Option<f64> {
        let moved = self.bytes.saturating_add(self.discarded_bytes);
        (!self.moving_time.is_zero()).then(|| moved as f64 / self.moving_time.as_secs_f64())
    }
}

/// The five intervals of a session. One that the session never finished is `None`, and its time
/// counts towards the next that it did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Phases {
    /// Until the target has sent its requests, or the source has both a request and the blocks.
    pub request_info: Option<Duration>,
    /// From then until the formatter starts.
    pub preparation: Option<Duration>,
    /// From then until the first transmission can start.
    pub preprocess: Option<Duration>,
    /// From then until the last transmission has finished.
    pub transmission: Option<Duration>,
    /// From then until the prefix is committed, or the pins are released.
    pub postprocess: Option<Duration>,
    /// The part of `preprocess` that the formatter took. It is not a sixth interval.
    pub formatter: Option<Duration>,
}

impl Phases {
    /// The names of the five intervals, as traces and metrics give them.
    pub const NAMES: [&str; 5] =
        ["request_info", "preparation", "preprocess", "transmission", "postprocess"];

    /// The five intervals, in order.
    pub fn intervals(&self) -> [Option<Duration>; 5] {
        [self.request_info, self.preparation, self.preprocess, self.transmission, self.postprocess]
    }
}

/// A session's dealings with one peer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transmission {
    /// Where the peer listens.
    pub peer: SocketAddr,
    /// The peer's rank in its own group.
    pub peer_rank: u32,
    /// What carried the messages.
    pub transport: Transport,
    /// The transport's own way to the peer, such as `sysv/memory` or `tcp/lo`.
    pub route: String,
    /// How the bytes travelled.
    pub lane: Lane,
    /// Whole target blocks that the source wrote.
    pub blocks: u32,
    /// Bytes that the source wrote.
    pub bytes: u64,
    /// From the end of preprocess to this transmission's start.
    pub delay: Duration,
    /// From its start to its end. At a target that includes waiting for the source.
    pub duration: Duration,
}
