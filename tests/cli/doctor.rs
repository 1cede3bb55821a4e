//! `kvferry doctor` on machines that lack something, and `run` on the same machines.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::command::{Finished, finish, wrapped};
use crate::hosts::is_root;
use crate::stand_in;

/// Words that run a command in some surroundings.
struct Machine(Vec<String>);

/// What `doctor --json` found.
struct Checks(Value);

impl Machine {
    /// With shared memory of its own, so that the host's does not matter.
    fn with_shared_memory(posix: u64, system_v: u64) -> Self {
        let script = format!(
            "mount -t tmpfs -o size={posix} shm /dev/shm && \
             echo {system_v} >/proc/sys/kernel/shmmax && exec \"$@\""
        );
        let user: &[_] = if is_root() { &[] } else { &["--user", "--map-root-user"] };
        Self(Vec::new())
            .under(&["unshare"])
            .under(user)
            .under(&["--mount", "--ipc", "sh", "-c", &script, "sh"])
    }

    fn healthy() -> Self {
        Self::with_shared_memory(16 << 30, 16 << 30)
    }

    fn under(mut self, words: &[&str]) -> Self {
        self.0.extend(words.iter().map(|&word| word.to_owned()));
        self
    }

    fn with(self, variable: &str) -> Self {
        self.under(&["env", variable])
    }

    fn kvferry(&self, words: &str) -> Finished {
        finish(&mut wrapped(&self.0, words))
    }

    #[track_caller]
    fn doctor(&self, status: i32) -> Checks {
        let finished = self.kvferry("doctor --json");
        let found = finished.assert_json(status, &json!({}));
        assert_eq!(found["status"] == "failed", status == 1, "{found}");
        Checks(found["checks"].clone())
    }

    /// Checks that `run` verifies its bytes and has these fields, and returns its stderr.
    #[track_caller]
    fn run(&self, flags: &str, expected: &Value) -> String {
        let finished = self.kvferry(&format!("run --json {flags}"));
        finished.assert_json(0, &json!({ "status": "success", "verified": true }));
        finished.assert_json(0, expected);
        finished.stderr
    }
}

impl Checks {
    #[track_caller]
    fn assert_ok(&self, check: &str, words: &str) {
        let found = &self.0[check];
        assert!(found["status"] == "ok" && found["problem"].is_null(), "{:#}", self.0);
        assert!(found["found"].as_str().unwrap().contains(words), "{:#}", self.0);
    }

    /// Checks the words of the problem and of its remedy, and returns the two as one message.
    #[track_caller]
    fn message(&self, check: &str, status: &str, words: [&str; 2]) -> String {
        assert_eq!(self.0[check]["status"], status, "{:#}", self.0);
        let texts = ["problem", "remedy"].map(|field| self.0[check][field].as_str().unwrap());
        assert!(texts.iter().zip(words).all(|(text, words)| text.contains(words)), "{texts:?}");
        texts.join("; ")
    }
}

#[track_caller]
fn assert_said_once(stderr: &str, message: &str) {
    assert_eq!(stderr.matches(message).count(), 1, "`{message}` in {stderr}");
}

#[test]
fn a_healthy_machine_gets_the_lanes_that_run_takes() {
    let machine = Machine::healthy();
    let checks = machine.doctor(0);
    for (memory, check, lane) in
        [("engine", "lane_local", "mapped"), ("caller", "lane_local_caller", "read")]
    {
        let ran = machine.kvferry(&format!("run --json --tokens 64 --memory {memory}"));
        let ran = ran.assert_json(0, &json!({ "lane": lane }));
        checks.assert_ok(check, &format!("{lane}, over {}", ran["route"].as_str().unwrap()));
        checks.assert_ok("ucx", ran["ucx_version"].as_str().unwrap());
    }
    checks.assert_ok("network_devices", "lo");
    checks.assert_ok("lane_remote", "built-in TCP");
    checks.assert_ok("shared_memory", "of 16 GiB");
    checks.assert_ok("memory", "available");
    checks.assert_ok("locked_memory", "");
    checks.assert_ok("collector", "none is configured");
    checks.assert_ok("self_test", "4194304 bytes verified");
    assert!(checks.0["transports"]["found"].as_str().unwrap().contains("tcp (lo)"));
}

#[test]
fn ucx_without_shared_memory_is_a_warning() {
    let checks = Machine::healthy().with("UCX_TLS=tcp").doctor(0);
    checks.message("lane_local", "warning", ["cannot map", "`sm`"]);
}

#[test]
fn variables_that_would_be_ignored_are_named() {
    let checks = Machine::healthy().with("KVFERRY_SECRETFILE=a").doctor(0);
    checks.message("variables", "warning", ["KVFERRY_SECRETFILE", "spelling"]);
    let checks = Machine::healthy().with("KVFERRY_HTTP=:9470").doctor(1);
    checks.message("variables", "failed", ["KVFERRY_HTTP", "0.0.0.0:9470"]);
}

#[test]
fn the_self_test_writes_no_timings_and_no_capture() {
    let folder = tempfile::tempdir().unwrap();
    let set = |name| format!("{name}={}", folder.path().display());
    let machine = Machine::healthy().with(&set("KVFERRY_TIME_OUTPUT_PATH"));
    machine.with(&set("KVFERRY_CAPTURE_PATH")).doctor(0);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

/// Their links need more than 64 MiB of `/dev/shm`, if UCX is left to use it.
const MANY_PEERS: &str = "--model tiny --prefill pp=2 --decode tp=8";
const SMALL_SHM: [&str; 2] = ["/dev/shm holds only 64 MiB", "--shm-size"];

#[test]
fn a_containers_small_dev_shm_is_named_and_run_does_without_it() {
    let machine = Machine::with_shared_memory(64 << 20, 16 << 30);
    let checks = machine.doctor(0);
    checks.message("shared_memory", "warning", SMALL_SHM);
    checks.assert_ok("self_test", "verified");
    let mapped = json!({ "lane": "mapped" });
    machine.run("--tokens 1000", &mapped);
    machine.run(MANY_PEERS, &mapped);
    for transports in ["UCX_TLS=sm,tcp", "UCX_TLS=^cma"] {
        Machine(machine.0.clone()).with(transports).run(MANY_PEERS, &mapped);
    }
}

#[test]
fn a_pool_that_fits_no_shared_memory_falls_back_with_the_doctors_message() {
    let machine = Machine::with_shared_memory(64 << 20, 64 << 20);
    let message = machine.doctor(0).message("shared_memory", "warning", SMALL_SHM);
    assert_said_once(&machine.run("--tokens 1000", &json!({ "lane": "read" })), &message);
    machine.kvferry("run --tokens 1000 --lane mapped").assert_error(1, &message);
}

#[test]
fn a_wrong_network_device_is_named_and_run_falls_back_or_fails_with_the_same_message() {
    for transports in ["UCX_TLS=all", "UCX_TLS=tcp"] {
        let machine = Machine::healthy().with("UCX_NET_DEVICES=absent0").with(transports);
        let checks = machine.doctor(1);
        let message = checks.message("network_devices", "failed", ["`absent0`", "lo"]);
        checks.assert_ok("lane_remote", "built-in TCP");
        assert_said_once(&machine.run("--model tiny", &json!({ "transport": "tcp" })), &message);
        machine.kvferry("run --model tiny --transport ucx").assert_error(1, &message);
    }
}

#[test]
fn an_unplugged_device_counts_as_a_wrong_one() {
    let script = "ip link set lo up && ip link add cable type veth peer name socket && \
                  ip address add 10.0.0.1/24 dev cable && ip link set cable up && exec \"$@\"";
    let alone = Machine::healthy().under(&["unshare", "--net", "sh", "-c", script, "sh"]);
    let checks = alone.with("UCX_NET_DEVICES=cable").doctor(1);
    checks.message("network_devices", "failed", ["`cable`", "lo"]);
}

#[test]
fn one_wrong_device_among_others_is_named_and_ucx_goes_on() {
    let machine = Machine::healthy().with("UCX_NET_DEVICES=lo,absent0");
    let message = machine.doctor(1).message("network_devices", "failed", ["`absent0`", "lo"]);
    assert_said_once(&machine.run("--model tiny", &json!({ "transport": "ucx" })), &message);
}

#[test]
fn an_unreachable_collector_is_named_and_run_works_with_the_same_message() {
    // Bound and not listening, so the port is closed and stays ours.
    let closed = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    closed.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let refusing = closed.local_addr().unwrap().as_socket().unwrap();
    let mute = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    for (address, protocol) in [
        (refusing, "http/protobuf"),
        (refusing, "grpc"),
        (mute.local_addr().unwrap(), "http/protobuf"),
    ] {
        let endpoint = format!("http://{address}");
        let machine = Machine::healthy()
            .with(&format!("OTEL_EXPORTER_OTLP_ENDPOINT={endpoint}"))
            .with(&format!("OTEL_EXPORTER_OTLP_PROTOCOL={protocol}"));
        let words = [&*endpoint, "OTEL_EXPORTER_OTLP_ENDPOINT"];
        let message = machine.doctor(1).message("collector", "failed", words);
        assert_said_once(&machine.run("--model tiny", &json!({})), &message);
        machine.with("OTEL_SDK_DISABLED=true").doctor(0).assert_ok("collector", "none");
    }
}

#[test]
fn collector_settings_that_cannot_work_fail_the_check_and_are_a_note_of_a_run() {
    let machine = Machine::healthy().with("OTEL_EXPORTER_OTLP_ENDPOINT=ftp://127.0.0.1:1");
    let message = machine.doctor(1).message("collector", "failed", ["ftp://", "https://"]);
    let message = message.trim_start_matches("invalid configuration: ");
    assert_said_once(&machine.run("--model tiny", &json!({})), message);
}

#[test]
fn without_ucx_it_warns_and_the_self_test_passes_over_tcp() {
    let machine = Machine::healthy().with("KVFERRY_UCX_LIB=/nowhere/libucp.so.0");
    let checks = machine.doctor(0);
    let message = checks.message("ucx", "warning", ["/nowhere", "apt-get install libucx0"]);
    checks.assert_ok("lane_local", "built-in TCP");
    checks.assert_ok("self_test", "verified");
    assert_said_once(&machine.run("--model tiny", &json!({ "transport": "tcp" })), &message);

    let text = machine.kvferry("doctor");
    assert_eq!((text.status, &*text.stderr), (0, ""));
    let remedy = text.stdout.lines().find(|line| line.trim_start().starts_with("remedy"));
    assert!(remedy.unwrap().contains("apt-get install libucx0"), "{text:#?}");
}

#[test]
fn a_ucx_that_cannot_start_fails_with_the_engines_message() {
    let machine = Machine::healthy().with("UCX_TLS=absent");
    let message = machine.doctor(1).message("ucx", "failed", ["could not start", "UCX_TLS"]);
    machine.kvferry("run --model tiny --transport ucx").assert_error(1, &message);
}

#[test]
fn too_few_descriptors_are_named_by_both() {
    let machine = Machine::healthy().under(&["prlimit", "--nofile=100"]);
    let message = machine.doctor(0).message("descriptors", "warning", ["only 100", "ulimit -n"]);
    let many_peers = "--model tiny --decode tp=16";
    assert_said_once(&machine.run(many_peers, &json!({})), &message);
    machine.kvferry(&format!("run {many_peers} --transport ucx")).assert_error(1, &message);
}

#[test]
fn gpus_are_listed_with_their_lanes_and_hidden_ones_are_a_warning() {
    let machine = Machine::healthy().with(&format!("LD_LIBRARY_PATH={}", *stand_in::LIBRARY_PATH));
    let machine = machine.with("CUDA_VISIBLE_DEVICES=0");
    let checks = machine.doctor(0);
    checks.assert_ok("cuda", "stand-in, not a GPU (cuda:0)");
    checks.assert_ok("lane_local_gpu", "mapped");
    checks.assert_ok("gpu_placement", "cuda:0 has no RDMA port nearby and runs on any CPU");
    let expandable = "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64,expandable_segments:True";
    let checks = Machine(machine.0.clone()).with(expandable).doctor(0);
    checks.message("lane_local_gpu", "warning", ["expandable segments", "cudaMalloc"]);

    let machine = machine.with("CUDA_VISIBLE_DEVICES=");
    let checks = machine.doctor(0);
    let message = checks.message("cuda", "warning", ["no CUDA device 0", "CUDA_VISIBLE_DEVICES"]);
    assert!(checks.0["lane_local_gpu"].is_null());
    machine.kvferry("run --model tiny --decode memory=cuda").assert_error(1, &message);
}
