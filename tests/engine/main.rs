//! The library, between real processes, on every transport and lane.

#[path = "../../src/bin/kvferry/cache.rs"]
mod cache;
mod hosts;
mod process;
mod rank;

mod embedding;
mod endings;
mod group;
mod input;
mod late_writes;
mod provider;
mod shards;
mod streaming;
mod telemetry;
mod timing;
mod transfer;
