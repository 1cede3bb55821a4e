//! A target's pool as its source knows it, and how the two agree on a lane for it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use kvferry_transports::background::{self, Queue};
use kvferry_transports::memory::cuda::{Device, IpcExport};
use kvferry_transports::memory::{Region, RegionPermit};
use kvferry_transports::ucx::{Export, RemoteRegion};
use kvferry_transports::{Link, TransportError};
use tokio::sync::{OnceCell, watch};

use super::cache::Cache;
use crate::formatter::Plan;
use crate::formatter::layout::PoolLayout;
use crate::wire::RingExport;
use crate::{Cause, Lane};

const HOST_REMEDY: &str =
    "run both as one user, in containers that share their IPC and PID namespaces";
const DEVICE_REMEDY: &str =
    "give both processes GPUs that reach each other, and one IPC and PID namespace";

/// What a target says of a pool.
pub(crate) struct Announced {
    pub(crate) layout: Arc<PoolLayout>,
    pub(crate) lanes: Vec<Lane>,
    pub(crate) exports: Vec<Export>,
    pub(crate) on_device: Option<Vec<IpcExport>>,
    /// How this end reaches the ring that serves the pool, or why it does not.
    pub(crate) ring: Option<Result<RingPath, String>>,
}

/// What this end can use to reach a target's pool.
pub(crate) struct Reachability {
    pub(crate) link: Rc<Link>,
    pub(crate) on_this_host: bool,
    /// The peer's, if it is in this PID namespace.
    pub(crate) pid: Option<i32>,
    /// It runs the calls that may wait for the peer's process or its GPU.
    pub(crate) queue: Rc<Queue>,
    pub(crate) forced: Option<Lane>,
    pub(crate) devices: Vec<&'static Device>,
    /// Whether a pool on a GPU is to be expected here, even if no device has one yet.
    pub(crate) expects_a_gpu: bool,
    pub(crate) permit: RegionPermit,
    /// Each mapping on a device holds a receiver, until it is unmapped.
    pub(crate) mappings: watch::Sender<()>,
}

pub(crate) struct RemotePool {
    pub(crate) layout: Arc<PoolLayout>,
    /// Unless a lane is forced, a source's pool that cannot use this still takes the packed one.
    pub(super) reach: Reach,
    /// It is present if the staged lane is allowed, and works.
    pub(super) ring: Option<RingPath>,
    /// Why a pool on this host that was made to be mapped is not, and the remedy.
    pub(crate) unmapped_because: Option<String>,
    /// The lane that either end has forced.
    pub(crate) forced: Option<Lane>,
    pub(crate) on_device: bool,
    pub(super) direct: Cache<(u64, u32), Plan<2>>,
    pub(super) packing: Cache<(u64, u32), Plan<1>>,
}

pub(super) enum Reach {
    Mapped(Arc<Region>),
    Device(Rc<DeviceMemory>),
    Put(Rc<RemoteRegion>),
    Staged,
    /// The target can read this process's memory.
    Read,
    Packed,
}

/// A target's ring, as its source reaches it.
pub(crate) enum RemoteRing {
    Puts(RemoteRegion),
    Ipc(Rc<DeviceMemory>),
}

pub(crate) enum RingPath {
    Rdma,
    Emulated,
    /// It does not keep a ring mapped that has been retired.
    Ipc(Weak<DeviceMemory>),
}

impl RemoteRing {
    /// `None` if the ring was not made to be reached from here.
    pub(crate) async fn reach(
        export: RingExport,
        ours: Reachability,
    ) -> Option<Result<Self, String>> {
        // Agreeing on a ring exposes no slot, so a rank that never gets a GPU loses nothing by it.
        let ours = Reachability { expects_a_gpu: true, ..ours };
        match export {
            RingExport::Ipc(spans) if spans.len() == 1 => {
                ours.map_device(&spans).await.map(|it| it.map(Self::Ipc))
            }
            RingExport::Puts(spans) if spans.len() == 1 => (ours.link.one_sided())
                .map(|link| link.attach_ring(&spans).map(Self::Puts).map_err(|it| it.to_string())),
            _ => None,
        }
    }

    pub(super) fn path(&self) -> RingPath {
        match self {
            Self::Puts(ring) if ring.is_direct() => RingPath::Rdma,
            Self::Puts(_) => RingPath::Emulated,
            Self::Ipc(memory) => RingPath::Ipc(Rc::downgrade(memory)),
        }
    }
}

type Mapping = Result<Arc<Region>, String>;

/// A target's pool or ring on a GPU of this host.
pub(crate) struct DeviceMemory {
    exports: Arc<[IpcExport]>,
    /// The key is the ordinal of a device of ours.
    mapped: RefCell<BTreeMap<u32, Rc<OnceCell<Mapping>>>>,
    permit: RegionPermit,
    mappings: watch::Sender<()>,
    queue: Rc<Queue>,
}

impl DeviceMemory {
    /// `None` until [`map_for`](Self::map_for) has finished.
    pub(crate) fn mapped_by(&self, device: &Device) -> Option<Mapping> {
        self.mapped.borrow().get(&device.ordinal())?.get().cloned()
    }

    /// Whether this device has begun to map it.
    pub(super) fn is_tried_by(&self, device: &Device) -> bool {
        self.mapped.borrow().contains_key(&device.ordinal())
    }

    /// A device may get its first pool long after the target has announced its own.
    pub(crate) async fn map_for(self: Rc<Self>, device: &'static Device) -> Mapping {
        let mapping = Rc::clone(self.mapped.borrow_mut().entry(device.ordinal()).or_default());
        let (exports, guard) = (Arc::clone(&self.exports), self.mappings.subscribe());
        let permit = self.permit;
        let map = move || device.map(&exports, guard, permit);
        mapping.get_or_init(|| map_in_background(&self.queue, map, DEVICE_REMEDY)).await.clone()
    }
}

async fn map_in_background(
    queue: &Queue,
    map: impl FnOnce() -> Result<Region, TransportError> + Send + 'static,
    remedy: &str,
) -> Mapping {
    match queue.run(map).await {
        Some(Ok(region)) => Ok(Arc::new(region)),
        Some(Err(error)) if error.has_remedy() => Err(error.to_string()),
        Some(Err(error)) => Err(format!("{error}; {remedy}")),
        None => Err("mapping the peer's pool panicked; please report it".into()),
    }
}

impl RemotePool {
    /// Takes the first of the target's lanes that works from here.
    pub(crate) async fn reach(pool: Announced, ours: Reachability) -> Result<Self, Cause> {
        let forced = if let [only] = pool.lanes[..] { Some(only) } else { ours.forced };
        let is_allowed =
            |lane| pool.lanes.contains(&lane) && ours.forced.is_none_or(|forced| forced == lane);
        let (mut reach, mut unmapped_because) = (None, None);
        if forced.is_none_or(|forced| forced == Lane::Mapped) {
            let mapped = match &pool.on_device {
                _ if !is_allowed(Lane::Mapped) => ours.unwatched(&pool.exports).map(Err),
                // Each span is mapped, so their number is bounded (S6).
                None if pool.exports.len() != pool.layout.spans.len() => None,
                None => ours.map_host(&pool.exports).await.map(|it| it.map(Reach::Mapped)),
                Some(ipc) if ipc.len() == pool.layout.spans.len() => {
                    ours.map_device(ipc).await.map(|it| it.map(Reach::Device))
                }
                Some(_) => None,
            };
            (reach, unmapped_because) = match mapped {
                Some(Ok(mapped)) => (Some(mapped), None),
                failed => (None, failed.and_then(Result::err)),
            };
        }
        if reach.is_none() && is_allowed(Lane::Put) {
            reach = ours.attach(&pool, forced == Some(Lane::Put)).await;
        }
        let (ring, no_ring_because) = match pool.ring.filter(|_| is_allowed(Lane::Staged)) {
            Some(Ok(path)) => (Some(path), None),
            failed => (None, failed.and_then(Result::err)),
        };
        let unmapped_because = unmapped_because.or(no_ring_because.filter(|_| ours.on_this_host));
        let reach = (reach.or(ring.as_ref().map(|_| Reach::Staged)))
            .or_else(|| (is_allowed(Lane::Read) && ours.shares_memory()).then_some(Reach::Read));
        let Some(reach) = reach.or(is_allowed(Lane::Packed).then_some(Reach::Packed)) else {
            return Err(unmapped_because.map_or_else(
                || unavailable(forced),
                |why| {
                    Cause::Refused(format!(
                        "the {} lane was forced, but {why}",
                        forced.unwrap_or(Lane::Mapped)
                    ))
                },
            ));
        };
        let (on_device, (direct, packing)) = (pool.on_device.is_some(), Default::default());
        Ok(Self {
            layout: pool.layout,
            reach,
            ring,
            unmapped_because,
            forced,
            on_device,
            direct,
            packing,
        })
    }

    /// The pool or the ring that a GPU here has to map before it can send.
    pub(super) fn device_memory(&self) -> Option<Rc<DeviceMemory>> {
        match (&self.reach, &self.ring) {
            (Reach::Device(memory), _) => Some(Rc::clone(memory)),
            (_, Some(RingPath::Ipc(ring))) => ring.upgrade(),
            _ => None,
        }
    }

    /// Drops the plans for a pool of ours that is gone.
    pub(crate) fn forget_pool(&self, id: u64) {
        self.direct.forget_pool(id);
        self.packing.forget_pool(id);
    }

    pub(crate) fn lane(&self) -> Lane {
        match self.reach {
            Reach::Device(_) if self.forced == Some(Lane::Put) => Lane::Put,
            Reach::Mapped(_) | Reach::Device(_) => Lane::Mapped,
            Reach::Put(_) => Lane::Put,
            Reach::Staged => Lane::Staged,
            Reach::Read => Lane::Read,
            Reach::Packed => Lane::Packed,
        }
    }
}

impl Reachability {
    /// Whether the peer is on this host, and UCX here may use shared memory.
    fn shares_memory(&self) -> bool {
        self.on_this_host && self.link.one_sided().is_some_and(|link| link.allows_shared_memory())
    }

    /// The pool's spans, if all are shared memory that this end may use.
    fn shared<'a>(&self, exports: &'a [Export]) -> Option<&'a [Export]> {
        let are_shared = !exports.is_empty() && exports.iter().all(Export::is_shared_memory);
        (are_shared && self.shares_memory()).then_some(exports)
    }

    fn unwatched(&self, exports: &[Export]) -> Option<String> {
        let reason = "the two processes cannot see each other exit";
        self.shared(exports).map(|_| format!("{reason}; {HOST_REMEDY}, and allow `pidfd_open`"))
    }

    /// `None` if the pool was not made to be mapped from here.
    async fn map_host(&self, exports: &[Export]) -> Option<Mapping> {
        let (exports, pid, permit) = (self.shared(exports)?.to_vec(), self.pid?, self.permit);
        Some(
            map_in_background(&self.queue, move || Export::map(&exports, pid, permit), HOST_REMEDY)
                .await,
        )
    }

    /// Every device maps the pool now, so that its first transfer need not. One is enough.
    async fn map_device(&self, exports: &[IpcExport]) -> Option<Result<Rc<DeviceMemory>, String>> {
        self.link.one_sided().filter(|link| !link.is_over_tcp())?;
        let memory = Rc::new(DeviceMemory {
            exports: exports.into(),
            mapped: RefCell::default(),
            permit: self.permit,
            mappings: self.mappings.clone(),
            queue: Rc::clone(&self.queue),
        });
        let mut best = (self.devices.is_empty() && self.expects_a_gpu).then_some(Ok(()));
        for &device in &self.devices {
            let mapped = Rc::clone(&memory).map_for(device).await.map(drop);
            best = best.filter(Result::is_ok).or(Some(mapped));
        }
        best.map(|mapped| mapped.map(|()| memory))
    }

    async fn attach(&self, pool: &Announced, is_forced: bool) -> Option<Reach> {
        let has_rdma = self.link.one_sided()?.has_reliable_rdma();
        if let Some(ipc) = pool.on_device.as_ref().filter(|_| !has_rdma) {
            (is_forced && ipc.len() == pool.layout.spans.len()).then_some(())?;
            return self.map_device(ipc).await?.ok().map(Reach::Device);
        }
        if !(has_rdma || is_forced) || pool.exports.len() != pool.layout.spans.len() {
            return None;
        }
        let mapped = if has_rdma { None } else { self.map_host(&pool.exports).await };
        let attached = self.link.one_sided()?.attach(&pool.exports, mapped.and_then(Result::ok));
        let closed = |error| background::log(move || tracing::debug!(%error, "no put lane"));
        attached.map_err(closed).ok().map(Rc::new).map(Reach::Put)
    }
}

/// `None` is a target that forced the mapped lane and cannot watch its source.
pub(crate) fn unavailable(forced: Option<Lane>) -> Cause {
    let lane = forced.unwrap_or(Lane::Mapped);
    let needs = match lane {
        Lane::Mapped => {
            "UCX's shared memory, one host and PID namespace, a target pool in memory that the \
             engine allocated or else both pools on GPUs with no checksums and the target's from \
             `cuMemAlloc`, and "
        }
        Lane::Put => {
            "UCX; for a pool on a GPU, no checksums, and GPUDirect RDMA or what the mapped lane \
             needs; and "
        }
        Lane::Staged => {
            "UCX and wire version 2; RDMA that reaches both kinds of memory, or else the lane forced \
             at both ends, with both pools in host memory, or both on GPUs of one host with `sm` in \
             UCX_TLS; and "
        }
        Lane::Read => {
            "UCX's shared memory, one host and PID namespace, ordinary host memory at both ends, \
             the right to call `process_vm_readv`, wire version 2, and "
        }
        Lane::Packed => "",
    };
    Cause::Refused(format!(
        "the {lane} lane was forced, but it needs {needs}neither end forcing another"
    ))
}
