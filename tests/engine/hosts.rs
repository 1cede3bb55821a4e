//! Two hosts on one machine: network namespaces joined by a veth pair.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

pub(crate) const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];
pub(crate) const DEVICE: &str = "wire";
pub(crate) const SECRET: &str = "a secret for the tests alone";

/// A process holds each namespace, so both vanish with the test however it ends. They lie in a
/// user namespace, unless the tests run as root.
pub(crate) struct Hosts([Child; 2]);

impl Hosts {
    pub(crate) fn new() -> Self {
        let user: &[_] = if is_root() { &[] } else { &["--user", "--map-root-user"] };
        let first = hold(Command::new("unshare").args(user));
        let second = hold(Command::new("env").args(enter(&first)).arg("unshare"));
        let hosts = Self([first, second]);
        let peer = hosts.0[1].id();
        hosts.shell(0, &format!("ip link add {DEVICE} type veth peer name {DEVICE} netns {peer}"));
        for (host, address) in ADDRESSES.iter().enumerate() {
            hosts.shell(
                host,
                &format!("ip address add {address}/24 dev {DEVICE} && ip link set lo up"),
            );
        }
        hosts.mend();
        hosts
    }

    /// Brings the link up. UCX passes over a device whose carrier the kernel has yet to notice.
    pub(crate) fn mend(&self) {
        (0..2).for_each(|host| self.shell(host, &format!("ip link set {DEVICE} up")));
        let wait = format!("until ip link show {DEVICE} | grep -q 'state UP'; do :; done");
        (0..2).for_each(|host| self.shell(host, &format!("{wait}; ip neighbour flush all")));
    }

    /// Words that run the command after them on `host`. UCX lists devices from `/sys`, which shows
    /// the namespace of whoever mounted it. A boot id of its own hides that the kernel is shared.
    pub(crate) fn wrapper(&self, host: usize) -> Vec<String> {
        let mount = &format!(
            "mount -t sysfs sysfs /sys && id=$(mktemp) && \
             echo 0000000{host}-0000-4000-8000-000000000001 >$id && \
             mount --bind $id /proc/sys/kernel/random/boot_id && rm $id && exec \"$@\""
        );
        let devices = format!("UCX_NET_DEVICES={DEVICE}");
        let rest = ["unshare", "--mount", "sh", "-c", mount, "sh", "env", "UCX_TLS=tcp", &devices];
        enter(&self.0[host]).into_iter().chain(rest.map(Into::into)).collect()
    }

    /// As [`wrapper`](Self::wrapper), for a container that has only its network to itself.
    pub(crate) fn wrapper_on_one_kernel(&self, host: usize) -> Vec<String> {
        let (mount, devices) =
            ("mount -t sysfs sysfs /sys && exec \"$@\"", format!("UCX_NET_DEVICES={DEVICE}"));
        let rest = ["unshare", "--mount", "sh", "-c", mount, "sh", "env", &devices];
        enter(&self.0[host]).into_iter().chain(rest.map(Into::into)).collect()
    }

    /// Drops the connections that come to `host`, but for those to the `open` ports.
    pub(crate) fn firewall(&self, host: usize, open: &str) {
        let rules = format!(
            "add table ip t; add chain ip t in {{ type filter hook input priority 0; }}; add rule \
             ip t in iif {DEVICE} tcp dport != {{ {open} }} tcp flags & (syn | ack) == syn drop"
        );
        self.shell(host, &format!("nft '{rules}'"));
    }

    pub(crate) fn shell(&self, host: usize, script: &str) {
        let mut command = Command::new("timeout");
        let status =
            command.arg("60").args(enter(&self.0[host])).args(["sh", "-c", script]).status();
        assert!(status.unwrap().success(), "{script}");
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|holder| drop(holder.wait()));
    }
}

fn hold(unshare: &mut Command) -> Child {
    let unshare = unshare.args(["--net", "sh", "-c", "echo ready && exec cat"]);
    let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let ready = BufReader::new(holder.stdout.as_mut().unwrap()).lines().next();
    assert!(ready.is_some(), "these tests need root, or leave to make user namespaces");
    holder
}

fn enter(holder: &Child) -> Vec<String> {
    let user: &[_] = if is_root() { &[] } else { &["--user", "--preserve-credentials"] };
    let target = format!("--target={}", holder.id());
    ["nsenter", &target, "--net"].iter().chain(user).map(|word| word.to_string()).collect()
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
