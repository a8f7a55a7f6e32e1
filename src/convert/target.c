#include "convert/target.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/os.h"
#include "base/watch.h"

typedef struct {
    rq_path path;
    rq_output file;
    rq_buffer header;
    int first_weight;
    uint64_t size;
} part;

typedef struct {
    int part;
    uint64_t offset; /* from the end of the part's header */
} place;

/* Follows the data of each unfinished part. */
typedef struct {
    uint64_t fingerprint, done;
} bookmark;

struct rq_target {
    part *parts; /* and one more, whose first_weight is the number of weights */
    int part_count, opened;
    place *places;
    uint64_t fingerprint;
};

/* Whether the weight is more rows of the tensor of the one before. */
static bool continues(const rq_weights *weights, int weight)
{
    return weight > 0 && weight < weights->count &&
           strcmp(weights->items[weight].name, weights->items[weight - 1].name) == 0;
}

/* With the rows of the weights that continue it. */
static rq_tensor stored_matrix(const rq_target_spec *spec, int weight)
{
    const rq_tensor *source = spec->weights->items[weight].tensor;
    rq_tensor matrix = {.type = spec->types[weight], .rows = source->rows, .cols = source->cols};
    while (continues(spec->weights, ++weight))
        matrix.rows += spec->weights->items[weight].tensor->rows;
    return matrix;
}

static int count_tensors(const rq_weights *weights)
{
    int count = 0;
    for (int i = 0; i < weights->count; i++)
        count += !continues(weights, i);
    return count;
}

/* Engram's tables get a part of their own, which users can then swap or share. */
static int assign_parts(place *places, const rq_target_spec *spec)
{
    int last = 0;
    uint64_t filled = RQ_PART_HEADER_BYTES + spec->keys->keys.size;
    for (int i = 0; i < spec->weights->count; i++) {
        const rq_tensor matrix = stored_matrix(spec, i);
        const uint64_t data = spec->weights->items[i].count * rq_tensor_bytes(&matrix);
        const uint64_t bytes = RQ_TENSOR_HEADER_BYTES + RQ_ROUND_UP(data, RQ_GGUF_ALIGNMENT);
        const bool apart =
            filled + bytes > spec->part_bytes || spec->weights->items[i].role == RQ_W_ENGRAM_TABLE;
        if (spec->part_bytes && i > 0 && apart && !continues(spec->weights, i)) {
            last++;
            filled = RQ_PART_HEADER_BYTES;
        }
        filled += bytes;
        places[i].part = last;
    }
    return last + 1;
}

static rq_path part_path(const char *path, int index, int count)
{
    const char *dot = strrchr(path, '.');
    const size_t stem = dot && strcasecmp(dot, ".gguf") == 0 ? (size_t)(dot - path) : strlen(path);
    if (count == 1)
        return rq_path_format("%s", path);
    return rq_path_format(RQ_GGUF_PART_FORMAT, rq_path_format("%.*s", (int)stem, path).text,
                          index + 1, count);
}

static rq_status plan_part(rq_target *target, const rq_target_spec *spec, int index, rq_error *err)
{
    part *p = &target->parts[index];
    rq_gguf_header header = {0};
    if (index == 0) {
        rq_buffer_append(&header.keys, spec->keys->keys.data, spec->keys->keys.size);
        header.keys.failed |= spec->keys->keys.failed;
        header.key_count = spec->keys->key_count;
    }
    if (target->part_count > 1) {
        rq_gguf_put_number(&header, "split.no", RQ_GGUF_U16, index);
        rq_gguf_put_number(&header, "split.count", RQ_GGUF_U16, target->part_count);
        rq_gguf_put_number(&header, "split.tensors.count", RQ_GGUF_I32,
                           count_tensors(spec->weights));
    }
    int i = p->first_weight;
    for (; i < spec->weights->count && target->places[i].part == index; i++) {
        const rq_weight *weight = &spec->weights->items[i];
        const rq_tensor matrix = stored_matrix(spec, i);
        target->places[i].offset =
            continues(spec->weights, i)
                ? target->places[i - 1].offset +
                      weight[-1].tensor->rows * rq_tensor_row_bytes(&matrix)
                : rq_gguf_put_tensor(&header, weight->name, &matrix, weight->count);
    }
    p[1].first_weight = i;
    const rq_status status = rq_gguf_header_finish(&p->header, &header, err);
    p->path = part_path(spec->path, index, target->part_count);
    p->size = p->header.size + header.data_bytes;
    rq_gguf_header_free(&header);
    if (target->fingerprint)
        target->fingerprint =
            XXH3_64bits_withSeed(p->header.data, p->header.size, target->fingerprint) | 1;
    return status;
}

rq_status rq_target_plan(rq_target **out, const rq_target_spec *spec, rq_error *err)
{
    rq_target *target = *out = calloc(1, sizeof *target);
    if (target)
        target->places = calloc((size_t)spec->weights->count, sizeof(place));
    if (!target || !target->places)
        return rq_fail_memory(err);
    const int count = assign_parts(target->places, spec);
    if (count > RQ_GGUF_MAX_PARTS)
        return rq_fail(err, RQ_ERR_ARGUMENT, "that would make %d files; allow larger parts", count);
    target->parts = calloc((size_t)count + 1, sizeof(part));
    if (!target->parts)
        return rq_fail_memory(err);
    target->part_count = count;
    target->fingerprint = spec->fingerprint;
    for (int i = 0; i < count; i++)
        RQ_TRY(plan_part(target, spec, i, err));
    return RQ_OK;
}

uint64_t rq_target_bytes(const rq_target *target)
{
    uint64_t bytes = 0;
    for (int i = 0; i < target->part_count; i++)
        bytes += target->parts[i].size;
    return bytes;
}

const char *rq_target_path(const rq_target *target, int part_index)
{
    return part_index < target->part_count ? target->parts[part_index].path.text : NULL;
}

static int read_bookmark(const rq_target *target, const part *p)
{
    bookmark mark;
    const bool ours = pread(p->file.fd, &mark, sizeof mark, (off_t)p->size) == sizeof mark &&
                      mark.fingerprint == target->fingerprint &&
                      mark.done <= (uint64_t)target->parts[target->part_count].first_weight;
    return ours ? (int)mark.done : 0;
}

static rq_status write_bookmarks(const rq_target *target, int done, rq_error *err)
{
    const bookmark mark = {target->fingerprint, (uint64_t)done};
    for (const part *p = target->parts; p < target->parts + target->part_count; p++)
        RQ_TRY(rq_output_write(&p->file, p->size, &mark, sizeof mark, err));
    return RQ_OK;
}

rq_status rq_target_start(int *done, rq_target *target, rq_error *err)
{
    *done = INT32_MAX;
    for (; target->opened < target->part_count; target->opened++) {
        part *p = &target->parts[target->opened];
        RQ_TRY(rq_output_open(&p->file, p->path.text, target->fingerprint != 0, err));
        const int finished = read_bookmark(target, p);
        *done = RQ_MIN(*done, finished);
    }
    uint64_t needed = 0;
    for (const part *p = target->parts; p < target->parts + target->part_count; p++) {
        struct stat held;
        if ((*done == 0 && ftruncate(p->file.fd, 0) != 0) || fstat(p->file.fd, &held) != 0)
            return rq_fail(err, RQ_ERR_IO, "cannot write %s: %s", p->path.text, strerror(errno));
        needed += p->size - RQ_MIN(p->size, (uint64_t)held.st_blocks * S_BLKSIZE);
    }
    RQ_TRY(rq_check_free_space(target->parts[0].path.text, needed, err));
    for (const part *p = target->parts; p < target->parts + target->part_count; p++)
        RQ_TRY(rq_output_write(&p->file, 0, p->header.data, p->header.size, err));
    return target->fingerprint ? write_bookmarks(target, *done, err) : RQ_OK;
}

static const part *locate(uint64_t *offset, const rq_target *target, int weight)
{
    const part *p = &target->parts[target->places[weight].part];
    *offset += p->header.size + target->places[weight].offset;
    return p;
}

rq_status rq_target_write(const rq_target *target, int weight, uint64_t offset, const void *data,
                          size_t size, rq_error *err)
{
    const part *p = locate(&offset, target, weight);
    return rq_output_write(&p->file, offset, data, size, err);
}

rq_status rq_target_read(void *out, const rq_target *target, int weight, uint64_t offset,
                         size_t size, rq_error *err)
{
    const part *p = locate(&offset, target, weight);
    if (pread(p->file.fd, out, size, (off_t)offset) != (ssize_t)size)
        return rq_fail(err, RQ_ERR_IO, "cannot read back %s: %s", p->file.partial.text,
                       strerror(errno));
    return RQ_OK;
}

static rq_status flush(const rq_target *target, rq_error *err)
{
    for (const part *p = target->parts; p < target->parts + target->part_count; p++)
        if (!rq_fd_flush(p->file.fd))
            return rq_fail(err, RQ_ERR_IO, "cannot write %s: %s", p->path.text, strerror(errno));
    return RQ_OK;
}

rq_status rq_target_mark(const rq_target *target, int done, rq_error *err)
{
    RQ_TRY(rq_watch_check_all(err));
    RQ_TRY(flush(target, err));
    return write_bookmarks(target, done, err);
}

/* All the slow work comes before the first rename, so old and new parts are never left mixed. */
rq_status rq_target_commit(rq_target *target, rq_error *err)
{
    RQ_TRY(flush(target, err));
    for (int i = target->part_count - 1; i >= 0; i--)
        RQ_TRY(rq_output_commit(&target->parts[i].file, target->parts[i].size, err));
    return RQ_OK;
}

void rq_target_close(rq_target *target, bool keep)
{
    if (!target)
        return;
    for (int i = 0; i < target->part_count; i++) {
        if (i < target->opened)
            rq_output_close(&target->parts[i].file, keep);
        rq_buffer_free(&target->parts[i].header);
    }
    free(target->parts);
    free(target->places);
    free(target);
}
