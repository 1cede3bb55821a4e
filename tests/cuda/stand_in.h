// A stand-in for NVIDIA's libcuda, for tests on machines that have no GPU.
//
// It follows the driver's documentation, and takes every liberty that it gives: device addresses
// fault on the host, and streams run late. What a GPU would let pass as silent corruption or a
// stall, it answers by aborting. A test steers it with the `standIn*` calls in stream.cc.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>

using Address = unsigned long long;

enum Result {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  LAUNCH_OUT_OF_RESOURCES = 701,
  HOST_MEMORY_ALREADY_REGISTERED = 712,
  HOST_MEMORY_NOT_REGISTERED = 713,
  // No driver has this code yet.
  FROM_A_LATER_DRIVER = 987,
};

#define API extern "C" Result
#define TRY(call) \
  if (Result failure = (call)) return failure

// A device's primary context.
struct Context {
  int ordinal;
  // Once a kernel has faulted, every call in the context fails.
  std::atomic<Result> fault{SUCCESS};
  std::atomic<size_t> allocated{0};
};

[[noreturn]] void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool is_started();
bool on_engine_thread();
// Aborts on the engine's thread.
void may_block(const char *call);
// Null if the thread has none.
Context *current();
// Whether the thread has a working context, and if `owner` is given, that one.
Result check_context(const Context *owner = nullptr);

// A range of addresses that the driver knows.
struct Memory {
  // The first three come from cuMemAlloc, cuMemAllocAsync and cuMemAddressReserve.
  enum Kind { DEVICE, POOLED, MAPPED, IMPORTED, PINNED, REGISTERED } kind;
  Context *context;
  Address start;
  size_t len;
  // Where the bytes really are.
  char *bytes;
  // For device memory: the file behind it, and a flag in that file which importers also see.
  int file = -1;
  std::atomic<bool> *freed_by_owner = nullptr;
  Address exported_as[2] = {};
  int opens = 1;
  // For a reservation: each part that has been mapped, and whether the device has access to it.
  std::map<Address, std::pair<size_t, bool>> mappings{};
  std::atomic<bool> released{false};

  char *at(Address address) const { return bytes + (address - start); }
  bool is_on_host() const { return kind == PINNED || kind == REGISTERED; }
  bool has_mapped(Address address, size_t len, bool with_access) const;
  void assert_live() const;
  ~Memory();
};

// Null unless one range holds all of these bytes.
std::shared_ptr<Memory> find_memory(Address address, size_t len);
// As `find_memory`, for work that is running. It aborts where a GPU would fault.
std::shared_ptr<Memory> reach(const Context *context, Address address, size_t len);
bool is_page_locked(const void *host, size_t len);

// What the process has asked of the GPU so far. `tests/engine/gpu/driver.rs` has the same fields.
struct Counts {
  std::atomic<uint64_t> launches, copy_calls;
  // What kernels and copy calls have moved between two places on devices, and to or from the host.
  std::atomic<uint64_t> bytes_on_devices, kernel_host_bytes, copy_host_bytes;
  // The part of the last that was kernels' lists of boxes.
  std::atomic<uint64_t> table_bytes;
  std::atomic<uint64_t> most_blocks;
};
extern Counts counts;

struct Stream;
// Runs `work` later, on the stream's thread.
Result enqueue(Stream *stream, std::function<void()> work);
Result enqueue_kernel(Stream *stream, std::function<void()> work);
API cuStreamSynchronize(Stream *stream);
