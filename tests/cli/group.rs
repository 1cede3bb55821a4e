//! Groups under other launchers, and across hosts.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::certificates::Certificates;
use crate::command::{Finished, finish, wrapped};
use crate::hosts::{ADDRESSES, Hosts, SECRET};

const RUN: &str = "run --json --transport ucx --tokens 100 --prefill tp=2 --decode pp=2";
const MPIRUN: [&str; 8] = [
    "mpirun",
    "--allow-run-as-root",
    "--oversubscribe",
    "--mca",
    "oob_tcp_if_include",
    "lo",
    "-n",
    "4",
];

fn assert_verified(finished: &Finished) -> serde_json::Value {
    finished.assert_json(0, &json!({ "target_bytes": 11_468_800, "verified": true }))
}

fn together<const N: usize>(commands: [Command; N]) -> [Finished; N] {
    let start =
        |mut command: Command| command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    commands.map(start).map(|child| child.unwrap().wait_with_output().unwrap().into())
}

fn side(hosts: &Hosts, host: usize, flags: &str, secret: &str) -> Command {
    let flag = ["--listen", "--connect"][host];
    let mut side = wrapped(&hosts.wrapper(host), &format!("{flags} {flag} {}:29400", ADDRESSES[0]));
    side.env("KVFERRY_SECRET", secret);
    side
}

#[test]
fn a_group_runs_under_open_mpi() {
    assert_verified(&finish(&mut wrapped(&MPIRUN, RUN)));
    finish(&mut wrapped(&MPIRUN, "run")).assert_error(2, "has 2 ranks, but its launcher started 4");
}

#[test]
fn two_groups_run_under_mpich_at_once() {
    let hydra = ["mpiexec.hydra", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "4"];
    together([(); 2].map(|()| wrapped(&hydra, RUN))).iter().for_each(|it| _ = assert_verified(it));
}

#[test]
fn hosts_meet_though_their_restarts_differ_and_other_programs_have_the_next_ports() {
    let (hosts, files) = (Hosts::new(), Certificates::new());
    let other = |port, answer: &str| {
        let listen = format!("TCP-LISTEN:{port},fork,reuseaddr");
        let mut socat = Command::new("env");
        socat.args(hosts.wrapper(0)).args(["timeout", "200", "socat", "-d", "-d", &listen, answer]);
        let mut socat = socat.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(socat.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(log.any(|line| line.contains("listening on")));
        std::thread::spawn(|| log.count());
        socat
    };
    let others = [other(29501, "EXEC:cat"), other(29502, "EXEC:yes")];
    let ranks = together([0, 1].map(|host| {
        let mut rank = wrapped(&hosts.wrapper(host), "run --json --model tiny");
        rank.envs([
            ("WORLD_SIZE", "2"),
            ("LOCAL_WORLD_SIZE", "1"),
            ("MASTER_ADDR", ADDRESSES[0]),
            ("MASTER_PORT", "29500"),
        ]);
        rank.envs(["RANK", "TORCHELASTIC_RESTART_COUNT"].map(|name| (name, host.to_string())));
        rank.envs(files.variables("old", "old-authority"));
        rank
    }));
    for mut other in others {
        kill_process(Pid::from_child(&other), Signal::TERM).unwrap();
        other.wait().unwrap();
    }
    ranks[1].assert_json(0, &json!({ "verified": true, "route": "tls" }));
}

#[test]
fn a_group_with_tls_admits_only_good_certificates_and_keeps_to_its_ports() {
    let (hosts, files) = (Hosts::new(), Certificates::new());
    (0..2).for_each(|host| hosts.firewall(host, "29400, 7000-7003"));
    let side = |host, certificate: Option<&str>| {
        let mut side =
            side(&hosts, host, "run --json --tokens 100 --prefill tp=2 --decode pp=2", "");
        side.envs(certificate.into_iter().flat_map(|it| files.variables(it, "old-authority")));
        side.env("KVFERRY_PORTS", "7000-7003").env("UCX_TLS", "all");
        side
    };
    let prefill =
        side(0, Some("old")).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    finish(&mut side(1, None)).assert_error(2, "only one side has TLS");
    finish(&mut side(1, Some("expired"))).assert_error(2, "certificate has expired");
    finish(&mut side(1, Some("new"))).assert_error(2, "not from a trusted authority");
    assert_eq!(assert_verified(&finish(&mut side(1, Some("old"))))["route"], "tls");
    assert_verified(&prefill.wait_with_output().unwrap().into());
}

#[test]
fn a_group_runs_on_the_variables_of_torchrun_and_srun() {
    let job = std::process::id();
    let torchrun = |rank| format!("RANK={rank} WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_PORT={job}");
    let srun = |rank| {
        format!(
            "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=4 SLURM_JOB_ID={job} SLURM_STEP_ID=0"
        )
    };
    for variables in [[0, 1, 2, 3].map(torchrun), [0, 1, 2, 3].map(srun)] {
        let rank = |set: String| {
            wrapped(&["env"].into_iter().chain(set.split(' ')).collect::<Vec<_>>(), RUN)
        };
        let ranks = together(variables.map(rank));
        assert_verified(&ranks[2]);
        assert!(ranks.iter().all(|rank| rank.status == 0));
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let address = format!("KVFERRY_GROUP_ADDR=@alone-{}", std::process::id());
    let alone =
        ["env", "KVFERRY_RANK=0", "KVFERRY_WORLD_SIZE=2", "KVFERRY_GROUP_TIMEOUT=1", &address];
    finish(&mut wrapped(&alone, "run")).assert_error(1, "rank 1 did not arrive");
}

#[test]
fn the_two_sides_run_on_two_hosts() {
    let hosts = Hosts::new();
    for finished in together([0, 1].map(|host| side(&hosts, host, RUN, SECRET))) {
        let found = assert_verified(&finished);
        assert_eq!([&found["route"], &found["lane"]], ["tcp/wire", "packed"]);
    }
}

#[test]
fn two_hosts_need_only_the_documented_ports() {
    let hosts = Hosts::new();
    hosts.firewall(0, "29400, 29500-29501, 30000-30015");
    hosts.firewall(1, "30000-30015");
    let sides = [0, 1].map(|host| {
        let mut side = side(&hosts, host, &format!("{RUN} --engine-port 29500"), SECRET);
        side.env("UCX_TCP_PORT_RANGE", "30000-30015");
        side
    });
    for finished in together(sides) {
        assert_eq!(assert_verified(&finished)["route"], "tcp/wire");
    }
    finish(&mut wrapped(&["env"], "run --engine-port 65535")).assert_error(2, "no port for rank 1");
}

#[test]
fn two_hosts_need_one_secret_and_the_same_flags() {
    let hosts = Hosts::new();
    finish(&mut side(&hosts, 0, RUN, "")).assert_error(2, "KVFERRY_SECRET");

    let mut prefill = side(&hosts, 0, RUN, SECRET);
    let prefill = prefill.stderr(Stdio::piped()).spawn().unwrap();
    finish(&mut side(&hosts, 1, RUN, &SECRET.repeat(2))).assert_error(2, "secrets differ");
    finish(&mut side(&hosts, 1, "run", SECRET)).assert_error(2, "expects 4 ranks");
    let other_flags = format!("{RUN} --requests 2");
    finish(&mut side(&hosts, 1, &other_flags, SECRET)).assert_error(2, "the sides differ");
    let prefill = Finished::from(prefill.wait_with_output().unwrap());
    prefill.assert_error(2, "the sides differ");
    prefill.assert_error(2, "secrets differ");
}
