//! What a peer's actor passes on to the rest of the engine.

use std::rc::Rc;
use std::time::Duration;

use super::connection::Connection;
use crate::Cause;
use crate::formatter::Share;
use crate::lanes::RemotePool;
use crate::protocol::{LegEvent, Request};
use crate::wire::SessionId;

/// Takes the messages that are about requests and offers, and not about one delivery.
pub(crate) trait Dispatcher {
    /// How many commands callers have sent so far.
    fn commands_sent(&self) -> u64;
    /// Carries out one of the first `sent` commands. Returns false if none of those was left.
    fn catch_up(&self, sent: u64) -> bool;
    fn dispatch(&self, connection: &Rc<Connection>, event: FromTarget);
    fn abort(&self, request_id: &str, remaining: Duration);
}

/// All but the last are the messages of those names.
pub(crate) enum FromTarget {
    Request(PeerRequest),
    Confirm(SessionId),
    /// A `Received`, a `Grant` or a `Read`.
    Leg(SessionId, LegEvent),
    Probe(SessionId, Cause),
    Renew(String),
    /// The connection has ended.
    Lost(Cause),
}

pub(crate) type PeerRequest = Request<Requester>;

/// The target of a request, and what this rank owes it.
#[derive(Clone)]
pub(crate) struct Requester {
    pub(crate) connection: Rc<Connection>,
    pub(crate) pool: Rc<RemotePool>,
    pub(crate) share: Rc<Share>,
}
