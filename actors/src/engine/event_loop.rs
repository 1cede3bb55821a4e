//! The engine's loop: one pass over everything that may have work, and when to sleep between passes.

use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use kvferry_transports::Network;
use tokio::task::yield_now;

use super::dispatch::Dispatch;
use super::watchdog::Heartbeat;
use crate::batch::{self, let_actors_run};
use crate::lanes::Gpus;
use crate::promise::Wakeups;
use crate::sessions::{Scheduling, SessionTable};

/// How long to keep polling after work. It bridges a round trip, or the gap between two chunks.
const SPIN: Duration = Duration::from_micros(500);
/// How long to keep polling while a GPU is copying, since it wakes nobody when it has finished.
const GPU_SPIN: Duration = Duration::from_millis(5);
/// Bounds on a sleep, which grows with the time since the last work.
const SLEEP: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(250));
/// Passes in which a message may still be on its way from one actor to the next.
const ACTOR_HOPS: u64 = 2;
/// How often a busy loop pays the system call that fires timers and reads sockets.
const REACTOR_INTERVAL: Duration = Duration::from_micros(200);

pub(super) struct EventLoop {
    pub(super) dispatch: Rc<Dispatch>,
    pub(super) network: Rc<Network>,
    pub(super) gpus: Rc<Gpus>,
    pub(super) scheduling: Rc<Scheduling>,
    pub(super) sessions: Rc<SessionTable>,
}

impl EventLoop {
    /// Returns whether there was any work. The actors must run between two calls.
    fn poll_once(&self, wakeups: &mut Wakeups, now: Instant) -> bool {
        self.network.send_batches();
        let woke = wakeups.send();
        if woke && !self.sessions.is_empty() {
            // With other transfers to keep this thread busy, the caller would wait out its time slice.
            thread::yield_now();
        }
        woke | self.scheduling.release_finished()
            | self.dispatch.run_commands(batch::COMMANDS)
            | self.network.progress(now)
            | self.gpus.poll()
            | self.scheduling.grant(now)
    }

    pub(super) async fn run(self, heartbeat: Arc<Heartbeat>) {
        let (mut wakeups, mut now) = (Wakeups::gather(), Instant::now());
        let (mut last_work, mut last_reactor, mut idle_passes) = (now, now, 0);
        loop {
            heartbeat.beat();
            let worked = self.poll_once(&mut wakeups, now);
            now = Instant::now();
            let idle = now - last_work;
            idle_passes = if worked { 0 } else { idle_passes + 1 };
            if worked {
                last_work = now;
            } else if idle < SPIN
                || (idle < GPU_SPIN && self.gpus.is_copying())
                || idle_passes <= ACTOR_HOPS
            {
                if idle_passes > ACTOR_HOPS {
                    // A caller or a peer may be waiting for this very core.
                    thread::yield_now();
                }
            } else {
                // A timer or a socket may end a session during the sleep, and its caller cannot wait.
                drop(wakeups);
                let ran_command = self.sleep(idle).await;
                now = Instant::now();
                if ran_command {
                    last_work = now;
                }
                wakeups = Wakeups::gather();
                continue;
            }
            if self.network.needs_the_reactor() || now - last_reactor > REACTOR_INTERVAL {
                last_reactor = now;
                yield_now().await;
            } else {
                let_actors_run().await;
            }
        }
    }

    /// Returns whether a command ended the sleep.
    async fn sleep(&self, idle: Duration) -> bool {
        let polls_gpu = self.gpus.is_copying() || self.gpus.awaits_events();
        let longest = if polls_gpu { SLEEP.0 } else { (idle / 2).clamp(SLEEP.0, SLEEP.1) };
        tokio::select! {
            biased;
            () = self.dispatch.run_next_command() => true,
            () = self.network.sleep(longest) => false,
            () = tokio::time::sleep(longest), if polls_gpu => false,
        }
    }
}
