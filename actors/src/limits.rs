//! Bounds on what callers and peers may ask for (S6, S8). `docs/protocol.md` lists them.

use std::time::Duration;

/// Bytes in a key.
pub(crate) const KEY_BYTES: usize = 256;
/// Keys or slots in a request: a million tokens in blocks of one.
pub const BLOCKS: usize = 1 << 20;
/// Slots in a pool, for each component.
pub(crate) const SLOTS: u32 = 1 << 26;
/// Bytes in all the keys of a request.
pub(crate) const ALL_KEY_BYTES: usize = 32 << 20;
/// The last token position.
pub const TOKENS: usize = 1 << 30;
/// Bytes in a request id.
pub const REQUEST_ID_BYTES: usize = 1024;
/// Bytes in a request's opaque payload.
pub const PAYLOAD_BYTES: usize = 1 << 20;
/// Ranks in a group.
pub const RANKS: usize = 4096;
/// Bytes in a chunk that a target reads for itself.
pub(crate) const READ_CHUNK_BYTES: usize = 8 << 20;
/// Bytes in a chunk of the staged lane, and so in a buffer of a ring.
pub(crate) const STAGED_CHUNK_BYTES: usize = 4 << 20;
/// Data streams of a link over the built-in TCP transport.
pub const TCP_STREAMS: usize = 16;
/// Pools that one peer may announce.
pub(crate) const POOLS: usize = 1024;
/// Bytes in all the requests that wait for offers.
pub(crate) const WAITING_BYTES: usize = 256 << 20;
/// Handshakes in progress that peers began. The oldest makes room for a new one.
pub(crate) const HANDSHAKES: usize = 256;
/// Attempts to connect that go on although their hints and deliveries are gone.
pub(crate) const UNWANTED_DIALS: usize = 64;
/// Names that are being looked up at once. Later ones wait.
pub(crate) const NAME_LOOKUPS: usize = 32;
/// Shared secrets that are accepted at once.
pub const SECRETS: usize = 8;
/// Bytes in a `tracestate`. The standard lets a longer one be cut.
pub const TRACE_STATE_BYTES: usize = 512;
/// Hints that the engine's thread has yet to see, beyond `max_sessions`. Later ones do not connect
/// early.
pub(crate) const QUEUED_HINTS: usize = 4096;
/// Ids of aborted requests that are remembered, and hints of failed deliveries. The oldest goes first.
pub(crate) const REMEMBERED_IDS: usize = 65_536;
/// Aborts and renewals that wait for a connection to their sources. Later ones are not sent.
pub(crate) const UNSENT_NOTICES: usize = 16_384;
/// Events that a store keeps for its readers. One that is further behind gets a snapshot.
pub(crate) const STORE_EVENTS: usize = 65_536;
/// Holders that one delivery or fetch tries.
pub(crate) const HOLDERS_TRIED: usize = 4;
/// The longest timeout; longer ones are cut to this.
pub const TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);
