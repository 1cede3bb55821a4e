//! The block store, with real files and real peers.

#[path = "../../../actors/src/store/reference/model.rs"]
mod reference;
mod stocked;

mod checkpoints;
mod contention;
mod crash;
mod directory;
mod endings;
mod events;
mod eviction;
mod folder;
mod forgetting;
mod join;
mod model_based;
mod restarts;
mod revision;
mod serving;
mod shapes;
mod sharing;
mod telemetry;
mod token_axis;
