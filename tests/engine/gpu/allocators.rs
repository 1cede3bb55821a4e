//! Pools from each of CUDA's allocators, and the calls and bytes that their transfers cost.

use kvferry::{Config, CudaError, Engine, Error, Lane, PoolSpec};

use super::driver::{self, Allocation, Allocator, Counts};
use super::side::Side;
use crate::fallback::{assert_warned_once, warnings_of};
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, Rank, Way};
use crate::warnings;

const NO_IPC: &str = "cannot map a pool";
/// A quarter of the stand-in's.
const USUAL_SMS: u64 = 16;

/// They have 1 GiB with `--full`, and otherwise 32 MiB.
fn blocks() -> u32 {
    if std::env::var_os("KVFERRY_TEST_FULL").is_some() { 8192 } else { 256 }
}

fn unforced(allocator: Allocator, slots: u32) -> Side {
    let side = Side::new(Way::Mapped).slots(slots);
    Side { forces_lane: false, registered_at: Some(0), allocator, ..side }
}

/// Returns the lane, and the counts at the source and at the target.
fn counted_transfer(ranks: &mut [Rank; 2], blocks: u32) -> (Lane, [Counts; 2]) {
    let [source, target] = ranks;
    source.offer("r", 0..blocks);
    let take_counts = |rank: &mut Rank| rank.run(|_| driver::take_counts());
    take_counts(source);
    take_counts(target);
    let ended = target.fetch("r", &[source.address], 0..blocks);
    ended.assert("success", blocks, None);
    let counts = [take_counts(source), take_counts(target)];
    target.with(blocks, |local, blocks| local.assert_holds(0..blocks));
    (ended.ways[0].0, counts)
}

#[track_caller]
fn assert_few_calls(counts: &Counts, bytes: u64) {
    assert!(counts.launches + counts.copy_calls <= bytes / (2 << 20), "{counts:?}");
}

fn a_reshard_stays_on_the_device(allocator: Allocator, expected: Lane) {
    let side = unforced(allocator, blocks() + 1);
    let mut ranks = [side.start(), Side { layout: "hnd".into(), ..side }.start()];
    ranks[1].run(|_| warnings::collect());
    let (lane, counts) = counted_transfer(&mut ranks, blocks());
    let bytes = u64::from(blocks()) * BLOCK_BYTES;
    println!("{allocator:?}, {bytes} bytes, {lane}: {counts:?}");
    assert_eq!(lane, expected);
    for counts in &counts {
        assert_eq!((counts.kernel_host_bytes, counts.copy_host_bytes), (0, counts.table_bytes));
        assert!(counts.most_blocks <= USUAL_SMS, "{counts:?}");
        assert_few_calls(counts, bytes);
    }
    let scattered = if lane == Lane::Staged { bytes } else { 0 };
    assert_eq!(counts.map(|counts| counts.bytes_on_devices), [bytes, scattered]);
    ranks[0].outcome("r");
    counted_transfer(&mut ranks, 64);
    match lane {
        Lane::Staged => assert_warned_once(&mut ranks[1], NO_IPC, "expandable segments"),
        _ => assert_eq!(warnings_of(&mut ranks[1], ""), [""; 0]),
    }
}

#[test]
fn a_reshard_between_plain_allocations_is_mapped() {
    a_reshard_stays_on_the_device(Allocator::Plain, Lane::Mapped);
}

#[test]
fn a_reshard_between_stream_ordered_allocations_is_staged() {
    a_reshard_stays_on_the_device(Allocator::StreamOrdered, Lane::Staged);
}

#[test]
fn a_reshard_between_tensors_that_span_several_mappings_is_staged() {
    a_reshard_stays_on_the_device(Allocator::Virtual, Lane::Staged);
}

#[test]
fn only_the_targets_allocator_decides_the_lane_and_any_size_stays_on_the_device() {
    use Allocator::{Plain, Virtual};
    for (allocators, expected) in
        [([Virtual, Plain], Lane::Mapped), ([Plain, Virtual], Lane::Staged)]
    {
        let mut ranks = allocators.map(|allocator| unforced(allocator, 4).start());
        assert_eq!(counted_transfer(&mut ranks, 1).0, expected);
    }
}

#[test]
fn a_pool_must_end_within_what_its_allocator_has_backed() {
    Side::new(Way::Packed).start().run(|local| {
        for allocator in [Allocator::StreamOrdered, Allocator::Virtual] {
            let (spec, memory) =
                (PoolSpec::new(32, BLOCK_TOKENS).device(0), Allocation::by(allocator, 0, 4 << 20));
            // SAFETY: the pool is never used, and is dropped before its memory.
            let register = |offset| unsafe {
                local
                    .engine()
                    .register(&spec, (), |plane| (memory.at(offset + plane.offset), plane.strides))
            };
            assert!(register(0).is_ok());
            assert!(matches!(register(16), Err(Error::Cuda(CudaError::WrongPointer { .. }))));
        }
    });
}

/// The counts of a deposit into the host tier, and of a delivery from it.
fn through_the_host_tier(side: Side, blocks: u32) -> [Counts; 2] {
    let store = Some(([0, blocks.into(), 0], "".into()));
    Side { store, ..side.slots(blocks + 1) }.start().with(blocks, |local, blocks| {
        let (filled, _) = (local.filled(0..blocks), driver::take_counts());
        assert_eq!(local.engine().deposit("d", filled).unwrap().wait().cause, None);
        let deposit = driver::take_counts();
        assert_eq!(
            local.engine().deliver("r", local.wanted(0..blocks)).unwrap().wait().cause,
            None
        );
        let delivery = driver::take_counts();
        local.assert_holds(0..blocks);
        [deposit, delivery]
    })
}

#[test]
fn one_launch_moves_many_blocks_of_the_host_tier() {
    let bytes = u64::from(blocks()) * BLOCK_BYTES;
    for counts in through_the_host_tier(Side::new(Way::Packed), blocks()) {
        println!("the host tier, {bytes} bytes: {counts:?}");
        assert_eq!((counts.kernel_host_bytes, counts.most_blocks), (bytes, 8));
        assert_few_calls(&counts, bytes);
    }
}

#[test]
fn with_copy_engines_no_kernel_crosses_pcie_and_none_takes_more_sms_than_allowed() {
    let side = |way| Side { copy_engines: true, gpu_sms: Some(3), ..Side::new(way).slots(65) };
    let mut all =
        through_the_host_tier(Side { layout: "hnd".into(), ..side(Way::Packed) }, 64).to_vec();
    for way in [Way::Packed, Way::BuiltInTcp] {
        all.extend(counted_transfer(&mut side(way).pair().into(), 64).1);
    }
    for counts in all {
        let payload = counts.copy_host_bytes - counts.table_bytes;
        assert_eq!(
            (counts.kernel_host_bytes, payload, counts.most_blocks),
            (0, 64 * BLOCK_BYTES, 3)
        );
    }
}

#[test]
fn over_tcp_each_launch_fills_or_empties_a_whole_pinned_buffer() {
    let (_, counts) =
        counted_transfer(&mut Side::new(Way::BuiltInTcp).slots(257).pair().into(), 256);
    for counts in counts {
        assert_eq!((counts.kernel_host_bytes, counts.launches), (256 * BLOCK_BYTES, 16));
    }
}

#[test]
fn a_gpu_that_is_not_there_or_no_sm_stops_an_engine_from_starting() {
    Side::new(Way::Packed).start().run(|local| {
        let start = |change: fn(Config) -> Config| {
            Engine::start(change(Config::new(local.engine().model().clone())))
        };
        assert!(start(|config| config.device(1)).is_ok());
        assert!(matches!(start(|it| it.device(2)), Err(Error::Cuda(CudaError::NoDevice { .. }))));
        assert!(matches!(start(|config| config.gpu_sms(0)), Err(Error::Config(_))));
    });
}
