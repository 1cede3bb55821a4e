//! Mutual TLS: what it hides, whom it refuses, and what it leaves of UCX.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::{fs, thread};

use kvferry::{Blocks, Directory, DirectoryConfig, Lane, StoreConfig, Transport};
use rustix::process::{Pid, Signal, kill_process};

use super::setting::{
    self, Files, LARGE, Variables, listening_ports, on_loopback, refusals, spawn, start, transfer,
};
use crate::directory_server::DirectoryServer;
use crate::hosts::{Hosts, SECRET};
use crate::rank::{BLOCK_BYTES, KV, Rank, until};
use crate::warnings;

const KEY: &str = "a key that gives the prompt away";
const PAYLOAD: &str = "a payload that holds the first token";
const ID: &str = "an id that names the user";
const BYTES: &[u8; 16] = b"cached attention";

/// All that crosses the link, while a small and a large request do.
fn capture(variables: &Variables, files: &Files) -> Vec<u8> {
    let (hosts, path) = (Hosts::new(), files.path("capture"));
    let flags =
        ["tcpdump", "-Z", "root", "-B", "65536", "-U", "--immediate-mode", "-i", "wire", "-w"];
    let mut tcpdump = Command::new("env");
    let mut tcpdump = tcpdump
        .args(hosts.wrapper(0))
        .args(flags)
        .arg(&path)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut log = BufReader::new(tcpdump.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("listening on")), "tcpdump does not start");

    let [mut source, mut target] =
        [0, 1].map(|host| start(spawn(&hosts.wrapper(host), variables), "0.0.0.0:0", None));
    let keys = |blocks| (0..blocks).map(|block| format!("{KEY} {block}"));
    for blocks in [1, LARGE] {
        source.with(Vec::from_iter(keys(blocks)), |local, keys| {
            for (plane, slot) in
                local.pool().planes().iter().flat_map(|it| (0..LARGE).map(move |at| (it, at)))
            {
                let mut slot = local.pool().write(KV, slot).unwrap();
                slot.plane_mut(plane.layer, plane.part.name())
                    .unwrap()
                    .as_chunks_mut()
                    .0
                    .fill(*BYTES);
            }
            let blocks = Blocks::new(local.pool(), &keys, 0..keys.len() as u32).payload(PAYLOAD);
            local.transfers.insert(ID.into(), local.engine().offer(ID, blocks).unwrap());
        });
        target.with((source.address, Vec::from_iter(keys(blocks))), |local, (source, keys)| {
            local.engine().hint(ID, &[source]).unwrap();
            let blocks = Blocks::new(local.pool(), &keys, 0..keys.len() as u32);
            assert_eq!(
                local.engine().deliver(ID, blocks).unwrap().wait().payload,
                PAYLOAD.as_bytes()
            );
            let last = local.pool().read(KV, keys.len() as u32 - 1).unwrap();
            assert!(last.plane(3, "v").unwrap().ends_with(BYTES));
        });
        source.outcome(ID).assert("success", blocks, None);
    }
    until(|| fs::metadata(&path).unwrap().len() > u64::from(LARGE + 1) * BLOCK_BYTES);
    kill_process(Pid::from_child(&tcpdump), Signal::INT).unwrap();
    assert!(log.any(|line| line == "0 packets dropped by kernel") && tcpdump.wait().is_ok());
    fs::read(path).unwrap()
}

#[test]
fn a_capture_holds_the_keys_and_the_bytes_only_without_tls() {
    let files = Files::new();
    let plain = vec![("KVFERRY_SECRET", SECRET.into())];
    for (variables, is_there) in [(plain, true), (files.tls("old", "old-authority"), false)] {
        let captured = capture(&variables, &files);
        for known in [KEY.as_bytes(), PAYLOAD.as_bytes(), ID.as_bytes(), BYTES, b"kvferry"] {
            assert_eq!(captured.windows(known.len()).any(|it| it == known), is_there, "{known:?}");
        }
    }
}

#[test]
fn each_end_is_told_why_it_is_refused_and_none_goes_without_tls() {
    let files = Files::new();
    let named = |certificate| {
        let name = ("KVFERRY_TLS_PEER_NAME", "kvferry.test".into());
        [files.tls(certificate, "old-authority"), vec![name]].concat()
    };
    let (lacks, untrusted) = ("this end does not", "is not from a trusted authority");
    for (variables, counted, said_by_good, said_by_bad) in [
        (Vec::new(), "tls", "the peer does not use TLS", lacks),
        (
            named("expired"),
            "certificate",
            "peer's certificate has expired",
            "end's certificate has expired",
        ),
        (named("new"), "certificate", untrusted, untrusted),
        (named("misnamed"), "certificate", "lacks the name kvferry.test", "lacks the name"),
    ] {
        for is_source_good in [true, false] {
            let [good, bad] = [(&named("old"), said_by_good), (&variables, said_by_bad)];
            let [(mut source, logged), (mut target, told)] =
                if is_source_good { [good, bad] } else { [bad, good] }
                    .map(|(it, said)| (on_loopback(it), said));
            source.offer("r", 0..1);
            let ended = target.fetch("r", &[source.address], 0..1);
            assert!(
                ended.reason().contains("refused") && ended.reason().contains(told),
                "{ended:?}"
            );
            source.with(logged.to_owned(), |_, words| {
                until(|| warnings::containing("not admitted").iter().any(|it| it.contains(&words)));
            });
            assert_eq!([refusals(&mut source), refusals(&mut target)], [[counted]; 2]);
            target.assert_holds_only(0..0);
        }
    }
    let (mut source, mut target) = (on_loopback(&named("old")), on_loopback(&named("server-only")));
    let reason = target.fetch("r", &[source.address], 0..1).reason();
    assert!(reason.contains("both serverAuth and clientAuth"), "{reason}");
    let foreseen = |rank: &mut Rank| rank.run(|_| warnings::containing("likely to refuse").len());
    assert_eq!([foreseen(&mut source), foreseen(&mut target)], [0, 1]);
}

#[test]
fn another_protocol_on_the_port_is_not_counted_as_a_fault_in_the_credentials() {
    let files = Files::new();
    let mut source = on_loopback(&files.tls("old", "old-authority"));
    let mut probe = TcpStream::connect(source.address).unwrap();
    probe.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    source.run(|_| until(|| !warnings::containing("not admitted").is_empty()));
    assert_eq!(refusals(&mut source), ["protocol"]);
}

#[test]
fn ucx_opens_no_port_and_still_shares_memory() {
    let (hosts, files) = (Hosts::new(), Files::new());
    let variables = files.tls("old", "old-authority");
    let near = || start(spawn(&hosts.wrapper_on_one_kernel(0), &variables), "0.0.0.0:0", None);
    let (mut source, mut target) = (near(), near());
    source.offer("r", 0..LARGE);
    let ended = target.fetch("r", &[source.address], 0..LARGE);
    assert_eq!((ended.blocks, ended.ways[0].0), (LARGE, Lane::Mapped));
    let mut ports = source.run(|_| listening_ports());
    ports.retain(|&port| ![source.address.port(), target.address.port()].contains(&port));
    assert_eq!(ports, [0; 0]);

    let far = |transport| {
        let wrapper = [hosts.wrapper(1), vec!["UCX_TLS=all".into()]].concat();
        start(spawn(&wrapper, &variables), "0.0.0.0:0", transport)
    };
    source.outcome("r").assert("success", LARGE, None);
    assert_eq!(transfer(&mut source, &mut far(None), LARGE), "tls");
    let reason = far(Some(Transport::Ucx)).fetch("r", &[source.address], 0..1).reason();
    assert!(reason.contains("TLS keeps UCX to shared memory"), "{reason}");
}

#[test]
fn the_directory_is_reached_over_tls_too() {
    let (files, mut server) = (Files::new(), DirectoryServer::start());
    let variables = files.tls("old", "old-authority");
    let url = server.open_tls_port(&[0, 1, 2].map(|at| &*variables[at].1));
    let [mut holder, mut asker] = [(); 2].map(|()| spawn(&[], &variables));
    for rank in [&mut holder, &mut asker] {
        rank.with(url.clone(), |local, url| {
            let directory = DirectoryConfig::new(url).timeout(crate::process::PATIENCE);
            let config = setting::config().store(StoreConfig::new(16).host(1 << 20));
            local.start(&setting::setup(), config.directory(directory));
        });
    }
    holder.run(|local| {
        local.engine().deposit("d", local.filled(0..4)).unwrap().wait();
        local.until(|now| now.directory_entries == 4);
    });
    asker.run(|local| {
        assert_eq!(local.engine().deliver("r", local.wanted(0..4)).unwrap().wait().cause, None);
        local.assert_holds(0..4);
        let plain = DirectoryConfig::new("redis://directory.test");
        let refusal = Directory::new(&plain, local.engine().model(), 16).unwrap_err().to_string();
        assert!(refusal.contains("use rediss://"), "{refusal}");
    });
}

#[test]
fn one_link_carries_large_requests_both_ways_at_once() {
    let files = Files::new();
    let rank = || {
        start(spawn(&[], &files.tls("old", "old-authority")), "127.0.0.1:0", Some(Transport::Tcp))
    };
    let mut ranks = [rank(), rank()];
    let others = [ranks[1].address, ranks[0].address];
    thread::scope(|scope| {
        for (rank, other) in ranks.iter_mut().zip(others) {
            scope.spawn(move || {
                rank.with(other, |local, other| {
                    for id in (0..20).map(|round| round.to_string()) {
                        let offer = local.engine().offer(&id, local.filled(0..18)).unwrap();
                        local.deliver(&id, (&id).into(), &[other], 0..18);
                        assert_eq!(
                            (local.outcome(&id).committed_blocks, offer.wait().cause),
                            (18, None)
                        );
                        local.assert_holds(0..18);
                    }
                });
            });
        }
    });
}
