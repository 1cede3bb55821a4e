//! The engine's rings: buffers that chunks of the staged lane pass through, in the pools' kind of memory.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use kvferry_transports::background::{self, Queue};
use kvferry_transports::memory::cuda::Device;
use kvferry_transports::memory::{Direction, Region};
use kvferry_transports::reads::RingThreads;
use kvferry_transports::tasks;
use tokio::sync::oneshot;

use crate::protocol::{Buffer, RingBuffers};
use crate::{Error, limits};

/// A connection gets half of them, which lets its gather, put and scatter overlap.
const BUFFERS: usize = 8;
pub(crate) const RING_BYTES: usize = BUFFERS * limits::STAGED_CHUNK_BYTES;
/// The most replaced rings that may wait for stalled peers (S8).
const MAX_REPLACED: usize = 3;
/// The pause between attempts to replace a ring.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// A device's ordinal or the host, and whether pools are gathered into the ring or scattered from it.
pub(crate) type RingKind = (Option<u32>, Direction);
pub(crate) type Allocate = Arc<dyn Fn() -> Result<RingMemory, Error> + Send + Sync>;

/// One generation of a ring.
pub(crate) struct RingMemory {
    /// No pool has it, so peers are told of its end as they are of a pool's.
    pub(crate) id: u64,
    pub(crate) region: Arc<Region>,
    pub(crate) retire: Box<dyn Fn() + Send + Sync>,
}

impl Drop for RingMemory {
    fn drop(&mut self) {
        (self.retire)();
    }
}

/// Rings that callers' threads have made. A command could reach the loop after the pool that needs one.
#[derive(Default)]
pub(crate) struct NewRings(Mutex<Vec<(RingKind, RingMemory, Allocate)>>);

impl NewRings {
    /// `allocate` gives the memory of each later generation.
    pub(crate) fn add(&self, kind: RingKind, memory: RingMemory, allocate: Allocate) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push((kind, memory, allocate));
    }

    fn take(&self) -> Vec<(RingKind, RingMemory, Allocate)> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub(crate) struct Rings {
    new: Arc<NewRings>,
    all: RefCell<Vec<(RingKind, Rc<Ring>)>>,
    pub(super) threads: RingThreads,
}

impl Rings {
    pub(crate) fn new(new: Arc<NewRings>, threads: usize) -> Self {
        Self { new, all: RefCell::default(), threads: RingThreads::new(threads) }
    }

    /// The ring that serves pools in the same kind of memory as `pool`.
    pub(super) fn of(&self, pool: &Region, direction: Direction) -> Option<Rc<Ring>> {
        let (wanted, mut all) =
            ((pool.device().map(Device::ordinal), direction), self.all.borrow_mut());
        let new = self.new.take().into_iter();
        all.extend(new.map(|(kind, memory, allocate)| (kind, Ring::new(memory, allocate))));
        all.iter().find(|(kind, _)| *kind == wanted).map(|(_, ring)| Rc::clone(ring))
    }
}

pub(super) struct Ring {
    buffers: RefCell<RingBuffers<oneshot::Sender<Loan>>>,
    memory: RefCell<Rc<RingMemory>>,
    replaced: RefCell<Vec<Weak<Region>>>,
    allocate: Allocate,
    is_watched: Cell<bool>,
    /// When a replacement last failed, unless a buffer has been free since.
    failed: Cell<Option<Instant>>,
}

/// Who else can write a buffer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writer {
    Nobody,
    /// An adapter writes only pages that are registered, so the memory may be freed, but not reused.
    Puts,
    /// CUDA does not define what happens to a peer's kernel if the memory is freed.
    Kernel,
}

/// One buffer. Dropping it gives the buffer back, or withholds it for good if it has a writer (S3).
pub(super) struct Loan {
    ring: Rc<Ring>,
    buffer: Buffer,
    pub(super) memory: Rc<RingMemory>,
    pub(super) writer: Writer,
}

impl Ring {
    fn new(memory: RingMemory, allocate: Allocate) -> Rc<Self> {
        let (buffers, memory) = (RingBuffers::new(BUFFERS).into(), Rc::new(memory).into());
        let (replaced, is_watched, failed) = Default::default();
        Rc::new(Self { buffers, memory, replaced, allocate, is_watched, failed })
    }

    pub(super) fn memory(&self) -> Rc<RingMemory> {
        Rc::clone(&self.memory.borrow())
    }

    /// Whether it is used up, and could not be replaced.
    pub(super) fn is_exhausted(&self) -> bool {
        self.failed.get().is_some()
    }

    /// Resolves to a buffer for a chunk of the connection `holder`, or to an error if the ring is
    /// exhausted. Chunks are served in order.
    pub(super) fn lend(self: &Rc<Self>, holder: u64) -> oneshot::Receiver<Loan> {
        let (waiter, loan) = oneshot::channel();
        if self.is_exhausted() {
            return loan;
        }
        self.buffers.borrow_mut().want(holder, waiter);
        self.serve();
        loan
    }

    fn serve(self: &Rc<Self>) {
        self.failed.update(|failed| failed.filter(|_| self.buffers.borrow().is_used_up()));
        let next =
            || self.buffers.borrow_mut().next_loan(Instant::now(), oneshot::Sender::is_closed);
        while let Some((buffer, waiter)) = next() {
            let (ring, memory) = (Rc::clone(self), self.memory());
            drop(waiter.send(Loan { ring, buffer, memory, writer: Writer::Nobody }));
        }
        if self.buffers.borrow().replacement_due().is_some() && !self.is_watched.replace(true) {
            tasks::spawn(Rc::clone(self).replace_when_stuck());
        }
    }

    async fn replace_when_stuck(self: Rc<Self>) {
        loop {
            self.serve();
            let retry = self.failed.get().map(|failed| failed + RETRY_AFTER);
            let Some(due) = retry.or(self.buffers.borrow().replacement_due()) else { break };
            if Instant::now() < due {
                tokio::time::sleep_until(due.into()).await;
            } else if let Err(reason) = self.replace().await
                && self.buffers.borrow().is_used_up()
                && self.failed.replace(Some(Instant::now())).is_none()
            {
                self.buffers.borrow_mut().drop_waiters();
                let what = "stalled or lost peers hold the staged lane's ring, so requests take the packed lane";
                background::log(move || tracing::warn!(%reason, "{what}"));
            }
        }
        self.is_watched.set(false);
    }

    async fn replace(&self) -> Result<(), String> {
        self.replaced.borrow_mut().retain(|region| region.strong_count() > 0);
        if self.replaced.borrow().len() >= MAX_REPLACED {
            return Err("they also hold the rings before it; end or resume those peers".into());
        }
        let allocate = Arc::clone(&self.allocate);
        let memory = Queue::new("ring").run(move || allocate()).await;
        let memory = memory.ok_or("allocating another panicked")?.map_err(|it| it.to_string())?;
        let old = self.memory.replace(Rc::new(memory));
        self.replaced.borrow_mut().push(Arc::downgrade(&old.region));
        self.buffers.borrow_mut().replace();
        Ok(())
    }
}

impl Loan {
    /// The ring's region, and the buffer's offset in it.
    pub(super) fn place(&self) -> (&Arc<Region>, usize) {
        (&self.memory.region, self.buffer.index * limits::STAGED_CHUNK_BYTES)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut buffers = self.ring.buffers.borrow_mut();
        match self.writer {
            Writer::Nobody => buffers.give_back(self.buffer),
            Writer::Puts | Writer::Kernel => buffers.withhold(self.buffer),
        }
        drop(buffers);
        if self.writer == Writer::Kernel {
            std::mem::forget(Arc::clone(&self.memory.region));
        }
        self.ring.serve();
    }
}
