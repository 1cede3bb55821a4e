//! One session from its offer to both outcomes, between two engines in this process.
//!
//! The request is one token of the `tiny` model, so nearly all of the time is the session's own.
//! It also counts the calls of the system's allocator, for both ends together.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use criterion::Criterion;
use kvferry::{Blocks, Config, Engine, Lane, Model, PoolSpec, Status, Transport};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, at: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(at, layout) }
    }
}

fn main() {
    let second = Duration::from_secs(1);
    let criterion = Criterion::default().warm_up_time(second).measurement_time(2 * second);
    let mut criterion = criterion.configure_from_args();
    let ways = [
        (Transport::Ucx, Lane::Mapped),
        (Transport::Ucx, Lane::Packed),
        (Transport::Tcp, Lane::Packed),
    ];
    for (transport, lane) in ways {
        let config =
            Config::new(Model::load("tiny", None).unwrap()).transport(transport).lane(lane);
        let [source, target] =
            [config.clone(), config].map(|config| Engine::start(config).unwrap());
        let [from, to] =
            [&source, &target].map(|engine| engine.allocate(&PoolSpec::new(1, 1)).unwrap());
        let session = || {
            let offer = source.offer("r", Blocks::new(&from, ["key"], [0])).unwrap();
            target.hint("r", &[source.address()]).unwrap();
            let delivery = target.deliver("r", Blocks::new(&to, ["key"], [0])).unwrap();
            assert_eq!([delivery.wait().status, offer.wait().status], [Status::Success; 2]);
        };
        criterion.bench_function(&format!("session, {transport} {lane}"), |it| it.iter(session));
        let before = ALLOCATIONS.load(Relaxed);
        (0..1000).for_each(|_| session());
        println!("{:.1} allocations\n", (ALLOCATIONS.load(Relaxed) - before) as f64 / 1e3);
    }
    criterion.final_summary();
}
