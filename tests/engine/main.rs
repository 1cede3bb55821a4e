//! The library, between real processes, on every transport and lane.

#[path = "../../src/bin/kvferry/cache.rs"]
mod cache;
mod process;
mod rank;

mod embedding;
mod group;
mod input;
mod provider;
mod shards;
mod streaming;
mod timing;
mod transfer;
