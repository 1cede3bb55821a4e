//! Runs the real handover between an engine's thread and callers that submit, wait and poll.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::Progress;
use crate::protocol::Handover;

const STEPS: usize = 120;

/// What the engine's thread does next.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Thread {
    Ask,
    Pass,
    /// It has found the loop idle.
    AskToSleep,
    /// It may sleep, and has yet to look for work and arm the network.
    Arm,
    Asleep,
    StandingBy(Instant),
}

struct Engine {
    handover: Handover,
    now: Instant,
    thread: Thread,
    /// A wake-up is kept for a thread that has yet to sleep.
    is_rung: bool,
    /// Whether a packet would wake the thread. Any pass uses that up.
    is_armed: bool,
    has_work: bool,
    has_caller: bool,
    caller_left: Instant,
}

/// Checks one schedule, drawn from the seed.
pub(super) fn run(seed: u64) {
    let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
    let handover = Handover::new(if rng.bool() { Progress::Caller } else { Progress::Thread }, now);
    let (is_rung, is_armed, has_work, has_caller) = Default::default();
    let (thread, caller_left) = (Thread::Ask, now);
    let mut it =
        Engine { handover, now, thread, is_rung, is_armed, has_work, has_caller, caller_left };
    for _ in 0..STEPS {
        it.now += Duration::from_micros([0, 1, 3, 400][rng.usize(..4)]);
        match rng.u32(..10) {
            0 => {
                it.handover.note_submit(it.now);
                it.has_work = true;
                it.is_rung |= it.handover.work_arrived();
            }
            1 => {
                it.has_work = true;
                it.is_rung |= std::mem::take(&mut it.is_armed);
            }
            2 | 3 => {
                let entered = it.handover.caller_enters(it.now);
                assert_eq!(entered, !it.has_caller, "the loop has one caller at a time");
                (it.has_caller, it.has_work, it.is_armed) = (true, rng.bool(), false);
            }
            4 if it.has_caller => {
                it.is_rung |= it.handover.caller_leaves(it.now, rng.bool(), rng.bool());
                (it.has_caller, it.caller_left) = (false, it.now);
            }
            _ => it.run_thread(),
        }
        it.check();
    }
    it.is_rung |= it.handover.caller_leaves(it.now, true, true);
    (it.has_caller, it.now) = (false, it.now + it.handover.standby());
    (0..16).for_each(|_| it.run_thread());
    assert!(it.thread == Thread::Asleep && !it.has_work, "S8: an idle engine does not sleep");
}

impl Engine {
    fn run_thread(&mut self) {
        self.thread = match self.thread {
            Thread::Ask => match self.handover.thread_asks(self.now) {
                Some(standby) => Thread::StandingBy(self.now + standby),
                None if self.has_caller => panic!("the thread works beside a caller"),
                None => Thread::Pass,
            },
            Thread::Pass => {
                self.is_armed = false;
                if std::mem::take(&mut self.has_work) { Thread::Ask } else { Thread::AskToSleep }
            }
            Thread::AskToSleep if self.handover.thread_sleeps(self.now) => Thread::Arm,
            Thread::Arm if !self.has_work => {
                self.is_armed = true;
                Thread::Asleep
            }
            Thread::StandingBy(until) if self.now >= until => Thread::Ask,
            Thread::Asleep | Thread::StandingBy(_) if !std::mem::take(&mut self.is_rung) => {
                self.thread
            }
            _ => Thread::Ask,
        };
    }

    /// With no caller in the loop, the thread will see any work in time.
    fn check(&self) {
        match self.thread {
            _ if self.has_caller || self.is_rung => {}
            Thread::Asleep => assert!(self.is_armed && !self.has_work, "S8: a wake-up was lost"),
            Thread::StandingBy(until) => {
                let latest = self.caller_left + self.handover.standby();
                assert!(until <= latest, "S8: the thread stands by for a caller that has gone");
            }
            _ => {}
        }
    }
}
