//! Serving requests from the stack's own prefix cache.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;

use kvferry_actors::engine::{Handle, PinAnswer, PinQuery};
use kvferry_actors::formatter::BlockTable;

use crate::{Blocks, Error, Outcome, Request};

/// How long a shutdown waits for the last releases, in case the provider is waiting for its caller.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// A target's request that matched no offer. Dropping it unanswered fails the request.
pub struct PinRequest {
    query: PinQuery,
    engine: Handle,
    jobs: mpsc::Sender<Job>,
    answered: bool,
}

impl PinRequest {
    /// The target's request id.
    pub fn request_id(&self) -> &str {
        &self.query.request_id
    }

    /// The keys asked for, in order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.query.table.keys.iter()
    }

    /// The tokens asked for. The first key's block holds the first of them.
    pub fn tokens(&self) -> Range<u32> {
        self.query.table.tokens.clone()
    }

    /// Sends the keys that the stack has pinned, which may be fewer than those asked for, or none.
    ///
    /// Unless this returns an error, `released` is called exactly once, on the provider's thread,
    /// when the engine no longer needs the slots. After an error the engine holds none of them.
    pub fn grant(
        mut self,
        mut blocks: Blocks,
        released: impl FnOnce(Outcome) + Send + 'static,
    ) -> Result<(), Error> {
        let options = blocks.options(Request::new(self.request_id()));
        let offered = blocks.pin(None).and_then(|(pinned, payload)| {
            self.engine.offer(options, Some(self.query.id), pinned, Some(payload))
        });
        let outcome = offered
            .inspect_err(|error| self.answer(PinAnswer::Refuse(error.to_string())))?
            .completion
            .outcome;
        self.answered = true;
        let ended = Arc::clone(&outcome);
        let release = Job::Run(Box::new(move || ended.take().map_or((), released)));
        outcome.wake_when_set(Waker::from(Arc::new(Release(Mutex::new(Some((
            self.jobs.clone(),
            release,
        )))))));
        Ok(())
    }

    /// Fails the request with [`Cause::PinFailed`](crate::Cause::PinFailed) and this reason.
    pub fn refuse(mut self, reason: impl Into<String>) {
        self.answer(PinAnswer::Refuse(reason.into()));
    }

    /// Lets the request wait for an offer, because its prefill is still to come.
    pub fn defer(mut self) {
        self.answer(PinAnswer::Defer);
    }

    fn answer(&mut self, answer: PinAnswer) {
        if !std::mem::replace(&mut self.answered, true) {
            self.engine.answer_pin(self.query.id, answer);
        }
    }
}

impl fmt::Debug for PinRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinRequest").field("request_id", &self.request_id()).finish_non_exhaustive()
    }
}

impl Drop for PinRequest {
    fn drop(&mut self) {
        let how = if thread::panicking() { "panicked" } else { "dropped the request" };
        self.answer(PinAnswer::Refuse(format!("the pin provider {how}")));
    }
}

enum Job {
    /// The table is held weakly, so a request that ends in the queue frees it and is skipped.
    Ask(Weak<BlockTable>, Box<dyn FnOnce(Arc<BlockTable>) -> PinRequest + Send>),
    Run(Box<dyn FnOnce() + Send>),
}

/// Queues a release for the provider's thread when the pins' session ends.
struct Release(Mutex<Option<(mpsc::Sender<Job>, Job)>>);

impl Wake for Release {
    fn wake(self: Arc<Self>) {
        if let Some((jobs, release)) = self.0.lock().ok().and_then(|mut pending| pending.take()) {
            let _ = jobs.send(release);
        }
    }
}

/// The thread on which the caller's code runs, so that it cannot hold up a transfer.
#[derive(Debug)]
pub(crate) struct Provider {
    jobs: mpsc::Sender<Job>,
    /// Requests that the provider has yet to be asked about.
    queued: Arc<AtomicUsize>,
    thread: ThreadId,
}

impl Provider {
    pub(crate) fn start(
        mut provider: impl FnMut(PinRequest) + Send + 'static,
    ) -> Result<Self, Error> {
        let ((jobs, queue), queued) = (mpsc::channel(), Arc::<AtomicUsize>::default());
        let waiting = Arc::clone(&queued);
        let serve = move || {
            for job in queue {
                // A panic fails the one request, through its drop.
                let _ = catch_unwind(AssertUnwindSafe(|| match job {
                    Job::Ask(table, request) => {
                        waiting.fetch_sub(1, Relaxed);
                        if let Some(table) = table.upgrade() {
                            provider(request(table));
                        }
                    }
                    Job::Run(run) => run(),
                }));
            }
        };
        let thread = thread::Builder::new().name("kvferry-pins".into()).spawn(serve);
        Ok(Self { jobs, queued, thread: thread.map_err(Error::System)?.thread().id() })
    }

    pub(crate) fn install(&self, handle: &Handle) {
        let (engine, jobs, queued) = (handle.clone(), self.jobs.clone(), Arc::clone(&self.queued));
        handle.install_provider(move |PinQuery { id, request_id, table }| {
            if queued.load(Relaxed) >= engine.settings().max_sessions {
                let reason = "the pin provider is `max_sessions` requests behind; answer sooner";
                return engine.answer_pin(id, PinAnswer::Refuse(reason.into()));
            }
            queued.fetch_add(1, Relaxed);
            let (engine, answers) = (engine.clone(), jobs.clone());
            let request = move |table| {
                let query = PinQuery { id, request_id, table };
                PinRequest { query, engine, jobs: answers, answered: false }
            };
            let _ = jobs.send(Job::Ask(Arc::downgrade(&table), Box::new(request)));
        });
    }

    /// Waits for the releases that are queued.
    pub(crate) fn flush(&self) {
        let (done, flushed) = mpsc::channel::<()>();
        if thread::current().id() != self.thread
            && self.jobs.send(Job::Run(Box::new(|| drop(done)))).is_ok()
        {
            let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}
