//! A rank's process, and the socket on which it exchanges lines of JSON with the driver.

use std::io::{BufRead, BufReader, ErrorKind, Write, stdin};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

/// Far longer than anything should take. It turns a hang into a finding.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// The argument that makes this program a rank.
pub(crate) const RANK_ARGUMENT: &str = "--rank";

/// The driver's end. The process is killed when this is dropped or the spawning thread ends.
pub(crate) struct Process {
    pub(crate) name: String,
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Process {
    /// `wrapper` must end by executing the arguments that are added to it.
    pub(crate) fn spawn(name: String, mut wrapper: Command) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        wrapper.arg(std::env::current_exe()?).arg(RANK_ARGUMENT).stdin(OwnedFd::from(theirs));
        // A stopped rank would not notice that its socket has closed.
        let die_with_driver = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { wrapper.pre_exec(die_with_driver) };
        Ok(Self { name, child: wrapper.spawn()?, socket: BufReader::new(ours) })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        write_line(self.socket.get_ref(), message).map_err(|_| self.death().into())
    }

    /// Fails if the rank has died, hangs or reports a finding of its own.
    pub(crate) fn receive<R: DeserializeOwned>(&mut self) -> Result<R> {
        let mut line = String::new();
        match self.socket.read_line(&mut line) {
            Ok(1..) => serde_json::from_str::<std::result::Result<R, String>>(&line)?
                .map_err(|finding| format!("{}: {finding}", self.name).into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(format!("{} hangs: it has not answered for {PATIENCE:?}", self.name).into())
            }
            _ => Err(self.death().into()),
        }
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Fails if the rank had already ended.
    pub(crate) fn kill(mut self) -> Result<()> {
        ensure!(self.child.try_wait()?.is_none(), "{}", self.death());
        self.child.kill()?;
        ensure!(self.child.wait()?.signal() == Some(libc::SIGKILL), "{}", self.death());
        Ok(())
    }

    /// Waits for a rank that was told to exit, and fails unless it does so cleanly.
    pub(crate) fn join(mut self) -> Result<()> {
        let hangs =
            self.socket.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        ensure!(!hangs, "{} hangs as it exits", self.name);
        ensure!(self.child.wait()?.success(), "{}", self.death());
        Ok(())
    }

    /// Describes a rank that has ended, by the finding that it left or else by its status.
    fn death(&mut self) -> String {
        let status = self.child.wait().map_or_else(|error| error.to_string(), |s| s.to_string());
        let mut lines = (&mut self.socket).lines().map_while(std::result::Result::ok);
        let finding = lines.find_map(|line| {
            serde_json::from_str::<std::result::Result<(), String>>(&line).ok()?.err()
        });
        match finding {
            Some(finding) => format!("{}: {finding}", self.name),
            None => format!("{} died without being killed, with {status}", self.name),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The rank's end.
pub(crate) struct Driver(UnixStream);

impl Driver {
    /// Runs a rank, and sends the driver the error with which it ends, if any.
    pub(crate) fn serve(rank: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        // The engine catches some panics, and each of them is a finding too.
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            std::process::abort();
        }));
        let driver = Self(stdin().as_fd().try_clone_to_owned()?.into());
        if let Err(finding) = rank(&driver) {
            write_line(&driver.0, &Err::<(), _>(finding.to_string()))?;
            std::process::exit(1);
        }
        Ok(())
    }

    /// The driver's next message, or `None` once it has gone. Any thread may wait for it.
    pub(crate) fn receive<M: DeserializeOwned>() -> Option<M> {
        let line = stdin().lines().next()?.ok()?;
        Some(serde_json::from_str(&line).expect("the driver is this same program"))
    }

    pub(crate) fn reply(&self, reply: &impl Serialize) -> Result<()> {
        write_line(&self.0, &Ok::<_, String>(reply))
    }
}

fn write_line(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(socket.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())?)
}
