// Gathers, scatters and copies boxes of strided runs. A dense buffer is just one more place.
//
// copy.ptx is this file compiled: `scripts/ptx` remakes it. `table.rs` fills in the boxes.

typedef unsigned long long u64;
typedef unsigned int u32;

#define THREADS 128
// Loads that each thread has in flight.
#define DEPTH 4

// Runs and windows are counted in units of `width` bytes, and strides in bytes.
struct Box {
  u64 bases[2];
  u64 strides[2][4];
  u64 slot_strides[2];
  u32 counts[4];
  u32 run;
  u32 width;
  u32 window_start;
  u32 window_len;
  // The box is copied once for each of these pairs of slots.
  u32 first_pair;
  u32 pairs;
};

struct alignas(16) Wide {
  u64 halves[2];
};

// Adds where the box's dense unit lies, on each side.
__device__ __forceinline__ void locate(const Box &box, u32 unit, u64 &from, u64 &to) {
  u32 rest = unit / box.run;
  u64 within = (u64)(unit - rest * box.run) * box.width;
  from += within;
  to += within;
#pragma unroll
  for (int axis = 3; axis >= 0; axis--) {
    if (rest == 0) break;
    // Most boxes have one axis, and so need no further division.
    u32 outer = rest < box.counts[axis] ? 0 : rest / box.counts[axis];
    u32 index = rest - outer * box.counts[axis];
    from += index * box.strides[0][axis];
    to += index * box.strides[1][axis];
    rest = outer;
  }
}

// Neighbouring threads take neighbouring units, so that their accesses coalesce.
template <typename Unit>
__device__ __forceinline__ void copy_box(const Box &box, const u32 *slots) {
  for (u32 pair = blockIdx.z; pair < box.pairs; pair += gridDim.z) {
    const u32 *slot = slots + 2 * (box.first_pair + pair);
    u64 source = box.bases[0] + slot[0] * box.slot_strides[0];
    u64 target = box.bases[1] + slot[1] * box.slot_strides[1];
    u32 first = blockIdx.x * (THREADS * DEPTH) + threadIdx.x;
    for (; first < box.window_len; first += gridDim.x * (THREADS * DEPTH)) {
      Unit values[DEPTH];
      u64 places[DEPTH];
#pragma unroll
      for (int step = 0; step < DEPTH; step++) {
        if (first + step * THREADS >= box.window_len) break;
        u64 from = source;
        places[step] = target;
        locate(box, box.window_start + first + step * THREADS, from, places[step]);
        values[step] = *(const Unit *)from;
      }
#pragma unroll
      for (int step = 0; step < DEPTH; step++) {
        if (first + step * THREADS >= box.window_len) break;
        *(Unit *)places[step] = values[step];
      }
    }
  }
}

// The grid's x runs along a box, y over the boxes, and z over a box's slots.
extern "C" __global__ void __launch_bounds__(THREADS)
    kvferry_copy(const Box *__restrict__ boxes, const u32 *__restrict__ slots) {
  const Box box = boxes[blockIdx.y];
  switch (box.width) {
    case 16: return copy_box<Wide>(box, slots);
    case 4: return copy_box<u32>(box, slots);
    case 2: return copy_box<unsigned short>(box, slots);
    default: return copy_box<unsigned char>(box, slots);
  }
}
