//! The library, between real processes, on every transport and lane.

#[path = "../../src/bin/kvferry/cache.rs"]
mod cache;
#[path = "../cli/certificates.rs"]
mod certificates;
mod confine;
mod directory_server;
mod hosts;
mod process;
mod rank;
mod relay;
mod warnings;

mod admission;
mod attempts;
mod blocking;
mod cluster;
mod congestion;
mod dead_peers;
mod delays;
mod dialing;
mod embedding;
mod endings;
mod exit;
mod fallback;
mod gpu;
mod group;
mod hybrid;
mod input;
mod late_writes;
mod load;
mod progress;
mod provider;
mod reads;
mod request_life;
mod rings;
mod shards;
mod store;
mod streaming;
mod surroundings;
mod telemetry;
mod timing;
mod transfer;
mod transfer_set;
mod verbs;
