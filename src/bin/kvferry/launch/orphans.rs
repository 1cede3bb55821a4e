//! Ends every descendant, even one that has left its process group.

use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};

/// Holds the children that existed before any rank started, as after a shell's `exec`. Those are
/// left running.
pub(super) struct Subreaper(Vec<Pid>);

impl Subreaper {
    /// Makes this process the parent of any descendant whose own parent ends.
    pub(super) fn new() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self(children()))
    }

    /// Kills the later children, then theirs as they are adopted. A child's id is safe to use until
    /// it is reaped, which only this process can do.
    pub(super) fn end_all(&self) {
        loop {
            let mut killed = children();
            killed.retain(|pid| !self.0.contains(pid) && kill_process(*pid, Signal::KILL).is_ok());
            if killed.is_empty() {
                return;
            }
            for pid in killed {
                let _ = waitpid(Some(pid), WaitOptions::empty());
            }
        }
    }
}

fn children() -> Vec<Pid> {
    let own = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The command's name may hold anything, so fields are counted from its closing bracket.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        (fields.split_whitespace().nth(1)? == own).then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
