//! Raw bindings to the part of UCX 1.13 that kvferry calls.
//!
//! [`Ucp`] loads libucp at run time, so building needs neither UCX nor libclang. The script
//! `regenerate`, beside this crate's manifest, writes the bindings.

#[allow(non_camel_case_types, non_upper_case_globals, clippy::all)]
mod bindings;

pub use bindings::*;
pub use libloading;
