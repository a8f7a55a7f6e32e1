#include "base/disk.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Not by a flag on a duplicate, which would hold for `fd` too. */
int rq_fd_open_direct(int fd, const char *path)
{
    const int direct = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT | O_NONBLOCK);
    struct stat wanted, found;
    if (direct < 0 || (fstat(fd, &wanted) == 0 && fstat(direct, &found) == 0 &&
                       wanted.st_dev == found.st_dev && wanted.st_ino == found.st_ino))
        return direct;
    close(direct);
    return -1;
}

/* A file that is mostly holes is only the outline of one. */
bool rq_fd_is_in_memory(int fd)
{
    struct statfs system;
    struct stat file;
    return fstat(fd, &file) == 0 && file.st_blocks * S_BLKSIZE >= file.st_size / 2 &&
           fstatfs(fd, &system) == 0 &&
           (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}
