//! Which UCX loads, and its transports and devices.

use std::net::Ipv4Addr;
use std::sync::Arc;

use kvferry_actors::errors;
use kvferry_transports::TransportError;
use kvferry_transports::ucx::{Context, Inventory, NetOptions, rdma_ports};

use super::Finding;
use crate::TlsConfig;

/// A context for the wildcard address sees every device that the environment allows. It has no
/// worker, and so listens on none of them.
pub(super) fn examine() -> (Option<Arc<Context>>, [Finding; 3]) {
    let memory_only = matches!(TlsConfig::from_environment(), Ok(Some(_)));
    let options = NetOptions { memory_only, ..NetOptions::default() };
    let context = match Context::new(Ipv4Addr::UNSPECIFIED.into(), options) {
        Ok(context) => context,
        Err(error) => return (None, without_ucx(error)),
    };
    let inventory = context.inventory();
    let devices = inventory.devices_of(&[Inventory::RDMA, &["tcp"]].concat());
    let devices = if devices.is_empty() { "none".into() } else { devices.join(", ") };
    let devices = Finding::new("network_devices", devices);
    let findings = [
        Finding::new("ucx", context.version()),
        Finding::new("transports", inventory)
            .warning(unused_rdma(&context).filter(|_| !memory_only)),
        context.absent_devices().into_iter().fold(devices, Finding::failed),
    ];
    (Some(context), findings)
}

fn without_ucx(error: TransportError) -> [Finding; 3] {
    let ucx = Finding::new("ucx", "not in use");
    let transports = Finding::new(
        "transports",
        "only the built-in TCP, which is slower than shared memory or RDMA",
    );
    let devices = Finding::new("network_devices", "those that the kernel routes through");
    match error {
        TransportError::Load { .. } => [ucx.warning(Some(errors::ucx(error))), transports, devices],
        TransportError::Devices(_) => [
            Finding::new("ucx", "loads, but has no device"),
            transports,
            Finding::new("network_devices", "none of those named").failed(errors::ucx(error)),
        ],
        _ => [ucx.failed(errors::ucx(error)), transports, devices],
    }
}

fn unused_rdma(context: &Context) -> Option<String> {
    let ports = rdma_ports();
    (!ports.is_empty() && !context.has_rdma()).then(|| {
        format!(
            "UCX uses none of the active RDMA ports ({}); check UCX_NET_DEVICES and UCX_TLS, \
             install rdma-core, and give a container /dev/infiniband",
            ports.join(", ")
        )
    })
}
