//! What kvferry moves and when: the planner, the protocol, the actors, the store and the ledger.
//!
//! This crate is a part of `kvferry`, with no stable API of its own. Rules S1 to S8, which its
//! comments cite, are stated in `docs/protocol.md`.

#![cfg_attr(not(test), forbid(unsafe_code))]

mod actor;
mod address;
mod blocking;
pub mod credentials;
pub mod engine;
mod error;
pub mod formatter;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod golden;
mod lanes;
mod ledger;
pub mod limits;
mod locator;
mod peers;
pub mod pool;
mod promise;
mod protocol;
mod sessions;
mod settings;
mod store;
mod vocabulary;
mod wire;

// `tests/loom` compiles the files that import `crate::sync` against loom's types instead.
use std::sync;

pub use address::Address;
pub use error::{DiskError, Error, ModelError, SlotUse, errors};
pub use formatter::layout::{Layout, Plane, PoolSpec, Strides};
pub use formatter::{
    Component, Dtype, Mismatch, Model, Packing, Parallelism, Part, Retention, Shard,
};
pub use kvferry_transports::memory::cuda::CudaError;
pub use ledger::trace_record as trace;
pub use ledger::{
    Outcome, PhaseTotals, Phases, Quarantine, Role, SilentSource, Stats, StoreStats, Tally, Tier,
    TierStats, Traffic, Transmission,
};
pub use protocol::{Authentication, Prover, Trial};
pub use store::{
    Claim, EventBatch, Lookup, StoreChange, StoreConfig, StoreEvent, StoreEvents, TierEntry,
};
use vocabulary::RequestId;
pub use vocabulary::{Cause, Lane, Progress, Status, Transport};
pub use wire::decode;

#[cfg(test)]
fn test_permits() -> (kvferry_transports::memory::RegionPermit, kvferry_transports::ConfinePermit) {
    // SAFETY: a test either gives the permits to an engine, which leases its slots (M3) and confines
    // its loop (L1), or makes one copy at a time between different regions.
    unsafe {
        (kvferry_transports::memory::RegionPermit::new(), kvferry_transports::ConfinePermit::new())
    }
}
