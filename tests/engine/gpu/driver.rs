//! What an application does with the driver itself, and the stand-in's controls. Only a rank's
//! process calls these.
//!
//! The unsafe code here rests on one rule, D1: each call has the signature in `cuda.h`, or in
//! `tests/cuda/stream.cc`, and its pointers are valid for as long as the driver uses them.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use kvferry::{CudaEvent, Pool};

use crate::rank::KV;

type Handle = *mut c_void;

/// Far longer than an engine that ignored an event would take to move a few blocks.
const PREFILL_TIME: Duration = Duration::from_millis(300);
const NON_BLOCKING: u32 = 1;
const NO_TIMING: u32 = 2;

macro_rules! call {
    ($name:ident($($value:expr => $kind:ty),*) -> $result:ty) => {{
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        let symbol = libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast());
        assert!(!library.is_null() && !symbol.is_null(), "no `{}`", stringify!($name));
        std::mem::transmute::<Handle, unsafe extern "C" fn($($kind),*) -> $result>(symbol)($($value),*)
    }};
    ($name:ident($($value:expr => $kind:ty),*)) => {
        assert_eq!(call!($name($($value => $kind),*) -> i32), 0, stringify!($name))
    };
}

/// The thread is left with no context, so that the library cannot lean on the test's.
fn within<T>(device: u32, work: impl FnOnce() -> T) -> T {
    let (mut handle, mut context) = (0, ptr::null_mut());
    // SAFETY: D1.
    unsafe {
        call!(cuInit(0 => u32));
        call!(cuDeviceGet(&raw mut handle => *mut i32, device => u32));
        call!(cuDevicePrimaryCtxRetain(&raw mut context => *mut Handle, handle => i32));
        call!(cuCtxPushCurrent_v2(context => Handle));
        let result = work();
        call!(cuCtxPopCurrent_v2(&raw mut context => *mut Handle));
        result
    }
}

/// Device memory of the application's own.
pub(super) struct Allocation(u32, u64);

impl Allocation {
    pub(super) fn new(device: u32, len: u64) -> Self {
        let mut address = 0;
        // SAFETY: D1.
        within(device, || unsafe {
            call!(cuMemAlloc_v2(&raw mut address => *mut u64, len => u64))
        });
        Self(device, address)
    }

    pub(super) fn at(&self, offset: u64) -> *mut u8 {
        ptr::with_exposed_provenance_mut((self.1 + offset) as usize)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: D1.
        within(self.0, || unsafe { call!(cuMemFree_v2(self.1 => u64)) });
    }
}

/// A stream of the application's own, on device 0.
pub(super) struct Stream(Handle);

struct EventOwner(usize);

impl Drop for EventOwner {
    fn drop(&mut self) {
        // SAFETY: D1.
        within(0, || unsafe { call!(cuEventDestroy_v2(self.0 => usize)) });
    }
}

impl Stream {
    pub(super) fn new() -> Self {
        let mut stream = ptr::null_mut();
        // SAFETY: D1.
        within(0, || unsafe {
            call!(cuStreamCreate(&raw mut stream => *mut Handle, NON_BLOCKING => u32));
        });
        Self(stream)
    }

    /// Stands for prefill: after a while, one layer of `to` becomes that of `from`. Both pools have
    /// the same spec, and must outlive the stream.
    pub(super) fn prefill(
        &self,
        [from, to]: [&Pool; 2],
        layers: std::ops::Range<u32>,
    ) -> CudaEvent {
        extern "C" fn compute(_: usize) {
            std::thread::sleep(PREFILL_TIME);
        }
        let mut event = 0;
        // SAFETY: D1, and the event is of device 0's primary context until its owner drops.
        unsafe {
            within(0, || {
                call!(cuLaunchHostFunc(self.0 => Handle, compute => extern "C" fn(usize), 0 => usize));
                for plane in to.planes().iter().filter(|plane| layers.contains(&plane.layer)) {
                    let [from, to] = [from, to]
                        .map(|pool| pool.address(KV, plane.layer, plane.part.name()).unwrap());
                    call!(cuMemcpyDtoDAsync_v2(
                        to => *mut u8, from => *mut u8, plane.extent() => u64, self.0 => Handle
                    ));
                }
                call!(cuEventCreate(&raw mut event => *mut usize, NO_TIMING => u32));
                call!(cuEventRecord(event => usize, self.0 => Handle));
            });
            CudaEvent::new(0, ptr::with_exposed_provenance_mut(event), EventOwner(event)).unwrap()
        }
    }

    /// Reads device memory whatever its slot's state, as only a test may.
    pub(super) fn peek(&self, address: usize) -> u64 {
        let mut word = 0;
        // SAFETY: D1, since a copy to pageable memory is over when the call returns.
        within(0, || unsafe {
            call!(cuMemcpyDtoHAsync_v2(
                &raw mut word => *mut u64, address => usize, 8 => usize, self.0 => Handle
            ));
        });
        word
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: D1.
        within(0, || unsafe {
            call!(cuStreamSynchronize(self.0 => Handle));
            call!(cuStreamDestroy_v2(self.0 => Handle));
        });
    }
}

/// Holds up, or lets go, what the engine's thread has put on its streams.
pub(super) fn stall(stalled: bool) {
    // SAFETY: D1.
    unsafe { call!(standInStall(stalled => bool) -> ()) }
}

/// Makes what the engine's thread puts on its streams run this late.
pub(super) fn delay(delay: Duration) {
    // SAFETY: D1.
    unsafe { call!(standInDelay(delay.as_micros() as u64 => u64) -> ()) }
}

/// The engine's next launch is refused, or else faults and takes its context with it.
pub(super) fn fail_launch(while_running: bool) {
    // SAFETY: D1.
    unsafe { call!(standInFailLaunch(while_running => bool) -> ()) }
}

/// The kernels that the engine's thread has launched.
pub(super) fn launches() -> u64 {
    // SAFETY: D1.
    unsafe { call!(standInLaunches() -> u64) }
}

/// The steps that are waiting or running, on all streams.
pub(super) fn unfinished() -> u64 {
    // SAFETY: D1.
    unsafe { call!(standInUnfinished() -> u64) }
}
