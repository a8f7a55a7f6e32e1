/* Reading parts of a file that is far larger than memory. */
#ifndef RQ_BASE_DISK_H
#define RQ_BASE_DISK_H

#include "base/common.h"

/* A direct read's offset, size and buffer are all multiples of this. */
enum { RQ_DISK_BLOCK = 4096 };

/* Opens the file of `fd` again, for reads that pass by the system's cache. -1 if its file system
 * has none, or if `path` no longer names it. */
int rq_fd_open_direct(int fd, const char *path);
/* Whether the file lies in RAM and nowhere else, as on tmpfs. */
bool rq_fd_is_in_memory(int fd);

/* Reads at least `least` bytes, and at most `most`. Returns 0 or an errno, which is EIO if the file
 * ends too soon. */
int rq_fd_read_at(void *out, int fd, uint64_t offset, size_t least, size_t most);

#endif
