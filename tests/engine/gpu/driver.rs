//! What an application does with the driver itself, and the stand-in's controls. Only a rank's
//! process calls these.
//!
//! The unsafe code here rests on one rule, D1: each call has the signature in `cuda.h`, or in
//! `tests/cuda/stream.cc`, and its pointers are valid for as long as the driver uses them.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use kvferry::{CudaEvent, Pool};
use serde::{Deserialize, Serialize};

use crate::rank::KV;

type Handle = *mut c_void;

/// Far longer than an engine that ignored an event would take to move a few blocks.
const PREFILL_TIME: Duration = Duration::from_millis(300);
const NON_BLOCKING: u32 = 1;
const NO_TIMING: u32 = 2;
const GRANULE: u64 = 2 << 20;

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

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Allocator {
    /// `cuMemAlloc`.
    Plain,
    /// `cuMemAllocAsync`, as candle uses.
    StreamOrdered,
    /// `cuMemCreate` for each 2 MiB of a longer reservation, as PyTorch's expandable segments use.
    Virtual,
}

/// Device memory of the application's own.
pub(super) struct Allocation {
    allocator: Allocator,
    device: u32,
    address: u64,
    len: u64,
}

impl Allocation {
    pub(super) fn new(device: u32, len: u64) -> Self {
        Self::by(Allocator::Plain, device, len)
    }

    pub(super) fn by(allocator: Allocator, device: u32, len: u64) -> Self {
        let mut own = Self { allocator, device, address: 0, len };
        let address = &raw mut own.address;
        // SAFETY: D1.
        within(device, || unsafe {
            match allocator {
                Allocator::Plain => call!(cuMemAlloc_v2(address => *mut u64, len => u64)),
                Allocator::StreamOrdered => {
                    let stream = Stream::new();
                    call!(cuMemAllocAsync(address => *mut u64, len => u64, stream.0 => Handle));
                }
                Allocator::Virtual => {
                    let reserved = own.reserved();
                    call!(cuMemAddressReserve(address => *mut u64, reserved => u64, 0 => u64, 0 => u64, 0 => u64));
                    own.granules().for_each(|at| map_granule(device, at));
                }
            }
        });
        own
    }

    pub(super) fn at(&self, offset: u64) -> *mut u8 {
        ptr::with_exposed_provenance_mut((self.address + offset) as usize)
    }

    fn reserved(&self) -> u64 {
        self.len.next_multiple_of(GRANULE) + GRANULE
    }

    fn granules(&self) -> impl Iterator<Item = u64> {
        (self.address..self.address + self.len).step_by(GRANULE as usize)
    }
}

fn map_granule(device: u32, address: u64) {
    // These are a `CUmemAllocationProp` and a `CUmemAccessDesc`, for reads and writes on the device.
    let (properties, access, mut handle) =
        (Properties([1, 0, 1, device, 0, 0, 0, 0]), [1, device, 3], 0);
    #[repr(C, align(8))]
    struct Properties([u32; 8]);
    // SAFETY: D1.
    unsafe {
        call!(cuMemCreate(&raw mut handle => *mut u64, GRANULE => u64, properties.0.as_ptr() => *const u32, 0 => u64));
        call!(cuMemMap(address => u64, GRANULE => u64, 0 => u64, handle => u64, 0 => u64));
        call!(cuMemSetAccess(address => u64, GRANULE => u64, access.as_ptr() => *const u32, 1 => u64));
        call!(cuMemRelease(handle => u64));
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: D1.
        within(self.device, || unsafe {
            match self.allocator {
                Allocator::Plain => call!(cuMemFree_v2(self.address => u64)),
                Allocator::StreamOrdered => {
                    let stream = Stream::new();
                    call!(cuMemFreeAsync(self.address => u64, stream.0 => Handle));
                }
                Allocator::Virtual => {
                    self.granules().for_each(|at| call!(cuMemUnmap(at => u64, GRANULE => u64)));
                    call!(cuMemAddressFree(self.address => u64, self.reserved() => u64));
                }
            }
        });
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

/// The engine's next launch is refused with this code. With 700 it faults, and takes its context with it.
pub(super) fn fail_launch(code: u32) {
    // SAFETY: D1.
    unsafe { call!(standInFailLaunch(code => u32) -> ()) }
}

/// Leaves the first device this many free bytes, as a model that fills it would.
pub(super) fn take_memory_but(bytes: u64) {
    // SAFETY: D1.
    within(0, || unsafe { call!(standInTakeMemoryBut(bytes => u64) -> ()) });
}

/// The next kernel finds one bit of its source changed.
pub(super) fn damage() {
    // SAFETY: D1.
    unsafe { call!(standInDamage() -> ()) }
}

/// `Counts` in `tests/cuda/stand_in.h`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[repr(C)]
pub(super) struct Counts {
    pub(super) launches: u64,
    pub(super) copy_calls: u64,
    pub(super) bytes_on_devices: u64,
    pub(super) kernel_host_bytes: u64,
    pub(super) copy_host_bytes: u64,
    pub(super) table_bytes: u64,
    pub(super) most_blocks: u64,
}

/// What the process has asked of the GPU since the last call.
pub(super) fn take_counts() -> Counts {
    let mut counts = Counts::default();
    // SAFETY: D1.
    unsafe { call!(standInTakeCounts(&raw mut counts => *mut Counts) -> ()) };
    counts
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
