//! What is wrong with a device or a pointer comes back as a typed error.

use kvferry::{CudaError, Engine, Error, Lane, Pool, PoolSpec, StoreConfig};

use super::driver::Allocation;
use super::side::Side;
use super::{real_driver, stand_in};
use crate::process::Process;
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, Local, Setup, Way};

fn spec() -> PoolSpec {
    PoolSpec::new(4, BLOCK_TOKENS)
}

#[track_caller]
fn refusal<T: std::fmt::Debug>(result: Result<T, Error>) -> CudaError {
    match result {
        Err(Error::Cuda(error)) => error,
        other => panic!("{other:?}"),
    }
}

fn with_device_tier(device: u32, bytes: u64) -> Result<Engine, Error> {
    let store = StoreConfig::new(BLOCK_TOKENS).device(device, bytes);
    Engine::start(Setup::new(Way::BuiltInTcp).config().store(store))
}

#[test]
fn without_a_driver_only_host_memory_works() {
    // A machine's own driver cannot be hidden, but its devices can.
    let mut process = Process::spawn(&[], &[("CUDA_VISIBLE_DEVICES", "")]);
    process.run(|_| {
        let engine = Engine::start(Setup::new(Way::BuiltInTcp).config()).unwrap();
        for error in
            [refusal(engine.allocate(&spec().device(0))), refusal(with_device_tier(0, BLOCK_BYTES))]
        {
            let hidden = real_driver::host_has_driver()
                && matches!(error, CudaError::NoDevice { count: 0, .. });
            assert!(hidden || matches!(error, CudaError::NoDriver(_)), "{error}");
        }
        assert_eq!(engine.allocate(&spec()).unwrap().device(), None);
    });
}

#[test]
fn a_device_that_is_not_there_is_named() {
    for (visible, count) in [("", 0), ("0,1", 2)] {
        let variables =
            [("LD_LIBRARY_PATH", &**stand_in::LIBRARY_PATH), ("CUDA_VISIBLE_DEVICES", visible)];
        Process::spawn(&[], &variables).with(count, |_, shown: u32| {
            let engine = Engine::start(Setup::new(Way::BuiltInTcp).config()).unwrap();
            for error in [
                refusal(engine.allocate(&spec().device(2))),
                refusal(with_device_tier(2, BLOCK_BYTES)),
            ] {
                assert!(
                    matches!(error, CudaError::NoDevice { device: 2, count, .. } if count == shown),
                    "{error}"
                );
            }
        });
    }
}

#[test]
fn a_pointer_must_be_in_the_memory_that_the_spec_names() {
    fn register(local: &Local, spec: &PoolSpec, base: *mut u8) -> Result<Pool, Error> {
        // SAFETY: the pool is never used, and is dropped before its memory.
        unsafe {
            local.engine().register(spec, (), |plane| {
                (base.wrapping_add(plane.offset as usize), plane.strides)
            })
        }
    }
    Side::new(Way::Packed).start().run(|local| {
        let (device, mut host) = (Allocation::new(0, 4 * BLOCK_BYTES), vec![0; 4 * BLOCK_BYTES as usize]);
        for (spec, base, words) in [
            (spec().device(0), host.as_mut_ptr(), "is not in device memory"),
            (spec(), device.at(0), "is in device memory"),
            (spec().device(1), device.at(0), "is on device 0, not 1"),
            (spec().device(0), device.at(16), "is followed by fewer than"),
        ] {
            let error = refusal(register(local, &spec, base));
            assert!(matches!(&error, CudaError::WrongPointer { problem, .. } if problem.contains(words)), "{error}");
        }
        assert_eq!(register(local, &spec().device(0), device.at(0)).unwrap().device(), Some(0));
    });
}

#[test]
fn a_full_device_refuses_a_pool_or_a_tier_and_still_works() {
    /// Twice what the stand-in has.
    const BLOCKS: u32 = 1 << 16;
    let (mut source, mut target) = Side::new(Way::Mapped).pair();
    target.run(|local| {
        for error in [
            refusal(local.engine().allocate(&PoolSpec::new(BLOCKS, BLOCK_TOKENS).device(0))),
            refusal(with_device_tier(0, u64::from(BLOCKS) * BLOCK_BYTES)),
        ] {
            assert!(matches!(error, CudaError::OutOfMemory(_)), "{error}");
        }
    });
    source.offer("r", 0..4);
    assert_eq!(target.fetch("r", &[source.address], 0..4).ways[0].0, Lane::Mapped);
    target.assert_holds_only(0..4);
}
