//! A stream, with the pinned memory that one launch on it needs.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use super::table::{Dense, TABLE_BYTES, TEAMS, THREADS, Table};
use super::transfers::{DEVICE_BUFFER_BYTES, Transfer};
use super::{CopyOptions, CudaError, Device, STAGED_BYTES};
use crate::cuda::driver::{check, finished};
use crate::cuda::sys;
use crate::memory::Checksum;

/// A lower number is more urgent, and the driver clamps it. With this priority a copy need not wait
/// for a whole prefill.
const STREAM_PRIORITY: i32 = -100;

/// The unused buffers, by their device's ordinal and by whether they serve copy engines. They are
/// never freed, since that would wait for the whole device.
static IDLE: Mutex<BTreeMap<(u32, bool), Vec<StagingBuffer>>> = Mutex::new(BTreeMap::new());

fn with_idle<T>(
    (device, options): (&Device, CopyOptions),
    change: impl FnOnce(&mut Vec<StagingBuffer>) -> T,
) -> T {
    let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
    change(idle.entry((device.ordinal(), options.copy_engines)).or_default())
}

#[derive(Debug)]
pub(super) struct StagingBuffer {
    stream: sys::Handle,
    /// The buffer, and after it the table.
    pinned: *mut u8,
    pinned_on_device: u64,
    /// The table, and after it any buffer for the copy engines.
    table_on_device: u64,
    pub(super) table: Table,
}

// SAFETY: the stream may be used from any thread (C2), and the memory is this staging buffer's
// alone.
unsafe impl Send for StagingBuffer {}

/// A staging buffer taken from the idle list. Dropping it waits for its stream, and puts it back.
pub(super) struct PooledBuffer {
    device: &'static Device,
    pub(super) options: CopyOptions,
    staging: Option<StagingBuffer>,
    running: bool,
    /// Where in the table the last launch left its checksums, and the bytes that each covers.
    sums: (usize, Vec<usize>),
}

impl Device {
    /// Makes sure that this many threads can copy at once without allocating, which may wait for
    /// the device, or find that the stack has filled it.
    pub fn reserve(&'static self, threads: usize, options: CopyOptions) -> Result<(), CudaError> {
        (0..threads)
            .map(|_| StagingBuffer::take(self, options))
            .collect::<Result<Vec<_>, _>>()
            .map(drop)
    }
}

impl StagingBuffer {
    /// Takes an idle buffer, or makes one. Making one can wait for the device, so the engine's loop
    /// never calls this.
    pub(super) fn take(
        device: &'static Device,
        options: CopyOptions,
    ) -> Result<PooledBuffer, CudaError> {
        let buffer_bytes = if options.copy_engines { DEVICE_BUFFER_BYTES } else { 0 };
        let idle = with_idle((device, options), Vec::pop);
        let staging = Some(idle.map_or_else(|| Self::new(device, buffer_bytes), Ok)?);
        Ok(PooledBuffer { device, options, staging, running: false, sums: Default::default() })
    }

    fn new(device: &Device, buffer_bytes: usize) -> Result<Self, CudaError> {
        let (mut stream, mut pinned, mut pinned_on_device, mut table_on_device) =
            (ptr::null_mut(), ptr::null_mut(), 0, 0);
        // It must not wait for the legacy default stream, nor make that wait.
        let unordered = sys::STREAM_NON_BLOCKING;
        // SAFETY: each call writes one handle or address (C2). What a failure leaves is freed once.
        unsafe {
            device.call("allocate a table", || {
                sys::cuMemAlloc_v2(&raw mut table_on_device, TABLE_BYTES + buffer_bytes)
            })?;
            let rest = || {
                device.call("allocate a pinned buffer", || {
                    sys::cuMemHostAlloc(
                        &raw mut pinned,
                        STAGED_BYTES + TABLE_BYTES,
                        sys::HOST_DEVICE_MAP,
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
            pinned.write_bytes(0, STAGED_BYTES + TABLE_BYTES);
        }
        let buffer = table_on_device + TABLE_BYTES as u64;
        let table = Table::new(buffer..buffer + buffer_bytes as u64);
        Ok(Self { stream, pinned, pinned_on_device, table_on_device, table })
    }

    /// Some bytes of the pinned buffer.
    pub(super) fn dense(&self, bytes: Range<usize>) -> Dense {
        let [start, end] = [bytes.start, bytes.end].map(|at| at.min(STAGED_BYTES) as u64);
        let addresses = self.pinned_on_device + start..self.pinned_on_device + end;
        Dense { addresses, host: Some(self.pinned.expose_provenance() as u64 + start) }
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
        let table_bytes = size_of_val(&*self.table.boxes) + size_of_val(&*self.table.slots);
        self.sums = (table_bytes, self.table.sums.clone());
        self.running = !self.table.boxes.is_empty();
        let blocks = self.options.blocks(self.device.sms, self.table.crosses_pcie);
        // SAFETY: the caller keeps C3 and C4, and the device's context is current (C2).
        let enqueue = || unsafe { self.enqueue(self.device.kernel, blocks) };
        let launched = if self.running { self.device.within(enqueue).flatten() } else { Ok(()) };
        self.table.clear();
        launched
    }

    /// The checksums of the last launch, in the table's order. Call it once that has succeeded.
    pub(super) fn take_sums(&mut self) -> Vec<Checksum> {
        let (start, lengths) = std::mem::take(&mut self.sums);
        let results = self.pinned.wrapping_add(STAGED_BYTES + start).cast::<u32>();
        let sum = |(index, len)| {
            let mut sum = Checksum::new();
            if len > 0 {
                // SAFETY: the result is in the table's pinned memory, which is aligned and idle (C4).
                let remainder = unsafe { results.add(index).read() };
                // The kernel leaves out the inversions at a CRC's start and end.
                sum = Checksum::new_with_initial(!0);
                sum.combine(&Checksum::new_with_initial_len(!remainder, len as u64));
            }
            sum
        };
        lengths.into_iter().filter(|_| !self.running).enumerate().map(sum).collect()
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

impl StagingBuffer {
    /// # Safety
    /// As for [`PooledBuffer::launch`], with the device's context current.
    unsafe fn enqueue(&self, kernel: sys::Handle, most_blocks: u32) -> Result<(), CudaError> {
        let Self { stream, table_on_device: table_at, ref table, .. } = *self;
        let [boxes, slots, sums] = [
            size_of_val(&*table.boxes),
            size_of_val(&*table.slots),
            table.sums.len() * size_of::<u32>(),
        ];
        let ((blocks, mut cuts), mut count) = (table.grid(most_blocks), table.boxes.len() as u32);
        let [mut boxes_at, mut slots_at, mut sums_at] =
            [0, boxes, boxes + slots].map(|offset| table_at + offset as u64);
        let mut arguments: [*mut c_void; 5] = [
            (&raw mut boxes_at).cast(),
            (&raw mut slots_at).cast(),
            (&raw mut sums_at).cast(),
            (&raw mut count).cast(),
            (&raw mut cuts).cast(),
        ];
        let on_host =
            |transfer: &Transfer| ptr::with_exposed_provenance_mut(transfer.host as usize);
        let [before, after] = &table.transfers.lists;
        // SAFETY: a table fits in `TABLE_BYTES`, which no copy is using (C4). The arguments are those
        // of `kvferry_copy`, and the driver copies them. A transfer covers only a checked window (C3).
        unsafe {
            let staged = self.pinned.add(STAGED_BYTES);
            staged.copy_from_nonoverlapping(table.boxes.as_ptr().cast(), boxes);
            staged.add(boxes).copy_from_nonoverlapping(table.slots.as_ptr().cast(), slots);
            staged.add(boxes + slots).write_bytes(0, sums);
            let uploaded =
                sys::cuMemcpyHtoDAsync_v2(table_at, staged, boxes + slots + sums, stream);
            check("upload a table", uploaded)?;
            for it in before {
                let copied =
                    sys::cuMemcpyHtoDAsync_v2(it.device, on_host(it), it.len as usize, stream);
                check("copy to the device", copied)?;
            }
            let (arguments, none) = (arguments.as_mut_ptr(), ptr::null_mut());
            let launched = sys::cuLaunchKernel(
                kernel, blocks, 1, 1, THREADS, TEAMS, 1, 0, stream, arguments, none,
            );
            check("launch a copy", launched)?;
            for it in after {
                let copied =
                    sys::cuMemcpyDtoHAsync_v2(on_host(it), it.device, it.len as usize, stream);
                check("copy from the device", copied)?;
            }
            if sums > 0 {
                let results = staged.add(boxes + slots);
                check(
                    "fetch checksums",
                    sys::cuMemcpyDtoHAsync_v2(results, sums_at, sums, stream),
                )?;
            }
        }
        Ok(())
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
        with_idle((self.device, self.options), |idle| idle.extend(self.staging.take()));
    }
}
