//! What a delivery hears from its sources.

use crate::Cause;
use crate::formatter::Slice;
use crate::wire::WriteDone;

/// An actor's mailbox, for code that does not know the actor's type.
pub(crate) trait Inbox<E> {
    fn tell(&self, event: E);
}

/// The first five are the messages of those names.
pub(crate) enum FromSource {
    Matched,
    NoOffer,
    ReadyToWrite,
    Checksum(Slice, u32),
    WriteDone(WriteDone),
    /// The connection has ended.
    Lost(Cause),
}
