// Plain copies. Each reads its source only when its stream gets to it.

#include <vector>

#include "stand_in.h"

// Has the stream call `work` with where these bytes of device memory really are.
static Result enqueue_at(Stream *stream, Address address, size_t len,
                         std::function<void(char *)> work) {
  TRY(check_context());
  if (!find_memory(address, len)) return INVALID_VALUE;
  return enqueue(stream, [=, context = current()] {
    auto memory = reach(context, address, len);
    work(memory->at(address));
    memory->assert_live();
  });
}

API cuMemsetD8Async(Address to, unsigned char value, size_t len, Stream *stream) {
  return enqueue_at(stream, to, len, [=](char *bytes) { memset(bytes, value, len); });
}

API cuMemcpyDtoDAsync_v2(Address to, Address from, size_t len, Stream *stream) {
  counts.copy_calls++;
  counts.bytes_on_devices += len;
  if (!find_memory(from, len)) return INVALID_VALUE;
  return enqueue_at(stream, to, len, [=, context = current()](char *bytes) {
    memmove(bytes, reach(context, from, len)->at(from), len);
  });
}

// With pageable memory, the two calls below are not asynchronous.
API cuMemcpyHtoDAsync_v2(Address to, const char *from, size_t len, Stream *stream) {
  counts.copy_calls++;
  counts.copy_host_bytes += len;
  if (is_page_locked(from, len)) {
    return enqueue_at(stream, to, len, [=](char *bytes) { memcpy(bytes, from, len); });
  }
  may_block("a copy from pageable memory");
  std::vector<char> staged(from, from + len);
  return enqueue_at(stream, to, len, [=](char *bytes) { memcpy(bytes, staged.data(), len); });
}

API cuMemcpyDtoHAsync_v2(char *to, Address from, size_t len, Stream *stream) {
  counts.copy_calls++;
  counts.copy_host_bytes += len;
  TRY(enqueue_at(stream, from, len, [=](char *bytes) { memcpy(to, bytes, len); }));
  return is_page_locked(to, len) ? SUCCESS : cuStreamSynchronize(stream);
}
