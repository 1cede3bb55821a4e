//! The path from a running engine to this process, and why it is not a faster one.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use kvferry_actors::engine::{Introduction, PathReport, introduce};
use kvferry_actors::{Address, errors};

use super::Finding;
use super::self_test::callers_pool;
use crate::credentials::Sources;
use crate::{Config, Engine, Error, Lane, PoolSpec, Transport};

/// It outlasts a test of UCX that finds every packet dropped.
const TIMEOUT: Duration = Duration::from_secs(30);
const CHECKS: [&str; 3] = ["peer_lane", "peer_lane_caller", "peer_lane_gpu"];

type Fault = Box<dyn std::error::Error + Send + Sync>;

/// Connects to the engine at `address`, a host and a port, as `kvferry doctor --peer` does. It says
/// which transport and lanes would bring that engine's bytes here, and why not faster ones.
///
/// It starts an engine of its own with the peer's model, and with the environment's secret, TLS
/// and ports. The peer needs no offer, and counts no failure.
pub fn diagnose_peer(address: &str) -> Vec<Finding> {
    let found = |text: &str| Finding::new("peer", text);
    let introduction = match address.parse().map_err(Fault::from).and_then(meet) {
        Ok(introduction) => introduction,
        Err(fault) => return vec![found("not reached").failed(fault)],
    };
    let Introduction { address, model, shard, .. } = &introduction;
    let peer = found(&format!("rank {} of {}, at {address}", shard.rank(), model.name()));
    let report = match inspect(introduction) {
        Ok(report) => report,
        Err(fault) => return vec![peer, Finding::new("peer_link", "not made").failed(fault)],
    };
    let draining = report.is_draining.then_some("it is draining; hint at another source");
    let old = (report.version == 1).then_some("it speaks only wire version 1; upgrade it");
    let lanes =
        report.lanes.iter().zip(CHECKS).map(|(&(lane, _), check)| describe(check, lane, &report));
    [peer.warning(draining.or(old)), link(&report)].into_iter().chain(lanes).collect()
}

fn meet(address: Address) -> Result<Introduction, Fault> {
    let credentials = Sources::new(None, None)?.load()?;
    // The caller may be inside a runtime, where another cannot be driven.
    let meeting = thread::Builder::new().spawn(move || -> Result<_, Fault> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(introduce(&address, &credentials))?)
    });
    meeting?.join().map_err(|_| Error::Shutdown)?
}

fn inspect(
    Introduction { address, own_ip, model, shard }: Introduction,
) -> Result<PathReport, Fault> {
    // Without a secret, a real engine could listen only on loopback too.
    let may_listen = Sources::new(None, None)?.load()?.authentication.check(own_ip).is_ok();
    let ip = if may_listen { own_ip } else { Ipv4Addr::LOCALHOST.into() };
    let mut config = Config::new(model).shard(shard).listen((ip, 0).into()).timeout(TIMEOUT);
    config.telemetry.disabled = true;
    let (engine, spec) = (Engine::start(config)?, PoolSpec::new(1, 16));
    let mut pools = vec![engine.allocate(&spec)?, callers_pool(&engine, &spec)?];
    pools.extend(engine.allocate(&spec.device(0)));
    let cores = pools.iter().map(|pool| pool.core().clone()).collect();
    Ok(engine.handle.inspect(address.into(), cores)?)
}

fn link(report: &PathReport) -> Finding {
    let quickest = report.lanes.iter().map(|&(_, time)| time).min().unwrap_or_default();
    let way = match (report.transport, &*report.route, report.has_streams) {
        (Transport::Ucx, route, _) => format!("UCX, over {route}"),
        (_, route, has_streams) => {
            let tls = if route == "tls" { " with TLS" } else { "" };
            format!(
                "the built-in TCP{tls}, on {}",
                if has_streams { "several sockets" } else { "one socket" }
            )
        }
    };
    let found = format!("{way}; it answers in {:.1} ms", quickest.as_secs_f64() * 1e3);
    let fault = report.without_ucx.as_ref().filter(|(_, is_a_fault)| *is_a_fault);
    Finding::new("peer_link", found).warning(fault.map(|(why, _)| why))
}

fn describe(check: &'static str, lane: Lane, report: &PathReport) -> Finding {
    const NO_PIDS: &str = "this process does not see the peer's; let both share a PID namespace";
    const NO_PUTS: &str = "UCX has no RDMA writes that closing a connection stops; use `rc`";
    let is_gpu = check == "peer_lane_gpu";
    let (why, is_a_fault) = match (lane, &report.without_ucx, &report.read_refusal) {
        (Lane::Mapped | Lane::Put, ..) => {
            return Finding::new(check, format!("{lane}, the fastest"));
        }
        (_, Some((why, _)), _) => (why.clone(), false),
        (Lane::Read, ..) if check == "peer_lane_caller" => {
            ("only memory from `Engine::allocate_shared` can be mapped".into(), false)
        }
        _ if report.on_this_host && !report.shares_pids => (NO_PIDS.into(), true),
        (Lane::Packed, _, Some(why)) if !is_gpu => {
            (format!("{why}; run both as one user, with kernel.yama.ptrace_scope=0"), true)
        }
        _ if report.on_this_host && is_gpu => {
            ("the peer has no GPU that maps this one".into(), false)
        }
        _ if report.on_this_host => (
            "the peer cannot map the pool; let both share an IPC namespace, as one user".into(),
            true,
        ),
        (Lane::Packed, ..) if is_gpu => (errors::NO_GPUDIRECT.into(), true),
        _ => (NO_PUTS.into(), lane == Lane::Packed),
    };
    let reason = why.split("; ").next().unwrap_or_default();
    Finding::new(check, format!("{lane}, since {reason}")).warning(is_a_fault.then_some(&why))
}
