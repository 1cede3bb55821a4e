//! Host and device memory, and strided copies into and out of it.
//!
//! The unsafe code here rests on four rules.
//!
//! - M1. A [`Region`]'s spans are valid for reads and writes while it lives: it holds their owner.
//! - M2. Every [`Strided`] is checked against its spans before a pointer is derived from it.
//! - M3. The engine copies only slots that it has leased. A lease excludes guards and other
//!   leases that would conflict, so no Rust reference covers bytes while a copy changes them.
//!   This crate cannot check that, so whoever makes a region promises it: see [`RegionPermit`].
//! - M4. A [`CopyPool`]'s helpers reach a job only while the call that owns it is waiting for them.

mod checksum;
mod copy;
mod copy_pool;
pub mod cuda;
mod file;
mod kernel;
mod permit;
mod region;
mod strided;
#[cfg(test)]
mod tests;

pub use checksum::{Checksum, add_to_checksum};
pub use copy::{Direction, gather, scatter};
pub(crate) use copy::{check_bounds, copy_dense, gather_raw, list_runs, total_len};
pub use copy_pool::CopyPool;
pub use file::{read_file, write_file};
pub use kernel::{Stores, prefetch};
pub use permit::RegionPermit;
pub(crate) use region::check_available_memory;
pub use region::{Region, Span};
pub(crate) use strided::split;
pub use strided::{AXES, Place, Strided};
