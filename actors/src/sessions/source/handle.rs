//! The source actor's inputs, and the handle through which the matcher and the scheduler send them.

use std::cell::RefCell;

use actix::Addr;

use super::SourceSession;
use crate::peers::{Inbox, PeerRequest};
use crate::protocol::OfferEvent;
use crate::sessions::offer::OfferUpdate;
use crate::sessions::scheduling::Scheduled;
use crate::trace::TraceContext;

/// A number is that of a leg.
pub(crate) enum SourceInput {
    /// Takes in the requests that the handle holds.
    RequestInfo,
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

pub(crate) struct OfferHandle {
    pub(super) mailbox: Addr<SourceSession>,
    /// Requests wait here for the session, since actix's messages must be `Send` and they are not.
    pub(super) requests: RefCell<Vec<PeerRequest>>,
}

impl OfferHandle {
    pub(crate) fn serve(&self, request: PeerRequest) {
        if request.silent {
            request
                .info
                .trace
                .inspect(|&trace| self.mailbox.do_send(SourceInput::IdleReplica(trace)));
        } else {
            self.requests.borrow_mut().push(request);
            self.mailbox.do_send(SourceInput::RequestInfo);
        }
    }
}

impl Inbox<OfferEvent> for OfferHandle {
    fn tell(&self, event: OfferEvent) {
        self.mailbox.do_send(SourceInput::Event(event));
    }
}

impl Inbox<OfferUpdate> for OfferHandle {
    fn tell(&self, update: OfferUpdate) {
        self.mailbox.do_send(SourceInput::Update(update));
    }
}

impl Scheduled for OfferHandle {
    fn transmit(&self, leg: usize) {
        self.mailbox.do_send(SourceInput::Transmit(leg));
    }

    fn postprocess(&self) {
        self.mailbox.do_send(SourceInput::Postprocess);
    }

    fn has_ended(&self) -> bool {
        !self.mailbox.connected()
    }
}
