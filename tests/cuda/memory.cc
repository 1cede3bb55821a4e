// Device memory from each allocator, page-locked host memory, and sharing between processes.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <mutex>

#include "stand_in.h"

static const size_t DEVICE_BYTES = size_t{4} << 30;
// The start of a device allocation's file holds `freed_by_owner`.
static const size_t HEADER = 4096;
static const size_t GRANULE = 2 << 20;
static const int GARBAGE = 0xCD;

static std::recursive_mutex memory_lock;
// Never destroyed, since streams may run while the process exits.
static auto &ranges = *new std::map<Address, std::shared_ptr<Memory>>;

struct IpcHandle {
  Address process, start, len, file, unused[4];
};

// These addresses are never given back, so that a stale one cannot come to mean something else.
static Address reserve_faulting(size_t len) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *start = mmap(nullptr, len + HEADER + GRANULE, PROT_NONE, flags, -1, 0);
  if (start == MAP_FAILED) die("no addresses are left");
  return ((Address)start + GRANULE - 1) / GRANULE * GRANULE;
}

static Memory &add_range(Memory::Kind kind, Address start, size_t len, void *bytes) {
  std::lock_guard guard(memory_lock);
  ranges[start].reset(new Memory{kind, current(), start, len, (char *)bytes});
  return *ranges[start];
}

static Memory &map_file(Memory::Kind kind, int file, size_t len) {
  void *alias = mmap(nullptr, HEADER + len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (alias == MAP_FAILED) die("%zu bytes cannot be mapped", len);
  Memory &memory = add_range(kind, reserve_faulting(len), len, (char *)alias + HEADER);
  memory.file = file;
  memory.freed_by_owner = (std::atomic<bool> *)alias;
  return memory;
}

static Memory &new_file(Memory::Kind kind, size_t len) {
  int file = memfd_create("stand-in-device", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, HEADER + len)) die("%zu bytes cannot be allocated", len);
  return map_file(kind, file, len);
}

static Result allocate(Memory::Kind kind, Address *address, size_t len) {
  TRY(check_context());
  if (len == 0) return INVALID_VALUE;
  std::lock_guard guard(memory_lock);
  if (len > DEVICE_BYTES - current()->allocated) return OUT_OF_MEMORY;
  current()->allocated += len;
  Memory &memory = new_file(kind, len);
  memset(memory.bytes, GARBAGE, len);
  *address = memory.start;
  return SUCCESS;
}

static std::shared_ptr<Memory> find_first(const std::function<bool(const Memory &)> &matches) {
  std::lock_guard guard(memory_lock);
  for (auto &[start, memory] : ranges) {
    if (matches(*memory)) return memory;
  }
  return nullptr;
}

static std::shared_ptr<Memory> find_host(const void *host, size_t len) {
  return find_first([=](const Memory &it) {
    return it.file < 0 && host >= it.bytes && (const char *)host + len <= it.bytes + it.len;
  });
}

// A real driver often waits for the device here. It does not promise to, so this one never does.
static Result release(const char *call, Memory::Kind kind, std::shared_ptr<Memory> memory) {
  may_block(call);
  TRY(check_context());
  if (!memory || memory->kind != kind) return INVALID_VALUE;
  std::lock_guard guard(memory_lock);
  if (--memory->opens > 0) return SUCCESS;
  if (kind == Memory::DEVICE || kind == Memory::POOLED) {
    *memory->freed_by_owner = true;
    memory->context->allocated -= memory->len;
  }
  memory->released = true;
  ranges.erase(memory->start);
  return SUCCESS;
}

static std::shared_ptr<Memory> starting_at(Address address) {
  auto memory = find_memory(address, 1);
  return memory && memory->start == address ? memory : nullptr;
}

Memory::~Memory() {
  if (kind == PINNED) munmap(bytes, len);
  if (file < 0) return;
  munmap(bytes - HEADER, HEADER + len);
  close(file);
}

void Memory::assert_live() const {
  if (released) die("a stream touched %#llx, which was freed or unmapped", start);
  if (freed_by_owner && *freed_by_owner) die("a stream touched %#llx, which its owner freed", start);
}

bool Memory::has_mapped(Address address, size_t len, bool with_access) const {
  std::lock_guard guard(memory_lock);
  for (Address end = address + len; kind == MAPPED && address < end;) {
    auto after = mappings.upper_bound(address);
    if (after == mappings.begin()) return false;
    auto [first, part] = *std::prev(after);
    if (address >= first + part.first || (with_access && !part.second)) return false;
    address = first + part.first;
  }
  return true;
}

std::shared_ptr<Memory> find_memory(Address address, size_t len) {
  std::lock_guard guard(memory_lock);
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  auto memory = std::prev(after)->second;
  return len <= memory->len && address - memory->start <= memory->len - len ? memory : nullptr;
}

std::shared_ptr<Memory> reach(const Context *context, Address address, size_t len) {
  auto memory = find_memory(address, len);
  if (!memory || !memory->has_mapped(address, len, true)) {
    die("a stream touched %zu bytes at %#llx, which are freed or unmapped", len, address);
  }
  if (memory->file >= 0 && memory->context != context) {
    die("device %d touched %#llx, which is another device's", context->ordinal, address);
  }
  memory->assert_live();
  return memory;
}

bool is_page_locked(const void *host, size_t len) { return find_host(host, len) != nullptr; }

extern "C" void standInTakeMemoryBut(size_t len) { current()->allocated = DEVICE_BYTES - len; }

API cuMemAlloc_v2(Address *address, size_t len) {
  may_block(__func__);
  return allocate(Memory::DEVICE, address, len);
}

API cuMemFree_v2(Address address) { return release(__func__, Memory::DEVICE, starting_at(address)); }

API cuMemAllocAsync(Address *address, size_t len, Stream *) {
  return allocate(Memory::POOLED, address, len);
}

API cuMemFreeAsync(Address address, Stream *) {
  return release(__func__, Memory::POOLED, starting_at(address));
}

API cuMemAddressReserve(Address *address, size_t len, size_t, Address, unsigned long long) {
  TRY(check_context());
  if (len == 0 || len % GRANULE) return INVALID_VALUE;
  *address = new_file(Memory::MAPPED, len).start;
  return SUCCESS;
}

API cuMemAddressFree(Address address, size_t) {
  auto memory = starting_at(address);
  if (!memory || !memory->mappings.empty()) return INVALID_VALUE;
  return release(__func__, Memory::MAPPED, memory);
}

// A handle is only its size, since the bytes belong to the reservation that it is mapped into.
API cuMemCreate(Address *handle, size_t len, const void *, unsigned long long) {
  *handle = len;
  return len == 0 || len % GRANULE ? INVALID_VALUE : check_context();
}

API cuMemRelease(Address) { return check_context(); }

API cuMemMap(Address address, size_t len, size_t offset, Address handle, unsigned long long) {
  std::lock_guard guard(memory_lock);
  auto memory = find_memory(address, len);
  if (!memory || memory->kind != Memory::MAPPED || address % GRANULE || offset || len != handle ||
      memory->has_mapped(address, 1, false)) {
    return INVALID_VALUE;
  }
  memory->mappings[address] = {len, false};
  memset(memory->at(address), GARBAGE, len);
  return SUCCESS;
}

API cuMemSetAccess(Address address, size_t len, const void *, size_t) {
  std::lock_guard guard(memory_lock);
  auto memory = find_memory(address, len);
  if (!memory || memory->kind != Memory::MAPPED || !memory->has_mapped(address, len, false)) {
    return INVALID_VALUE;
  }
  for (auto &[first, part] : memory->mappings) part.second |= first - address < len;
  return SUCCESS;
}

API cuMemUnmap(Address address, size_t len) {
  std::lock_guard guard(memory_lock);
  auto memory = find_memory(address, len);
  return memory && memory->mappings.erase(address) ? SUCCESS : INVALID_VALUE;
}

API cuMemHostAlloc(void **host, size_t len, unsigned) {
  may_block(__func__);
  TRY(check_context());
  void *bytes = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (bytes == MAP_FAILED) return OUT_OF_MEMORY;
  *host = add_range(Memory::PINNED, (Address)bytes, len, bytes).bytes;
  return SUCCESS;
}

API cuMemFreeHost(void *host) {
  return release(__func__, Memory::PINNED, starting_at((Address)host));
}

// Kernels get another address for it than the host's, as they may on a real device.
API cuMemHostRegister_v2(void *host, size_t len, unsigned) {
  may_block(__func__);
  TRY(check_context());
  if (!host || len == 0) return INVALID_VALUE;
  auto overlaps = [=](const Memory &it) {
    return host < it.bytes + it.len && it.bytes < (char *)host + len;
  };
  if (find_first(overlaps)) return HOST_MEMORY_ALREADY_REGISTERED;
  add_range(Memory::REGISTERED, reserve_faulting(len) + (Address)host % HEADER, len, host);
  return SUCCESS;
}

API cuMemHostUnregister(void *host) {
  auto memory = find_host(host, 1);
  if (!memory || memory->bytes != host) return HOST_MEMORY_NOT_REGISTERED;
  return release(__func__, Memory::REGISTERED, memory);
}

API cuMemHostGetDevicePointer_v2(Address *address, void *host, unsigned flags) {
  TRY(check_context());
  auto memory = find_host(host, 1);
  if (!memory || flags) return INVALID_VALUE;
  *address = memory->start + ((char *)host - memory->bytes);
  return SUCCESS;
}

API cuPointerGetAttribute(void *value, int attribute, Address address) {
  enum { CONTEXT = 1, MEMORY_TYPE = 2, IS_MANAGED = 8, ORDINAL = 9, START = 11, SIZE = 12 };
  const int POOL = 17;
  enum { ON_HOST = 1, ON_DEVICE = 2 };
  if (!is_started()) return NOT_INITIALIZED;
  auto memory = find_memory(address, 1);
  if (!memory) memory = find_host((void *)address, 1);
  if (!memory || !memory->has_mapped(address, 1, false)) return INVALID_VALUE;
  // Memory of the two newer allocators belongs to no context. A mapping's range is its reservation.
  bool is_pooled = memory->kind == Memory::POOLED;
  bool has_context = !is_pooled && memory->kind != Memory::MAPPED;
  switch (attribute) {
    case CONTEXT: *(Context **)value = has_context ? memory->context : nullptr; break;
    case POOL: *(void **)value = is_pooled ? memory->context : nullptr; break;
    case MEMORY_TYPE: *(unsigned *)value = memory->file < 0 ? ON_HOST : ON_DEVICE; break;
    case IS_MANAGED: *(unsigned *)value = 0; break;
    case ORDINAL: *(int *)value = memory->context->ordinal; break;
    case START: *(Address *)value = memory->start; break;
    case SIZE: *(size_t *)value = memory->len; break;
    default: die("pointer attribute %d is not imitated", attribute);
  }
  return SUCCESS;
}

// It refuses the memory of the two newer allocators.
API cuIpcGetMemHandle(IpcHandle *handle, Address address) {
  TRY(check_context());
  auto memory = starting_at(address);
  if (!memory || memory->kind != Memory::DEVICE) return INVALID_VALUE;
  *handle = {(Address)getpid(), memory->start, memory->len, (Address)memory->file, {}};
  return SUCCESS;
}

API cuIpcOpenMemHandle_v2(Address *address, IpcHandle handle, unsigned) {
  may_block(__func__);
  TRY(check_context());
  if (handle.process == (Address)getpid()) return INVALID_CONTEXT;
  std::lock_guard guard(memory_lock);
  auto known = find_first([&](const Memory &it) {
    return it.context == current() && it.exported_as[0] == handle.process &&
           it.exported_as[1] == handle.start;
  });
  if (known) {
    known->opens++;
    *address = known->start;
    return SUCCESS;
  }
  char path[64];
  snprintf(path, sizeof path, "/proc/%llu/fd/%llu", handle.process, handle.file);
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0) return INVALID_HANDLE;
  if ((Address)lseek(file, 0, SEEK_END) != HEADER + handle.len) {
    close(file);
    return INVALID_HANDLE;
  }
  Memory &memory = map_file(Memory::IMPORTED, file, handle.len);
  memory.exported_as[0] = handle.process;
  memory.exported_as[1] = handle.start;
  *address = memory.start;
  return SUCCESS;
}

API cuIpcCloseMemHandle(Address address) {
  return release(__func__, Memory::IMPORTED, starting_at(address));
}
