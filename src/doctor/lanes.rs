//! The lane that each kind of peer would get. Lanes between host pools on this host come from the
//! self-test. The others are inferred from UCX's transports.

use kvferry_transports::memory::cuda::Device;
use kvferry_transports::ucx::{Context, Inventory};

use super::Finding;
use crate::{Lane, Transmission, Transport};

const BUILT_IN: &str = "packed, over the built-in TCP";

/// `ways` are the self-test's transmissions into an engine's pool and into a caller's.
pub(super) fn examine(
    context: Option<&Context>,
    ways: Option<[Transmission; 2]>,
    gpu: Option<&Device>,
) -> Vec<Finding> {
    let seen = |index: usize| ways.as_ref().map(|ways| &ways[index]);
    let over_ucx = seen(0).filter(|way| way.transport == Transport::Ucx);
    let unmapped = over_ucx.filter(|way| way.lane != Lane::Mapped).map(|_| {
        "peers on this host cannot map the engine's pools; let UCX_TLS include `sm`, and give \
         the process shared memory, /proc and `pidfd_open`"
    });
    let mut findings = vec![
        Finding::new("lane_local", describe(seen(0))).warning(unmapped),
        Finding::new("lane_local_caller", describe(seen(1))),
        remote("lane_remote", context, true),
    ];
    if let Some(gpu) = gpu {
        let local = match over_ucx.filter(|way| way.lane == Lane::Mapped) {
            Some(_) => "mapped, by CUDA IPC".into(),
            None => describe(seen(1)),
        };
        let can_put = context.is_some_and(|context| context.can_put_on(gpu));
        let has_rdma = context.is_some_and(|context| context.inventory().has(&["rc_"]));
        let staged = (has_rdma && !can_put).then_some(
            "RDMA cannot reach the GPU, so its bytes pass through the host; install UCX 1.16 or \
             later with CUDA support, and load the nvidia_peermem module",
        );
        findings.push(Finding::new("lane_local_gpu", local));
        findings.push(remote("lane_remote_gpu", context, can_put).warning(staged));
    }
    findings
}

fn describe(way: Option<&Transmission>) -> String {
    match way {
        None => "unknown, since the self-test failed".into(),
        Some(way) if way.transport == Transport::Tcp => BUILT_IN.into(),
        Some(way) => format!("{}, over {}", way.lane, way.route),
    }
}

fn remote(check: &'static str, context: Option<&Context>, can_put: bool) -> Finding {
    let Some(inventory) = context.map(Context::inventory) else {
        return Finding::new(check, BUILT_IN);
    };
    let [reliable, rdma, mut tcp] =
        [&["rc_"], Inventory::RDMA, &["tcp"]].map(|it| inventory.devices_of(it));
    tcp.retain(|&device| device != "lo");
    let found = if can_put && !reliable.is_empty() {
        // UCX moves to connectionless RDMA in large jobs, or if told to.
        let unless = if inventory.has(&["dc_"]) { ", or packed where UCX picks dc" } else { "" };
        format!("put, over RDMA ({}){unless}", reliable.join(", "))
    } else if !rdma.is_empty() {
        format!("packed, over RDMA ({})", rdma.join(", "))
    } else if !tcp.is_empty() {
        format!("packed, over tcp ({})", tcp.join(", "))
    } else {
        "none, since UCX may use no device that leads to another host".into()
    };
    Finding::new(check, found)
}
