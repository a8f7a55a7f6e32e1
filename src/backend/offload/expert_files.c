#include "backend/offload/expert_files.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/disk.h"
#include "base/os.h"
#include "base/watch.h"

/* A file's own descriptor, and ours for direct reads or -1. */
typedef struct {
    int fd, direct;
} descriptors;

struct rq_expert_files {
    descriptors *open;
    int count;
    _Atomic uint64_t bytes;
};

bool rq_expert_file_is_in_memory(const rq_network *network)
{
    const rq_file_place place = rq_watch_locate(rq_network_experts(network, 0)->gate.data);
    return place.path && rq_fd_is_in_memory(place.fd);
}

static const descriptors *find(const rq_expert_files *files, int fd)
{
    for (int i = files->count - 1; i >= 0; i--)
        if (files->open[i].fd == fd)
            return &files->open[i];
    return NULL;
}

static bool open_file_of(rq_expert_files *files, const uint8_t *data)
{
    const rq_file_place place = rq_watch_locate(data);
    if (!place.path || find(files, place.fd))
        return true;
    descriptors *more = rq_resize_array(files->open, files->count + 1, sizeof *more);
    if (!more)
        return false;
    files->open = more;
    more[files->count++] = (descriptors){place.fd, rq_fd_open_direct(place.fd, place.path)};
    return true;
}

rq_status rq_expert_files_open(rq_expert_files **out, const rq_network *network, rq_error *err)
{
    rq_expert_files *files = calloc(1, sizeof *files);
    bool sound = files;
    for (int layer = 0; layer < rq_layers_and_stages(network); layer++) {
        for (int i = 0; sound && i < rq_experts_in_layer(network, layer) * RQ_EXPERT_MATRICES;
             i++) {
            const rq_tensor *matrix =
                rq_expert_matrix(&rq_network_experts(network, layer)[i / RQ_EXPERT_MATRICES],
                                 i % RQ_EXPERT_MATRICES);
            sound = open_file_of(files, matrix->data) && open_file_of(files, matrix->scales);
        }
    }
    if (!sound)
        rq_expert_files_close(files);
    *out = sound ? files : NULL;
    return sound ? RQ_OK : rq_fail_memory(err);
}

void rq_expert_files_close(rq_expert_files *files)
{
    if (!files)
        return;
    for (int i = 0; i < files->count; i++)
        if (files->open[i].direct >= 0)
            close(files->open[i].direct);
    free(files->open);
    free(files);
}

static size_t room_for(size_t size)
{
    return size ? RQ_ROUND_UP(size, RQ_DISK_BLOCK) + RQ_DISK_BLOCK : 0;
}

size_t rq_read_bytes(const rq_tensor *matrix)
{
    return room_for(matrix->rows * rq_tensor_row_bytes(matrix)) +
           room_for(rq_tensor_scale_bytes(matrix));
}

/* A file system may refuse a direct read only when it comes, and a driver's pinned memory may
 * refuse to be read into. Then the read goes through the system's cache, and leaves nothing there.
 */
static int read_blocks(uint8_t *to, const descriptors *file, uint64_t offset, size_t size)
{
    const size_t whole = RQ_ROUND_UP(size, RQ_DISK_BLOCK);
    int failure = file->direct < 0 ? EINVAL : rq_fd_read_at(to, file->direct, offset, size, whole);
    if (failure == EINVAL || failure == EFAULT) {
        failure = rq_fd_read_at(to, file->fd, offset, size, whole);
        rq_fd_uncache(file->fd, offset, whole);
    }
    return failure;
}

/* Moves `*data` from the mapping to the buffer. */
static rq_status read_part(const uint8_t **data, uint8_t *to, rq_expert_files *files, size_t size,
                           rq_error *err)
{
    const uint8_t *mapped = *data;
    const rq_file_place place = rq_watch_locate(mapped);
    if (!place.path) {
        *data = size ? memcpy(to, mapped, size) : NULL;
        return RQ_OK;
    }
    const size_t before = place.offset % RQ_DISK_BLOCK;
    const int failure =
        read_blocks(to, find(files, place.fd), place.offset - before, before + size);
    *data = to + before;
    files->bytes += size;
    if (!failure)
        return RQ_OK;
    RQ_TRY(rq_watch_check(mapped, err));
    return rq_fail(err, RQ_ERR_IO,
                   "cannot read an expert from %s: %s; check its disk and start again", place.path,
                   strerror(failure));
}

/* A shard's columns are far shorter than a disk's block, so their whole matrix is read, by way of
 * the mapping. */
static rq_status read_columns(rq_tensor *out, uint8_t *codes, uint8_t *scales,
                              rq_expert_files *files, const rq_tensor *view, rq_error *err)
{
    const rq_tensor wide = rq_tensor_widened(view);
    const size_t code_bytes = wide.rows * rq_tensor_row_bytes(&wide);
    const size_t offset = (uintptr_t)wide.data % getpagesize();
    rq_memory_advise(wide.data - offset, offset + code_bytes, RQ_ADVISE_READ_AHEAD);
    *out = rq_tensor_gather(codes, scales, view);
    rq_file_evict(wide.data, code_bytes);
    rq_file_evict(wide.scales, rq_tensor_scale_bytes(&wide));
    files->bytes += rq_tensor_bytes(&wide);
    return rq_watch_check(wide.data, err);
}

rq_status rq_expert_files_read(rq_tensor *out, uint8_t *to, rq_expert_files *files,
                               const rq_tensor *matrix, rq_error *err)
{
    const size_t code_bytes = matrix->rows * rq_tensor_row_bytes(matrix);
    if (matrix->whole_cols)
        return read_columns(out, to, to + room_for(code_bytes), files, matrix, err);
    *out = *matrix;
    RQ_TRY(read_part(&out->data, to, files, code_bytes, err));
    return read_part(&out->scales, to + room_for(code_bytes), files, rq_tensor_scale_bytes(matrix),
                     err);
}

uint64_t rq_expert_files_bytes(const rq_expert_files *files)
{
    return files->bytes;
}
