//! Hosts on one machine: network namespaces, joined by a veth pair if there are two.
//!
//! No rank runs outside them, so a port that a dead rank leaves never leads to a stranger.

use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};

use crate::Result;

const DEVICE: &str = "wire";

/// A process holds each host's namespaces, and ends when its input closes, so the hosts vanish
/// however the driver ends. They lie in a user namespace, unless the driver runs as root.
pub(crate) struct Hosts(Vec<Child>);

impl Hosts {
    /// One host with only a loopback device.
    pub(crate) fn one() -> Result<Self> {
        let user: &[_] = if is_root() { &[] } else { &["--user", "--map-root-user"] };
        Ok(Self(vec![hold(Command::new("unshare").args(user), 0)?]))
    }

    pub(crate) fn two() -> Result<Self> {
        let mut hosts = Self::one()?;
        hosts.0.push(hold(&mut hosts.command(0, "unshare"), 1)?);
        let (ours, theirs, peer) = (mac(0), mac(1), hosts.0[1].id());
        let veth = format!("type veth peer name {DEVICE} address {theirs} netns {peer}");
        hosts.shell(0, &format!("ip link add {DEVICE} address {ours} {veth}"))?;
        for host in 0..2 {
            let add = format!("ip address add {}/24 dev {DEVICE}", hosts.address(host));
            hosts.shell(host, &format!("{add} && ip link set {DEVICE} up"))?;
        }
        // UCX passes over a device whose carrier the kernel has yet to notice.
        let wait = format!("until ip link show {DEVICE} | grep -q 'state UP'; do sleep 0.02; done");
        (0..2).try_for_each(|host| hosts.shell(host, &wait))?;
        hosts.mend()?;
        Ok(hosts)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn address(&self, host: usize) -> Ipv4Addr {
        if self.count() == 1 { Ipv4Addr::LOCALHOST } else { [10, 77, 0, host as u8 + 1].into() }
    }

    /// A command that becomes `program` on `host`, under the same process id.
    pub(crate) fn command(&self, host: usize, program: &str) -> Command {
        let user: &[_] = if is_root() { &[] } else { &["--user", "--preserve-credentials"] };
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.0[host].id()));
        command.args(["--net", "--mount", "--ipc", "--wd"]).args(user).arg(program);
        command.env("UCX_NET_DEVICES", if self.count() == 1 { "lo" } else { DEVICE });
        command
    }

    pub(crate) fn shell(&self, host: usize, script: &str) -> Result<()> {
        let output = self.command(host, "timeout").args(["60", "sh", "-c", script]).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{script}` failed: {complaint}");
        Ok(())
    }

    /// Loses every packet between two hosts, by sending it to an adapter that does not exist. The
    /// devices stay up, so that a rank can start meanwhile.
    pub(crate) fn cut(&self) -> Result<()> {
        (0..2).try_for_each(|host| self.set_neighbour(host, &mac(9)))
    }

    pub(crate) fn mend(&self) -> Result<()> {
        (0..2).try_for_each(|host| self.set_neighbour(host, &mac(1 - host)))
    }

    fn set_neighbour(&self, host: usize, mac: &str) -> Result<()> {
        let peer = self.address(1 - host);
        self.shell(host, &format!("ip neighbour replace {peer} lladdr {mac} dev {DEVICE}"))
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|holder| drop(holder.wait()));
    }
}

/// UCX lists devices from `/sys`, which shows the namespace of whoever mounted it. A boot id of its
/// own hides that the host shares a kernel, and an IPC namespace frees what killed ranks leave.
fn hold(unshare: &mut Command, host: usize) -> Result<Child> {
    let boot_id = "/proc/sys/kernel/random/boot_id";
    // The second host inherits the first one's deleted file, over which nothing can be mounted.
    let uncover = if host == 0 { String::new() } else { format!("umount {boot_id} && ") };
    let script = format!(
        "{uncover}mount -t sysfs sysfs /sys && id=$(mktemp) && \
         echo 0000000{host}-0000-4000-8000-000000000001 >$id && \
         mount --bind $id {boot_id} && rm $id && ip link set lo up && echo ready && exec cat"
    );
    let unshare = unshare.args(["--net", "--mount", "--ipc", "sh", "-c", &script]);
    let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let ready = BufReader::new(holder.stdout.take().ok_or("no pipe")?).lines().next();
    ensure!(ready.is_some(), "this needs iproute2, and root or leave to make user namespaces");
    Ok(holder)
}

fn mac(host: usize) -> String {
    format!("02:00:00:00:00:{:02x}", host + 1)
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
