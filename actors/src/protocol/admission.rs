//! Admits callers' sessions and hints, up to `max_sessions` of each (S8).
//!
//! Each call checks and counts in one step, so callers that share this under a lock cannot race.

use std::time::{Duration, Instant};

use super::expiring::Expiring;
use crate::errors::check_limit;
use crate::{Error, limits};

/// An unused hint is kept for this many timeouts, since its prefill may wait long in a queue.
/// After the first timeout, it gives way to a new hint that finds no room.
const HINT_TIMEOUTS: u32 = 10;

#[derive(Debug)]
pub(crate) struct Admission<H> {
    limit: usize,
    timeout: Duration,
    sessions: usize,
    hints: Expiring<H>,
    /// These take no room, and let a delivery that comes after its abort end as aborted.
    aborted_hints: Expiring<H>,
}

impl<H: Clone> Admission<H> {
    pub(crate) fn new(limit: usize, timeout: Duration) -> Self {
        let hints = Expiring::new(timeout.saturating_mul(HINT_TIMEOUTS), limit);
        let aborted_hints = Expiring::new(timeout, limits::REMEMBERED_IDS);
        Self { limit, timeout, sessions: 0, hints, aborted_hints }
    }

    /// Whether a session could open now. `hint_of` is its request id, if it needs a hint.
    pub(crate) fn check(&mut self, hint_of: Option<&str>, now: Instant) -> Result<(), Error> {
        check_limit("sessions at once (`Config::max_sessions`)", self.sessions + 1, self.limit)?;
        let lacks_hint = |id: &&str| {
            self.hints.get(id, now).is_none() && self.aborted_hints.get(id, now).is_none()
        };
        hint_of.filter(lacks_hint).map_or(Ok(()), |id| Err(Error::NoHint(id.into())))
    }

    pub(crate) fn open_session(&mut self, now: Instant) -> Result<(), Error> {
        self.check(None, now).map(|()| self.sessions += 1)
    }

    /// Opens a session that uses up the hint of `id`. A refusal leaves the hint in place.
    pub(crate) fn open_hinted_session(
        &mut self,
        id: &str,
        needs_hint: bool,
        now: Instant,
    ) -> Result<Option<H>, Error> {
        self.check(None, now)?;
        let hint = self.take_hint(id, now).or_else(|| self.aborted_hints.remove(id, now));
        if needs_hint && hint.is_none() {
            return Err(Error::NoHint(id.into()));
        }
        self.sessions += 1;
        Ok(hint)
    }

    pub(crate) fn close_session(&mut self) {
        self.sessions -= 1;
    }

    /// A hint that replaces another needs no room.
    pub(crate) fn add_hint(&mut self, id: &str, hint: H, now: Instant) -> Result<(), Error> {
        if self.hints.len(now) >= self.limit && self.hints.get(id, now).is_none() {
            self.hints.expire(self.timeout, now);
            let count = self.hints.len(now) + 1;
            check_limit("unused hints (see `Engine::drop_hint`)", count, self.limit)?;
        }
        self.hints.insert(id.into(), hint, now);
        Ok(())
    }

    pub(crate) fn take_hint(&mut self, request_id: &str, now: Instant) -> Option<H> {
        self.hints.remove(request_id, now)
    }

    /// Frees the room of an aborted request's hint, and returns what `convert` makes of that.
    pub(crate) fn abort_hint(
        &mut self,
        id: &str,
        now: Instant,
        convert: impl FnOnce(H) -> H,
    ) -> Option<H> {
        let hint = convert(self.take_hint(id, now)?);
        self.aborted_hints.insert(id.into(), hint.clone(), now);
        Some(hint)
    }

    /// Restarts the lifetime of a hint, and returns the hint.
    pub(crate) fn renew_hint(&mut self, request_id: &str, now: Instant) -> Option<H> {
        let hint = self.take_hint(request_id, now)?;
        self.hints.insert(request_id.into(), hint.clone(), now);
        Some(hint)
    }

    /// The open sessions, and the unused hints.
    pub(crate) fn counts(&mut self, now: Instant) -> (usize, usize) {
        (self.sessions, self.hints.len(now))
    }
}
