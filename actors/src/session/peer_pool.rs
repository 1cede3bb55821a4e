//! A target's pool as its source knows it, and how the two agree on a lane for it.

use std::sync::Arc;

use kvferry_transports::Link;
use kvferry_transports::ucx::{Export, PeerRegion, RemoteRegion};

use super::connection::Cache;
use crate::formatter::Plan;
use crate::formatter::layout::PoolLayout;
use crate::{Cause, Lane};

pub(super) struct PeerPool {
    pub(super) layout: Arc<PoolLayout>,
    pub(super) reach: Reach,
    /// By our pool and turn.
    pub(super) direct: Cache<(u64, u32), Plan<2>>,
    pub(super) packing: Cache<(u64, u32), Plan<1>>,
}

pub(super) enum Reach {
    Mapped(PeerRegion),
    /// Unless `forced`, short runs are still packed.
    Put {
        region: RemoteRegion,
        forced: bool,
    },
    Packed,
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
        (layout, exports): (Arc<PoolLayout>, &[Export]),
        lanes: &[Lane],
        forced: Option<Lane>,
    ) -> Result<Self, Cause> {
        let put_forced = forced == Some(Lane::Put) || lanes == [Lane::Put];
        let reach = |lane: &Lane| {
            let reached = match (lane, link.one_sided(), exports) {
                (Lane::Packed, ..) => Ok(Reach::Packed),
                (Lane::Mapped, Some(link), [export]) => link.map(export).map(Reach::Mapped),
                (Lane::Put, Some(link), _) if put_forced || link.has_rdma() => {
                    (exports.len() == layout.spans.len()).then_some(())?;
                    link.attach(exports).map(|region| Reach::Put { region, forced: put_forced })
                }
                _ => return None,
            };
            reached.inspect_err(|error| tracing::debug!(%error, %lane, "a lane is closed")).ok()
        };
        let mut wanted = lanes.iter().filter(|&&lane| forced.is_none_or(|forced| forced == lane));
        let reach = wanted
            .find_map(reach)
            .ok_or_else(|| unavailable(if let [only] = lanes { Some(*only) } else { forced }))?;
        Ok(Self { layout, reach, direct: Cache::default(), packing: Cache::default() })
    }

    pub(super) fn lane(&self) -> Lane {
        match self.reach {
            Reach::Mapped(_) => Lane::Mapped,
            Reach::Put { .. } => Lane::Put,
            Reach::Packed => Lane::Packed,
        }
    }
}

/// `None` is a target that forced the mapped lane and cannot watch its source.
pub(super) fn unavailable(forced: Option<Lane>) -> Cause {
    let lane = forced.unwrap_or(Lane::Mapped);
    let needs = match lane {
        Lane::Mapped => {
            "UCX's shared memory, one host, a target pool that the engine allocated, and "
        }
        Lane::Put => "UCX, and ",
        Lane::Packed => "",
    };
    Cause::Refused(format!(
        "the {lane} lane was forced, but it needs {needs}neither end forcing another"
    ))
}
