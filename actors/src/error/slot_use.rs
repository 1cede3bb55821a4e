//! Why a slot cannot be leased.

use std::fmt;

/// What is keeping a slot busy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlotUse {
    /// An offer has it pinned, or a guard is reading it.
    Read,
    /// A guard is writing it.
    Written,
    /// A delivery is filling it.
    Delivered,
    /// A source may still write to it (S3).
    Quarantined,
}

impl fmt::Display for SlotUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "pinned by an offer or being read",
            Self::Written => "being written through a guard",
            Self::Delivered => "being delivered into",
            Self::Quarantined => "quarantined until its source is known to have stopped",
        })
    }
}
