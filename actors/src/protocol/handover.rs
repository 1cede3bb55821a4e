//! Decides who runs the engine's loop: its own thread, or a caller that waits or polls.
//!
//! Waking a thread costs more than a small request. So while a caller keeps coming back, the
//! engine's thread stands by on a timer, and nobody wakes it. It takes over when the timer finds
//! that the caller has stayed away, so no work waits for longer than that (S8).

use std::time::{Duration, Instant};

use crate::Progress;

/// A wait that begins this soon after a submit shows a caller that does one after the other.
const PROMPT: Duration = Duration::from_micros(10);
/// A caller that polls more rarely than this would slow large transfers, so the thread helps it.
const SHORT_ABSENCE: Duration = Duration::from_micros(100);
/// Recent time is the sum of about this many visits or absences.
const RECENT: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Thread {
    Working,
    StandingBy,
    Asleep,
}

#[derive(Debug)]
pub(crate) struct Handover {
    progress: Progress,
    thread: Thread,
    /// When the caller that has the loop took it, and whether that was prompt.
    caller: Option<(Instant, bool)>,
    /// When a caller last left, and whether it is expected back.
    left: (Instant, bool),
    submitted: Option<Instant>,
    /// Recent time in which a caller had the loop, and in which none had.
    present: Duration,
    absent: Duration,
}

impl Handover {
    pub(crate) fn new(progress: Progress, now: Instant) -> Self {
        let (caller, submitted, present, absent) = Default::default();
        let (thread, left) = (Thread::Working, (now, false));
        Self { progress, thread, caller, left, submitted, present, absent }
    }

    /// How long the thread stands by after a caller has left.
    pub(crate) fn standby(&self) -> Duration {
        match self.progress {
            Progress::Thread => Duration::from_micros(300),
            Progress::Caller => Duration::from_millis(1),
        }
    }

    /// A caller has queued a session.
    pub(crate) fn note_submit(&mut self, now: Instant) {
        self.submitted = Some(now);
    }

    /// The loop has new work. Returns whether to wake the thread.
    #[must_use]
    pub(crate) fn work_arrived(&mut self) -> bool {
        self.thread == Thread::Asleep && self.caller.is_none() && self.needs_thread()
    }

    /// There is work that only the thread may do. Returns whether to wake it.
    #[must_use]
    pub(crate) fn needs_thread(&mut self) -> bool {
        std::mem::replace(&mut self.thread, Thread::Working) != Thread::Working
    }

    /// Returns false if another caller has the loop.
    #[must_use]
    pub(crate) fn caller_enters(&mut self, now: Instant) -> bool {
        if self.caller.is_some() {
            return false;
        }
        let is_prompt = self.submitted.take().is_some_and(|at| now - at < PROMPT);
        self.caller = Some((now, is_prompt));
        self.absent = self.absent / RECENT * (RECENT - 1) + self.standby().min(now - self.left.0);
        true
    }

    /// The caller leaves, either to return to its own code or else to block. Returns whether to
    /// wake the thread.
    #[must_use]
    pub(crate) fn caller_leaves(
        &mut self,
        now: Instant,
        returns: bool,
        has_sessions: bool,
    ) -> bool {
        let Some((entered, was_prompt)) = self.caller.take() else { return false };
        self.present = self.present / RECENT * (RECENT - 1) + (now - entered);
        // Running sessions must not be left to a caller that is mostly elsewhere.
        let keeps_up = !has_sessions || self.absent < 2 * self.present;
        let is_expected = returns
            && match self.progress {
                Progress::Thread => was_prompt && keeps_up,
                Progress::Caller => keeps_up || self.absent < RECENT * SHORT_ABSENCE,
            };
        self.left = (now, is_expected);
        // A thread that is asleep has no timer set, and the caller has used up its events.
        (!is_expected || self.thread == Thread::Asleep) && self.needs_thread()
    }

    /// How long the thread must stand by before it asks again, or `None` if it is to work.
    pub(crate) fn thread_asks(&mut self, now: Instant) -> Option<Duration> {
        let wait = match (self.caller, self.left) {
            (Some(_), _) => Some(self.standby()),
            (None, (left, true)) => Some(left + self.standby() - now).filter(|it| !it.is_zero()),
            (None, _) => None,
        };
        self.thread = if wait.is_some() { Thread::StandingBy } else { Thread::Working };
        wait
    }

    /// Returns whether the thread may sleep. It must look for work once more after this.
    #[must_use]
    pub(crate) fn thread_sleeps(&mut self, now: Instant) -> bool {
        let may_sleep = self.thread_asks(now).is_none();
        self.thread = if may_sleep { Thread::Asleep } else { Thread::Working };
        may_sleep
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_sessions_are_left_only_to_a_caller_that_polls_often() {
        for (interval, is_left_alone) in [(20, true), (900, false)] {
            let mut now = Instant::now();
            let mut handover = Handover::new(Progress::Caller, now);
            for _ in 0..20 {
                now += Duration::from_micros(interval);
                assert!(handover.caller_enters(now));
                let _ = handover.caller_leaves(now, true, true);
            }
            assert_eq!(handover.thread_asks(now).is_some(), is_left_alone);
        }
    }
}
