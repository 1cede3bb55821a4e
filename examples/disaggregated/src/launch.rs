//! Starts the ranks on this host, as `kvferry launch`, `mpirun` or `torchrun` would.

use std::process::{self, Child, Command};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs this command line `ranks` times at once, until all have succeeded or one has failed.
pub fn copies_of_this_process(ranks: u32) -> Result<()> {
    // The `@` makes it the name of a local socket, which needs no free port.
    let venue = format!("@{}-{}", process::id(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
    let start = |rank: u32| {
        Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .env("KVFERRY_RANK", rank.to_string())
            .env("KVFERRY_WORLD_SIZE", ranks.to_string())
            .env("KVFERRY_GROUP_ADDR", &venue)
            .spawn()
            .map(Rank)
    };
    let running = (0..ranks).map(start).collect::<Result<Vec<_>, _>>();
    let mut running = running.context("cannot start the ranks")?;
    loop {
        let mut finished = 0;
        for (rank, Rank(child)) in running.iter_mut().enumerate() {
            if let Some(status) = child.try_wait()? {
                ensure!(status.success(), "rank {rank} failed ({status})");
                finished += 1;
            }
        }
        if finished == ranks {
            return Ok(());
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Ends its process when dropped, so that none is left waiting for one that has failed.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
