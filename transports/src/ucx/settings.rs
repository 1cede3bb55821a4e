//! The UCX settings that kvferry changes, unless the user has.

use std::env;
use std::ops::RangeInclusive;

use super::{Inventory, resource_check};

/// The bytes of a segment that are reserved for UCX's headers and ours.
const HEADER_RESERVE: usize = 512;
/// A TCP segment holds as many runs of 32 KiB, the commonest page size of a cache, as UCX sends in
/// one piece.
const TCP_SEGMENT: usize = (448 << 10) + HEADER_RESERVE;
/// Buffers in one system call. UCX's default of 6 would cut most chunks into several.
const TCP_BUFFERS: usize = 32;
/// UCX accepts larger segments, but keeps a shared-memory message's length in 16 bits.
const SHARED_SEGMENT: usize = (60 << 10) + HEADER_RESERVE;
/// The adapters that one put takes: this many, or all that are nearest to the GPU, up to the second.
const RAILS: (usize, usize) = (2, 4);
const UCX_DEFAULT_SEGMENT: usize = 8 << 10;

const TCP_SIZES: &[&str] = &["TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE", "TX_SEG_SIZE", "RX_SEG_SIZE"];
const SHARED_SIZES: &[&str] = &["MM_SEG_SIZE", "POSIX_SEG_SIZE", "SYSV_SEG_SIZE", "SEG_SIZE"];

/// Keys for `ucp_config_modify`, and the chunk sizes that fit the resulting segments.
#[derive(Debug, Clone)]
pub(super) struct Settings {
    /// Whether to take UCX's own CUDA IPC out of the transports that are allowed.
    without_cuda_ipc: bool,
    /// The only transports to use, whatever `UCX_TLS` says.
    pub(super) transports: Option<String>,
    /// The TCP ports that a worker may take, if they are limited, and the setting that says so.
    pub(super) ports: Option<(&'static str, RangeInclusive<u16>)>,
    pub(super) overrides: Vec<(String, String)>,
    pub(super) tcp_chunk: usize,
    pub(super) shared_chunk: usize,
}

impl Settings {
    pub(super) fn from_environment(
        version: (u32, u32, u32),
        devices: Option<String>,
        adapters: usize,
    ) -> Self {
        Self::new(version, (devices, adapters), &|name| env::var(format!("UCX_{name}")).ok())
    }

    /// Keeps UCX's TCP to `ports`, unless the user has given it some.
    pub(super) fn listen_on(
        &mut self,
        ports: Option<RangeInclusive<u16>>,
        version: (u32, u32, u32),
    ) {
        if let Ok(range) = env::var("UCX_TCP_PORT_RANGE").or(env::var("UCX_PORT_RANGE")) {
            let (first, last) = range.split_once('-').unwrap_or((&range, &range));
            let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
            self.ports = ends.map(|(first, last)| ("UCX_TCP_PORT_RANGE", first..=last));
        } else if let Some(ports) = ports {
            let key = if version < (1, 14, 0) { "PORT_RANGE" } else { "TCP_PORT_RANGE" };
            self.overrides.push((key.into(), format!("{}-{}", ports.start(), ports.end())));
            self.ports = Some(("KVFERRY_PORTS", ports));
        }
    }

    /// The settings to start again with, if what a first context has found calls for others.
    pub(super) fn revised_for(&self, found: &Inventory) -> Option<Self> {
        let mut revised = self.clone();
        // Such puts are copies on a stream, which closing their endpoint does not stop (S3).
        revised.without_cuda_ipc = found.has(Inventory::RDMA) && found.has(&["cuda_ipc"]);
        // While rendezvous is on, an endpoint that reports errors puts over no connectionless
        // transport that cannot revoke a key. Every message of ours is eager anyway.
        let frees_puts = found.has(&["dc_", "srd"]) && env::var_os("UCX_RNDV_THRESH").is_none();
        revised.overrides.extend(frees_puts.then(|| ("RNDV_THRESH".into(), "inf".into())));
        (revised.without_cuda_ipc || frees_puts).then_some(revised)
    }

    /// The settings that are edits of UCX's own, which `report` lists as it has read them from
    /// its defaults, `ucx.conf` and the environment.
    pub(super) fn adapted_to(&self, report: &str) -> Vec<(String, String)> {
        let value = |name| report.lines().find_map(|line| line.strip_prefix(name));
        let mut transports = value("UCX_TLS=").and_then(resource_check::transports);
        if self.without_cuda_ipc {
            transports = transports.as_deref().or(value("UCX_TLS=")).map(without_cuda_ipc);
        }
        // `thp` takes each worker's buffers from `posix_memalign`. glibc does not reuse such blocks
        // once they are freed, so every peer that came and went would cost 2 MiB.
        let methods = value("UCX_ALLOC_PRIO=").filter(|_| env::var_os("UCX_ALLOC_PRIO").is_none());
        let kept = methods.map(|all| all.split(',').filter(|&it| it != "thp").collect::<Vec<_>>());
        let kept = kept.filter(|kept| !kept.is_empty());
        let edits = [
            ("TLS", self.transports.clone().or(transports)),
            ("ALLOC_PRIO", kept.map(|kept| kept.join(","))),
        ];
        edits.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }

    fn new(
        version: (u32, u32, u32),
        (devices, adapters): (Option<String>, usize),
        user: &dyn Fn(&str) -> Option<String>,
    ) -> Self {
        let untouched = |names: &[&str]| names.iter().all(|name| user(name).is_none());
        let mut overrides = Vec::new();
        let mut set = |key: &str, value: &dyn ToString| {
            overrides.push((key.to_owned(), value.to_string()));
        };
        if let Some(devices) = devices.filter(|_| untouched(&["NET_DEVICES"])) {
            set("NET_DEVICES", &devices);
        }
        // UCX would put through one adapter only, as older versions always do.
        if version >= (1, 14, 0) && untouched(&["MAX_RMA_RAILS"]) {
            set("MAX_RMA_RAILS", &adapters.clamp(RAILS.0, RAILS.1));
        }
        // The cache in 1.13 keeps 1 MiB of each destroyed worker's buffers for good. Its RDMA
        // transport has a cache of its own.
        if version < (1, 14, 0) && untouched(&["RCACHE_ENABLE"]) {
            set("RCACHE_ENABLE", &"n");
        }
        // The default 8 KiB segments cost a system call each. UCX needs RX to be at least TX, so
        // setting either leaves both to the user. Older versions match a transport's keys without
        // its prefix and newer ones with it, and each ignores the other spelling.
        if untouched(TCP_SIZES) {
            let keys = if version < (1, 14, 0) { &TCP_SIZES[2..] } else { TCP_SIZES };
            keys.iter().for_each(|key| set(key, &TCP_SEGMENT));
        }
        for (key, value) in [
            // Closing an endpoint stops the puts that UCX emulates, but not TCP's own (S3).
            ("PUT_ENABLE", &"n" as &dyn ToString),
            // By default UCX waits in `connect`, for minutes if a firewall drops the packets.
            ("CONN_NB", &"y"),
            ("MAX_IOV", &TCP_BUFFERS),
        ] {
            let prefixed = format!("TCP_{key}");
            if untouched(&[&prefixed, key]) {
                set(if version < (1, 14, 0) { key } else { &prefixed }, value);
            }
        }
        let mut set_shared = |key: &str, value: &dyn ToString| {
            if ["MM_", "POSIX_", "SYSV_", ""].iter().all(|p| user(&format!("{p}{key}")).is_none()) {
                set(&format!("MM_{key}"), value);
            }
        };
        // Without this, endpoints that report a lost peer do not use shared memory.
        set_shared("ERROR_HANDLING", &"y");
        // Larger segments, and fewer of them, so that they take about as much memory as before.
        if untouched(SHARED_SIZES) {
            set_shared("SEG_SIZE", &SHARED_SEGMENT);
            set_shared("FIFO_SIZE", &64);
            set_shared("RX_BUFS_GROW", &80);
        }
        let chunk = |names: &[&str], ours: usize| {
            let sizes = names.iter().filter_map(|name| user(name));
            let smallest = sizes.map(|size| parse_size(&size).unwrap_or(UCX_DEFAULT_SEGMENT)).min();
            smallest.unwrap_or(ours).saturating_sub(HEADER_RESERVE).max(HEADER_RESERVE)
        };
        let tcp_chunk = chunk(TCP_SIZES, TCP_SEGMENT);
        let shared_chunk = chunk(SHARED_SIZES, SHARED_SEGMENT).min(SHARED_SEGMENT - HEADER_RESERVE);
        Self {
            without_cuda_ipc: false,
            transports: None,
            ports: None,
            overrides,
            tcp_chunk,
            shared_chunk,
        }
    }
}

fn without_cuda_ipc(allowed: &str) -> String {
    let kept = allowed.split(',').filter(|&name| name != "cuda_ipc");
    match allowed {
        "all" => "^cuda_ipc".into(),
        _ if allowed.starts_with('^') => format!("{allowed},cuda_ipc"),
        _ => Vec::from_iter(kept.map(|name| if name == "cuda" { "cuda_copy" } else { name }))
            .join(","),
    }
}

/// Reads UCX's memory units, such as `8256`, `256k` or `1MB`.
fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.trim_end_matches('b');
    let (digits, shift) = match (text.strip_suffix('k'), text.strip_suffix('m')) {
        (Some(digits), _) => (digits, 10),
        (_, Some(digits)) => (digits, 20),
        _ => (text, 0),
    };
    digits.parse::<usize>().ok()?.checked_mul(1 << shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_user(loopback: bool, pairs: &[(&str, &str)]) -> Settings {
        let user = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        Settings::new((1, 22, 0), (loopback.then(|| "lo".into()), 0), &user)
    }

    fn sets(settings: &Settings, fragment: &str) -> bool {
        settings.overrides.iter().any(|(key, _)| key.contains(fragment))
    }

    #[test]
    fn devices_are_named_only_where_they_are_known() {
        assert!(with_user(true, &[]).overrides.contains(&("NET_DEVICES".into(), "lo".into())));
        assert!(!sets(&with_user(false, &[]), "NET_DEVICES"));
    }

    #[test]
    fn the_users_settings_win_under_any_spelling() {
        let ours = with_user(true, &[]);
        for (variable, value, fragment) in [
            ("NET_DEVICES", "mlx5_0:1", "NET_DEVICES"),
            ("MAX_RMA_RAILS", "4", "MAX_RMA_RAILS"),
            ("TCP_RX_SEG_SIZE", "64k", "TX_SEG_SIZE"),
            ("TCP_MAX_IOV", "6", "MAX_IOV"),
            ("POSIX_ERROR_HANDLING", "n", "ERROR_HANDLING"),
            ("SYSV_SEG_SIZE", "16k", "MM_SEG_SIZE"),
        ] {
            assert!(sets(&ours, fragment));
            assert!(!sets(&with_user(true, &[(variable, value)]), fragment), "{variable}");
        }
    }

    #[test]
    fn connectionless_rdma_turns_rendezvous_off_and_any_rdma_cuda_ipc() {
        let revised = |resources: &[&str]| {
            let line = |resource| format!("# resource 0 : md 0 dev 0 flags -- {resource}\n");
            let found = Inventory::read(&resources.iter().map(line).collect::<String>());
            let revised = with_user(true, &[]).revised_for(&found)?;
            Some((sets(&revised, "RNDV_THRESH"), revised.without_cuda_ipc))
        };
        assert_eq!(revised(&["srd/rdmap79s0:1"]), Some((true, false)));
        assert_eq!(revised(&["rc_mlx5/mlx5_0:1", "cuda_ipc/cuda"]), Some((false, true)));
        assert_eq!(revised(&["tcp/lo", "cuda_ipc/cuda"]), None);
    }

    #[test]
    fn cuda_ipc_is_taken_out_of_any_list() {
        let lists = ["all", "^tcp", "rc,cuda", "rc,cuda_ipc,cuda_copy"].map(without_cuda_ipc);
        assert_eq!(lists, ["^cuda_ipc", "^tcp,cuda_ipc", "rc,cuda_copy", "rc,cuda_copy"]);
    }

    #[test]
    fn chunks_fit_the_users_segments() {
        let settings = with_user(true, &[("TCP_RX_SEG_SIZE", "64KB"), ("MM_SEG_SIZE", "1m")]);
        assert_eq!((settings.tcp_chunk, settings.shared_chunk), (65_024, 61_440));
    }
}
