//! The state machines that make the engine's decisions. They do no I/O and read no clock.
//!
//! The actors feed them and carry out the actions that come back, and so does the simulator.

mod admission;
mod by_layer;
mod expiring;
mod handover;
mod matcher;
mod proof;
mod ring;
mod scheduler;
mod search;
mod secret;
#[cfg(test)]
mod simulator;
mod source;
mod target;
mod watermarks;

pub(crate) use admission::Admission;
pub(crate) use by_layer::ByLayer;
pub(crate) use expiring::Expiring;
pub(crate) use handover::Handover;
pub(crate) use matcher::{
    LegEvent, MatchAction, Matcher, NewOffer, OfferEvent, Request, RequestKey,
};
pub use matcher::{PinAnswer, PinQuery};
pub(crate) use proof::{ProofEvent, ProofStep};
pub(crate) use ring::{Buffer, RingBuffers};
pub(crate) use scheduler::{Scheduler, TURN_OVERHEAD, Turn};
pub use search::Candidate;
pub(crate) use search::Candidates;
pub use secret::{Authentication, Prover, Trial};
pub(crate) use source::{Demand, SourceAction, SourceMachine, Supply};
pub(crate) use target::{LegTerms, TargetAction, TargetMachine, Verdict};
pub(crate) use watermarks::Watermarks;
