//! The process group, through the library.

use std::time::{Duration, Instant, SystemTime};

use kvferry::{Group, GroupError};

use crate::process::Process;
use crate::rank::Local;

/// Runs `step` on every rank of a new group at once.
fn on_ranks<F, R>(name: &str, size: u32, step: F) -> Vec<R>
where
    F: Fn(&mut Local) -> R + Copy + Send,
    R: serde::Serialize + serde::de::DeserializeOwned + Send,
{
    let address = format!("@{name}-{}", std::process::id());
    let mut ranks: Vec<_> = (0..size)
        .map(|rank| {
            let [rank, size] = [rank, size].map(|number| number.to_string());
            let place = [
                ("KVFERRY_RANK", &*rank),
                ("KVFERRY_WORLD_SIZE", &size),
                ("KVFERRY_GROUP_ADDR", &address),
            ];
            Process::spawn(&[], &place)
        })
        .collect();
    std::thread::scope(|scope| {
        let running: Vec<_> =
            ranks.iter_mut().map(|rank| scope.spawn(move || rank.run(step))).collect();
        running.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn each_part_of_a_split_group_agrees_on_its_shortest_prefix() {
    let found = on_ranks("split", 5, |_| {
        let mut world = Group::join().unwrap();
        let mut part = world.split(world.rank() % 2).unwrap();
        let prefix = part.agree_on_prefix([64, 48, 16, 32, 80][world.rank() as usize]).unwrap();
        (part.rank(), part.all_gather(&world.rank()).unwrap(), prefix)
    });
    let (even, odd) = (|rank| (rank, vec![0, 2, 4], 16), |rank| (rank, vec![1, 3], 32));
    assert_eq!(found, [even(0), odd(0), even(1), odd(1), even(2)]);
}

#[test]
fn no_rank_leaves_a_barrier_before_another_enters_it_by_the_shared_clock() {
    let found: Vec<(SystemTime, SystemTime, Duration)> = on_ranks("clock", 3, |_| {
        let mut group = Group::join().unwrap();
        let (clock, entered) = (group.clock(), Instant::now());
        group.barrier().unwrap();
        (clock.at(entered), clock.at(Instant::now()), clock.uncertainty())
    });
    for (entered, _, slack) in &found {
        assert!(found.iter().all(|(_, left, more)| *entered <= *left + *slack + *more));
    }
    assert!(found[0].2.is_zero() && !found[1].2.is_zero());
}

#[test]
fn a_rank_that_leaves_fails_the_others_by_name() {
    let found = on_ranks("leave", 3, |_| {
        let mut group = Group::join().unwrap();
        if group.rank() == 1 { None } else { Some([group.barrier(), group.barrier()]) }
    });
    let lost = Some([Err(GroupError::Lost(1)), Err(GroupError::Lost(1))]);
    assert_eq!(found, [lost.clone(), None, lost]);
}

#[test]
fn a_broadcast_needs_exactly_one_value() {
    let found = on_ranks("broadcast", 3, |_| {
        let mut group = Group::join().unwrap();
        let rank = group.rank();
        [group.broadcast((rank == 1).then_some(7)), group.broadcast(Some(rank))]
    });
    assert_eq!(found, [(); 3].map(|()| [Ok(7), Err(GroupError::OutOfStep)]));
}
