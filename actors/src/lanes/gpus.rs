//! The engine's work on GPUs, and the callers' events that sessions wait for.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::memory::cuda::{
    CopyBuffers, CopyQueue, CudaError, Device, Event, KernelSum, Mark, ScatterQueue,
};
use kvferry_transports::memory::{Region, Strided};
use kvferry_transports::{Link, TransportError};
use tokio::sync::oneshot;

use crate::Cause;

/// One device that has a pool of this engine.
pub(crate) struct Gpu {
    pub(crate) device: &'static Device,
    /// Gathers, copies into peers' pools, and the staged lane's scatters.
    pub(crate) copy_queue: RefCell<CopyQueue>,
    pub(crate) scatter_queue: RefCell<ScatterQueue>,
}

impl Gpu {
    /// Takes a chunk, and holds up its link while this device cannot keep up (S8).
    pub(crate) fn scatter(
        &self,
        link: &Rc<Link>,
        dense: &[u8],
        to: (&Arc<Region>, &[Strided<1>]),
        sum: Option<KernelSum>,
    ) -> Result<(), TransportError> {
        let mut scatter_queue = self.scatter_queue.borrow_mut();
        scatter_queue.scatter(dense, to, sum)?;
        if scatter_queue.is_behind() {
            link.hold_credit(scatter_queue.fence(Mark::default()).passed());
        }
        Ok(())
    }
}

type Waiter = (Event, oneshot::Sender<Result<(), CudaError>>);

#[derive(Default)]
pub(crate) struct Gpus {
    all: RefCell<Vec<Rc<Gpu>>>,
    waiters: RefCell<VecDeque<Waiter>>,
    in_use: Cell<bool>,
}

/// This bounds a pass of the engine's loop, since each query is a call into the driver.
const QUERIES_A_PASS: usize = 32;

impl Gpus {
    pub(crate) fn attach(
        &self,
        device: &'static Device,
        [copy_queue, scatter_queue]: [CopyBuffers; 2],
    ) {
        let (copy_queue, scatter_queue) =
            (CopyQueue::new(copy_queue).into(), ScatterQueue::new(scatter_queue).into());
        self.all.borrow_mut().push(Rc::new(Gpu { device, copy_queue, scatter_queue }));
        self.in_use.set(true);
    }

    pub(crate) fn devices(&self) -> Vec<&'static Device> {
        self.all.borrow().iter().map(|gpu| gpu.device).collect()
    }

    /// `None` for host memory.
    pub(crate) fn of(&self, region: &Region) -> Option<Rc<Gpu>> {
        let ordinal = region.device()?.ordinal();
        self.all.borrow().iter().find(|gpu| gpu.device.ordinal() == ordinal).cloned()
    }

    /// Resolves once `event` has happened, and at once without one.
    pub(crate) fn after(
        &self,
        event: Option<Event>,
    ) -> impl Future<Output = Result<(), Cause>> + use<> {
        let happened = event.map(|event| {
            let (tell, happened) = oneshot::channel();
            self.waiters.borrow_mut().push_back((event, tell));
            self.in_use.set(true);
            happened
        });
        async move {
            let Some(happened) = happened else { return Ok(()) };
            happened.await.map_err(|_| Cause::Shutdown)?.map_err(Cause::from)
        }
    }

    /// Resolves once no kernel launched so far can write to a peer's pool (S3).
    pub(crate) fn writes_finished(&self) -> impl Future<Output = ()> + use<> {
        let fences: Vec<_> = self
            .all
            .borrow()
            .iter()
            .map(|gpu| gpu.copy_queue.borrow().fence(Mark::default()))
            .collect();
        async move {
            for fence in fences {
                // A failure also means that they have stopped.
                let _ = fence.passed().await;
            }
        }
    }

    /// Returns whether anything has finished.
    pub(crate) fn poll(&self) -> bool {
        if !self.in_use.get() {
            return false;
        }
        let (mut waiters, mut finished) = (self.waiters.borrow_mut(), false);
        for _ in 0..waiters.len().min(QUERIES_A_PASS) {
            let Some((event, tell)) = waiters.pop_front().filter(|(_, tell)| !tell.is_closed())
            else {
                continue;
            };
            match event.has_happened() {
                Ok(false) => waiters.push_back((event, tell)),
                happened => finished |= tell.send(happened.map(drop)).is_ok(),
            }
        }
        drop(waiters);
        for gpu in self.all.borrow().iter() {
            finished |= gpu.copy_queue.borrow_mut().poll() | gpu.scatter_queue.borrow_mut().poll();
        }
        finished
    }

    /// A GPU raises no event, so the engine must keep polling while either of these holds.
    pub(crate) fn is_copying(&self) -> bool {
        self.all
            .borrow()
            .iter()
            .any(|gpu| gpu.copy_queue.borrow().is_busy() || gpu.scatter_queue.borrow().is_busy())
    }

    pub(crate) fn awaits_events(&self) -> bool {
        !self.waiters.borrow().is_empty()
    }
}

impl From<CudaError> for Cause {
    fn from(error: CudaError) -> Self {
        Self::Device(error.to_string())
    }
}
