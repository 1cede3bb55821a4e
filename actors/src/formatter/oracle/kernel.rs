//! The same cases in device memory, where the stand-in driver runs `copy.cu` over each launch's grid.

use std::process::Command;
use std::{env, thread};

use kvferry_transports::memory::cuda::Device;

use super::{Coverage, Way, check_seed, seeds};

const INSIDE: &str = "KVFERRY_TEST_ORACLE_HAS_DRIVER";
/// The bytes that the kernel can move in one access.
const WIDTHS: [usize; 4] = [1, 2, 4, 16];
/// They spend most of their time waiting for streams.
const THREADS: usize = 8;

#[test]
fn the_kernel_moves_what_a_naive_copy_would() {
    if env::var_os(INSIDE).is_none() {
        return run_again_with_the_stand_in();
    }
    let ways = [Way::Copy, Way::Pack, Way::Sweep];
    let device = Some(Device::open(0).unwrap());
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
