//! kvferry moves an LLM's KV cache from the ranks that ran prefill (sources) to the ranks that
//! will decode (targets).
//!
//! Each rank starts an [`Engine`] and gives it a [`Pool`] of memory. A source
//! [offers](Engine::offer) a request's blocks. A target [hints](Engine::hint) where they live and
//! has them [delivered](Engine::deliver) into its own slots. Both get a [`Transfer`], whose
//! [`Outcome`] says exactly which prefix arrived.
//!
//! ```
#![doc = include_str!("../examples/embed.rs")]
//! ```
//!
//! The library starts its own threads, and works inside or outside any async runtime. It installs
//! no signal handler or global subscriber, prints nothing, and never exits the process. Warnings
//! go to [`tracing`].

mod blocks;
mod clock;
mod config;
mod credentials;
mod cuda_event;
#[cfg(feature = "directory")]
mod directory;
mod doctor;
mod drain;
mod engine;
mod environment;
mod group;
mod guard;
#[cfg(feature = "http")]
mod http;
#[cfg(doctest)]
mod manual;
mod mirror;
mod plan;
mod pool;
mod provider;
mod request;
mod shared_buffer;
mod slot_release;
mod stream;
mod telemetry;
mod transfer;
mod transfer_set;

pub use blocks::Blocks;
pub use clock::Clock;
pub use config::Config;
pub use credentials::TlsConfig;
pub use cuda_event::CudaEvent;
#[cfg(feature = "directory")]
pub use directory::{Directory, DirectoryConfig, Holder};
pub use doctor::{Finding, Health, available_memory, diagnose, diagnose_peer};
pub use drain::Drain;
pub use engine::Engine;
pub use group::{Group, GroupError};
pub use guard::{SlotMut, SlotRef};
pub use kvferry_actors::engine::EngineHealth;
pub use kvferry_actors::pool::SlotUse;
pub use kvferry_actors::trace::TraceLevel;
pub use kvferry_actors::{
    Cause, Claim, Component, CudaError, DiskError, Dtype, Error, EventBatch, Lane, Layout, Lookup,
    Mismatch, Model, ModelError, Outcome, Packing, Parallelism, Part, PhaseTotals, Phases, Plane,
    PoolSpec, Progress, Quarantine, Retention, Role, Shard, SilentSource, Stats, Status,
    StoreChange, StoreConfig, StoreEvent, StoreEvents, StoreStats, Strides, Tally, Tier, TierEntry,
    TierStats, Traffic, Transmission, Transport,
};
pub use plan::{Plan, PlanSide, PlannedPart, PlannedTransfer};
pub use pool::Pool;
pub use provider::PinRequest;
pub use request::Request;
pub use shared_buffer::SharedBuffer;
pub use slot_release::SlotRelease;
pub use stream::OfferStream;
pub use telemetry::RequestSpan;
pub use transfer::Transfer;
pub use transfer_set::TransferSet;

const _: () = {
    const fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Engine, Pool, Blocks, Transfer, TransferSet<u64>, OfferStream, PinRequest)>();
    shareable::<(SlotRef, SlotMut<'static>, Outcome, Claim, CudaEvent, SlotRelease, Error)>();
    shareable::<(SharedBuffer, StoreEvents, Drain)>();
    #[cfg(feature = "directory")]
    shareable::<Directory>();
};
