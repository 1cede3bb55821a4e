//! Notices when the engine's thread is stuck in one call, and logs and counts that.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

const INTERVAL: Duration = Duration::from_millis(250);
/// A stall lasts this many looks. Counting looks, not time, keeps a process that was stopped as a
/// whole from being taken for one.
const LOOKS: u32 = 4;

/// Whoever runs a pass of the loop beats, and the engine's thread says when it sleeps.
#[derive(Debug, Default)]
pub(super) struct Heartbeat {
    beats: AtomicU64,
    asleep: AtomicBool,
}

/// Dropping it ends the watch.
pub(super) struct Watchdog {
    _running: mpsc::Sender<()>,
}

impl Heartbeat {
    pub(super) fn beat(&self) {
        self.beats.store(self.beats.load(Relaxed) + 1, Relaxed);
    }

    pub(super) fn set_asleep(&self, asleep: bool) {
        self.beats.fetch_add(1, Relaxed);
        self.asleep.store(asleep, Relaxed);
    }
}

impl Watchdog {
    /// `note_stall` hears of the beginning and the end of each stall.
    pub(super) fn start(
        heartbeat: Arc<Heartbeat>,
        note_stall: impl Fn(bool) + Send + 'static,
    ) -> io::Result<Self> {
        let (running, stopped) = mpsc::channel();
        let watch = move || {
            let (mut seen, mut since, mut missed) = (0, Instant::now(), 0_u32);
            while stopped.recv_timeout(INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                let beats = heartbeat.beats.load(Relaxed);
                if beats != seen || heartbeat.asleep.load(Relaxed) {
                    if missed >= LOOKS {
                        note_stall(false);
                        let seconds = since.elapsed().as_secs();
                        tracing::warn!(seconds, "the engine's thread is running again");
                    }
                    (seen, since, missed) = (beats, Instant::now(), 0);
                    continue;
                }
                missed = missed.saturating_add(1);
                if missed == LOOKS {
                    note_stall(true);
                    tracing::warn!(
                        "the engine's thread has stalled for a second, and every transfer with it; \
                         check for a waker that blocks, a hung device, or a lack of CPU or memory"
                    );
                }
            }
        };
        thread::Builder::new().name("kvferry-watch".into()).spawn(watch)?;
        Ok(Self { _running: running })
    }
}
