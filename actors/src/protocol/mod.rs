//! The messages, and the state machines of a session's two ends. No I/O and no clock.

mod identity;
mod message;
mod secret;
#[cfg(test)]
mod simulator;
mod source;
mod target;
mod vocabulary;
mod watermarks;

pub(crate) use identity::can_vouch;
pub use message::decode;
pub(crate) use message::{
    ChunkHeader, Ending, Message, RequestInfo, SessionId, WIRE_VERSIONS, WriteDone, encode,
};
pub use secret::{Authentication, Prover, Trial};
pub(crate) use source::{Demand, SourceAction, SourceMachine, Supply};
pub(crate) use target::{TargetAction, TargetMachine, Verdict};
pub use vocabulary::{Cause, Lane, Status, Transport};
pub(crate) use watermarks::Watermarks;
