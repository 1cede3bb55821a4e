//! Ranks that take their settings from the environment, and the files that they read.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};

use kvferry::{Config, Transport};

use crate::certificates::Certificates;
use crate::hosts::Hosts;
use crate::process::{PATIENCE, Process};
use crate::rank::{Ended, Rank, Setup, Way};
use crate::warnings;

pub(super) const SLOTS: u32 = 40;
/// So many blocks take a link's data streams.
pub(super) const LARGE: u32 = 32;

pub(super) type Variables = Vec<(&'static str, String)>;

/// The certificates, and other files beside them.
pub(super) struct Files(Certificates);

impl Files {
    pub(super) fn new() -> Self {
        Self(Certificates::new())
    }

    pub(super) fn path(&self, name: &str) -> String {
        self.0.path(name)
    }

    /// Writes in place, as a mounted file needs.
    pub(super) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub(super) fn copy(&self, from: &str, to: &str) {
        self.write(to, fs::read(self.path(from)).unwrap());
    }

    pub(super) fn tls(&self, certificate: &str, authority: &str) -> Variables {
        self.0.variables(certificate, authority).into()
    }

    /// A wrapper for `host`, where names come from this folder's `hosts` and from nowhere else.
    pub(super) fn with_names(&self, hosts: &Hosts, host: usize) -> Vec<String> {
        let (names, sources) = (self.path("hosts"), self.write("nsswitch", "hosts: files\n"));
        let mount = format!(
            "mount --bind {names} /etc/hosts && mount --bind {sources} /etc/nsswitch.conf && exec \"$@\""
        );
        [hosts.wrapper(host), vec!["sh".into(), "-c".into(), mount, "sh".into()]].concat()
    }
}

pub(super) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub(super) fn spawn(wrapper: &[String], variables: &Variables) -> Process {
    let variables = Vec::from_iter(variables.iter().map(|(name, value)| (*name, &**value)));
    let mut process =
        Process::spawn(&Vec::from_iter(wrapper.iter().map(String::as_str)), &variables);
    process.run(|_| warnings::collect());
    process
}

pub(super) fn start(mut process: Process, listen: &str, transport: Option<Transport>) -> Rank {
    let address = process.with((listen.to_owned(), transport), |local, (listen, transport)| {
        let config =
            transport.into_iter().fold(config().listen(listen.parse().unwrap()), Config::transport);
        local.start(&setup(), config)
    });
    Rank { process, address }
}

pub(super) fn on_loopback(variables: &Variables) -> Rank {
    start(spawn(&[], variables), "127.0.0.1:0", None)
}

pub(super) fn setup() -> Setup {
    Setup::new(Way::Packed).slots(SLOTS)
}

pub(super) fn config() -> Config {
    Config::new(setup().model).timeout(PATIENCE)
}

/// Why an engine does not start with these variables.
pub(super) fn refusal(variables: &Variables) -> String {
    spawn(&[], variables).run(|_| kvferry::Engine::start(config()).unwrap_err().to_string())
}

pub(super) fn fetch_from(target: &mut Rank, id: &str, host: &str, blocks: u32) -> Ended {
    target.with((id.to_owned(), host.to_owned(), blocks), |local, (id, host, blocks)| {
        local.engine().hint_hosts(&id, &[host]).unwrap();
        Ended::from(&local.engine().deliver(id, local.wanted(0..blocks)).unwrap().wait())
    })
}

/// Transfers and verifies, and returns the route.
#[track_caller]
pub(super) fn transfer(source: &mut Rank, target: &mut Rank, blocks: u32) -> String {
    source.offer("r", 0..blocks);
    let mut ended = target.fetch("r", &[source.address], 0..blocks);
    ended.assert("success", blocks, None);
    target.assert_holds_only(0..blocks);
    ended.ways.remove(0).1
}

/// The reasons for which a rank has counted a refused handshake.
pub(super) fn refusals(rank: &mut Rank) -> Vec<String> {
    rank.run(|local| {
        let counts = local.engine().stats().refused_handshakes();
        counts.filter(|&(_, count)| count > 0).map(|(reason, _)| reason.into()).collect()
    })
}

/// The status and the body, or `None` if nothing listens.
pub(super) fn get(address: SocketAddr, path: &str) -> Option<(u16, String)> {
    let (mut socket, mut answer) = (TcpStream::connect(address).ok()?, String::new());
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    Some((head[9..12].parse().unwrap(), body.into()))
}

/// The TCP ports that anything in this process's network namespace listens on.
pub(super) fn listening_ports() -> Vec<u16> {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let port = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let port = fields[1].rsplit(':').next().filter(|_| fields[3] == "0A")?;
        u16::from_str_radix(port, 16).ok()
    };
    tables.iter().flatten().flat_map(|table| table.lines().filter_map(port)).collect()
}
