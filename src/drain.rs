//! An engine's way from running to stopped.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use kvferry_actors::engine::{Handle, Promise};
use kvferry_transports::background::serves_a_queue;

use crate::Stats;
#[cfg(feature = "directory")]
use crate::directory::Membership;
use crate::provider::Provider;
use crate::telemetry::{Ledger, Telemetry};

/// Resolves, on any runtime, once an engine has [drained](crate::Engine::drain). Dropping it
/// changes nothing.
#[derive(Debug, Clone)]
pub struct Drain(Arc<Promise<()>>);

impl Drain {
    /// Whether the engine has drained.
    pub fn is_done(&self) -> bool {
        self.0.is_set()
    }

    /// Blocks until the engine has drained.
    pub fn wait(&self) {
        self.0.wait(None);
    }

    /// Blocks until the engine has drained, or `timeout` passes. Returns whether it has.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.0.wait(Some(timeout))
    }
}

impl Future for Drain {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.poll_set(context)
    }
}

/// The parts of an engine that have to be stopped in order.
#[derive(Debug)]
pub(crate) struct Services {
    handle: Handle,
    /// Whoever takes it does the stopping.
    thread: Mutex<Option<JoinHandle<()>>>,
    thread_id: ThreadId,
    pub(crate) provider: OnceLock<Provider>,
    pub(crate) telemetry: Option<Arc<Telemetry>>,
    #[cfg(feature = "directory")]
    pub(crate) directory: Option<Membership>,
    deadline: Mutex<Option<Instant>>,
    stopped: Arc<Promise<()>>,
}

impl Services {
    pub(crate) fn new(
        handle: Handle,
        thread: JoinHandle<()>,
        telemetry: Option<Arc<Telemetry>>,
    ) -> Self {
        Self {
            handle,
            thread_id: thread.thread().id(),
            thread: Mutex::new(Some(thread)),
            provider: OnceLock::new(),
            telemetry,
            #[cfg(feature = "directory")]
            directory: None,
            deadline: Mutex::default(),
            stopped: Arc::default(),
        }
    }

    #[cfg(feature = "directory")]
    pub(crate) fn with_directory(self, directory: Option<Membership>) -> Self {
        Self { directory, ..self }
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.handle.stats();
        stats.dropped_telemetry = self.telemetry.as_deref().map_or(0, Telemetry::dropped);
        #[cfg(feature = "directory")]
        self.directory.iter().for_each(|directory| directory.add_to(&mut stats));
        stats
    }

    /// Reads the statistics for as long as the engine exists, without keeping it alive.
    pub(crate) fn stats_reader(self: &Arc<Self>) -> Ledger {
        let services = Arc::downgrade(self);
        Arc::new(move || services.upgrade().map(|services| services.stats()))
    }

    pub(crate) fn drain(self: &Arc<Self>, timeout: Duration) -> Drain {
        if self.begin(timeout) {
            let services = Arc::clone(self);
            let builder = thread::Builder::new().name("kvferry-drain".into());
            // Without a thread the call blocks, which is better than a drain that never ends.
            if builder.spawn(move || services.finish()).is_err() {
                self.finish();
            }
        }
        Drain(Arc::clone(&self.stopped))
    }

    pub(crate) fn stop(&self, timeout: Duration) {
        self.begin(timeout);
        self.finish();
        if !self.is_on_own_thread() {
            self.stopped.wait(None);
        }
    }

    /// Returns whether this is the first call.
    fn begin(&self, timeout: Duration) -> bool {
        #[cfg(feature = "directory")]
        self.directory.iter().for_each(Membership::begin_leaving);
        let (end, mut deadline) = (self.handle.shutdown(timeout), lock(&self.deadline));
        let earlier = *deadline;
        *deadline = Some(earlier.map_or(end, |earlier| earlier.min(end)));
        earlier.is_none()
    }

    fn finish(&self) {
        let Some(thread) = lock(&self.thread).take() else { return };
        let _stopped = SetOnDrop(&self.stopped);
        if !self.is_on_own_thread() && thread.join().is_err() {
            tracing::error!("the engine's thread panicked");
        }
        self.handle.close_store(|| lock(&self.deadline).unwrap_or_else(Instant::now));
        #[cfg(feature = "directory")]
        self.directory.iter().for_each(Membership::finish_leaving);
        self.provider.get().inspect(|provider| provider.flush());
        self.telemetry.iter().for_each(|telemetry| telemetry.stop());
        self.handle.note_drained();
    }

    /// A waker or a pool's owner may hold the engine, and be dropped on one of its threads.
    fn is_on_own_thread(&self) -> bool {
        self.thread_id == thread::current().id() || serves_a_queue()
    }
}

/// Ends the wait for a drain even if that panics (S8).
struct SetOnDrop<'a>(&'a Arc<Promise<()>>);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.set(());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
