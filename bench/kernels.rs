//! The copy kernels, on 64 MiB in shuffled runs of several lengths.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use kvferry_transports::memory::{
    AXES, CopyPool, Place, Region, RegionPermit, Stores, Strided, gather, scatter,
};

const BYTES: usize = 64 << 20;
/// A box is one plane of one block.
const BOX_BYTES: usize = 32 << 10;
/// As on the packed lane, the dense side stays in the cache.
const BOXES_A_CHUNK: usize = 4;

fn main() {
    let second = Duration::from_secs(1);
    let criterion = Criterion::default().sample_size(20).warm_up_time(second);
    let mut criterion = criterion.measurement_time(2 * second).configure_from_args();
    // SAFETY: one copy runs at a time, and its boxes are disjoint (M3).
    let permit = unsafe { RegionPermit::new() };
    let [spread, whole] = [2 * BYTES, BYTES].map(|len| Region::private(len, permit).unwrap());
    for run in [16, 512, BOX_BYTES] {
        let mut group = criterion.benchmark_group(format!("runs of {run}"));
        group.throughput(Throughput::Bytes(BYTES as u64));
        let (counts, [from, to]) =
            ([1, 1, 1, BOX_BYTES / run], [places(2 * run, 2), places(run, 1)]);
        let pairs: Vec<_> = from
            .iter()
            .zip(&to)
            .map(|(&from, &to)| Strided::new(run, counts, [from, to]))
            .collect();
        for (stores, threads) in
            [(Stores::Cached, 1), (Stores::Streaming, 1), (Stores::Streaming, 2)]
        {
            let mut copy_pool = CopyPool::new(threads);
            group.bench_function(format!("copy, {stores:?}, {threads} threads"), |bencher| {
                bencher.iter(|| copy_pool.copy([&spread, &whole], &pairs, stores, None).unwrap());
            });
        }
        let boxes: Vec<_> = from.iter().map(|&place| Strided::new(run, counts, [place])).collect();
        let (chunks, mut dense) = (boxes.chunks(BOXES_A_CHUNK), Vec::new());
        group.bench_function("gather", |bencher| {
            bencher.iter(|| {
                for chunk in chunks.clone() {
                    dense.clear();
                    gather(&spread, chunk, &mut dense).unwrap();
                }
            });
        });
        let dense = vec![1; BOXES_A_CHUNK * BOX_BYTES];
        group.bench_function("scatter", |bencher| {
            bencher.iter(|| {
                chunks
                    .clone()
                    .try_for_each(|chunk| scatter(&dense, &spread, chunk, Stores::Streaming))
                    .unwrap()
            });
        });
    }
    criterion.final_summary();
}

/// Every box's place in a region that is `spread` times as large as its bytes.
fn places(stride: usize, spread: usize) -> Vec<Place> {
    let mut strides = [0; AXES];
    strides[AXES - 1] = stride;
    let place = |index| Place { span: 0, offset: index * spread * BOX_BYTES, strides };
    let mut places: Vec<_> = (0..BYTES / BOX_BYTES).map(place).collect();
    fastrand::Rng::with_seed(spread as u64).shuffle(&mut places);
    places
}
