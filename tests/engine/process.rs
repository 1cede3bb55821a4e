//! Runs closures in another process, so that tests use the real API between real ranks.
//!
//! The child is this same program. A closure that captures nothing is only code, so its place in
//! the program is all that has to be sent.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::rank::Local;

/// Far longer than anything should take. It turns a hang into a failure.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const SOCKET_VARIABLE: &str = "KVFERRY_TEST_SOCKET";

type Entry = fn(&mut Local, &str) -> String;

/// Runs before the test harness's `main`, which a child never reaches.
#[used]
#[unsafe(link_section = ".init_array")]
static BECOME_CHILD: extern "C" fn() = serve;

extern "C" fn serve() {
    let Ok(descriptor) = std::env::var(SOCKET_VARIABLE) else { return };
    // SAFETY: the parent left this descriptor open for us alone.
    let socket = unsafe { UnixStream::from_raw_fd(descriptor.parse().unwrap()) };
    let mut local = Local::default();
    for line in BufReader::new(&socket).lines().map_while(Result::ok) {
        let (offset, argument) = line.split_once(' ').unwrap();
        let address = (serve as *const u8).wrapping_offset(offset.parse().unwrap());
        // SAFETY: the parent runs this same program, and measured an `Entry` from `serve`.
        let entry = unsafe { std::mem::transmute::<*const u8, Entry>(address) };
        writeln!(&socket, "{}", entry(&mut local, argument)).unwrap();
    }
    drop(local);
    std::process::exit(0);
}

fn enter<F, A, R>(local: &mut Local, argument: &str) -> String
where
    F: FnOnce(&mut Local, A) -> R,
    A: DeserializeOwned,
    R: Serialize,
{
    const { assert!(size_of::<F>() == 0, "pass values as the argument, not as captures") };
    // SAFETY: a closure that captures nothing has no bytes.
    let closure: F = unsafe { std::mem::zeroed() };
    serde_json::to_string(&closure(local, serde_json::from_str(argument).unwrap())).unwrap()
}

/// Dropping it kills the process.
pub(crate) struct Process {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Process {
    /// `wrapper` is a command that ends by executing its last argument, or empty.
    pub(crate) fn spawn(wrapper: &[&str], variables: &[(&str, &str)]) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE * 2)).unwrap();
        let descriptor = theirs.as_raw_fd();
        let mut command = Command::new("env");
        command.args(wrapper).arg(std::env::current_exe().unwrap());
        command
            .env("RUST_BACKTRACE", "0")
            .env("UCX_NET_DEVICES", "lo")
            .envs(variables.iter().copied());
        command.env(SOCKET_VARIABLE, descriptor.to_string());
        // SAFETY: both calls are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::fcntl(descriptor, libc::F_SETFD, 0);
                Ok(())
            });
        }
        Self { child: command.spawn().unwrap(), socket: BufReader::new(ours) }
    }

    pub(crate) fn with<F, A, R>(&mut self, argument: A, _closure: F) -> R
    where
        F: FnOnce(&mut Local, A) -> R,
        A: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        let offset =
            (enter::<F, A, R> as *const u8).addr() as isize - (serve as *const u8).addr() as isize;
        let request = format!("{offset} {}\n", serde_json::to_string(&argument).unwrap());
        self.socket.get_mut().write_all(request.as_bytes()).unwrap();
        let mut line = String::new();
        self.socket.read_line(&mut line).expect("the rank hangs");
        serde_json::from_str(&line).expect("the rank died; its panic is above")
    }

    pub(crate) fn run<F, R>(&mut self, closure: F) -> R
    where
        F: FnOnce(&mut Local) -> R,
        R: Serialize + DeserializeOwned,
    {
        self.with((), move |local, ()| closure(local))
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns once every thread has stopped.
    pub(crate) fn freeze(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub(crate) fn thaw(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Has the process drop its engine and exit, whatever its other threads are doing.
    pub(crate) fn exit(mut self) -> ExitStatus {
        self.socket.get_ref().shutdown(Shutdown::Write).unwrap();
        self.socket.read_line(&mut String::new()).expect("the rank hangs");
        self.child.wait().unwrap()
    }

    pub(crate) fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
