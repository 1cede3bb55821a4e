//! Runs the real state machines on a simulated network, under faults. See `docs/simulation.md`.
//!
//! Every decision is made by the code in `protocol`. The files here stand in for the actors that
//! carry those out, and for memory and links. `KVFERRY_TEST_SEED` is the first seed, and `KVFERRY_TEST_CASES` how many follow. A
//! seed alone runs just that one, and prints its steps.

mod callers;
mod faults;
mod handover;
mod matching;
mod memory;
mod network;
mod overload;
mod reads;
mod rules;
mod schedule;
mod source;
mod staged;
mod state;
mod target;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, panic, thread};

use self::state::World;

const CASES: u64 = 10_000;

macro_rules! situations {
    ($($name:ident),* $(,)?) => {
        /// What the seeds must reach between them, or the rules were never put to the test.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        enum Situation { $($name),* }
        const SITUATIONS: &[Situation] = &[$(Situation::$name),*];
    };
}

situations![
    PackedCommit,
    MappedCommit,
    PutCommit,
    ReadCommit,
    ReadOfReleasedPin,
    ReadOfDeadSource,
    QuarantineOfRead,
    StagedCommit,
    BufferLeftEmpty,
    PutIntoWithheldBuffer,
    RingReplaced,
    StateCommit,
    StreamedBurst,
    PackedInPlaceOfAnother,
    Shortfall,
    StateMissing,
    UnevenSources,
    PrefixSurvivesFault,
    RequestBeforeOffer,
    RequestWithdrawn,
    OfferOfAnotherPrompt,
    LeftoverDiscarded,
    ReplicaReleased,
    ProviderOrStoreServes,
    GrantOfEndedRequest,
    OfferAborted,
    RequestAborted,
    SessionOverLimit,
    RequestOverLimit,
    SlotReused,
    FrameOutOfOrder,
    MessageOfEndedSession,
    ChunkOfEndedSession,
    ForgeryRefused,
    ReadAfterRelease,
    Quarantine,
    WriteIntoQuarantine,
    PutOfDeadSource,
    PutDiesWithConnection,
    QuarantineLifted,
    ProofByReconnection,
    ProofByDeath,
    LostAgainBeforeProof,
    StrangerAtOldAddress,
    LedgersCompared,
];

#[derive(Default)]
struct Tally {
    steps: u64,
    /// In how many seeds each situation arose.
    reached: BTreeMap<Situation, u64>,
}

#[test]
fn the_safety_rules_hold_under_faults() {
    let setting = |name| env::var(name).ok().map(|n| n.parse::<u64>().expect("a number"));
    let (first, cases) = match (setting("KVFERRY_TEST_SEED"), setting("KVFERRY_TEST_CASES")) {
        (Some(seed), None) => {
            return (overload::run(seed), handover::run(seed), World::new(seed, true).run()).2;
        }
        (first, cases) => (first.unwrap_or(0), cases.unwrap_or(CASES)),
    };
    // Seeds are handed out in order, so the lowest that fails is found on any number of threads.
    let (next, failed) = (AtomicU64::new(0), AtomicU64::new(u64::MAX));
    let work = || {
        let mut tally = Tally::default();
        let draw = || Some(next.fetch_add(1, Relaxed));
        for case in std::iter::from_fn(draw).take_while(|&n| n < cases.min(failed.load(Relaxed))) {
            let Ok(world) = panic::catch_unwind(|| finished(first.wrapping_add(case))) else {
                failed.fetch_min(case, Relaxed);
                break;
            };
            tally.steps += world.steps;
            let reached = SITUATIONS.iter().filter(|&&it| world.reached & 1 << it as u32 != 0);
            reached.for_each(|&it| *tally.reached.entry(it).or_default() += 1);
        }
        tally
    };
    let tallies: Vec<Tally> = thread::scope(|scope| {
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).collect()
    });
    let failed = failed.into_inner();
    let seed = first.wrapping_add(failed);
    assert!(failed == u64::MAX, "replay with: KVFERRY_TEST_SEED={seed} scripts/simulate");

    println!("{cases} seeds, {} steps", tallies.iter().map(|tally| tally.steps).sum::<u64>());
    for situation in SITUATIONS {
        let seeds: u64 = tallies.iter().filter_map(|tally| tally.reached.get(situation)).sum();
        println!("{seeds:>9} {situation:?}");
        assert!(seeds >= cases / 2000, "too few seeds reach {situation:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let story = |seed| {
        let mut world = finished(seed);
        (world.steps, world.reached, world.rng.u64(..))
    };
    assert!((0..200).all(|seed| story(seed) == story(seed)));
}

fn finished(seed: u64) -> World {
    let mut world = World::new(seed, false);
    world.run();
    overload::run(seed);
    handover::run(seed);
    world
}
