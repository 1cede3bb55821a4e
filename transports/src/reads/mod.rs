//! Large transfers that the target's own threads write into its pool, while its engine does other
//! work: out of the source's memory on one host, or out of a link's data streams.
//!
//! Such a thread touches a pool only inside that leg's [`Gate`]. So a leg that has closed its gate,
//! and seen it empty, may give its slots back (M3).

mod chunk;
mod gate;
mod process;
mod stream;
mod vectors;
mod workers;

pub use chunk::Chunk;
pub use gate::Gate;
pub use process::{ProcessReader, locate};
pub use stream::Streams;
