//! `kvferry._native`: the public Rust API as Python classes. `_native.pyi` documents them.
//!
//! The engine's thread never takes the GIL, and no call holds the GIL while it waits.

mod arguments;
mod blocks;
mod directory;
mod dlpack;
mod engine;
mod errors;
mod logging;
mod model;
mod pool;
mod process;
mod results;
mod store;
mod stream;
mod tensors;
mod tls;
mod transfer;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        blocks::{Blocks, Request},
        directory::{Directory, DirectoryConfig},
        engine::{Engine, shut_down_all},
        model::{Component, Model, Part},
        pool::{PlaneTensor, Pool, SharedBuffer},
        store::{Store, StoreEvents},
        stream::OfferStream,
        tls::TlsConfig,
        transfer::{Claim, Drain, SlotRelease, Transfer},
        waiting::Notifier,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
