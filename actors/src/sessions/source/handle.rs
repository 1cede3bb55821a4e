//! The source actor's inputs, and the ways in which the matcher and the scheduler send them.

use super::SourceSession;
use crate::actor::Mailbox;
use crate::peers::{Inbox, PeerRequest};
use crate::protocol::OfferEvent;
use crate::sessions::offer::OfferUpdate;
use crate::sessions::scheduling::Scheduled;
use crate::trace::TraceContext;

/// A number is that of a leg.
pub(crate) enum SourceInput {
    RequestInfo(PeerRequest),
    Format(usize),
    Preprocess(usize),
    Transmit(usize),
    Flushed(usize),
    /// The leg's link may have room for the payload.
    Uncongested(usize),
    Postprocess,
    /// A delivery has asked, and another replica will serve it.
    IdleReplica(TraceContext),
    Update(OfferUpdate),
    EventHappened,
    Event(OfferEvent),
}

impl actix::Message for SourceInput {
    type Result = ();
}

pub(crate) type OfferHandle = Mailbox<SourceSession>;

impl OfferHandle {
    pub(crate) fn serve(&self, request: PeerRequest) {
        match (request.silent, request.info.trace.clone()) {
            (false, _) => self.send(SourceInput::RequestInfo(request)),
            (true, Some(trace)) => self.send(SourceInput::IdleReplica(trace)),
            (true, None) => {}
        }
    }
}

impl Inbox<OfferEvent> for OfferHandle {
    fn tell(&self, event: OfferEvent) {
        self.send(SourceInput::Event(event));
    }
}

impl Inbox<OfferUpdate> for OfferHandle {
    fn tell(&self, update: OfferUpdate) {
        self.send(SourceInput::Update(update));
    }
}

impl Scheduled for OfferHandle {
    fn transmit(&self, leg: usize) {
        self.send(SourceInput::Transmit(leg));
    }

    fn postprocess(&self) {
        self.send(SourceInput::Postprocess);
    }

    fn has_ended(&self) -> bool {
        !self.is_open()
    }
}
