//! The engine's loop: one pass over everything that may have work, and whether more is due soon.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Context;
use std::time::{Duration, Instant};

use kvferry_transports::tasks::Tasks;
use kvferry_transports::{Network, TransportError};

use super::dispatch::Dispatch;
use crate::actor::Actors;
use crate::lanes::Gpus;
use crate::sessions::{Scheduling, SessionTable};

/// How long to keep polling after work. It bridges a round trip, or the gap between two chunks.
pub(super) const SPIN: Duration = Duration::from_micros(500);
/// How long to keep polling while a GPU is copying, since it wakes nobody when it has finished.
const GPU_SPIN: Duration = Duration::from_millis(5);
/// Bounds on a sleep, which grows with the time since the last work.
const SLEEP: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(250));
/// The longest sleep with a transport that cannot wake the loop, while there is no session.
const UNWAKEABLE_SLEEP: Duration = Duration::from_millis(10);
/// The commands, and the actors' turns, of one step of a pass. With more, a peer would wait idle for
/// the batch that answers them.
const COMMANDS: usize = 32;
const TURNS: usize = 64;

pub(super) struct EventLoop {
    pub(super) dispatch: Rc<Dispatch>,
    pub(super) actors: Rc<Actors>,
    pub(super) tasks: Tasks,
    pub(super) network: Rc<Network>,
    pub(super) gpus: Rc<Gpus>,
    pub(super) scheduling: Rc<Scheduling>,
    pub(super) sessions: Rc<SessionTable>,
    /// It is set when the shutdown is over, or a pass has panicked.
    pub(super) ended: Rc<Cell<bool>>,
    pub(super) last_work: Instant,
    pub(super) last_data: Instant,
}

/// What a pass found.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Worked,
    /// There was nothing to do, but there probably will be before a sleep would pay.
    Waiting,
    Idle,
    Ended,
}

impl EventLoop {
    pub(super) fn poll_once(&mut self, now: Instant) -> Pass {
        if self.ended.get() {
            return Pass::Ended;
        }
        self.tasks.poll();
        let mut worked = false;
        // A session's steps run one after another, while its memory is in the core's cache.
        for _ in (0..COMMANDS).take_while(|_| self.dispatch.run_command()) {
            self.actors.run(1);
            worked = true;
        }
        if worked {
            self.network.send_batches();
        }
        // What has arrived is handled before more is taken, which bounds the mailboxes (S8).
        worked |= self.actors.are_idle() && self.network.progress(now);
        worked |= self.actors.run(TURNS) | self.gpus.poll() | self.scheduling.grant(now);
        self.actors.run(TURNS);
        self.network.send_batches();
        if self.scheduling.release_finished() {
            self.actors.run(TURNS);
            worked = true;
        }
        if worked {
            self.last_work = Instant::now();
            if self.network.activity().take_data() {
                self.last_data = self.last_work;
            }
            return Pass::Worked;
        }
        let idle = now - self.last_work;
        let may_sleep = || self.sessions.are_all_waiting_long() && self.network.raises_events();
        let expects_work = now - self.last_data < SPIN || (idle < SPIN && !may_sleep());
        let polls_gpu = idle < GPU_SPIN && self.gpus.is_copying();
        if expects_work || polls_gpu || self.has_work() { Pass::Waiting } else { Pass::Idle }
    }

    /// Has the network's next event wake `context`, and returns the longest that a sleep may last.
    /// `None` means that there is work already.
    pub(super) fn prepare_to_sleep(&mut self, context: &mut Context<'_>) -> Option<Duration> {
        if self.network.arm(context) || self.has_work() || self.ended.get() {
            return None;
        }
        // A GPU raises no events, and neither do some of UCX's transports.
        let is_unwakeable = !self.network.raises_events();
        let polls = self.gpus.is_copying()
            || self.gpus.awaits_events()
            || (is_unwakeable && !self.sessions.is_empty());
        let longest = if is_unwakeable { UNWAKEABLE_SLEEP } else { SLEEP.1 };
        Some(if polls { SLEEP.0 } else { (self.last_work.elapsed() / 2).clamp(SLEEP.0, longest) })
    }

    fn has_work(&self) -> bool {
        self.tasks.are_ready() || !self.actors.are_idle() || self.dispatch.has_commands()
    }
}

impl Drop for EventLoop {
    /// This breaks the reference cycles, so that dropping the fields frees the rest.
    fn drop(&mut self) {
        let connections = &self.dispatch.connections;
        connections.all().iter().for_each(|it| it.link.close(TransportError::Closed));
        connections.routes.forget();
        self.network.drain();
        self.dispatch.discard_commands();
        self.actors.end_all();
    }
}
