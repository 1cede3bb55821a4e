// Runs the real kernel's source on the host, over a launch's whole grid.

#include <algorithm>
#include <string>
#include <vector>

#include "stand_in.h"

struct Dimensions {
  unsigned x, y, z;
};

// The default model would cost a call at each use.
static thread_local Dimensions gridDim __attribute__((tls_model("initial-exec")));
static thread_local Dimensions blockIdx __attribute__((tls_model("initial-exec")));
static thread_local Dimensions threadIdx __attribute__((tls_model("initial-exec")));

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define atomicXor(address, value) __atomic_fetch_xor(address, value, __ATOMIC_RELAXED)
#define __global__ __attribute__((visibility("hidden")))
#define __launch_bounds__(threads)
#include "copy.cu"
// The standard headers use this name too.
#undef __noinline__

static const std::string KERNEL = "kvferry_copy";

// It also serves as its one function.
struct Module {
  Context *context;
};

// Points one side of a box at the real bytes, once all that it touches is known to be in them.
// The base itself says nothing, since a dense side's may lie before its buffer.
static std::shared_ptr<Memory> translate(Context *context, Box &box, int side, const u32 *slots) {
  u64 lowest = ~0ull, highest = 0, end = (u64)box.window_start + box.window_len;
  for (u64 unit = box.window_start; unit < end;) {
    u64 places[2] = {box.bases[0], box.bases[1]};
    u64 units = std::min(end - unit, box.run - unit % box.run);
    locate(box, unit, places[0], places[1]);
    lowest = std::min(lowest, places[side]);
    highest = std::max(highest, places[side] + units * box.width);
    unit += units;
  }
  u32 first_slot = ~0u, last_slot = 0;
  for (u32 pair = box.first_pair; pair < box.first_pair + box.pairs; pair++) {
    first_slot = std::min(first_slot, slots[2 * pair + side]);
    last_slot = std::max(last_slot, slots[2 * pair + side]);
  }
  lowest += first_slot * box.slot_strides[side];
  highest += last_slot * box.slot_strides[side];
  auto memory = reach(context, lowest, highest - lowest);
  box.bases[side] += (u64)memory->bytes - memory->start;
  return memory;
}

static std::atomic<bool> damages_next{false};

// The next kernel finds one bit of its source changed, as faulty memory or a faulty link might.
extern "C" void standInDamage() { damages_next = true; }

struct Arguments {
  Address boxes, slots, sums;
  u32 count;
  Cuts cuts;
};

static void run_kernel(Context *context, unsigned blocks, Arguments arguments) {
  std::vector<std::shared_ptr<Memory>> touched;
  auto read = [&](Address address, size_t len) {
    return touched.emplace_back(reach(context, address, len))->at(address);
  };
  auto *listed = (const Box *)read(arguments.boxes, arguments.count * sizeof(Box));
  std::vector<Box> boxes(listed, listed + arguments.count);
  size_t pairs = 0, sum_count = 0;
  for (const Box &box : boxes) {
    pairs = std::max(pairs, (size_t)box.first_pair + box.pairs);
    if (box.sum != NO_SUM) sum_count = std::max(sum_count, (size_t)box.sum + 1);
  }
  auto *sums = (u32 *)read(arguments.sums, sum_count * sizeof(u32));
  counts.table_bytes += arguments.sums - arguments.boxes;
  auto *slots = (const u32 *)read(arguments.slots, pairs * 2 * sizeof(u32));
  for (Box &box : boxes) {
    if (box.window_len == 0 || box.pairs == 0) continue;
    bool on_host = false;
    for (int side : {0, 1}) {
      on_host |= touched.emplace_back(translate(context, box, side, slots))->is_on_host();
    }
    u64 bytes = (u64)box.window_len * box.width * box.pairs;
    (on_host ? counts.kernel_host_bytes : counts.bytes_on_devices) += bytes;
  }
  if (damages_next.exchange(false)) {
    u64 from = boxes[0].bases[0], to = 0;
    locate(boxes[0], boxes[0].window_start, from, to);
    *(char *)from ^= 1;
  }
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (threadIdx.y = 0; threadIdx.y < TEAMS; threadIdx.y++) {
      for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
        kvferry_copy(boxes.data(), slots, sums, arguments.count, arguments.cuts);
      }
    }
  }
  for (auto &memory : touched) memory->assert_live();
}

API cuModuleLoadData(Module **module, const char *ptx) {
  may_block(__func__);
  TRY(check_context());
  if (!strstr(ptx, (".entry " + KERNEL + "(").c_str())) return INVALID_PTX;
  *module = new Module{current()};
  return SUCCESS;
}

API cuModuleGetFunction(Module **function, Module *module, const char *name) {
  TRY(check_context(module->context));
  if (name != KERNEL) return NOT_FOUND;
  *function = module;
  return SUCCESS;
}

API cuLaunchKernel(Module *function, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned, Stream *stream,
                   void **given, void **) {
  if (!function) return INVALID_HANDLE;
  TRY(check_context(function->context));
  if (x == 0 || y != 1 || z != 1 || threads != THREADS || threads_y != TEAMS || threads_z != 1) {
    return INVALID_VALUE;
  }
  Arguments arguments = {*(Address *)given[0], *(Address *)given[1], *(Address *)given[2],
                         *(u32 *)given[3], *(Cuts *)given[4]};
  counts.launches++;
  uint64_t most = counts.most_blocks;
  while (most < x && !counts.most_blocks.compare_exchange_weak(most, x)) continue;
  return enqueue_kernel(stream, [=] { run_kernel(function->context, x, arguments); });
}
