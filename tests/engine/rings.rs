//! The staged lane's rings, while peers hold their buffers.

use kvferry::{Cause, Request};

use crate::rank::{Rank, Setup, Way, until};
use crate::streaming::has_landed;

/// This is 64 MiB, which is twice a ring.
const BLOCKS: u32 = 512;

fn setup() -> Setup {
    Setup::new(Way::Staged).slots(4 * BLOCKS)
}

/// Starts a source, and freezes it in mid-transfer, when it has been lent buffers or is about to be.
fn frozen_source(target: &mut Rank, index: u32) -> Rank {
    let (mut source, first) = (setup().start(), index * BLOCKS);
    source.offer(&index.to_string(), first..first + BLOCKS);
    target.with((source.address, source.pid(), index), |local, (source, pid, index)| {
        let (id, first) = (index.to_string(), index * BLOCKS);
        local.deliver(&id, Request::new(&id), &[source], first..first + BLOCKS);
        until(|| has_landed(local, first, 0));
        // SAFETY: the process is one that this test started, and has not been reaped.
        unsafe { libc::kill(pid as i32, libc::SIGSTOP) };
    });
    source
}

#[test]
fn frozen_sources_that_hold_the_whole_ring_stop_no_other_and_spoil_nothing_when_they_resume() {
    let mut target = setup().start();
    let mut frozen = [0, 1, 2].map(|index| frozen_source(&mut target, index));
    let (mut healthy, last) = (setup().start(), 3 * BLOCKS..4 * BLOCKS - 1);
    healthy.offer("r", last.clone());
    target.fetch("r", &[healthy.address], last.clone()).assert("success", BLOCKS - 1, None);

    target.run(|local| local.transfers["0"].cancel());
    let cancelled = target.outcome("0");
    assert!(cancelled.quarantined.is_empty(), "{cancelled:?}");
    assert!(matches!(cancelled.cause, Some(Cause::Cancelled)), "{cancelled:?}");
    frozen.iter_mut().for_each(|source| source.thaw());
    ["1", "2"].into_iter().for_each(|id| target.outcome(id).assert("success", BLOCKS, None));
    target.with(cancelled.blocks, |local, prefix| {
        local.assert_holds(0..prefix);
        local.assert_holds(BLOCKS..4 * BLOCKS - 1);
    });
    target.assert_settles();
}
