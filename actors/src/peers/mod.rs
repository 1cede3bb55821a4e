//! Handshakes, connections, and the actor that reads each peer's messages.
//!
//! Nothing here knows the sessions. What a peer says reaches them through [`Inbox`] and
//! [`Dispatcher`].

mod arrivals;
mod connection;
mod connections;
mod data_streams;
mod dialer;
mod dispatcher;
mod encryption;
mod establish;
mod events;
pub(crate) mod handshake;
mod inspection;
pub(crate) mod link_setup;
mod listener;
mod peer;
mod proof;
mod reach;
mod router;
mod routes;
mod warnings;

pub(crate) use connection::{Connection, DeliveryInbox, Route};
pub(crate) use connections::Connections;
pub(crate) use dialer::Dialer;
pub(crate) use dispatcher::{Dispatcher, FromTarget, PeerRequest, Requester};
pub(crate) use events::{FromSource, Inbox};
pub(crate) use inspection::inspect;
pub use inspection::{Introduction, PathReport, introduce};
pub(crate) use listener::accept;
pub(crate) use peer::PeerContext;
pub(crate) use proof::WriteProof;
pub(crate) use router::{Pools, Router, Routing};
pub(crate) use routes::{Hint, Routes, Source};
pub(crate) use warnings::PeerWarnings;
