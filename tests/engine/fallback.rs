//! Pairs of peers for which the fastest path turns out not to work.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry::{Cause, Config, Engine, Error, Lane, Request, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::hosts::{ADDRESSES, Hosts, SECRET, is_root};
use crate::process::Process;
use crate::rank::{Ended, Rank, Setup, Way};
use crate::{confine, warnings};

const NO_UCX: &str = "gets the built-in TCP transport";
const NOT_MAPPED: &str = "gets a slower lane";
const ONLY_UCX: (Option<Transport>, Option<Lane>) = (Some(Transport::Ucx), None);

/// Starts a rank that collects its warnings, and insists only on what is given.
fn start(mut process: Process, host: &str, forced: (Option<Transport>, Option<Lane>)) -> Rank {
    let listen = SocketAddr::new(host.parse().unwrap(), 0);
    let address = process.with((listen, forced), |local, (listen, (transport, lane))| {
        warnings::collect();
        let setup = Setup::new(Way::Packed);
        let config = Config::new(setup.model.clone()).listen(listen).secret(SECRET);
        let config = transport.into_iter().fold(config, Config::transport);
        local.start(&setup, lane.into_iter().fold(config, Config::lane))
    });
    Rank { process, address }
}

fn on_loopback(wrapper: &[&str]) -> Rank {
    start(Process::spawn(wrapper, &[]), "127.0.0.1", (None, None))
}

fn on_host(hosts: &Hosts, host: usize, variables: &[(&str, &str)]) -> Process {
    let wrapper = hosts.wrapper(host);
    Process::spawn(&wrapper.iter().map(String::as_str).collect::<Vec<_>>(), variables)
}

/// Makes two transfers, and returns the lane and route of the second.
fn transfer_twice(source: &mut Rank, target: &mut Rank) -> (Lane, String) {
    let [_, mut ended] = [0..4, 4..8].map(|blocks| {
        source.offer("r", blocks.clone());
        let ended = target.fetch("r", &[source.address], blocks);
        ended.assert("success", 4, None);
        ended
    });
    target.assert_holds_only(0..8);
    ended.ways.remove(0)
}

/// Shuts the engine down, which writes out its log, and returns the warnings that hold `words`.
pub(crate) fn warnings_of(rank: &mut Rank, words: &str) -> Vec<String> {
    rank.with(words.to_owned(), |local, words| {
        local.engine.take().inspect(|engine| assert_eq!(engine.stats().stalls, 0));
        warnings::containing(&words)
    })
}

#[track_caller]
pub(crate) fn assert_warned_once(rank: &mut Rank, words: &str, remedy: &str) {
    let said = warnings_of(rank, words);
    assert!(matches!(&said[..], [once] if once.contains(remedy)), "{said:?}");
}

#[track_caller]
fn assert_unreached(ended: &Ended, remedy: &str) {
    let names_cause = |why: &str| why.contains("UCX does not reach") && why.contains(remedy);
    assert!(matches!(&ended.cause, Some(Cause::PeerLost(why)) if names_cause(why)), "{ended:?}");
}

#[test]
fn with_only_the_listen_port_open_hosts_without_rdma_take_the_socket_and_no_warning() {
    let hosts = Hosts::new();
    let [mut source, mut target] =
        [0, 1].map(|host| start(on_host(&hosts, host, &[]), ADDRESSES[host], (None, None)));
    hosts.firewall(0, &source.address.port().to_string());
    hosts.firewall(1, "1");
    assert_eq!(transfer_twice(&mut source, &mut target), (Lane::Packed, "socket".into()));
    for rank in [&mut source, &mut target] {
        assert_eq!(warnings_of(rank, "a peer"), [""; 0]);
    }
}

#[test]
fn between_containers_on_one_host_a_firewall_is_not_blamed_on_users() {
    let hosts = Hosts::new();
    let [mut source, mut target] = [0, 1].map(|host| {
        let wrapper = hosts.wrapper_on_one_kernel(host);
        let wrapper: Vec<_> = wrapper.iter().map(String::as_str).collect();
        start(Process::spawn(&wrapper, &[("UCX_TLS", "tcp")]), ADDRESSES[host], (None, None))
    });
    hosts.firewall(0, &source.address.port().to_string());
    hosts.firewall(1, "1");
    assert_eq!(transfer_twice(&mut source, &mut target).1, "socket");
    assert_warned_once(&mut target, NO_UCX, "NAT");
}

#[test]
fn a_path_that_is_blocked_later_is_given_up_and_the_next_attempt_names_the_ports() {
    let hosts = Hosts::new();
    let [mut source, mut target] =
        [0, 1].map(|host| start(on_host(&hosts, host, &[]), ADDRESSES[host], ONLY_UCX));
    assert_eq!(transfer_twice(&mut source, &mut target).1, "tcp/wire");
    let rules = format!(
        "add table ip t; add chain ip t in {{ type filter hook input priority 0; }}; \
         add rule ip t in iif wire tcp dport != {} drop",
        source.address.port()
    );
    hosts.shell(0, &format!("nft '{rules}'"));
    let ended = target.fetch("blocked", &[source.address], 0..4);
    let names_cause = |why: &str| why.contains("UCX has carried nothing");
    assert!(matches!(&ended.cause, Some(Cause::PeerLost(why)) if names_cause(why)), "{ended:?}");
    assert_unreached(&target.fetch("again", &[source.address], 0..4), "UCX_TCP_PORT_RANGE");
}

#[test]
fn with_its_port_range_open_in_both_directions_ucx_is_used() {
    let (hosts, range) = (Hosts::new(), [("UCX_TCP_PORT_RANGE", "7100-7109")]);
    let [mut source, mut target] =
        [0, 1].map(|host| start(on_host(&hosts, host, &range), ADDRESSES[host], ONLY_UCX));
    hosts.firewall(0, &format!("{}, 7100-7109", source.address.port()));
    hosts.firewall(1, "7100-7109");
    assert_eq!(transfer_twice(&mut source, &mut target), (Lane::Packed, "tcp/wire".into()));
    assert_eq!(warnings_of(&mut target, NO_UCX), [""; 0]);
}

#[test]
fn a_peer_for_which_no_port_is_left_gets_the_socket() {
    let (hosts, range) = (Hosts::new(), [("UCX_TCP_PORT_RANGE", "7100-7101")]);
    let wrapper = hosts.wrapper_on_one_kernel(0);
    let wrapper: Vec<_> = wrapper.iter().map(String::as_str).collect();
    let start = |variables| start(Process::spawn(&wrapper, variables), ADDRESSES[0], (None, None));
    let (mut source, mut targets) = (start(&range), [0; 3].map(|_| start(&[])));
    let routes = targets.each_mut().map(|target| transfer_twice(&mut source, target).1);
    assert_eq!(routes.map(|route| route == "socket"), [false, false, true]);
    assert_warned_once(&mut targets[2], NO_UCX, "UCX_TCP_PORT_RANGE=7100-7101");
}

#[test]
fn a_forced_transport_or_lane_fails_with_the_cause_and_healthy_peers_go_on() {
    let hosts = Hosts::new();
    let mut source = start(on_host(&hosts, 0, &[]), ADDRESSES[0], (None, None));
    let mut healthy = start(on_host(&hosts, 0, &[]), ADDRESSES[0], ONLY_UCX);
    hosts.firewall(0, &source.address.port().to_string());
    hosts.firewall(1, "1");
    let mut targets = [(Some(Transport::Ucx), None), (None, Some(Lane::Put))]
        .map(|forced| start(on_host(&hosts, 1, &[]), ADDRESSES[1], forced));
    for target in &mut targets {
        target.deliver("patient", &[source.address], 0..4);
        target.with(source.address, |local, source| {
            let hasty = Request::new("hasty").timeout(Duration::from_millis(2500));
            local.deliver("hasty", hasty, &[source], 4..8);
        });
    }
    assert_eq!(transfer_twice(&mut source, &mut healthy).1, "tcp/wire");
    for target in &mut targets {
        assert_unreached(&target.outcome("patient"), "both directions");
        assert_unreached(&target.outcome("hasty"), "both directions");
    }
    assert_eq!(warnings_of(&mut source, NO_UCX), [""; 0]);
}

#[test]
fn ends_at_which_ucx_picks_different_transports_take_the_socket() {
    let without_shared_memory = Process::spawn(&[], &[("UCX_MM_ERROR_HANDLING", "n")]);
    let mut source = start(without_shared_memory, "127.0.0.1", (None, None));
    let mut target = on_loopback(&[]);
    assert_eq!(transfer_twice(&mut source, &mut target).1, "socket");
    assert_warned_once(&mut target, NO_UCX, "the same UCX_* settings");
}

/// Only root can become another user. Anyone else loses the calls that attach a peer's segments.
fn stranger(forced: Option<Transport>) -> Rank {
    let mut process = Process::spawn(&[], &[]);
    if is_root() {
        process.run(|_| {
            // The library may lie where the other user cannot read it.
            drop(Engine::start(Setup::new(Way::Packed).config()).unwrap());
            // SAFETY: the calls touch no memory.
            assert_eq!(unsafe { [libc::setgid(65534), libc::setuid(65534)] }, [0, 0]);
        });
    }
    let mut rank = start(process, "127.0.0.1", (forced, None));
    if !is_root() {
        rank.run(|_| confine::deny([libc::SYS_shmat; 2]));
    }
    rank
}

#[test]
fn two_users_on_one_host_take_the_socket_or_hear_why_ucx_fails() {
    let (mut own, mut other) = (on_loopback(&[]), stranger(None));
    assert_eq!(transfer_twice(&mut own, &mut other).1, "socket");
    assert_warned_once(&mut other, NO_UCX, "one user");

    let mut insisting = stranger(Some(Transport::Ucx));
    assert_unreached(&insisting.fetch("r", &[own.address], 0..4), "one user");
    let (mut source, mut target) = (stranger(None), on_loopback(&[]));
    assert_eq!(transfer_twice(&mut source, &mut target).1, "socket");
    assert_warned_once(&mut target, NO_UCX, "one user");
}

#[test]
fn containers_that_share_only_some_namespaces_transfer_and_say_what_to_share() {
    let user: &[_] = if is_root() { &[] } else { &["--user", "--map-root-user"] };
    let own_pids = ["--pid", "--fork", "--kill-child", "--mount-proc"];
    for apart in [&["--ipc"][..], &own_pids, &[&own_pids[..], &["--ipc"]].concat()] {
        let contained = || on_loopback(&[&["unshare"], user, apart].concat());
        for [mut source, mut target] in
            [[contained(), on_loopback(&[])], [on_loopback(&[]), contained()]]
        {
            let (lane, route) = transfer_twice(&mut source, &mut target);
            assert_eq!(lane, Lane::Packed, "{apart:?}");
            let words = if route == "socket" { NO_UCX } else { NOT_MAPPED };
            assert_warned_once(&mut source, words, "share their IPC and PID namespaces");
        }
    }
}

#[test]
fn containers_with_networks_of_their_own_keep_the_mapped_lane() {
    let hosts = Hosts::new();
    let [mut source, mut target] = [0, 1].map(|host| {
        let wrapper = hosts.wrapper_on_one_kernel(host);
        let process = Process::spawn(&wrapper.iter().map(String::as_str).collect::<Vec<_>>(), &[]);
        start(process, ADDRESSES[host], (None, None))
    });
    let (lane, route) = transfer_twice(&mut source, &mut target);
    assert!(lane == Lane::Mapped && route.ends_with("/memory"), "{lane} {route}");
}

/// Lets this process open about `spare` more descriptors.
fn leave_descriptors(spare: u64) {
    let open = std::fs::read_dir("/proc/self/fd").unwrap().count() as u64 - 1;
    let limit = Rlimit { current: Some(open + spare), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
}

#[test]
fn with_few_descriptors_an_engine_fails_to_start_or_falls_back_and_never_aborts() {
    let mut seen = std::collections::BTreeSet::new();
    for spare in (0..16).chain((16..80).step_by(4)) {
        seen.insert(Process::spawn(&[], &[]).with(spare, |_, spare| {
            leave_descriptors(spare);
            let is_explained = |error: &Error| error.to_string().contains("ulimit -n");
            match Engine::start(Config::new(Setup::new(Way::Packed).model)) {
                Err(error) => is_explained(&error).then_some("refused".to_owned()),
                Ok(engine) => match engine.fallback() {
                    Some(reason) => is_explained(reason).then_some("socket".to_owned()),
                    None => Some("ucx".to_owned()),
                },
            }
            .unwrap_or_else(|| panic!("no remedy is named with {spare} descriptors"))
        }));
    }
    assert_eq!(Vec::from_iter(seen), ["refused", "socket", "ucx"]);
}

#[test]
fn a_peer_for_which_no_worker_fits_gets_the_socket() {
    let (mut source, mut target) = (on_loopback(&[]), on_loopback(&[]));
    source.run(|_| leave_descriptors(4));
    assert_eq!(transfer_twice(&mut source, &mut target).1, "socket");
    assert_warned_once(&mut target, NO_UCX, "at the source, this process may open only");
    assert_warned_once(&mut source, NO_UCX, "ulimit -n");
}
