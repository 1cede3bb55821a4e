// Gathers, scatters and copies boxes of strided runs. A dense buffer is just one more place.
//
// copy.ptx is this file compiled: `scripts/ptx` remakes it. `table.rs` fills in the boxes.

typedef unsigned long long u64;
typedef unsigned int u32;

// A team of threads copies one part of a box at a time, and a block has several teams.
#define THREADS 128
#define TEAMS 4
// Loads that each thread has in flight.
#define DEPTH 4
#define NO_SUM 0xffffffffu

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
  // The checksum that the window belongs to, and the bytes of that checksum which follow it.
  u32 sum;
  u32 bytes_after;
};

// Each box is cut into this many parts along its window, and this many over its slots.
struct Cuts {
  u32 along;
  u32 over_pairs;
};

struct alignas(16) Wide {
  u32 words[4];
};

// A CRC-32 is a remainder of polynomials, here with the lowest power in the highest bit. It is
// linear, so each thread sums its own units as if all others were zero, and the results are added.
__device__ constexpr u32 times_x(u32 value) { return value >> 1 ^ (value & 1 ? 0xedb88320u : 0); }

__device__ constexpr u32 multiply(u32 a, u32 b) {
  u32 product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= a >> 31 ? b : 0;
  return product;
}

struct Tables {
  // What the lowest byte of a remainder becomes after one more byte.
  u32 after_a_byte[256];
  // The factor for 2^n more bytes.
  u32 factors[32];

  __device__ constexpr Tables() : after_a_byte(), factors() {
    factors[0] = 1u << 23;
    for (u32 byte = 0; byte < 256; byte++) after_a_byte[byte] = multiply(factors[0], byte);
    for (int n = 1; n < 32; n++) factors[n] = multiply(factors[n - 1], factors[n - 1]);
  }
};

__device__ constexpr Tables TABLES;

__device__ __noinline__ u32 append_zeros(u32 sum, u32 bytes) {
  for (int n = 0; bytes && sum; n++, bytes >>= 1) {
    if (bytes & 1) sum = multiply(sum, TABLES.factors[n]);
  }
  return sum;
}

template <typename Word>
__device__ __forceinline__ u32 append(u32 sum, Word word) {
  sum ^= word;
  for (u32 byte = 0; byte < sizeof(Word); byte++) sum = sum >> 8 ^ TABLES.after_a_byte[sum & 255];
  return sum;
}

__device__ __forceinline__ u32 append(u32 sum, Wide unit) {
  for (u32 word : unit.words) sum = append(sum, word);
  return sum;
}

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
__device__ __forceinline__ void copy_part(const Box &box, const u32 *slots, u32 *sums, Cuts part,
                                          Cuts cuts) {
  // A box with a checksum has one pair of slots, so a thread's units only rise.
  u32 sum = 0, previous = 0;
  for (u32 pair = part.over_pairs; pair < box.pairs; pair += cuts.over_pairs) {
    const u32 *slot = slots + 2 * (box.first_pair + pair);
    u64 source = box.bases[0] + slot[0] * box.slot_strides[0];
    u64 target = box.bases[1] + slot[1] * box.slot_strides[1];
    u32 first = part.along * (THREADS * DEPTH) + threadIdx.x;
    for (; first < box.window_len; first += cuts.along * (THREADS * DEPTH)) {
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
        u32 unit = first + step * THREADS;
        if (unit >= box.window_len) break;
        *(Unit *)places[step] = values[step];
        if (box.sum == NO_SUM) continue;
        sum = append_zeros(sum, (unit - previous) * sizeof(Unit)) ^ append(0, values[step]);
        previous = unit;
      }
    }
  }
  if (sum == 0) return;
  u32 rest = (box.window_len - 1 - previous) * sizeof(Unit) + box.bytes_after;
  atomicXor(sums + box.sum, append_zeros(sum, rest));
}

// The launch has only as many blocks as it may take SMs, so each team loops over parts.
extern "C" __global__ void __launch_bounds__(THREADS * TEAMS)
    kvferry_copy(const Box *__restrict__ boxes, const u32 *__restrict__ slots, u32 *sums, u32 count,
                 Cuts cuts) {
  u32 parts = cuts.along * count * cuts.over_pairs;
  for (u32 index = blockIdx.x * TEAMS + threadIdx.y; index < parts; index += gridDim.x * TEAMS) {
    const Box box = boxes[index / cuts.along % count];
    Cuts part = {index % cuts.along, index / cuts.along / count};
    switch (box.width) {
      case 16: copy_part<Wide>(box, slots, sums, part, cuts); break;
      case 4: copy_part<u32>(box, slots, sums, part, cuts); break;
      case 2: copy_part<unsigned short>(box, slots, sums, part, cuts); break;
      default: copy_part<unsigned char>(box, slots, sums, part, cuts);
    }
  }
}
