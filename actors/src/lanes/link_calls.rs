//! What several lanes ask of a link.

use std::rc::Rc;

use kvferry_transports::{Link, TransportError};

use crate::wire::{Message, WIRE_VERSIONS};

/// Sends a message of a lane that only peers of the newest wire version are given.
pub(super) fn send_message(link: &Link, message: &Message) {
    let mut bytes = Vec::new();
    message.encode(*WIRE_VERSIONS.end(), &mut bytes);
    link.send_message(&bytes);
}

pub(crate) fn can_send(link: &Link) -> bool {
    link.is_drained() && link.has_credit()
}

/// Resolves once every put so far has landed. After a failure none can be shown to have, so the
/// link is closed.
pub(crate) fn flush_puts(
    link: &Rc<Link>,
) -> impl Future<Output = Result<(), TransportError>> + use<> {
    let (link, flushing) = (Rc::clone(link), link.flush());
    async move {
        if !flushing.await {
            link.close(TransportError::Ucx { action: "flush", reason: "a put failed".into() });
            return Err(TransportError::Closed);
        }
        Ok(())
    }
}
