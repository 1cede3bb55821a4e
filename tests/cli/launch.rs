//! `kvferry launch`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::OwnedFd;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::command::{Finished, KVFERRY, finish, kvferry};

/// Each rank prints its own id, and that of a grandchild that has left its session.
const LINGER: &str = "setsid sleep 600 & echo $!; echo $$; wait";

fn launch(ranks: u32, script: &str) -> Finished {
    finish(kvferry(&format!("launch -n {ranks} -- sh -c")).arg(script))
}

/// Two ranks, and pidfds of the four processes that they name.
fn start(script: &str) -> (Child, Vec<(Pid, OwnedFd)>) {
    let mut launcher = Command::new(KVFERRY);
    launcher.args(["launch", "-n", "2", "--", "sh", "-c", script]);
    let mut launcher = launcher.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines().take(4);
    let pids = lines.map(|line| Pid::from_raw(line.unwrap()[4..].parse().unwrap()).unwrap());
    let watched = pids.map(|pid| (pid, pidfd_open(pid, PidfdFlags::empty()).unwrap())).collect();
    (launcher, watched)
}

fn assert_all_end(processes: &[(Pid, OwnedFd)]) {
    for (pid, pidfd) in processes {
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        let ended = poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&patience));
        assert_eq!(ended, Ok(1), "{pid:?} is an orphan");
    }
}

#[test]
fn ranks_know_their_place_and_their_lines_are_labelled() {
    let finished = launch(3, "printf \"$KVFERRY_RANK of $KVFERRY_WORLD_SIZE\"; echo oops >&2");
    let mut lines: Vec<_> = finished.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!((finished.status, lines), (0, vec!["[0] 0 of 3", "[1] 1 of 3", "[2] 2 of 3"]));
    assert!(finished.stderr.contains("[2] oops\n"));
}

#[test]
fn a_failing_rank_gives_its_status_and_ends_even_ranks_that_ignore_signals() {
    let script = "trap '' TERM; [ $KVFERRY_RANK = 1 ] && exit 7; sleep 600";
    launch(3, script).assert_error(7, "rank 1 exited with status 7");
}

#[test]
fn a_killed_rank_leaves_no_orphan() {
    let (launcher, processes) = start(LINGER);
    kill_process(processes[3].0, Signal::KILL).unwrap();
    Finished::from(launcher.wait_with_output().unwrap()).assert_error(137, "signal 9");
    assert_all_end(&processes);
}

#[test]
fn ctrl_c_reaches_every_rank() {
    let (launcher, processes) = start(&format!("trap 'echo bye >&2; exit' INT; {LINGER}"));
    kill_process(Pid::from_child(&launcher), Signal::INT).unwrap();
    let finished = Finished::from(launcher.wait_with_output().unwrap());
    assert_eq!((finished.status, finished.stderr.matches("bye").count()), (130, 2));
    assert_all_end(&processes);
}

#[test]
fn a_killed_launcher_leaves_no_orphan() {
    let (mut launcher, processes) = start(LINGER);
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert_all_end(&processes);
}

#[test]
fn a_missing_program_is_bad_input() {
    finish(&mut kvferry("launch -n 2 -- /nowhere/server")).assert_error(2, "/nowhere/server");
    finish(&mut kvferry("launch -n 0 -- true")).assert_error(2, "1..=4096");
}

#[test]
fn a_child_that_the_launcher_inherited_is_left_alone() {
    // `cat` is a child of the shell that becomes the launcher, and ends only after it.
    let script = format!("exec {KVFERRY} launch -n 1 -- echo kept > >(cat; echo done)");
    assert_eq!(finish(Command::new("bash").args(["-c", &script])).stdout, "[0] kept\ndone\n");
}
