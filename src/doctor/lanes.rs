//! The lane that each kind of peer would get. Lanes between host pools on this host come from the
//! self-test. The others are inferred from UCX's transports.

use std::env;
use std::sync::Arc;

use kvferry_actors::errors;
use kvferry_transports::memory::cuda::Device;
use kvferry_transports::ucx::{Context, Inventory};

use super::Finding;
use crate::{Lane, Transmission, Transport};

const BUILT_IN: &str = "packed, over the built-in TCP";

/// `ways` are the self-test's transmissions into an engine's pool and into a caller's.
pub(super) fn examine(
    context: Option<&Arc<Context>>,
    ways: Option<[Transmission; 2]>,
    gpu: Option<&'static Device>,
) -> Vec<Finding> {
    let can_put_on_gpu = context.zip(gpu).is_some_and(|(context, gpu)| context.can_put_on(gpu));
    let context = context.map(Arc::as_ref);
    let seen = |index: usize| ways.as_ref().map(|ways| &ways[index]);
    let with_ucx = seen(0).filter(|_| context.is_some());
    let unmapped = with_ucx.filter(|way| way.lane != Lane::Mapped).map(|_| {
        "peers on this host cannot map the engine's pools; let UCX_TLS include `sm`, and give \
         the process shared memory, /proc, `pidfd_open` and enough ports"
    });
    let is_mapped = |way: &&Transmission| way.lane == Lane::Mapped;
    let unread = with_ucx.filter(is_mapped).filter(|_| !peers_can_read(seen(1), context)).map(|_| {
        "peers on this host may not read each other, so large requests into the caller's memory \
         are copied twice; allow `process_vm_readv` and set kernel.yama.ptrace_scope=0, or take \
         the memory from `Engine::allocate_shared`"
    });
    let mut findings = vec![
        Finding::new("lane_local", describe(seen(0))).warning(unmapped),
        Finding::new("lane_local_caller", describe(seen(1))).warning(unread),
        remote("lane_remote", context, true),
    ];
    if gpu.is_some() {
        let local = match with_ucx.filter(is_mapped) {
            Some(_) if pytorch_cannot_share() => {
                Finding::new("lane_local_gpu", "staged, for PyTorch's tensors")
                    .warning(Some(errors::NO_IPC))
            }
            Some(_) => Finding::new(
                "lane_local_gpu",
                "mapped, by CUDA IPC, or staged for memory from `cuMemAllocAsync` or `cuMemCreate`",
            ),
            // A GPU's memory cannot be read.
            None => Finding::new("lane_local_gpu", describe(seen(1)).replace("read,", "packed,")),
        };
        let through_host = context.is_some_and(Context::has_rdma) && !can_put_on_gpu;
        let remote = remote("lane_remote_gpu", context, can_put_on_gpu);
        findings.extend([local, remote.warning(through_host.then_some(errors::NO_GPUDIRECT))]);
    }
    findings
}

/// Whether the environment has PyTorch use an allocator whose memory CUDA IPC refuses.
fn pytorch_cannot_share() -> bool {
    let settings =
        ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"].map(env::var).into_iter().flatten();
    settings.map(|text| text.replace(' ', "")).any(|text| {
        text.split(',')
            .any(|it| ["expandable_segments:True", "backend:cudaMallocAsync"].contains(&it))
    })
}

/// Yama lets a process read itself, so the self-test does not show its limits. UCX offers `cma` only
/// if it has found that peers are let in.
fn peers_can_read(way: Option<&Transmission>, context: Option<&Context>) -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let has_cma = context.is_some_and(|context| context.inventory().has(&["cma"]));
    way.is_some_and(|way| way.lane == Lane::Read)
        && (has_cma || !scope.is_ok_and(|scope| scope.trim() != "0"))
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
    let [reliable, rdma] = [&["rc_"], Inventory::RDMA].map(|it| inventory.devices_of(it));
    let found = if can_put && !reliable.is_empty() {
        // UCX moves to connectionless RDMA in large jobs, or if told to.
        let unless = if inventory.has(&["dc_"]) { " or where UCX picks dc" } else { "" };
        format!("put, over RDMA ({}), or staged for short runs{unless}", reliable.join(", "))
    } else if can_put && inventory.has(&["dc_", "srd"]) {
        format!("staged, over RDMA ({}), or packed before UCX 1.20", rdma.join(", "))
    } else if !rdma.is_empty() {
        format!("packed, over RDMA ({})", rdma.join(", "))
    } else {
        BUILT_IN.into()
    };
    Finding::new(check, found)
}
