//! Hosts and containers that lack something, or have too much.

use std::net::SocketAddr;

use kvferry::{Config, Engine, Error, Lane, Transport};

use crate::confine;
use crate::hosts::{ADDRESSES, Hosts, SECRET, is_root};
use crate::process::Process;
use crate::rank::{Ended, Rank, Setup, Way};

/// Starts a rank that chooses its own transport and lane.
fn unforced(mut process: Process, setup: &Setup) -> Rank {
    let address = process.with(setup.clone(), |local, setup| {
        local.start(&setup, Config::new(setup.model.clone()).listen(setup.listen))
    });
    Rank { process, address }
}

fn transfer([source, target]: &mut [Rank; 2]) -> Ended {
    source.offer("r", 0..14);
    let ended = target.fetch("r", &[source.address], 0..14);
    ended.assert("success", 14, None);
    target.assert_holds_only(0..14);
    ended
}

/// The interfaces sort before and after the real one, and lead nowhere, as Docker's bridge does.
#[test]
fn a_dead_end_interface_is_passed_over() {
    let hosts = Hosts::new();
    let mut ranks = [0, 1].map(|host| {
        let script = format!(
            "ip link add docker0 type veth peer name zdocker && \
             ip address add 172.17.0.{0}/16 dev docker0 && ip link set docker0 up && \
             ip address add 172.18.0.{0}/16 dev zdocker && ip link set zdocker up && \
             until ip link show docker0 | grep -q 'state UP'; do :; done",
            host + 1
        );
        hosts.shell(host, &script);
        let wrapper = hosts.wrapper(host);
        let wrapper = wrapper.iter().map(String::as_str).chain(["env", "-u", "UCX_NET_DEVICES"]);
        let process = Process::spawn(&wrapper.collect::<Vec<_>>(), &[("KVFERRY_SECRET", SECRET)]);
        let listen = SocketAddr::new(ADDRESSES[host].parse().unwrap(), 0);
        let mut rank = Rank { process, address: listen };
        let setup = Setup { listen, ..Setup::new(Way::Packed) };
        rank.address = rank.with(setup, |local, setup| local.start(&setup, setup.config()));
        rank
    });
    assert_eq!(transfer(&mut ranks).ways, [(Lane::Packed, "tcp/wire".into())]);
}

/// Ranks are kept to the loopback device, which has no RDMA on any host.
#[test]
fn rdma_that_is_asked_for_and_absent_is_an_error_or_a_stated_fallback() {
    Process::spawn(&[], &[("UCX_TLS", "rc_verbs")]).with(Setup::new(Way::Put), |_, setup| {
        let config = Config::new(setup.model);
        let refused = Engine::start(config.clone().transport(Transport::Ucx)).unwrap_err();
        assert!(matches!(refused, Error::Ucx(_)) && refused.to_string().contains("rc_verbs"));
        let engine = Engine::start(config).unwrap();
        assert!(engine.fallback().unwrap().to_string().contains("rc_verbs"));
    });
}

/// Two ranks with pools of 96 MiB, in one container with `bytes` of each kind of shared memory.
fn with_shared_memory(bytes: u32) -> [Rank; 2] {
    let setup = Setup::new(Way::Packed).slots(768);
    let script = format!(
        "mount -t tmpfs -o size={bytes} shm /dev/shm && echo {bytes} >/proc/sys/kernel/shmmax && \
         exec \"$@\""
    );
    let user: [&[_]; 2] = match is_root() {
        true => [&[], &[]],
        false => [&["--user", "--map-root-user"], &["--user", "--preserve-credentials"]],
    };
    let make = [&["unshare"], user[0], &["--mount", "--ipc", "sh", "-c", &script, "sh"]].concat();
    let first = unforced(Process::spawn(&make, &[]), &setup);
    let pid = format!("--target={}", first.pid());
    let join = [&["nsenter", &pid, "--mount", "--ipc"], user[1]].concat();
    [first, unforced(Process::spawn(&join, &[]), &setup)]
}

#[test]
fn a_pool_larger_than_shared_memory_takes_the_packed_lane() {
    assert_eq!(transfer(&mut with_shared_memory(256 << 20)).ways[0].0, Lane::Mapped);
    assert_eq!(transfer(&mut with_shared_memory(64 << 20)).ways[0].0, Lane::Packed);
}

#[test]
fn with_next_to_no_shared_memory_the_bytes_take_a_socket() {
    let mut ranks = with_shared_memory(4096);
    let (_, path) = transfer(&mut ranks).ways.remove(0);
    let fell_back = ranks[1].run(|local| local.engine().fallback().is_some());
    assert_eq!(path, if fell_back { "socket" } else { "tcp/lo" });
}

#[test]
fn no_lane_needs_to_read_or_write_another_process() {
    for way in [Way::Mapped, Way::Packed, Way::Put, Way::PutIntoCallers] {
        let mut ranks = [(); 2].map(|()| {
            let mut process = Process::spawn(&[], &[]);
            let address = process.with(Setup::new(way), |local, setup| {
                confine::deny([libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
                local.start(&setup, setup.config())
            });
            Rank { process, address }
        });
        assert_eq!(transfer(&mut ranks).ways[0].0, way.lane());
    }
}

#[test]
fn named_cpus_and_devices_are_used_and_absent_ones_refused() {
    Process::spawn(&[], &[]).with(Setup::new(Way::Packed), |_, setup| {
        let (config, own) = (setup.config(), rustix::thread::sched_getaffinity(None).unwrap());
        let cpu = (0..1024).rfind(|&cpu| own.is_set(cpu)).unwrap();
        let _engine = Engine::start(config.clone().cpus([cpu]).net_devices("lo")).unwrap();
        let threads = std::fs::read_dir("/proc/self/task").unwrap();
        let mut states =
            threads.map(|it| std::fs::read_to_string(it.unwrap().path().join("status")));
        let engine = states.find_map(|it| it.ok().filter(|it| it.contains("kvferry-engine")));
        assert!(engine.unwrap().contains(&format!("Cpus_allowed_list:\t{cpu}\n")));
        assert_eq!(rustix::thread::sched_getaffinity(None).unwrap(), own);

        let refused = Engine::start(config.cpus([cpu, 5000])).unwrap_err();
        assert!(refused.to_string().contains("CPU 5000"), "{refused}");
    });
    Process::spawn(&[], &[("UCX_TLS", "tcp")]).with(Setup::new(Way::Packed), |_, setup| {
        let refused = Engine::start(setup.config().net_devices("absent0")).unwrap_err();
        assert!(refused.to_string().contains("absent0"), "{refused}");
    });
}
