//! The CUDA driver's calls that kvferry makes, found at run time.
//!
//! A result is a plain number here. Published bindings declare it as an enum, and a newer driver
//! returns codes that are outside that enum, which is undefined behaviour.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the calls are those of `cuda.h`")]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use kvferry_ucx_sys::libloading::os::unix::{Library, RTLD_LAZY};

pub(crate) const LIBRARY: &str = "libcuda.so.1";

/// A `CUresult`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Status(pub(crate) u32);

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
    pub(crate) const OUT_OF_MEMORY: Self = Self(2);
    pub(crate) const NOT_INITIALIZED: Self = Self(3);
    pub(crate) const NO_DEVICE: Self = Self(100);
    pub(crate) const NOT_READY: Self = Self(600);
}

/// A context, module, function, stream or event.
pub(crate) type Handle = *mut c_void;

pub(crate) const IPC_HANDLE_BYTES: usize = 64;

#[repr(C)]
pub(crate) struct IpcHandle(pub(crate) [u8; IPC_HANDLE_BYTES]);

/// The values of `CUpointer_attribute` that are asked for.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum PointerAttribute {
    Context = 1,
    MemoryType = 2,
    IsManaged = 8,
    DeviceOrdinal = 9,
    RangeStart = 11,
    RangeSize = 12,
    MemoryPool = 17,
}

pub(crate) const MEMORY_TYPE_DEVICE: u64 = 2;
pub(crate) const ATTRIBUTE_MULTIPROCESSOR_COUNT: u32 = 16;
pub(crate) const CAPTURE_MODE_RELAXED: u32 = 2;
pub(crate) const STREAM_NON_BLOCKING: u32 = 1;
pub(crate) const IPC_LAZY_ENABLE_PEER_ACCESS: u32 = 1;
/// These two have the same values for `cuMemHostAlloc` and `cuMemHostRegister`.
pub(crate) const HOST_PORTABLE: u32 = 1;
pub(crate) const HOST_DEVICE_MAP: u32 = 2;

static CALLS: OnceLock<Option<Calls>> = OnceLock::new();

/// Loads the driver's library, and returns whether it is there. That does not start the driver.
pub(crate) fn load() -> bool {
    // SAFETY: the driver's initialisers are sound to run, and it is never unloaded.
    let open = || unsafe { Library::open(Some(LIBRARY), RTLD_LAZY | libc::RTLD_NODELETE) };
    CALLS.get_or_init(|| Calls::find(&open().ok()?)).is_some()
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        struct Calls {
            $($name: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        impl Calls {
            fn find(library: &Library) -> Option<Self> {
                // SAFETY: each signature is that of `cuda.h`, and the library is never unloaded.
                Some(unsafe { Self { $($name: *library.get(stringify!($name).as_bytes()).ok()?,)* } })
            }
        }

        $(
            /// # Safety
            /// As the driver documents the call. Before [`load`], it fails and does nothing.
            pub(crate) unsafe fn $name($($argument: $type),*) -> Status {
                let Some(Some(calls)) = CALLS.get() else { return Status::NOT_INITIALIZED };
                // SAFETY: the caller keeps the call's rules.
                unsafe { (calls.$name)($($argument),*) }
            }
        )*
    };
}

calls! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuGetErrorName(status: Status, name: *mut *const c_char);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGet(device: *mut i32, ordinal: u32);
    cuDeviceGetName(name: *mut u8, len: i32, device: i32);
    cuDeviceGetPCIBusId(id: *mut u8, len: i32, device: i32);
    cuDeviceGetAttribute(value: *mut u32, attribute: u32, device: i32);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    cuCtxGetDevice(device: *mut i32);
    cuCtxSetCurrent(context: Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    cuModuleLoadData(module: *mut Handle, image: *const u8);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(
        function: Handle, blocks_x: u32, blocks_y: u32, blocks_z: u32, threads_x: u32,
        threads_y: u32, threads_z: u32, shared_bytes: u32, stream: Handle,
        arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: i32);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuEventQuery(event: Handle);
    cuMemAlloc_v2(address: *mut u64, len: usize);
    cuMemFree_v2(address: u64);
    cuMemsetD8Async(address: u64, value: u8, len: usize, stream: Handle);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: Handle);
    cuMemHostAlloc(start: *mut *mut u8, len: usize, flags: u32);
    cuMemFreeHost(start: *mut u8);
    cuMemHostRegister_v2(start: *mut u8, len: usize, flags: u32);
    cuMemHostUnregister(start: *mut u8);
    cuMemHostGetDevicePointer_v2(address: *mut u64, start: *mut u8, flags: u32);
    cuPointerGetAttribute(value: *mut u64, attribute: PointerAttribute, address: u64);
    cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: u32);
    cuIpcCloseMemHandle(address: u64);
}
