//! A stream, with the pinned memory that one launch on it needs.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use cudarc::driver::sys;

use super::table::{TABLE_BYTES, THREADS, Table};
use super::{CudaError, Device, STAGED_BYTES};
use crate::cuda::driver::finished;

/// A lower number is more urgent, and the driver clamps it. With this priority a copy need not wait
/// for a whole prefill.
const STREAM_PRIORITY: i32 = -100;

/// Each device's unused buffers, by its ordinal. They are never freed, since that would wait for
/// the whole device.
static IDLE: Mutex<BTreeMap<u32, Vec<StagingBuffer>>> = Mutex::new(BTreeMap::new());

fn with_idle<T>(device: &Device, change: impl FnOnce(&mut Vec<StagingBuffer>) -> T) -> T {
    change(IDLE.lock().unwrap_or_else(PoisonError::into_inner).entry(device.ordinal()).or_default())
}

#[derive(Debug)]
pub(super) struct StagingBuffer {
    stream: sys::CUstream,
    /// The buffer, and after it the table.
    pinned: *mut u8,
    pinned_on_device: u64,
    table_on_device: u64,
    pub(super) table: Table,
}

// SAFETY: the stream may be used from any thread (C2), and the memory is this staging buffer's
// alone.
unsafe impl Send for StagingBuffer {}

/// A staging buffer taken from the idle list. Dropping it waits for its stream, and puts it back.
pub(super) struct PooledBuffer {
    device: &'static Device,
    staging: Option<StagingBuffer>,
    running: bool,
}

impl Device {
    /// Makes sure that this many threads can copy at once without allocating, which may wait for
    /// the device, or find that the stack has filled it.
    pub fn reserve(&'static self, threads: usize) -> Result<(), CudaError> {
        (0..threads).map(|_| StagingBuffer::take(self)).collect::<Result<Vec<_>, _>>().map(drop)
    }
}

impl StagingBuffer {
    /// Takes an idle buffer, or makes one. Making one can wait for the device, so the engine's loop
    /// never calls this.
    pub(super) fn take(device: &'static Device) -> Result<PooledBuffer, CudaError> {
        let idle = with_idle(device, Vec::pop);
        Ok(PooledBuffer {
            device,
            staging: Some(idle.map_or_else(|| Self::new(device), Ok)?),
            running: false,
        })
    }

    fn new(device: &Device) -> Result<Self, CudaError> {
        let (mut stream, mut pinned, mut pinned_on_device, mut table_on_device) =
            (ptr::null_mut(), ptr::null_mut(), 0, 0);
        // It must not wait for the legacy default stream, nor make that wait.
        let unordered = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: each call writes one handle or address (C2). What a failure leaves is freed once.
        unsafe {
            device.call("allocate a table", || {
                sys::cuMemAlloc_v2(&raw mut table_on_device, TABLE_BYTES)
            })?;
            let rest = || {
                device.call("allocate a pinned buffer", || {
                    sys::cuMemHostAlloc(
                        &raw mut pinned,
                        STAGED_BYTES + TABLE_BYTES,
                        sys::CU_MEMHOSTALLOC_DEVICEMAP,
                    )
                })?;
                device.call("map a pinned buffer", || {
                    sys::cuMemHostGetDevicePointer_v2(&raw mut pinned_on_device, pinned, 0)
                })?;
                device.call("create a stream", || {
                    sys::cuStreamCreateWithPriority(&raw mut stream, unordered, STREAM_PRIORITY)
                })
            };
            if let Err(error) = { rest }() {
                let _ = device
                    .within(|| (sys::cuMemFree_v2(table_on_device), sys::cuMemFreeHost(pinned)));
                return Err(error);
            }
            pinned.cast::<u8>().write_bytes(0, STAGED_BYTES);
        }
        Ok(Self {
            stream,
            pinned: pinned.cast(),
            pinned_on_device,
            table_on_device,
            table: Table::new(),
        })
    }

    /// Where kernels find these bytes of the buffer.
    pub(super) fn on_device(&self, bytes: Range<usize>) -> Range<u64> {
        let address = |at: usize| self.pinned_on_device + at.min(STAGED_BYTES) as u64;
        address(bytes.start)..address(bytes.end)
    }
}

impl PooledBuffer {
    pub(super) fn device(&self) -> &'static Device {
        self.device
    }

    /// The pinned bytes. The slice is empty while a kernel may be using them (C4).
    pub(super) fn buffer(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is initialised, lives for ever, and is this staging buffer's alone
        // (C4).
        unsafe {
            slice::from_raw_parts_mut(self.pinned, if self.running { 0 } else { STAGED_BYTES })
        }
    }

    /// Starts the table's copies, and empties it. Even after an error, some may be running.
    ///
    /// # Safety
    /// The staging buffer must be idle (C4), and the table's regions must live until it is idle
    /// again (C3).
    pub(super) unsafe fn launch(&mut self) -> Result<(), CudaError> {
        if self.table.boxes.is_empty() {
            return Ok(());
        }
        self.running = true;
        let StagingBuffer { stream, pinned, table_on_device, ref table, .. } = **self;
        let ([x, y, z], [boxes, slots]) =
            (table.grid(), [size_of_val(&*table.boxes), size_of_val(&*table.slots)]);
        let mut addresses = [table_on_device, table_on_device + boxes as u64];
        let mut arguments =
            addresses.each_mut().map(|address| ptr::from_mut(address).cast::<c_void>());
        // SAFETY: a table fits in `TABLE_BYTES`, which no copy is reading (C4). The arguments are
        // those of `kvferry_copy`, and the driver copies them.
        let launched = unsafe {
            let staged = pinned.add(STAGED_BYTES);
            staged.copy_from_nonoverlapping(table.boxes.as_ptr().cast(), boxes);
            staged.add(boxes).copy_from_nonoverlapping(table.slots.as_ptr().cast(), slots);
            let upload =
                || sys::cuMemcpyHtoDAsync_v2(table_on_device, staged.cast(), boxes + slots, stream);
            let (kernel, arguments) = (self.device.kernel, arguments.as_mut_ptr());
            let launch = || {
                sys::cuLaunchKernel(
                    kernel,
                    x,
                    y,
                    z,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    ptr::null_mut(),
                )
            };
            self.device
                .call("upload a table", upload)
                .and_then(|()| self.device.call("launch a copy", launch))
        };
        self.table.clear();
        launched
    }

    /// Whether the stream has finished. This does not wait. After an error the context has failed,
    /// and runs nothing more.
    pub(super) fn is_idle(&mut self) -> Result<bool, CudaError> {
        if !self.running {
            return Ok(true);
        }
        // SAFETY: the stream lives for ever (C2).
        let answer = self.device.within(|| unsafe { sys::cuStreamQuery(self.stream) });
        let idle = answer.and_then(|answer| finished("finish a copy", answer));
        self.running = idle == Ok(false);
        idle
    }

    /// Blocks until the stream, and no other, has finished.
    pub(super) fn wait(&mut self) -> Result<(), CudaError> {
        if !std::mem::take(&mut self.running) {
            return Ok(());
        }
        // SAFETY: the stream lives for ever (C2).
        self.device.call("finish a copy", || unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    /// Clears a new allocation, and waits for that.
    pub(super) fn zero(mut self, address: u64, len: usize) -> Result<(), CudaError> {
        self.running = true;
        // SAFETY: the driver checks the range against its allocation (C2).
        self.device.call("clear device memory", || unsafe {
            sys::cuMemsetD8Async(address, 0, len, self.stream)
        })?;
        self.wait()
    }
}

impl Deref for PooledBuffer {
    type Target = StagingBuffer;

    fn deref(&self) -> &StagingBuffer {
        self.staging.as_ref().expect("it is taken only by `drop`")
    }
}

impl DerefMut for PooledBuffer {
    fn deref_mut(&mut self) -> &mut StagingBuffer {
        self.staging.as_mut().expect("it is taken only by `drop`")
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let _ = self.wait();
        self.table.clear();
        with_idle(self.device, |idle| idle.extend(self.staging.take()));
    }
}
