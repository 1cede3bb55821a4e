// Devices, contexts and errors.

#include <sys/prctl.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "stand_in.h"

Counts counts;
static Context contexts[] = {{0}, {1}};
static std::atomic<int> visible_devices{0};
static thread_local std::vector<Context *> context_stack;

void die(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("stand-in CUDA driver: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  abort();
}

// Reads the counts, and sets them to zero.
extern "C" void standInTakeCounts(uint64_t *taken) {
  for (auto *count : {&counts.launches, &counts.copy_calls, &counts.bytes_on_devices,
                      &counts.kernel_host_bytes, &counts.copy_host_bytes, &counts.table_bytes,
                      &counts.most_blocks}) {
    *taken++ = count->exchange(0);
  }
}

bool is_started() { return visible_devices > 0; }

bool on_engine_thread() {
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  return strcmp(name, "kvferry-engine") == 0;
}

void may_block(const char *call) {
  if (on_engine_thread()) die("%s can block, and the engine's thread called it", call);
}

Context *current() { return context_stack.empty() ? nullptr : context_stack.back(); }

Result check_context(const Context *owner) {
  if (!is_started()) return NOT_INITIALIZED;
  if (!current()) return INVALID_CONTEXT;
  if (owner && owner != current()) return INVALID_HANDLE;
  return current()->fault;
}

static Result check_device(int device) {
  if (!is_started()) return NOT_INITIALIZED;
  return device >= 0 && device < visible_devices ? SUCCESS : INVALID_DEVICE;
}

// Of CUDA_VISIBLE_DEVICES, only the empty list is understood.
API cuInit(unsigned flags) {
  if (flags) return INVALID_VALUE;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return NO_DEVICE;
  visible_devices = std::size(contexts);
  return SUCCESS;
}

API cuDriverGetVersion(int *version) {
  *version = 12000;
  return SUCCESS;
}

API cuDeviceGetCount(int *count) {
  if (!is_started()) return NOT_INITIALIZED;
  *count = visible_devices;
  return SUCCESS;
}

API cuDeviceGet(int *device, int ordinal) {
  TRY(check_device(ordinal));
  *device = ordinal;
  return SUCCESS;
}

API cuDeviceGetName(char *name, int len, int device) {
  TRY(check_device(device));
  snprintf(name, len, "stand-in, not a GPU");
  return SUCCESS;
}

API cuDevicePrimaryCtxRetain(Context **context, int device) {
  TRY(check_device(device));
  *context = &contexts[device];
  return SUCCESS;
}

API cuCtxPushCurrent_v2(Context *context) {
  if (!context) return INVALID_CONTEXT;
  context_stack.push_back(context);
  return SUCCESS;
}

API cuCtxPopCurrent_v2(Context **context) {
  if (!current()) return INVALID_CONTEXT;
  if (context) *context = current();
  context_stack.pop_back();
  return SUCCESS;
}

API cuThreadExchangeStreamCaptureMode(int *mode) {
  static thread_local int own = 0;
  std::swap(own, *mode);
  return SUCCESS;
}

API cuDeviceGetPCIBusId(char *id, int len, int device) {
  TRY(check_device(device));
  snprintf(id, len, "FFFF:%02X:00.0", 0xA0 + device);
  return SUCCESS;
}

API cuCtxGetDevice(int *device) {
  TRY(check_context());
  *device = current()->ordinal;
  return SUCCESS;
}

// It has 64 SMs, and no optional feature.
API cuDeviceGetAttribute(int *value, int attribute, int) {
  const int MULTIPROCESSOR_COUNT = 16;
  *value = attribute == MULTIPROCESSOR_COUNT ? 64 : 0;
  return SUCCESS;
}

API cuCtxSetCurrent(Context *context) {
  if (current()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
  return SUCCESS;
}

API cuCtxSynchronize() { die("the whole device was synchronised"); }

API cuGetErrorName(Result result, const char **name) {
#define NAME(error) \
  case error: *name = "CUDA_ERROR_" #error; return SUCCESS
  switch (result) {
    case SUCCESS: *name = "CUDA_SUCCESS"; return SUCCESS;
    NAME(INVALID_VALUE);
    NAME(OUT_OF_MEMORY);
    NAME(NOT_INITIALIZED);
    NAME(NO_DEVICE);
    NAME(INVALID_DEVICE);
    NAME(INVALID_CONTEXT);
    NAME(INVALID_PTX);
    NAME(INVALID_HANDLE);
    NAME(NOT_FOUND);
    NAME(NOT_READY);
    NAME(ILLEGAL_ADDRESS);
    NAME(LAUNCH_OUT_OF_RESOURCES);
    NAME(HOST_MEMORY_ALREADY_REGISTERED);
    NAME(HOST_MEMORY_NOT_REGISTERED);
    NAME(FROM_A_LATER_DRIVER);
  }
  *name = nullptr;
  return INVALID_VALUE;
}
