//! Runs the real scheduler on a clock, in front of a sender that has more work than time.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::protocol::{Scheduler, Turn};

const TURN_BYTES: u64 = 1 << 20;

/// Times are in the sender's bytes, each of which takes a nanosecond.
#[derive(Debug, Clone, Copy)]
struct Transfer {
    link: u8,
    arrives: u64,
    deadline: u64,
    left: u64,
    /// When it sent its last byte, if that was in time.
    finished: Option<u64>,
}

/// Checks one kind of load, drawn from the seed.
pub(super) fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (links, size, count) = (rng.u8(1..=3), rng.u64(2..=4) * TURN_BYTES, rng.u64(20..40));
    let mut transfer = |arrives, timeout: u64, left| Transfer {
        link: rng.u8(..links),
        arrives,
        deadline: arrives + timeout,
        left,
        finished: None,
    };
    let finished = |all: &[Transfer]| all.iter().filter(|it| it.finished.is_some()).count() as u64;
    let all_take = count * size;
    match seed % 4 {
        0 => {
            let burst = serve((0..count).map(|at| transfer(at, all_take * 2 / 5, size)).collect());
            assert!(finished(&burst) + 2 >= count * 2 / 5, "a burst collapsed: {burst:?}");
        }
        1 => {
            let twice_the_rate = (0..count).map(|at| transfer(at * size / 2, 3 * size, size));
            let served = serve(twice_the_rate.collect());
            assert!(finished(&served) >= count * 2 / 5, "lasting overload collapsed: {served:?}");
        }
        2 => {
            let large = transfer(0, 2 * all_take, all_take);
            let small = serve(vec![large, transfer(size, 9 * all_take, 64 << 10)])[1];
            let waited = small.finished.map(|at| at - small.arrives);
            assert!(
                waited <= Some(3 * TURN_BYTES) && waited.is_some(),
                "a small one waited: {small:?}"
            );
        }
        _ => {
            // Earlier deadlines keep the sender busy all the time.
            let patient = transfer(0, 9 * all_take, 2 * TURN_BYTES);
            let urgent = (0..count).map(|at| transfer(1 + at * size, all_take, size));
            let all = serve([patient].into_iter().chain(urgent).collect());
            assert!(all[0].finished.is_some_and(|at| at < 30 * TURN_BYTES), "one starved: {all:?}");
            let ends = all[1..].iter().map(|it| it.finished);
            assert!(finished(&all) == count + 1 && ends.is_sorted(), "out of order: {all:?}");
        }
    }
}

/// `transfers` are in the order of their arrival.
fn serve(mut transfers: Vec<Transfer>) -> Vec<Transfer> {
    let epoch = Instant::now();
    let time = |nanos| epoch + Duration::from_nanos(nanos);
    let queue = |scheduler: &mut Scheduler<u8, usize>, leg, it: Transfer| {
        let (arrived, deadline, bytes) =
            (time(it.arrives), time(it.deadline), it.left.min(TURN_BYTES));
        scheduler.push(
            &it.link,
            Turn {
                leg,
                priority: 0,
                arrived,
                deadline,
                bytes_left: it.left,
                bytes_ahead: 0,
                bytes,
            },
        );
    };
    let (mut scheduler, mut now, mut arrived) = (Scheduler::new(epoch), 0, 0);
    loop {
        while let Some(&next) = transfers.get(arrived).filter(|next| next.arrives <= now) {
            queue(&mut scheduler, arrived, next);
            arrived += 1;
        }
        let Some(turn) = scheduler.pop(time(now), |_| true, |&leg| transfers[leg].deadline < now)
        else {
            let Some(next) = transfers.get(arrived) else { return transfers };
            now = next.arrives;
            continue;
        };
        let it = &mut transfers[turn.leg];
        (now, it.left) = (now + turn.bytes, it.left - turn.bytes);
        match it.left {
            0 => it.finished = (now <= it.deadline).then_some(now),
            _ => queue(&mut scheduler, turn.leg, *it),
        }
    }
}
