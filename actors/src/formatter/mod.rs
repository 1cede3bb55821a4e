//! Models, shards and layouts in; plans out. Everything here is a pure function.
//!
//! Three proofs together show that a delivery writes each target byte exactly once: a pool's planes
//! do not overlap (`layout`), a request names each slot once (`blocks`), and the sources' shares
//! tile the target's layers, heads and tokens (`route`).

mod blocks;
mod cost;
mod cursor;
mod group_plan;
mod kernel_args;
mod keys;
pub mod layout;
mod model;
#[cfg(test)]
mod oracle;
mod plan;
mod plan_bench;
mod route;
mod rows;
mod shard;
mod split;

pub use blocks::{BlockTable, SlotList, SlotTable};
pub(crate) use blocks::{Extent, Found};
pub(crate) use cost::Cost;
pub(crate) use cursor::{Cursor, MAX_BOXES, Slice};
pub use group_plan::{Flow, Group, plan_groups};
pub use keys::Keys;
pub(crate) use keys::{KeyBytes, KeyLengths};
pub(crate) use model::first_difference;
pub use model::{Component, Dtype, Mismatch, Model, Packing, Part, Retention};
pub(crate) use plan::{Plan, Side};
pub use plan_bench::PlanBench;
pub(crate) use route::{Share, counterparts, covers_exactly, turns};
pub(crate) use rows::TokenSplit;
pub use shard::{Parallelism, Shard};
pub(crate) use split::Split;
