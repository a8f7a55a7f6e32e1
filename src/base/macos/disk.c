#include "base/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Not by a flag on a duplicate, which would hold for `fd` too. */
int rq_fd_open_direct(int fd, const char *path)
{
    const int direct = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat wanted, found;
    if (direct < 0 ||
        (fstat(fd, &wanted) == 0 && fstat(direct, &found) == 0 && wanted.st_dev == found.st_dev &&
         wanted.st_ino == found.st_ino && fcntl(direct, F_NOCACHE, 1) == 0))
        return direct;
    close(direct);
    return -1;
}

/* A RAM disk looks like any other. */
bool rq_fd_is_in_memory(int fd)
{
    (void)fd;
    return false;
}
