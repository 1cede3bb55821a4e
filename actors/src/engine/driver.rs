//! Runs the engine's loop, on its own thread or on that of a caller who waits or polls.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};
use std::{process, thread};

use kvferry_transports::{Confined, background};

use super::event_loop::{EventLoop, Pass, SPIN};
use super::shared::Shared;
use super::watchdog::Heartbeat;
use crate::Progress;
use crate::blocking::Blocking;
use crate::promise::{Wakeups, wake};
use crate::protocol::Handover;

/// How often a busy thread pays the system call that fires timers and reads handshakes.
const REACTOR_INTERVAL: Duration = Duration::from_micros(200);
/// A waiting caller polls for this long before it starts to offer its core to others.
const TIGHT_SPIN: Duration = Duration::from_micros(20);

/// A handle on an engine's loop.
pub struct Driver {
    pub(super) shared: Arc<Shared>,
    pub(super) event_loop: Confined<EventLoop>,
    pub(super) heartbeat: Arc<Heartbeat>,
    /// Wakers that a waiting caller has left to the thread, since it may hold a lock that they take.
    wakers: Mutex<Vec<Waker>>,
    has_wakers: AtomicBool,
    /// Whether any session was running after the last pass.
    has_sessions: AtomicBool,
    process: u32,
}

impl Driver {
    pub(super) fn new(shared: Arc<Shared>, event_loop: Confined<EventLoop>) -> Self {
        let (heartbeat, wakers, has_wakers, has_sessions) = Default::default();
        let process = process::id();
        Self { shared, event_loop, heartbeat, wakers, has_wakers, has_sessions, process }
    }

    /// Runs one pass on this thread, unless another has the loop. Returns whether it found work.
    pub fn poll_once(&self) -> bool {
        let (now, mut wakers) = (Instant::now(), Vec::new());
        if !self.enter(now) {
            return false;
        }
        let pass = self.pass_as_caller(now, &mut wakers);
        self.leave(pass != Some(Pass::Ended));
        wakers.into_iter().for_each(wake);
        pass == Some(Pass::Worked)
    }

    /// Runs the loop on this thread for as long as that is the quickest way to `is_done`. Returns
    /// what is left of `timeout`, for which the caller should then block.
    pub fn help(&self, timeout: Duration, is_done: impl Fn() -> bool) -> Duration {
        let settings = &self.shared.accounting.settings;
        let longest = match settings.progress {
            Progress::Caller => timeout,
            // The engine's work stays on the CPUs that were named for it.
            Progress::Thread if timeout.is_zero() || !settings.cpus.is_empty() => return timeout,
            Progress::Thread => timeout.min(SPIN),
        };
        if is_done() {
            return timeout;
        }
        let (started, mut wakers) = (Instant::now(), Vec::new());
        if !self.enter(started) {
            return timeout;
        }
        let mut now = started;
        let returns = loop {
            let pass = self.pass_as_caller(now, &mut wakers);
            if !wakers.is_empty() {
                self.leave_to_thread(&mut wakers);
            }
            if is_done() {
                break true;
            }
            now = Instant::now();
            match pass {
                Some(Pass::Ended) => break false,
                _ if now - started >= longest => break longest == timeout,
                Some(Pass::Idle) => break false,
                Some(Pass::Worked) => {}
                Some(Pass::Waiting) if now - started < TIGHT_SPIN => {}
                // A peer, or the thread that has the loop, may be waiting for this very core.
                Some(Pass::Waiting) | None => thread::yield_now(),
            }
        };
        self.leave(returns);
        timeout.saturating_sub(now - started)
    }

    /// The life of the engine's thread, until the loop has ended.
    pub(super) async fn run(&self) {
        let (alarm, mut wakers) = (&self.shared.alarm, Vec::new());
        let (mut last_reactor, mut has_device) = (Instant::now(), false);
        loop {
            self.wake_for_callers();
            let now = Instant::now();
            let standby = alarm.handover().thread_asks(now);
            if let Some(standby) = standby {
                if !self.has_wakers.load(Acquire) {
                    thread::park_timeout(standby);
                }
                tokio::task::yield_now().await;
                continue;
            }
            has_device = has_device || self.bind_device();
            let gathered = Wakeups::gather();
            let pass = self.event_loop.with(|event_loop| self.pass(event_loop, now));
            let woke = gathered.finish(&mut wakers);
            wakers.drain(..).for_each(wake);
            match pass {
                Pass::Ended => return,
                Pass::Idle => self.sleep(now).await,
                // With other transfers to keep this thread busy, a caller that has just been woken
                // would wait out its time slice.
                Pass::Worked if !woke || !self.has_sessions.load(Relaxed) => {}
                Pass::Worked | Pass::Waiting => thread::yield_now(),
            }
            if now - last_reactor > REACTOR_INTERVAL {
                last_reactor = now;
                tokio::task::yield_now().await;
            }
        }
    }

    /// Drops the loop, which ends every session that is left.
    pub(super) fn close(&self) {
        let (gathered, mut wakers) = (Wakeups::gather(), Vec::new());
        let forbidden = Blocking::forbid();
        self.event_loop.close();
        drop(forbidden);
        gathered.finish(&mut wakers);
        wakers.into_iter().for_each(wake);
        self.wake_for_callers();
    }

    fn enter(&self, now: Instant) -> bool {
        // A forked child shares the parent's sockets and queues, and must not touch them.
        process::id() == self.process
            && self.event_loop.admits_this_thread()
            && Wakeups::can_gather()
            && self.shared.alarm.handover().caller_enters(now)
    }

    fn leave(&self, returns: bool) {
        let (now, has_sessions) = (Instant::now(), self.has_sessions.load(Relaxed));
        self.shared.alarm.ring_if(|handover| handover.caller_leaves(now, returns, has_sessions));
    }

    /// `None` if the engine's thread has yet to finish a pass of its own.
    fn pass_as_caller(&self, now: Instant, wakers: &mut Vec<Waker>) -> Option<Pass> {
        let gathered = Wakeups::gather();
        let pass = || self.event_loop.try_with(|event_loop| self.pass(event_loop, now));
        let pass = match self.shared.first_device.get() {
            Some(device) => device.within(pass).unwrap_or_else(|_| pass()),
            None => pass(),
        };
        gathered.finish(wakers);
        pass
    }

    fn pass(&self, event_loop: &mut Option<EventLoop>, now: Instant) -> Pass {
        let Some(event_loop) = event_loop else { return Pass::Ended };
        let _forbidden = Blocking::forbid();
        self.heartbeat.beat();
        let pass = catch_unwind(AssertUnwindSafe(|| event_loop.poll_once(now)));
        self.has_sessions.store(!event_loop.sessions.is_empty(), Relaxed);
        pass.unwrap_or_else(|_| {
            background::log(|| tracing::error!("the engine's loop panicked, so the engine stops"));
            self.shared.accounting.begin_stopping();
            event_loop.ended.set(true);
            Pass::Ended
        })
    }

    async fn sleep(&self, now: Instant) {
        let alarm = &self.shared.alarm;
        if !alarm.handover().thread_sleeps(now) || self.has_wakers.load(Acquire) {
            return;
        }
        let own = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let longest = self.event_loop.with(|event_loop| {
            let _forbidden = Blocking::forbid();
            event_loop.as_mut()?.prepare_to_sleep(&mut std::task::Context::from_waker(&own))
        });
        let Some(longest) = longest else { return };
        let (mut rung, mut was_woken) =
            (pin!(tokio::time::timeout(longest, alarm.rung.notified())), false);
        self.heartbeat.set_asleep(true);
        // The network wakes this task too, so being polled again is reason enough to look.
        poll_fn(|context| match std::mem::replace(&mut was_woken, true) {
            _ if rung.as_mut().poll(context).is_ready() => Poll::Ready(()),
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
        self.heartbeat.set_asleep(false);
    }

    fn bind_device(&self) -> bool {
        let Some(device) = self.shared.first_device.get() else { return false };
        if let Err(error) = device.bind_thread() {
            background::log(move || tracing::warn!(%error, "UCX may not find the device"));
        }
        true
    }

    fn leave_to_thread(&self, wakers: &mut Vec<Waker>) {
        self.wakers().append(wakers);
        self.has_wakers.store(true, Release);
        self.shared.alarm.ring_if(Handover::needs_thread);
        // The thread may have stopped since the pass that gathered them.
        if self.event_loop.try_with(|event_loop| event_loop.is_none()) == Some(true) {
            let wakers = std::mem::take(&mut *self.wakers());
            // Without a thread the wakers are lost, which is better than a deadlock here.
            let _ = thread::Builder::new().spawn(|| wakers.into_iter().for_each(wake));
        }
    }

    fn wake_for_callers(&self) {
        if self.has_wakers.load(Relaxed) && self.has_wakers.swap(false, Acquire) {
            let wakers = std::mem::take(&mut *self.wakers());
            wakers.into_iter().for_each(wake);
        }
    }

    fn wakers(&self) -> MutexGuard<'_, Vec<Waker>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "engine at {}", self.shared.address)
    }
}
