//! The library, between real processes, on every transport and lane.

#[path = "../../src/bin/kvferry/cache.rs"]
mod cache;
mod confine;
mod hosts;
mod process;
mod rank;
mod relay;

mod admission;
mod delays;
mod embedding;
mod endings;
mod gpu;
mod group;
mod input;
mod late_writes;
mod load;
mod provider;
mod shards;
mod store;
mod streaming;
mod surroundings;
mod telemetry;
mod timing;
mod transfer;
mod verbs;
