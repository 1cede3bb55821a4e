//! The staged lane at a target: lends a buffer for each chunk of one source, and scatters it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use kvferry_transports::memory::{Direction, Region};
use kvferry_transports::reads::RingChunk;
use kvferry_transports::{ExitWatch, Link, TransportError, tasks};
use tokio::sync::{oneshot, watch};

use super::gpus::Gpu;
use super::link_calls::send_message;
use super::rings::{Loan, RingMemory, Rings, Writer};
use crate::wire::{Message, RingExport};

/// An honest source's window holds a quarter as many (S8).
const MAX_CHUNKS: usize = 1024;

/// How a connection ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Parting {
    /// The peer's kernels had finished by then (S3).
    Goodbye,
    Lost,
}

pub(crate) struct RingInbox {
    rings: Rc<Rings>,
    link: Rc<Link>,
    connection: u64,
    exit: Option<Rc<ExitWatch>>,
    /// The rings that the source knows. One that it may have mapped is kept until it has unmapped it.
    announced: RefCell<HashMap<u64, Option<Arc<Region>>>>,
    /// By the number of each chunk that has a buffer: whether the source has filled that.
    lent: RefCell<HashMap<u64, oneshot::Sender<bool>>>,
    chunks: Cell<usize>,
    parting: watch::Sender<Option<Parting>>,
}

impl RingInbox {
    pub(crate) fn new(
        rings: Rc<Rings>,
        link: Rc<Link>,
        connection: u64,
        exit: Option<Rc<ExitWatch>>,
    ) -> Self {
        let (announced, lent, chunks, parting) = Default::default();
        Self { rings, link, connection, exit, announced, lent, chunks, parting }
    }

    /// Tells the source of the ring that serves `pool`, if there is one that it could reach.
    pub(crate) fn offer(&self, pool: &Region, is_forced: bool) -> bool {
        let Some(link) = self.link.one_sided() else { return false };
        let is_reachable = |memory: &Rc<RingMemory>| match self.is_mapped(memory) {
            true => !link.is_over_tcp(),
            false if link.has_rdma() => memory.region.is_known_to_rdma(),
            false => is_forced && pool.device().is_none(),
        };
        let memory = self.rings.of(pool, Direction::Scatter).map(|ring| ring.memory());
        memory.filter(is_reachable).inspect(|memory| self.announce(memory)).is_some()
    }

    /// Whether new requests for `pool` should keep off its ring.
    pub(crate) fn is_exhausted(&self, pool: &Region) -> bool {
        self.rings.of(pool, Direction::Scatter).is_some_and(|ring| ring.is_exhausted())
    }

    pub(crate) fn has_announced(&self, id: u64) -> bool {
        self.announced.borrow().contains_key(&id)
    }

    /// The source no longer maps the ring.
    pub(crate) fn forget(&self, id: u64) {
        self.announced.borrow_mut().remove(&id);
    }

    /// Starts to receive the source's chunk of this `number` into `pool`.
    pub(crate) fn receive(
        self: &Rc<Self>,
        (number, chunk): (u64, RingChunk),
        pool: &Region,
        gpu: Option<Rc<Gpu>>,
    ) -> Result<(), TransportError> {
        let ring =
            self.rings.of(pool, Direction::Scatter).filter(|_| self.chunks.get() < MAX_CHUNKS);
        let ring = ring.ok_or(TransportError::Malformed("a chunk for which there is no ring"))?;
        let (inbox, loan) = (Rc::clone(self), ring.lend(self.connection));
        self.chunks.update(|count| count + 1);
        tasks::spawn(async move {
            let state = chunk.chunk();
            tokio::select! {
                biased;
                _ = inbox.parted() => state.fail(TransportError::Unfilled),
                () = state.abandoned() => {}
                loan = loan => match loan {
                    Ok(loan) => inbox.lend(loan, (number, chunk), gpu.as_deref()).await,
                    Err(_) => state.fail(TransportError::NoBuffer),
                },
            }
            inbox.chunks.update(|count| count - 1);
        });
        Ok(())
    }

    /// The source will not write the chunk's buffer again.
    pub(crate) fn take_back(&self, number: u64, is_filled: bool) {
        self.lent.borrow_mut().remove(&number).map(|lent| lent.send(is_filled));
    }

    pub(crate) fn close(&self, parting: Parting) {
        self.parting.send_replace(Some(parting));
        self.lent.take();
        self.announced.take();
    }

    async fn lend(&self, mut loan: Loan, (number, chunk): (u64, RingChunk), gpu: Option<&Gpu>) {
        let (answer, answered) = oneshot::channel();
        self.lent.borrow_mut().insert(number, answer);
        if !self.has_announced(loan.memory.id) {
            self.announce(&loan.memory);
        }
        loan.writer = if self.is_mapped(&loan.memory) { Writer::Kernel } else { Writer::Puts };
        let (ring, offset) = (loan.memory.id, loan.place().1);
        send_message(&self.link, &Message::Buffer { chunk: number, ring, offset });
        let answer = answered.await;
        if answer != Ok(true) {
            chunk.chunk().fail(TransportError::Unfilled);
        }
        let Ok(is_filled) = answer else {
            drop(chunk);
            return self.await_proof(loan).await;
        };
        loan.writer = Writer::Nobody;
        if is_filled {
            let copiers = (&self.rings.threads, gpu.map(|gpu| &gpu.copy_queue));
            // The delivery sees any error in the chunk itself.
            let _ = chunk.copy(Direction::Scatter, loan.place(), copiers).await;
        }
    }

    /// Holds a buffer that its source has not answered for, until nothing can write it (S3).
    async fn await_proof(&self, mut loan: Loan) {
        match (self.parted().await, loan.writer, &self.exit) {
            // A put that is on its way outlives its sender, and closing stops none on `dc` or `srd`.
            (_, Writer::Puts, _) if loan.memory.region.is_known_to_rdma() => return,
            (Some(Parting::Lost), Writer::Kernel, Some(exit)) => exit.exited().await,
            // A closed link takes no more emulated puts.
            _ => {}
        }
        loan.writer = Writer::Nobody;
    }

    async fn parted(&self) -> Option<Parting> {
        *self.parting.subscribe().wait_for(Option::is_some).await.ok()?
    }

    /// Only a source whose exit can be seen may map a ring, since that is the proof for its kernels.
    fn is_mapped(&self, memory: &RingMemory) -> bool {
        self.exit.is_some() && !memory.region.ipc_exports().is_empty()
    }

    fn announce(&self, memory: &RingMemory) {
        let (RingMemory { id, region, .. }, is_mapped) = (memory, self.is_mapped(memory));
        let export = match is_mapped {
            true => RingExport::Ipc(region.ipc_exports().to_vec()),
            false => RingExport::Puts(region.exports()),
        };
        self.link.expose(region);
        self.announced.borrow_mut().insert(*id, is_mapped.then(|| Arc::clone(region)));
        send_message(&self.link, &Message::Ring { id: *id, export });
    }
}
