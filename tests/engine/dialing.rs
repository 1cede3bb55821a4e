//! Peers that are slow to answer a dial, never answer, or speak an older wire version.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;
use std::{io, thread};

use kvferry::{Cause, Request};

use crate::admission::{PREAMBLE_BYTES, descriptors};
use crate::rank::{Setup, Way, on_every_way, until};

on_every_way!(peers_that_agree_on_wire_version_1_transfer);

/// Hangs up on the first `refused` connections. It passes later ones to `source`, and tells both
/// ends that the other's newest version is `version`.
fn proxy(source: SocketAddr, refused: usize, version: u16) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let carry = move |mut from: TcpStream, mut to: TcpStream| {
        let mut preamble = [0; PREAMBLE_BYTES];
        from.read_exact(&mut preamble)?;
        preamble[PREAMBLE_BYTES - 2..].copy_from_slice(&version.to_be_bytes());
        to.write_all(&preamble).and_then(|()| io::copy(&mut from, &mut to))
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten().skip(refused) {
            let far = TcpStream::connect(source).unwrap();
            let [near_too, far_too] = [&near, &far].map(|socket| socket.try_clone().unwrap());
            thread::spawn(move || carry(near, far));
            thread::spawn(move || carry(far_too, near_too));
        }
    });
    address
}

fn peers_that_agree_on_wire_version_1_transfer(way: Way) {
    let (mut source, mut target) = Setup::new(way).pair();
    source.offer("r", 0..9);
    let ended = target.fetch("r", &[proxy(source.address, 0, 1)], 0..9);
    if matches!(way, Way::Read | Way::Staged) {
        return assert!(ended.reason().contains("wire version 2"), "{ended:?}");
    }
    assert_eq!((ended.blocks, ended.ways[0].0), (9, way.lane()));
    target.assert_holds_only(0..9);
}

#[test]
fn a_handshake_that_is_cut_short_is_retried_until_the_deadline() {
    let (mut source, mut target) = Setup::new(Way::Mapped).pair();
    source.offer("r", 0..4);
    target.fetch("r", &[proxy(source.address, 6, 2)], 0..4).assert("success", 4, None);

    let (never, timeout) = (proxy(source.address, usize::MAX, 2), Duration::from_secs(2));
    target.with((never, timeout), |local, (never, timeout)| {
        local.deliver("r", Request::new("r").timeout(timeout), &[never], 4..8);
    });
    let ended = target.outcome("r");
    let names_it = |why: &str| why.contains(&never.to_string()) && why.contains("handshake");
    assert!(matches!(&ended.cause, Some(Cause::PeerLost(why)) if names_it(why)), "{ended:?}");
    assert!(ended.duration >= timeout, "{ended:?}");
}

#[test]
fn a_source_that_is_stopped_for_longer_than_a_handshake_may_take_still_serves() {
    let (mut source, mut target) = Setup::new(Way::Mapped).pair();
    source.offer("r", 0..4);
    source.freeze();
    target.deliver("r", &[source.address], 0..4);
    target.run(|local| assert!(!local.transfers["r"].wait_timeout(Duration::from_secs(11))));
    source.thaw();
    target.outcome("r").assert("success", 4, None);
    assert_eq!(source.run(|local| local.engine().stats().stalls), 0);
}

#[test]
fn dropped_hints_at_mute_peers_cost_a_bounded_amount() {
    const UNWANTED_DIALS: usize = 64;
    let (mut source, mut target) = Setup::new(Way::BuiltInTcp).pair();
    let mute: Vec<_> = (0..200).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let addresses: Vec<_> = mute.iter().map(|mute| mute.local_addr().unwrap()).collect();
    let (before, pid) = (descriptors(&target), target.pid());
    let peak_kib = || {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next();
        peak.unwrap().parse::<u64>().unwrap()
    };
    let peak_before = peak_kib();
    target.with(addresses, |local, addresses| {
        for &address in addresses.iter().cycle().take(200_000) {
            local.engine().hint("r", &[address]).unwrap();
            local.engine().drop_hint("r");
        }
    });
    source.offer("r", 0..4);
    target.fetch("r", &[source.address], 0..4).assert("success", 4, None);
    until(|| descriptors(&target) <= before + UNWANTED_DIALS + 1);
    // A task for each hint would take 500 MiB.
    assert!(peak_kib() < peak_before + (64 << 10));
}
