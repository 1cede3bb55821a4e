//! The staged lane at a source: fills the buffers that one target lends.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;
use kvferry_transports::memory::{AXES, Direction, Place, Strided};
use kvferry_transports::reads::RingChunk;
use kvferry_transports::{Link, TransportError, tasks};
use tokio::sync::{oneshot, watch};

use super::gpus::Gpu;
use super::link_calls::{flush_puts, send_message};
use super::remote_pool::{RemoteRing, RingPath};
use super::rings::{Ring, Rings};
use crate::Cause;
use crate::wire::Message;

/// A ring, or why it cannot be reached. It is `None` until that is known, and if it is of no use here.
pub(crate) type Attachment = Option<Result<Rc<RemoteRing>, String>>;

/// A chunk that has been announced, and waits for a buffer.
pub(super) struct Outgoing {
    pub(super) chunk: RingChunk,
    pub(super) bytes: usize,
    pub(super) gpu: Option<Rc<Gpu>>,
    /// The ring to put from. Without it, a kernel gathers straight into the target's.
    pub(super) own_ring: Option<Rc<Ring>>,
}

pub(crate) struct RingOutbox {
    pub(super) rings: Rc<Rings>,
    link: Rc<Link>,
    connection: u64,
    /// The target's rings, and the one that it announced last.
    remote: RefCell<HashMap<u64, watch::Receiver<Attachment>>>,
    latest: Cell<Option<u64>>,
    /// Each has the way to tell its leg of a failure.
    waiting: RefCell<HashMap<u64, (Outgoing, oneshot::Sender<Cause>)>>,
    announced: Cell<u64>,
    /// Our devices, or the host, from which a ring has proved to be out of reach.
    pub(super) out_of_reach: RefCell<BTreeSet<Option<u32>>>,
}

impl RingOutbox {
    pub(crate) fn new(rings: Rc<Rings>, link: Rc<Link>, connection: u64) -> Self {
        let (remote, latest, waiting, announced, out_of_reach) = Default::default();
        Self { rings, link, connection, remote, latest, waiting, announced, out_of_reach }
    }

    /// The target has announced a ring. Returns the place for its attachment, if the ring is new.
    pub(crate) fn learn(&self, id: u64) -> Option<watch::Sender<Attachment>> {
        self.latest.set(Some(id));
        let mut remote = self.remote.borrow_mut();
        (!remote.contains_key(&id)).then(|| {
            let (attachment, attached) = watch::channel(None);
            remote.insert(id, attached);
            attachment
        })
    }

    pub(crate) fn forget(&self, id: u64) {
        self.remote.borrow_mut().remove(&id);
    }

    /// How to reach the ring that the target announced just before a pool.
    pub(crate) fn latest_path(
        &self,
    ) -> impl Future<Output = Option<Result<RingPath, String>>> + use<> {
        let attached = self.latest.take().map(|id| self.attached(id));
        async move { Some(attached?.await?.map(|ring| ring.path())) }
    }

    /// Returns the chunk's number, and where any failure to send it will be reported.
    pub(super) fn add(&self, chunk: Outgoing) -> (u64, oneshot::Receiver<Cause>) {
        let (number, (report, failure)) =
            (self.announced.replace(self.announced.get() + 1), oneshot::channel());
        if chunk.bytes > 0 {
            self.waiting.borrow_mut().insert(number, (chunk, report));
        }
        (number, failure)
    }

    /// Drops the chunks of legs that have stopped.
    pub(super) fn purge(&self) {
        self.waiting.borrow_mut().retain(|_, (outgoing, _)| outgoing.chunk.is_wanted());
    }

    /// The target has lent a buffer for a chunk. It is answered once nothing of ours can write that.
    pub(crate) fn fill(self: &Rc<Self>, number: u64, (ring, offset): (u64, usize)) {
        let (outbox, waiting) = (Rc::clone(self), self.waiting.borrow_mut().remove(&number));
        let answer = move |link: &Link, filled| {
            send_message(link, &Message::Filled { chunk: number, filled })
        };
        let Some((outgoing, report)) = waiting else { return answer(&self.link, false) };
        tasks::spawn(async move {
            let written = outbox.write(outgoing, (ring, offset)).await;
            answer(&outbox.link, written == Ok(true));
            written.err().map(|cause| report.send(cause));
        });
    }

    pub(crate) fn close(&self) {
        self.waiting.take();
        self.remote.take();
    }

    /// Resolves to whether the chunk is in the buffer. It is not if its leg or its link has ended.
    async fn write(&self, outgoing: Outgoing, (ring, offset): (u64, usize)) -> Result<bool, Cause> {
        let Outgoing { chunk, bytes, gpu, own_ring } = outgoing;
        let state = chunk.chunk();
        let copiers = (&self.rings.threads, gpu.as_ref().map(|gpu| &gpu.copy_queue));
        let unreachable = |why: String| {
            self.out_of_reach.borrow_mut().insert(gpu.as_ref().map(|gpu| gpu.device.ordinal()));
            Cause::Refused(format!(
                "the target's ring is out of reach: {why}; a retry takes the packed lane"
            ))
        };
        let remote = self.attached(ring).await.unwrap_or(Err("this rank has no way to it".into()));
        let written = match (&*remote.map_err(unreachable)?, own_ring, &gpu) {
            (RemoteRing::Ipc(memory), None, Some(gpu)) => {
                let mapped = Rc::clone(memory).map_for(gpu.device).await.map_err(unreachable)?;
                chunk.copy(Direction::Gather, (&mapped, offset), copiers).await
            }
            (RemoteRing::Puts(remote), Some(own), _) => {
                let loan = tokio::select! {
                    biased;
                    () = state.abandoned() => return Ok(false),
                    loan = own.lend(self.connection) => loan,
                };
                let loan =
                    loan.map_err(|_| Cause::Refused(TransportError::NoBuffer.to_string()))?;
                let (own, own_offset) = loan.place();
                let put = async {
                    chunk.copy(Direction::Gather, loan.place(), copiers).await?;
                    let places =
                        [own_offset, offset].map(|offset| Place { offset, ..Place::default() });
                    self.link.put((own, remote), &[Strided::new(bytes, [1; AXES], places)]);
                    flush_puts(&self.link).await
                };
                put.await
            }
            _ => return Err(unreachable("it has changed its kind".into())),
        };
        match written {
            Ok(()) => Ok(true),
            Err(TransportError::Closed) if !self.link.is_open() || !state.is_wanted() => Ok(false),
            Err(TransportError::Cuda(error)) => Err(error.into()),
            Err(error) => Err(Cause::Internal(error.to_string())),
        }
    }

    fn attached(&self, id: u64) -> impl Future<Output = Attachment> + use<> {
        let attached = self.remote.borrow().get(&id).cloned();
        async move { attached?.wait_for(Option::is_some).await.ok()?.clone() }
    }
}
