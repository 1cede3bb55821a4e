//! Times the planning of one 128k-token Llama-3.1-70B request, with nothing cached.
//!
//! A `source` checks its offer, and then for each of its targets checks the request, works out the
//! share, plans it, finds the keys and counts the blocks and bytes. A `target` checks its request,
//! works out each source's share, proves that they tile it, and plans each. Checking covers 8,192
//! keys of 32 bytes and as many shuffled slots. `whole` is [`Plan::new`] for all the ranks.
//!
//! Left out are copying the caller's keys, encoding them, leasing slots, and the walk over the
//! blocks, which happens as the bytes move.

use std::time::Duration;

use criterion::Criterion;
use kvferry::{Layout, Model, Parallelism, Plan, PlanSide};
use kvferry_actors::formatter::{BlockTable, Group, PlanBench};

const TOKENS: u32 = 128 << 10;
const BLOCK: u32 = 16;

fn main() {
    let second = Duration::from_secs(1);
    let mut criterion = Criterion::default()
        .warm_up_time(second)
        .measurement_time(3 * second)
        .configure_from_args();
    let model = Model::load("llama-3.1-70b", None).unwrap();
    let split = |tp, pp, cp| (Parallelism::new(tp, pp).context(cp, 1), cp);
    for (name, [(from, source_cp), (to, target_cp)]) in [
        ("tp8-to-tp8", [split(8, 1, 1), split(8, 1, 1)]),
        ("tp4-to-tp8", [split(4, 1, 1), split(8, 1, 1)]),
        ("tp1-to-tp8", [split(1, 1, 1), split(8, 1, 1)]),
        ("64-to-64", [split(8, 8, 1), split(4, 16, 1)]),
        // These three have as many ranks as `tp4-to-tp8`.
        ("tp4-to-tp4cp2", [split(4, 1, 1), split(4, 1, 2)]),
        ("tp2cp2-to-tp2cp4", [split(2, 1, 2), split(2, 1, 4)]),
        ("cp4-to-cp8", [split(1, 1, 4), split(1, 1, 8)]),
    ] {
        let (offer, request) = (table(1, [source_cp; 2]), table(2, [source_cp, target_cp]));
        let splits = [from, to];
        let group = |split| Group::new(&model, split, (BLOCK, Layout::Nhd), TOKENS).unwrap();
        let groups = splits.each_ref().map(group);
        let rehearsal = PlanBench {
            model: &model,
            groups: groups.each_ref(),
            offer: &offer,
            request: &request,
        };
        let [sources, targets] = splits.each_ref().map(|split| 0..split.ranks() as usize);
        let sent: u64 = sources.map(|rank| rehearsal.source(rank).unwrap()).sum();
        let expected: u64 = targets.map(|rank| rehearsal.target(rank).unwrap()).sum();
        assert_eq!([sent, expected], [u64::from(TOKENS) * model.bytes_per_token(); 2]);

        let [from, to] = splits.map(|split| PlanSide::new(split, BLOCK));
        criterion
            .benchmark_group(name)
            .bench_function("source", |timer| timer.iter(|| rehearsal.source(0)))
            .bench_function("target", |timer| timer.iter(|| rehearsal.target(0)))
            .bench_function("whole", |timer| timer.iter(|| Plan::new(&model, &from, &to, TOKENS)));
    }
    criterion.final_summary();
}

/// The same random keys every time, in slots that `seed` shuffles. `cp` is the source's and the owner's.
fn table(seed: u64, cp: [u32; 2]) -> BlockTable {
    let mut slots: Vec<u32> = (0..TOKENS / BLOCK / cp[1]).collect();
    let mut rng = fastrand::Rng::with_seed(0);
    let keys = (0..TOKENS / BLOCK / cp[0]).map(|_| [(); 32].map(|()| rng.u8(..))).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut slots);
    BlockTable {
        keys,
        key_tokens: BLOCK * cp[0],
        tokens: 0..TOKENS,
        slots: [Some(slots.into())].into(),
        windows_from: 0,
    }
}
