//! The state machines that make the engine's decisions. No I/O and no clock.

mod identity;
mod secret;
#[cfg(test)]
mod simulator;
mod source;
mod target;
mod watermarks;

pub(crate) use identity::can_vouch;
pub use secret::{Authentication, Prover, Trial};
pub(crate) use source::{Demand, SourceAction, SourceMachine, Supply};
pub(crate) use target::{TargetAction, TargetMachine, Verdict};
pub(crate) use watermarks::Watermarks;
