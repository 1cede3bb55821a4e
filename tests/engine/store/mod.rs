//! The block store, with real files and real peers.

#[path = "../../../actors/src/store/reference/model.rs"]
mod reference;
mod stocked;

mod contention;
mod crash;
mod endings;
mod eviction;
mod folder;
mod join;
mod model_based;
mod revision;
mod serving;
mod shapes;
mod telemetry;
