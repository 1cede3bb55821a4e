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
#define __global__ __attribute__((visibility("hidden")))
#define __launch_bounds__(threads)
#include "copy.cu"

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

static void run_kernel(Context *context, Dimensions grid, unsigned threads, Address boxes_at,
                       Address slots_at) {
  std::vector<std::shared_ptr<Memory>> touched;
  auto read = [&](Address address, size_t len) {
    return touched.emplace_back(reach(context, address, len))->at(address);
  };
  auto *listed = (const Box *)read(boxes_at, grid.y * sizeof(Box));
  std::vector<Box> boxes(listed, listed + grid.y);
  size_t pairs = 0;
  for (const Box &box : boxes) pairs = std::max(pairs, (size_t)box.first_pair + box.pairs);
  auto *slots = (const u32 *)read(slots_at, pairs * 2 * sizeof(u32));
  for (Box &box : boxes) {
    if (box.window_len == 0 || box.pairs == 0) continue;
    for (int side : {0, 1}) touched.push_back(translate(context, box, side, slots));
  }
  gridDim = grid;
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kvferry_copy(boxes.data(), slots);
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
                   Address **arguments, void **) {
  if (!function) return INVALID_HANDLE;
  TRY(check_context(function->context));
  auto within = [](unsigned count, unsigned most) { return count >= 1 && count <= most; };
  if (!within(x, INT32_MAX) || !within(y, UINT16_MAX) || !within(z, UINT16_MAX) ||
      !within(threads, THREADS) || threads_y != 1 || threads_z != 1) {
    return INVALID_VALUE;
  }
  return enqueue_kernel(stream, [=, boxes = *arguments[0], slots = *arguments[1]] {
    run_kernel(function->context, {x, y, z}, threads, boxes, slots);
  });
}
