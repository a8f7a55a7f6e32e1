#include "base/disk.h"

#include <errno.h>
#include <unistd.h>

int rq_fd_read_at(void *out, int fd, uint64_t offset, size_t least, size_t most)
{
    for (size_t done = 0; done < least;) {
        const ssize_t got = pread(fd, (uint8_t *)out + done, most - done, (off_t)(offset + done));
        if (got == 0 || (got < 0 && errno != EINTR))
            return got ? errno : EIO;
        done += RQ_MAX(got, 0);
    }
    return 0;
}
