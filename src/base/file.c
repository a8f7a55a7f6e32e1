#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/os.h"
#include "base/watch.h"

/* A text file is a prompt, a corpus or a model's JSON; none comes near this. */
#define MAX_TEXT_BYTES ((size_t)1 << 30)
enum { READ_STEP = 1 << 16, MAX_LFS_POINTER_BYTES = 1024, HUGE_PAGE = 2 << 20 };

#define fail_errno(err, verb, path)                                                                \
    rq_fail((err), RQ_ERR_IO, "cannot %s %s: %s", (verb), (path), strerror(errno))

static bool starts_with(const void *data, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(data, prefix, strlen(prefix)) == 0;
}

static rq_status refuse_lfs_pointer(const void *data, size_t size, const char *path, rq_error *err)
{
    if (size > MAX_LFS_POINTER_BYTES || !starts_with(data, size, "version https://git-lfs."))
        return RQ_OK;
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                   path);
}

static rq_status map_descriptor(rq_mapping *out, int fd, const char *path, rq_error *err)
{
    struct stat info;
    if (fstat(fd, &info) != 0)
        return fail_errno(err, "read", path);
    if (!S_ISREG(info.st_mode))
        return rq_fail(err, RQ_ERR_IO, "%s is not a regular file", path);
    if (info.st_size == 0)
        return RQ_OK;
    const void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED)
        return fail_errno(err, "map", path);
    *out = (rq_mapping){data, (size_t)info.st_size};
    return rq_watch_begin(data, fd, &info, path, err);
}

rq_status rq_file_map(rq_mapping *out, const char *path, rq_error *err)
{
    *out = (rq_mapping){0};
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not block */
    if (fd < 0)
        return fail_errno(err, "open", path);
    rq_status status = map_descriptor(out, fd, path, err);
    if (status == RQ_OK && out->data)
        status = refuse_lfs_pointer(out->data, out->size, path, err);
    else
        close(fd);
    if (status != RQ_OK)
        rq_file_unmap(out);
    return status;
}

void rq_file_unmap(rq_mapping *mapping)
{
    if (mapping->data) {
        rq_watch_end(mapping->data);
        munmap((void *)mapping->data, mapping->size);
    }
    *mapping = (rq_mapping){0};
}

/* Touching one byte may map the whole huge page that caches it, so whole ones are released. */
void rq_file_release(rq_mapping mapping, const uint8_t *data, size_t size)
{
    const size_t offset = (uintptr_t)data - (uintptr_t)mapping.data;
    if (offset >= mapping.size)
        return;
    const size_t first = offset / HUGE_PAGE * HUGE_PAGE;
    const size_t end = RQ_MIN(RQ_ROUND_UP(offset + size, HUGE_PAGE), mapping.size);
    rq_memory_advise(mapping.data + first, end - first, RQ_ADVISE_RELEASE);
}

/* One call maps the pages faster than a fault for each would. It is only a hint. */
void rq_file_copy(uint8_t *to, const uint8_t *from, size_t size)
{
    const size_t offset = (uintptr_t)from % getpagesize();
    rq_memory_advise(from - offset, offset + size, RQ_ADVISE_MAP_NOW);
    memcpy(to, from, size);
}

static rq_status read_to_end(rq_buffer *out, int fd, const char *name, rq_error *err)
{
    for (;;) {
        const size_t held = out->size;
        char *space = rq_buffer_extend(out, READ_STEP);
        if (!space)
            return rq_fail_memory(err);
        const ssize_t got = read(fd, space, READ_STEP);
        if (got < 0 && errno != EINTR)
            return fail_errno(err, "read", name);
        rq_buffer_truncate(out, held + (size_t)RQ_MAX(got, 0));
        if (got == 0)
            return refuse_lfs_pointer(out->data, out->size, name, err);
        if (out->size > MAX_TEXT_BYTES)
            return rq_fail(err, RQ_ERR_ARGUMENT, "%s is over the limit of 1 GiB of text", name);
    }
}

static rq_status tidy_text(rq_buffer *text, const char *name, rq_error *err)
{
    static const char bom[] = "\xEF\xBB\xBF";
    if (starts_with(text->data, text->size, "\xFF\xFE") ||
        starts_with(text->data, text->size, "\xFE\xFF"))
        return rq_fail(err, RQ_ERR_FORMAT, "%s is UTF-16 or UTF-32; save it as UTF-8", name);
    size_t kept = 0;
    for (size_t i = starts_with(text->data, text->size, bom) ? strlen(bom) : 0; i < text->size; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n')
            text->data[kept++] = text->data[i];
    rq_buffer_truncate(text, kept);
    return RQ_OK;
}

rq_status rq_file_read_text(rq_buffer *out, const char *path, rq_error *err)
{
    *out = (rq_buffer){0};
    const char *name = path ? path : "standard input";
    const int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : STDIN_FILENO;
    if (fd < 0)
        return fail_errno(err, "open", name);
    rq_status status = read_to_end(out, fd, name, err);
    if (path)
        close(fd);
    if (status == RQ_OK)
        status = tidy_text(out, name, err);
    if (status != RQ_OK)
        rq_buffer_free(out);
    return status;
}

bool rq_is_file(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

bool rq_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool rq_is_same_file(const char *a, const char *b)
{
    struct stat first;
    struct stat second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

rq_status rq_make_folder(const char *path, rq_error *err)
{
    rq_path above = rq_path_format("%s/", path);
    for (char *slash = strchr(above.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!rq_is_folder(above.text) && mkdir(above.text, ACCESSPERMS) != 0)
            return fail_errno(err, "make the folder", above.text);
        *slash = '/';
    }
    return RQ_OK;
}

static int compare_entries(const struct dirent **left, const struct dirent **right)
{
    return rq_compare_numbered((*left)->d_name, (*right)->d_name);
}

rq_status rq_folder_list(rq_buffer *out, const char *folder, const char *pattern, rq_error *err)
{
    *out = (rq_buffer){0};
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, NULL, compare_entries);
    if (count < 0)
        return fail_errno(err, "list", folder);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (fnmatch(pattern, name, FNM_PERIOD | FNM_CASEFOLD) == 0)
            rq_buffer_append(out, name, strlen(name) + 1);
        free(entries[i]);
    }
    free(entries);
    return out->failed ? rq_fail_memory(err) : RQ_OK;
}

rq_path rq_path_format(const char *format, ...)
{
    rq_path path;
    va_list args;
    va_start(args, format);
    vsnprintf(path.text, sizeof path.text, format, args);
    va_end(args);
    return path;
}

rq_path rq_path_parent(const char *path)
{
    rq_path copy = rq_path_format("%s", path);
    return rq_path_format("%s", dirname(copy.text));
}

bool rq_path_is_inside(const char *name)
{
    return name[0] != '\0' && name[0] != '/' && strlen(name) < RQ_PATH_MAX / 2 &&
           !strstr(rq_path_format("/%s/", name).text, "/../");
}

rq_status rq_output_open(rq_output *out, const char *path, bool resume, rq_error *err)
{
    *out = (rq_output){-1, rq_path_format("%s", path), rq_path_format("%s.partial", path)};
    if (access(path, F_OK) == 0 && !rq_is_file(path))
        return rq_fail(err, RQ_ERR_ARGUMENT, "%s is a folder or a device; name a file", path);
    const int fd = open(out->partial.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, DEFFILEMODE);
    if (fd < 0)
        return fail_errno(err, "write", path);
    rq_status status = RQ_OK;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        status = rq_fail(err, RQ_ERR_IO, "another process is writing %s; let it finish", path);
    else if (!resume && ftruncate(fd, 0) != 0)
        status = fail_errno(err, "write", path);
    if (status == RQ_OK)
        out->fd = fd;
    else
        close(fd);
    return status;
}

rq_status rq_output_write(const rq_output *output, uint64_t offset, const void *data, size_t size,
                          rq_error *err)
{
    for (size_t done = 0; done < size;) {
        const ssize_t wrote =
            pwrite(output->fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (wrote < 0 && errno != EINTR)
            return fail_errno(err, "write", output->path.text);
        done += (size_t)RQ_MAX(wrote, 0);
    }
    return RQ_OK;
}

rq_status rq_output_commit(rq_output *output, uint64_t size, rq_error *err)
{
    RQ_TRY(rq_watch_check_all(err));
    if (ftruncate(output->fd, (off_t)size) != 0 || fsync(output->fd) != 0 ||
        rename(output->partial.text, output->path.text) != 0)
        return fail_errno(err, "write", output->path.text);
    rq_output_close(output, true);
    return RQ_OK;
}

void rq_output_close(rq_output *output, bool keep)
{
    if (output->fd < 0)
        return;
    if (!keep)
        unlink(output->partial.text);
    close(output->fd);
    output->fd = -1;
}

rq_status rq_file_write(const char *path, const void *data, size_t size, rq_error *err)
{
    rq_output output;
    RQ_TRY(rq_output_open(&output, path, false, err));
    rq_status status = rq_output_write(&output, 0, data, size, err);
    if (status == RQ_OK)
        status = rq_output_commit(&output, size, err);
    rq_output_close(&output, false);
    return status;
}

rq_status rq_check_free_space(const char *path, uint64_t bytes, rq_error *err)
{
    struct statvfs disk;
    if (statvfs(rq_path_parent(path).text, &disk) != 0)
        return fail_errno(err, "write", path);
    const uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (available >= bytes || disk.f_blocks == 0) /* some network disks state no size */
        return RQ_OK;
    return rq_fail(err, RQ_ERR_IO,
                   "%s needs %.2f GB, and its disk has %.2f GB free; make room or use another disk",
                   path, (double)bytes / 1e9, (double)available / 1e9);
}
