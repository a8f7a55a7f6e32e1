/* Notices when a mapped file is written to or cut short, which changes the bytes under its reader.
 *
 * To read past a mapped file's new end raises SIGBUS. While any file is watched, a handler gives
 * such a reader zeros instead, and passes every other SIGBUS to the handler before it. So whatever
 * is computed from a mapping must be checked before it is shown or saved. */
#ifndef RQ_BASE_WATCH_H
#define RQ_BASE_WATCH_H

#include <sys/stat.h>

#include "base/error.h"

/* `data` maps all of `fd`, as `info` described it. The watch takes `fd` if it succeeds. */
rq_status rq_watch_begin(const void *data, int fd, const struct stat *info, const char *path,
                         rq_error *err);
/* These two accept memory that is not watched. */
void rq_watch_end(const void *data);
/* Fails if the file's size or time of modification has changed, or a read of it has failed, and
 * from then on. To rename it, delete it or put another under its name changes nothing. */
rq_status rq_watch_check(const void *data, rq_error *err);
/* The same for every file that the process has mapped. */
rq_status rq_watch_check_all(rq_error *err);

/* Where a byte of a mapping lies in its file. It lasts as long as the mapping. */
typedef struct {
    const char *path; /* NULL for memory that is not watched */
    int fd;
    uint64_t offset;
} rq_file_place;

rq_file_place rq_watch_locate(const void *data);

/* Brings the pages of these bytes into memory, by reading from each. */
void rq_file_touch(const uint8_t *data, size_t size);
/* Drops the pages that lie wholly within these bytes of a watched file from the process and, unless
 * another maps them, from the system's cache. They stay readable. Does nothing for other memory. */
void rq_file_evict(const uint8_t *data, size_t size);

#endif
