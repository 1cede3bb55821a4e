// Stands in front of libucp, and appends a byte to the file in KVFERRY_TEST_PUTS for each put.
// It is linked with the real library, in which every other call is then found.

#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

typedef void *Put(void *, const void *, size_t, uint64_t, void *, const void *);

void *ucp_put_nbx(void *endpoint, const void *from, size_t len, uint64_t to, void *key,
                  const void *parameters) {
  int file = open(getenv("KVFERRY_TEST_PUTS"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  if (file < 0 || write(file, "", 1) != 1 || close(file)) abort();
  return ((Put *)dlsym(RTLD_NEXT, "ucp_put_nbx"))(endpoint, from, len, to, key, parameters);
}
