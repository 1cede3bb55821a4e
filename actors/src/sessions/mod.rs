//! The actors that run transfers, one for each session.

pub(crate) mod delivery;
pub(crate) mod deposit;
pub(crate) mod join;
pub(crate) mod matching;
pub(crate) mod responder;
pub(crate) mod scheduling;
pub(crate) mod source;
pub(crate) mod store_source;
pub(crate) mod table;
