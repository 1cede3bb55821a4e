//! Large transfers that the target's own threads write into its pool, while its engine does other
//! work: out of the source's memory on one host, a link's data streams, or a ring.
//!
//! Such a thread touches a pool only inside that leg's [`Gate`]. So a leg that has closed its gate,
//! and seen it empty, may give its slots back (M3).

mod chunk;
mod gate;
mod process;
mod ring;
mod stream;
mod vectors;
mod workers;

pub use chunk::Chunk;
pub use gate::Gate;
pub use process::{ProcessReader, locate};
pub use ring::{RingChunk, RingThreads};
pub use stream::Streams;
