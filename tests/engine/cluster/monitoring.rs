//! Metrics over HTTP, and the shipped alerts and dashboard.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::pin::Pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use kvferry::{Cause, Request, StoreConfig};
use serde_json::Value;

use super::prometheus::{Prometheus, program};
use super::setting::{self, get, in_repository, on_loopback, spawn, transfer};
use crate::hosts::SECRET;
use crate::rank::{Rank, until};
use crate::warnings;

/// In a rank's process. Its engine stays in a waker between the first and the second wait.
static GATE: Barrier = Barrier::new(2);

struct Blocks;

impl Wake for Blocks {
    fn wake(self: Arc<Self>) {
        GATE.wait();
        GATE.wait();
    }
}

fn http_address(rank: &mut Rank) -> SocketAddr {
    rank.run(|local| local.engine().http_address().unwrap())
}

fn served(secret: &str) -> Rank {
    let variables = vec![("KVFERRY_HTTP", "127.0.0.1:0".into()), ("KVFERRY_SECRET", secret.into())];
    let mut process = spawn(&[], &variables);
    let address = process.run(|local| {
        local.start(&setting::setup(), setting::config().store(StoreConfig::new(16).host(1 << 20)))
    });
    Rank { process, address }
}

fn firing(alert: &str) -> String {
    format!("ALERTS{{alertname=~\"{alert}\",alertstate=\"firing\"}}")
}

#[test]
fn every_alert_passes_its_test() {
    let checked = program("promtool")
        .args(["test", "rules"])
        .arg(in_repository("deploy/alerts_test.yml"))
        .output()
        .unwrap();
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
    let [rules, tests] = ["alerts", "alerts_test"].map(|name| {
        let text = std::fs::read_to_string(in_repository(&format!("deploy/{name}.yml"))).unwrap();
        Vec::from_iter(
            text.lines().filter_map(|line| Some(line.split_once(": Kvferry")?.1.to_owned())),
        )
    });
    assert!(rules.len() > 3 && rules == tests);
}

#[test]
fn prometheus_tells_faults_apart_and_its_alerts_fire() {
    let [mut source, mut target] = [SECRET; 2].map(served);
    let (mut stranger, scraped) = (served("another secret altogether"), http_address(&mut target));
    let prometheus = Prometheus::start(&[scraped, http_address(&mut source)]);
    // A rate needs a sample from before.
    transfer(&mut source, &mut target, 4);
    prometheus.wait_for("count(kvferry_session_duration_seconds_count) == 2");
    transfer(&mut source, &mut target, 8);
    let dashboard = std::fs::read_to_string(in_repository("deploy/dashboard.json")).unwrap();
    let dashboard = dashboard
        .replace("$job", ".*")
        .replace("$instance", ".*")
        .replace("$__rate_interval", "1m");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    for query in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["targets"].as_array().unwrap())
    {
        prometheus.wait_for(query["expr"].as_str().unwrap());
    }
    let rules = std::fs::read_to_string(in_repository("deploy/alerts.yml")).unwrap();
    let words = rules.split(|it: char| !it.is_alphanumeric() && it != '_');
    let metrics = get(scraped, "/metrics").unwrap().1;
    words
        .filter(|it| it.starts_with("kvferry_"))
        .for_each(|it| assert!(metrics.contains(it), "{it}"));
    assert_eq!(prometheus.query("ALERTS"), [0.0; 0]);

    target.with(source.address, |local, source| {
        local.deliver("miss", Request::new("miss").stored(), &[source], 0..1);
        local.deliver(
            "late",
            Request::new("late").timeout(Duration::from_millis(50)),
            &[source],
            1..2,
        );
    });
    target.outcome("miss").assert("failed", 0, Some(Cause::NotFound));
    target.outcome("late").assert("failed", 0, Some(Cause::Deadline));
    assert_eq!(prometheus.query("ALERTS"), [0.0; 0]);
    target.fetch("r", &[stranger.address], 0..1);
    prometheus.wait_for(&firing("KvferryCredentialsRefused"));
    assert_eq!(prometheus.query(&firing("Kvferry.*")).len(), 1);
    stranger.kill();
    source.kill();
    prometheus.wait_for(&firing("KvferryPeerLost"));
    target.fetch("r", &[source.address], 0..1);
    for (labels, count) in [
        (r#"kvferry_cause="none",kvferry_lane="mapped",kvferry_transport="ucx""#, 2),
        (r#"kvferry_cause="not_found""#, 1),
        (r#"kvferry_cause="deadline""#, 1),
        (r#"kvferry_cause="refused",kvferry_lane="none""#, 1),
        (r#"kvferry_cause="peer_lost""#, 1),
    ] {
        prometheus.wait_for(&format!(
            "kvferry_session_outcomes_total{{instance=\"{scraped}\",{labels}}} == {count}"
        ));
    }
    prometheus.wait_for(&format!(r#"kvferry_session_duration_seconds_count{{instance="{scraped}",kvferry_status="failed"}} == 4"#));

    target.run(|local| {
        let mut offer = local.engine().offer("stall", local.filled(0..1)).unwrap();
        let waker = Waker::from(Arc::new(Blocks));
        assert!(Pin::new(&mut offer).poll(&mut Context::from_waker(&waker)).is_pending());
        offer.cancel();
        GATE.wait();
        until(|| !local.engine().health().live);
    });
    assert_eq!(get(scraped, "/livez"), Some((503, "stalled\n".into())));
    prometheus.wait_for(&firing("KvferryEngineStalled"));
    target.run(|local| {
        GATE.wait();
        until(|| local.engine().health().ready);
    });
    prometheus.wait_for("increase(kvferry_engine_loop_delay_seconds_sum[1m]) > 5");
}

#[test]
fn ranks_share_the_variable_and_no_client_keeps_a_probe_out() {
    let taken = TcpListener::bind("127.0.9.64:9464").unwrap();
    let variables = vec![("KVFERRY_HTTP", taken.local_addr().unwrap().to_string())];
    let mut ranks = [(); 2].map(|()| on_loopback(&variables));
    let addresses = ranks.each_mut().map(http_address);
    assert_eq!(addresses.map(|address| address.port()), [9465, 9466]);

    let _silent = Vec::from_iter((0..100).map(|_| TcpStream::connect(addresses[0]).unwrap()));
    assert_eq!(get(addresses[0], "/readyz"), Some((200, "running\n".into())));
    assert_eq!(get(addresses[0], "/").unwrap().0, 404);
    ranks[0].run(|local| local.engine = None);
    assert_eq!(get(addresses[0], "/livez"), None);

    for value in ["9464", "192.0.2.1:9464"] {
        on_loopback(&vec![("KVFERRY_HTTP", value.into())]).run(|local| {
            assert_eq!(
                (local.engine().http_address(), warnings::containing("not served").len()),
                (None, 1)
            );
        });
    }
    ranks[1].with(addresses[1], |_, address| {
        let started = kvferry::Engine::start(setting::config().http(address));
        assert!(matches!(started, Err(kvferry::Error::Listen { .. })));
    });
}
