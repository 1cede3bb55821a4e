//! What an engine advertises, hints by name, ports, and the mistakes that can be made with them.

use kvferry::{Cause, Transport};

use super::setting::{
    self, Files, Variables, fetch_from, listening_ports, on_loopback, refusal, spawn, start,
    transfer,
};
use crate::hosts::{ADDRESSES, Hosts, SECRET};
use crate::rank::Rank;

fn with_secret(more: &[(&'static str, &str)]) -> Variables {
    [("KVFERRY_SECRET", SECRET)].iter().chain(more).map(|&(name, it)| (name, it.into())).collect()
}

fn on_host(hosts: &Hosts, host: usize, listen: &str, more: &[(&'static str, &str)]) -> Rank {
    start(spawn(&hosts.wrapper(host), &with_secret(more)), listen, None)
}

#[test]
fn a_wildcard_is_advertised_as_an_address_that_other_hosts_reach() {
    let hosts = Hosts::new();
    let [mut source, mut target] = [0, 1].map(|host| on_host(&hosts, host, "0.0.0.0:7000", &[]));
    assert_eq!(source.address.to_string(), "10.77.0.1:7000");
    transfer(&mut source, &mut target, 4);

    hosts.shell(0, "ip address add 10.88.0.1/24 dev wire && ip route add default via 10.88.0.9");
    assert_eq!(on_host(&hosts, 0, "[::]:7001", &[]).address.to_string(), "10.88.0.1:7001");
    for (given, advertised, address) in [
        ("prefill.test", "prefill.test:7002", "10.88.0.1:7002"),
        ("prefill.test:80", "prefill.test:80", "10.88.0.1:7002"),
        ("10.77.0.1", "10.77.0.1:7002", "10.77.0.1:7002"),
        ("fd00::1", "[fd00::1]:7002", "[fd00::1]:7002"),
        ("[fd00::1]:80", "[fd00::1]:80", "[fd00::1]:80"),
    ] {
        let mut rank = on_host(&hosts, 0, "0.0.0.0:7002", &[("KVFERRY_ADVERTISE", given)]);
        assert_eq!(rank.run(|local| local.engine().advertised()), advertised);
        assert_eq!(rank.address.to_string(), address);
    }
}

#[test]
fn variables_that_cannot_work_are_named() {
    for (name, value) in [
        ("KVFERRY_ADVERTISE", "0.0.0.0"),
        ("KVFERRY_ADVERTISE", "http://prefill"),
        ("KVFERRY_PORTS", "7010-7000"),
        ("KVFERRY_PORTS", "0-10"),
        ("KVFERRY_PORTS", "7000,7001"),
    ] {
        let reason = refusal(&vec![(name, value.into())]);
        assert!(reason.contains(name) && reason.contains(value), "{reason}");
    }
}

#[test]
fn a_name_is_looked_up_again_after_a_failure() {
    let (hosts, files) = (Hosts::new(), Files::new());
    files.write("hosts", "");
    hosts.shell(0, "ip address add 10.77.0.3/24 dev wire");
    let mut target =
        start(spawn(&files.with_names(&hosts, 1), &with_secret(&[])), "127.0.0.1:0", None);
    let reason = fetch_from(&mut target, "r", "prefill.test:7000", 4).reason();
    assert!(reason.contains("cannot resolve prefill.test:7000"), "{reason}");

    for (names, ip) in
        [("10.77.0.1", "10.77.0.1"), ("10.77.0.1 prefill.test\n10.77.0.3", "10.77.0.3")]
    {
        files.write("hosts", format!("{names} prefill.test\n"));
        let mut source = on_host(&hosts, 0, &format!("{ip}:7000"), &[]);
        source.offer("r", 0..4);
        fetch_from(&mut target, "r", "prefill.test:7000", 4).assert("success", 4, None);
        source.kill();
        target.run(|local| local.until(|now| now.peers == 0));
        let reason = fetch_from(&mut target, "r", "prefill.test:7000", 4).reason();
        assert!(reason.contains("cannot connect to prefill.test:7000 at 10.77.0."), "{reason}");
    }
    assert_eq!(
        target.run(|it| [it.engine().stats().lost_peers, it.engine().stats().failed_dials.min(1)]),
        [2, 1]
    );
}

#[test]
fn a_lookup_that_hangs_holds_up_neither_other_peers_nor_a_shutdown() {
    let (hosts, files) = (Hosts::new(), Files::new());
    // Opening it waits for a writer.
    rustix::fs::mkfifoat(rustix::fs::CWD, files.path("hosts"), 0o600.into()).unwrap();
    let mut source = on_host(&hosts, 0, "10.77.0.1:0", &[]);
    let mut target =
        start(spawn(&files.with_names(&hosts, 1), &with_secret(&[])), "127.0.0.1:0", None);
    target.run(|local| {
        local.engine().hint_hosts("stuck", &["stuck.test:1"]).unwrap();
        let stuck = local.engine().deliver("stuck", local.wanted(8..9)).unwrap();
        local.transfers.insert("stuck".into(), stuck);
    });
    source.offer("r", 0..4);
    target.fetch("r", &[source.address], 0..4).assert("success", 4, None);
    assert_eq!(
        target.run(|local| local.engine.take().unwrap().shutdown(Default::default()).stalls),
        0
    );
    target.outcome("stuck").assert("failed", 0, Some(Cause::Shutdown));
}

#[test]
fn one_range_holds_every_port() {
    let hosts = Hosts::new();
    let variables = with_secret(&[("KVFERRY_PORTS", "7000-7007"), ("KVFERRY_HTTP", "0.0.0.0:0")]);
    let [mut source, mut target] = [0, 1].map(|host| {
        hosts.firewall(host, "7000-7007");
        start(spawn(&hosts.wrapper(host), &variables), "0.0.0.0:0", Some(Transport::Ucx))
    });
    assert_eq!(transfer(&mut source, &mut target, 4), "tcp/wire");
    assert_eq!(source.address.port(), 7000);
    for rank in [&mut source, &mut target] {
        let ports = rank.run(|_| listening_ports());
        assert!(ports.len() == 3 && ports.iter().all(|it| (7000..7008).contains(it)), "{ports:?}");
    }
    let mut third = spawn(&hosts.wrapper(0), &Vec::new());
    let reason = third.run(|_| {
        kvferry::Engine::start(setting::config().ports(7000..=7001)).unwrap_err().to_string()
    });
    assert!(reason.contains("every port from 7000 to 7001 is taken"), "{reason}");
}

#[test]
fn an_end_that_is_left_on_loopback_works_or_is_told_so() {
    let hosts = Hosts::new();
    let left_on_loopback = |host, transport| {
        let unset = ["env", "-u", "UCX_NET_DEVICES"].map(String::from);
        let wrapper = [&hosts.wrapper(host)[..], &unset].concat();
        start(spawn(&wrapper, &with_secret(&[])), "127.0.0.1:7000", transport)
    };
    let mut source = on_host(&hosts, 0, &format!("{}:0", ADDRESSES[0]), &[]);
    assert_eq!(transfer(&mut source, &mut left_on_loopback(1, None), 4), "socket");

    let mut target = left_on_loopback(1, Some(Transport::Ucx));
    let reason = target.fetch("r", &[source.address], 0..4).reason();
    assert!(reason.contains("at the target, it listens on loopback"), "{reason}");

    let _source = left_on_loopback(0, None);
    let reason = fetch_from(&mut target, "r", "10.77.0.1:7000", 4).reason();
    assert!(reason.contains("does it listen beyond loopback"), "{reason}");
}

#[test]
fn an_engine_on_loopback_does_not_advertise_its_pods_name() {
    let mut rank = on_loopback(&vec![("KVFERRY_ADVERTISE", "192.0.2.1".into())]);
    assert_eq!(rank.run(|local| local.engine().advertised()), rank.address.to_string());
    assert!(rank.address.ip().is_loopback());
}
