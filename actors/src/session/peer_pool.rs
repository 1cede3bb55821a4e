//! A target's pool as its source knows it, and how the two agree on a lane for it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use kvferry_transports::Link;
use kvferry_transports::memory::Region;
use kvferry_transports::memory::cuda::{Device, IpcExport};
use kvferry_transports::ucx::{Export, PeerRegion, RemoteRegion};
use tokio::sync::watch;

use super::connection::Cache;
use crate::formatter::Plan;
use crate::formatter::layout::PoolLayout;
use crate::{Cause, Lane};

/// What a target says of a pool.
pub(super) struct Announced {
    pub(super) layout: Arc<PoolLayout>,
    pub(super) lanes: Vec<Lane>,
    pub(super) exports: Vec<Export>,
    pub(super) on_device: Option<Vec<IpcExport>>,
}

pub(super) struct PeerPool {
    pub(super) layout: Arc<PoolLayout>,
    /// Unless a lane is forced, a source's pool that cannot use this still takes the packed one.
    pub(super) reach: Reach,
    /// By either end.
    pub(super) forced: Option<Lane>,
    pub(super) on_device: bool,
    /// By our pool and turn.
    pub(super) direct: Cache<(u64, u32), Plan<2>>,
    pub(super) packing: Cache<(u64, u32), Plan<1>>,
}

pub(super) enum Reach {
    Mapped(PeerRegion),
    Device(DeviceMemory),
    Put(RemoteRegion),
    Packed,
}

/// A target's pool on a GPU of this host.
pub(super) struct DeviceMemory {
    exports: Vec<IpcExport>,
    /// By our device, with `None` where it has tried and failed.
    mapped: RefCell<BTreeMap<u32, Option<Arc<Region>>>>,
    /// Each mapping holds a receiver.
    witnesses: watch::Sender<()>,
}

impl DeviceMemory {
    /// A device may get its first pool long after the target has announced its own.
    pub(super) fn mapped_by(&self, device: &'static Device) -> Option<Arc<Region>> {
        let map = || {
            let mapped = device.map(&self.exports, self.witnesses.subscribe()).map(Arc::new);
            mapped.inspect_err(|error| tracing::debug!(%error, "the mapped lane is closed")).ok()
        };
        self.mapped.borrow_mut().entry(device.ordinal()).or_insert_with(map).clone()
    }
}

/// The lanes that a target allows, best first.
pub(super) fn allowed_lanes(forced: Option<Lane>, sees_exit: bool) -> Vec<Lane> {
    let lanes = [Lane::Mapped, Lane::Put, Lane::Packed].into_iter();
    // Without a way to see the source exit, a quarantine might never end (S3).
    let safe = lanes.filter(|&lane| lane != Lane::Mapped || sees_exit);
    safe.filter(|&lane| forced.is_none_or(|forced| forced == lane)).collect()
}

impl PeerPool {
    /// Takes the first of the target's `lanes` that works from here.
    pub(super) fn new(
        link: &Link,
        Announced { layout, lanes, exports, on_device }: Announced,
        ours: Option<Lane>,
        devices: &[&'static Device],
    ) -> Result<Self, Cause> {
        let forced = if let [only] = lanes[..] { Some(only) } else { ours };
        let reach = |lane: &Lane| {
            let reached = match (lane, link.one_sided(), &exports[..], &on_device) {
                (Lane::Packed, ..) => Ok(Reach::Packed),
                (Lane::Mapped, Some(link), [export], None) => link.map(export).map(Reach::Mapped),
                (Lane::Mapped, Some(link), _, Some(ipc)) if !link.is_over_tcp() => {
                    (ipc.len() == layout.spans.len()).then_some(())?;
                    let memory = DeviceMemory {
                        exports: ipc.clone(),
                        mapped: RefCell::default(),
                        witnesses: watch::Sender::new(()),
                    };
                    // Each maps it now, so that its first transfer need not.
                    devices
                        .iter()
                        .filter_map(|device| memory.mapped_by(device))
                        .reduce(|one, _| one)?;
                    Ok(Reach::Device(memory))
                }
                (Lane::Put, Some(link), ..) if forced == Some(Lane::Put) || link.has_rdma() => {
                    (exports.len() == layout.spans.len()).then_some(())?;
                    link.attach(&exports, on_device.is_some()).map(Reach::Put)
                }
                _ => return None,
            };
            reached.inspect_err(|error| tracing::debug!(%error, %lane, "a lane is closed")).ok()
        };
        let mut wanted = lanes.iter().filter(|&&lane| ours.is_none_or(|ours| ours == lane));
        let reach = wanted.find_map(reach).ok_or_else(|| unavailable(forced))?;
        let (on_device, direct, packing) =
            (on_device.is_some(), Cache::default(), Cache::default());
        Ok(Self { layout, reach, forced, on_device, direct, packing })
    }

    /// Resolves once this is gone, and no device here maps the memory any more.
    pub(super) fn unmapped(&self) -> impl Future<Output = ()> + use<> {
        let witnesses = if let Reach::Device(memory) = &self.reach {
            Some(memory.witnesses.clone())
        } else {
            None
        };
        async move {
            if let Some(witnesses) = witnesses {
                witnesses.closed().await;
            }
        }
    }

    pub(super) fn lane(&self) -> Lane {
        match self.reach {
            Reach::Mapped(_) | Reach::Device(_) => Lane::Mapped,
            Reach::Put(_) => Lane::Put,
            Reach::Packed => Lane::Packed,
        }
    }
}

/// `None` is a target that forced the mapped lane and cannot watch its source.
pub(super) fn unavailable(forced: Option<Lane>) -> Cause {
    let lane = forced.unwrap_or(Lane::Mapped);
    let needs = match lane {
        Lane::Mapped => {
            "UCX's shared memory, one host, a target pool that the engine allocated or else both \
             pools on GPUs, and "
        }
        Lane::Put => "UCX, with CUDA support for a pool on a GPU, and ",
        Lane::Packed => "",
    };
    Cause::Refused(format!(
        "the {lane} lane was forced, but it needs {needs}neither end forcing another"
    ))
}
