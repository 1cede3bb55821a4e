//! The same cases in device memory, where the stand-in driver runs `copy.cu` over each launch's grid.

use std::process::Command;
use std::{env, thread};

use kvferry_transports::memory::cuda::{
    CopyOptions, Device, PinnedBuffer, Repeated, copy_repeated, download,
};
use kvferry_transports::memory::{AXES, Checksum, Direction, Place, Strided, add_to_checksum};

use super::{Coverage, Way, check_seed, region_of, seeds, whole};

const INSIDE: &str = "KVFERRY_TEST_ORACLE_HAS_DRIVER";
/// The bytes that the kernel can move in one access.
const WIDTHS: [usize; 4] = [1, 2, 4, 16];
/// The threads spend most of their time waiting for streams.
const THREADS: usize = 8;

#[test]
fn the_kernel_moves_what_a_naive_copy_would() {
    if env::var_os(INSIDE).is_none() {
        return run_again_with_the_stand_in();
    }
    let ways = [Way::Copy, Way::Pack, Way::Kernel];
    let device = Some(Device::open(0).unwrap());
    check_a_launch_that_outgrows_its_grid(device);
    (0..40).for_each(|seed| check_sums(device, seed));
    let check_share = |share| -> Coverage {
        let own = seeds().skip(share).step_by(THREADS);
        own.flat_map(|seed| check_seed(seed, device, &ways)).collect()
    };
    let alignments: Coverage = thread::scope(|scope| {
        let threads: [_; THREADS] =
            std::array::from_fn(|share| scope.spawn(move || check_share(share)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    // A few cases that are picked to repeat a failure need not cover everything.
    if env::var_os("KVFERRY_TEST_CASES").is_none() {
        for wanted in ways.into_iter().flat_map(|way| WIDTHS.map(|width| (way, width))) {
            assert!(alignments.contains(&wanted), "no case has {wanted:?}");
        }
    }
}

/// No drawn case is large enough for a team to loop, along a box or over its slots.
fn check_a_launch_that_outgrows_its_grid(device: Option<&'static Device>) {
    let (boxes, run, slots) = (Repeated::LIMITS.0, 601, 6);
    let slot_bytes = boxes * run;
    let mut bytes = vec![0; slot_bytes * slots as usize];
    let to = region_of(&bytes, device);
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    let nth_box = |index| {
        let place = Place { offset: index * run, ..Place::default() };
        (Strided::new(run, [1; AXES], [place; 2]), [slot_bytes; 2])
    };
    let repeated = Repeated {
        boxes: (0..boxes).map(nth_box).collect(),
        slots: (0..slots).map(|slot| [slot, slots - 1 - slot]).collect(),
    };
    copy_repeated([&region_of(&bytes, device), &to], &repeated).unwrap();
    let mut landed = Vec::new();
    download(&to, &whole(bytes.len()), &mut landed).unwrap();
    assert!(landed.chunks(slot_bytes).eq(bytes.chunks(slot_bytes).rev()), "wrong bytes");
}

/// The kernel's checksums are the host's, at every width and wherever a window is cut.
fn check_sums(device: Option<&'static Device>, seed: u64) {
    let (mut rng, width) = (fastrand::Rng::with_seed(seed), WIDTHS[seed as usize % WIDTHS.len()]);
    let mut bytes = vec![0; 1 << 20];
    rng.fill(&mut bytes);
    let options = CopyOptions { sms: Some(rng.u32(1..4)), copy_engines: rng.bool() };
    let region = region_of(&bytes, device).with_copy_options(options);
    let mut draw = |index: usize| {
        let (run, count) = (rng.usize(1..100) * width, rng.usize(1..60));
        let place = Place { span: 0, offset: index << 17, strides: [0, 0, 0, run + width] };
        let mut edges = [(); 2].map(|()| rng.usize(..=run * count / width) * width);
        edges.sort_unstable();
        Strided { window: edges[0]..edges[1], ..Strided::new(run, [1, 1, 1, count], [place]) }
    };
    let boxes = Vec::from_iter((0..8).map(&mut draw));
    let (parts, mut pinned) =
        ([&boxes[..3], &[], &boxes[3..]], PinnedBuffer::for_region(&region).unwrap());
    let expected = parts.map(|part| {
        let mut sum = Checksum::new();
        add_to_checksum(&mut sum, &region_of(&bytes, None), part).unwrap();
        sum.finalize()
    });
    for direction in [Direction::Gather, Direction::Scatter] {
        let sums = pinned.copy(direction, &region, parts, true).unwrap();
        assert!(
            sums.into_iter().map(Checksum::finalize).eq(expected),
            "seed {seed}, {direction:?}"
        );
    }
}

/// The loader reads its search path only when a process starts.
fn run_again_with_the_stand_in() {
    let driver = tempfile::tempdir().unwrap();
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cuda/build");
    assert!(Command::new(build).arg(driver.path()).status().unwrap().success());
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env("LD_LIBRARY_PATH", driver.path())
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let said = [output.stdout, output.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    assert!(output.status.success() && said.contains(" 1 passed"), "{}: {said}", output.status);
}
