//! Runs kvferry's hand-written synchronisation in every interleaving that loom can model.
//!
//! The real source files are compiled here, where `crate::sync` and `thread_local!` are loom's.

#![cfg(test)]
#![allow(dead_code, reason = "the models use only a part of each file")]

#[macro_use]
mod sync;

#[path = "../../actors/src/promise.rs"]
mod promise;
#[path = "../../actors/src/pool/slot_state.rs"]
mod slot_state;
#[path = "../../actors/src/error/slot_use.rs"]
mod slot_use;

mod promise_models;
mod slot_models;

use slot_use::SlotUse;
