//! What engines say to each other, and its encoding in each wire version.

mod message;

pub use message::decode;
pub(crate) use message::{
    ChunkHeader, Ending, Message, RequestInfo, SessionId, WIRE_VERSIONS, WriteDone, encode,
};
