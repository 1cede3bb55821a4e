//! A target's memory that has gone by the time that its source reads of it.

use std::time::Duration;

use kvferry::{PoolSpec, Request};

use crate::rank::{BLOCK_TOKENS, Rank, Setup, Way, named, until};

fn shared_mappings(rank: &Rank) -> usize {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", rank.pid())).unwrap();
    maps.lines().filter(|line| line.contains(" rw-s ")).count()
}

#[test]
fn a_source_outlives_a_pool_or_a_target_that_has_gone_and_unmaps_the_rest() {
    for (way, memory) in
        [Way::Mapped, Way::Put].into_iter().flat_map(|way| [(way, "sysv"), (way, "posix")])
    {
        let start = || Setup::new(way).start_with(&[], &[("UCX_TLS", memory)]);
        let mut source = start();
        let alone = shared_mappings(&source);
        for is_killed in [false, true] {
            let mut target = start();
            source.offer("first", 0..1);
            target.fetch("first", &[source.address], 0..1).assert("success", 1, None);
            source.freeze();
            target.with((source.address, is_killed), |local, (source, is_killed)| {
                let before = std::fs::read_to_string("/proc/self/maps").unwrap();
                let pool = local.engine().allocate(&PoolSpec::new(3, BLOCK_TOKENS)).unwrap();
                local.engine().hint("r", &[source]).unwrap();
                let request = Request::new("r").timeout(Duration::from_millis(20));
                local.engine().deliver(request, named(&pool, 0..1, |_| 0)).unwrap().wait();
                // A target that dies retires nothing, so its source goes on to map the pool.
                if is_killed {
                    return std::mem::forget(pool);
                }
                drop(pool);
                let count = |maps: &str| maps.matches(" rw-s ").count();
                let now = || std::fs::read_to_string("/proc/self/maps").unwrap();
                until(|| count(&now()) <= count(&before));
            });
            if is_killed {
                target.kill();
            }
            source.thaw();
            if !is_killed {
                source.offer("after", 1..2);
                target.fetch("after", &[source.address], 1..2).assert("success", 1, None);
            }
        }
        source.offer("next", 0..9);
        let mut next = start();
        assert_eq!(next.fetch("next", &[source.address], 0..9).ways[0].0, way.lane());
        next.assert_holds_only(0..9);
        drop(next);
        until(|| shared_mappings(&source) == alone);
    }
}
