//! One time line for every rank of a group.

use std::time::{Duration, Instant, SystemTime};

/// Turns this process's [`Instant`]s into times that compare across the ranks of a
/// [`Group`](crate::Group). It never jumps when the system's clock is set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Clock {
    anchor: Instant,
    at_anchor: SystemTime,
    uncertainty: Duration,
}

impl Clock {
    /// This host's own time.
    pub(crate) fn local() -> Self {
        Self::new(Instant::now(), SystemTime::now(), Duration::ZERO)
    }

    pub(crate) fn new(anchor: Instant, at_anchor: SystemTime, uncertainty: Duration) -> Self {
        Self { anchor, at_anchor, uncertainty }
    }

    /// What rank 0's clock showed at `instant`, such as an outcome's `started`.
    pub fn at(&self, instant: Instant) -> SystemTime {
        match instant.checked_duration_since(self.anchor) {
            Some(later) => self.at_anchor + later,
            None => self.at_anchor - (self.anchor - instant),
        }
    }

    /// The most by which this differed from rank 0's clock when the group formed: half of the
    /// quickest round trip. Drift since then is not corrected.
    pub fn uncertainty(&self) -> Duration {
        self.uncertainty
    }
}
