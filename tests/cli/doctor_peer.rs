//! `kvferry doctor --peer`, against engines in the test's own process.

use std::process::Command;

use kvferry::{Config, Engine, Model, Parallelism, TlsConfig, Transport};
use serde_json::{Value, json};

use crate::certificates::Certificates;
use crate::command::{finish, kvferry, wrapped};
use crate::hosts::{SECRET, is_root};

fn config() -> Config {
    let model = Model::load("tiny", None).unwrap().with_revision("r1");
    let shard = Parallelism::new(2, 1).shard(&model, 1).unwrap();
    Config::new(model).shard(shard).net_devices("lo")
}

fn words(engine: &Engine) -> String {
    format!("doctor --json --peer localhost:{}", engine.address().port())
}

/// Each check's status, and all that it says.
fn checks<const N: usize>(command: &mut Command, status: i32, names: [&str; N]) -> [String; N] {
    let found = finish(command).assert_json(status, &json!({}));
    names.map(|name| {
        let texts = ["status", "found", "problem", "remedy"].map(|it| &found["checks"][name][it]);
        Vec::from_iter(texts.into_iter().filter_map(Value::as_str)).join(": ")
    })
}

#[test]
fn it_names_the_lanes_and_the_peer_counts_no_fault() {
    let engine = Engine::start(config()).unwrap();
    let [peer, link, lane, callers] = checks(
        &mut kvferry(&words(&engine)),
        0,
        ["peer", "peer_link", "peer_lane", "peer_lane_caller"],
    );
    assert_eq!(peer, format!("ok: rank 1 of tiny, at {}", engine.address()));
    assert!(
        link.starts_with("ok: UCX, over ") && lane == "ok: mapped, the fastest",
        "{link} {lane}"
    );
    assert!(callers.starts_with("ok: read, since only memory from"), "{callers}");
    let stats = engine.stats();
    assert_eq!(stats.lost_peers + stats.refused_handshakes().map(|it| it.1).sum::<u64>(), 0);
}

#[test]
fn it_says_why_a_path_is_not_faster() {
    let engine = Engine::start(config().transport(Transport::Tcp)).unwrap();
    let [lane] = checks(&mut kvferry(&words(&engine)), 0, ["peer_lane"]);
    assert_eq!(lane, "ok: packed, since the peer has no UCX, or asks for the built-in TCP");

    let engine = Engine::start(config()).unwrap();
    let user: &[_] = if is_root() { &[] } else { &["--user", "--map-root-user"] };
    let container = [&["unshare"], user, &["--pid", "--fork", "--mount-proc"]].concat();
    let [link, lane] =
        checks(&mut wrapped(&container, &words(&engine)), 0, ["peer_link", "peer_lane"]);
    assert!(
        format!("{link} {lane}").contains("warning") && lane.contains("packed, since"),
        "{link} {lane}"
    );
    assert!(format!("{link} {lane}").contains("PID namespace"), "{link} {lane}");
}

#[test]
fn it_names_what_keeps_it_out() {
    let files = Certificates::new();
    let [certificate, key, authority] = files.paths("old", "old-authority");
    let config = config().secret(SECRET).tls(TlsConfig::new(certificate, key, authority));
    let engine = Engine::start(config.transport(Transport::Tcp)).unwrap();
    let (mut doctor, fails_with) = (kvferry(&words(&engine)), |doctor: &mut Command, words| {
        let [peer] = checks(doctor, 1, ["peer"]);
        assert!(peer.starts_with("failed") && peer.contains(words), "{peer}");
    });
    fails_with(&mut doctor, "the peer uses TLS");
    fails_with(
        doctor.envs(files.variables("old", "old-authority")),
        "only one side has a shared secret",
    );
    let [link] = checks(doctor.env("KVFERRY_SECRET", SECRET), 0, ["peer_link"]);
    assert!(link.starts_with("ok: the built-in TCP with TLS, on several sockets"), "{link}");
    drop(engine);
    fails_with(&mut doctor, "is it running");
    fails_with(&mut kvferry("doctor --json --peer prefill"), "not a host and a port");

    let [own] = checks(
        kvferry("doctor --json").envs(files.variables("expired", "old-authority")),
        1,
        ["credentials"],
    );
    assert!(own.starts_with("failed: TLS: this end's certificate has expired"), "{own}");
}
