//! The actors that run transfers: one for each offer, delivery, deposit and fetch.
//!
//! Each owns its state, and is given a context with the services that its kind uses.

mod accounting;
mod delivery;
mod deposit;
mod fetch;
mod host_slots;
mod join;
mod matching;
mod offer;
mod responder;
mod scheduling;
mod source;
mod store_source;
mod table;

pub(crate) use accounting::Accounting;
pub(crate) use delivery::{Delivery, TargetContext, TargetSession};
pub(crate) use deposit::{Deposit, DepositSession, Usable};
pub(crate) use fetch::{Fetch, FetchSession};
pub(crate) use host_slots::in_host_slots;
pub(crate) use join::Join;
pub(crate) use matching::{Matching, Provider};
pub(crate) use offer::Offer;
pub use offer::OfferUpdate;
pub(crate) use responder::Responder;
pub use responder::{Completion, RequestOptions};
pub(crate) use scheduling::Scheduling;
pub(crate) use source::SourceContext;
pub(crate) use table::{Due, GRACE, SessionTable};
