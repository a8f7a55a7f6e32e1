#include "convert/writer.h"

#include <float.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/parallel.h"
#include "convert/quantise/linear.h"
#include "convert/resume.h"
#include "format/blocks.h"

enum { E8M0_NAN = 255, FP4_BYTES = RQ_FP4_BLOCK / 2, MXFP4_BYTES = 1 + FP4_BYTES };
enum { TABLE_ITEM_ROWS = 1 << 14 }; /* a few megabytes, of hundreds of millions of short rows */

static bool has_power_scales(const rq_tensor *tensor)
{
    for (size_t at = 0; tensor->float_scales && at < rq_tensor_scale_bytes(tensor); at += 4)
        if (rq_load32(tensor->scales + at) & 0x7FFFFF)
            return false;
    return true;
}

rq_type rq_exact_type(const rq_weight *weight)
{
    for (int i = 0; i < weight->count; i++)
        if (!has_power_scales(rq_weight_matrix(weight, i)))
            return RQ_F32;
    const rq_type type = weight->tensor->type;
    return type == RQ_FP8 || rq_is_table_type(type) ? RQ_BF16 : type == RQ_FP4 ? RQ_MXFP4 : type;
}

static rq_status fail_not_finite(const rq_weight *weight, int matrix, int row, rq_error *err)
{
    return rq_fail(err, RQ_ERR_FORMAT,
                   "tensor %s holds NaN or infinity, in row %d of matrix %d; the source is "
                   "damaged, so download it again",
                   weight->name, row, matrix);
}

/* NaN's bits are above infinity's, and infinity's above any number's. */
RQ_VECTORISED static float largest_magnitude(const float *values, int count)
{
    uint32_t lanes[RQ_LANES] = {0};
    int i = 0;
    for (; i + RQ_LANES <= count; i += RQ_LANES)
        for (int j = 0; j < RQ_LANES; j++)
            lanes[j] = RQ_MAX(lanes[j], rq_float_bits(values[i + j]) & 0x7FFFFFFFU);
    uint32_t largest = 0;
    for (; i < count; i++)
        largest = RQ_MAX(largest, rq_float_bits(values[i]) & 0x7FFFFFFFU);
    for (int j = 0; j < RQ_LANES; j++)
        largest = RQ_MAX(largest, lanes[j]);
    return rq_bits_float(largest);
}

rq_status rq_read_rows(float *out, const rq_weight *weight, int matrix, int first, int rows,
                       rq_type type, rq_error *err)
{
    const rq_tensor *source = rq_weight_matrix(weight, matrix);
    const float limit = type == source->type ? FLT_MAX : rq_encodable_limit(type);
    for (int row = first; row < first + rows; row++, out += source->cols) {
        rq_tensor_row(out, source, row);
        const float largest = largest_magnitude(out, source->cols);
        if (!isfinite(largest))
            return fail_not_finite(weight, matrix, row, err);
        if (largest > limit)
            return rq_fail(err, RQ_ERR_FORMAT,
                           "tensor %s holds %g, too large for %s; add --type '%s=F32'",
                           weight->name, largest, rq_type_describe(type)->name, weight->name);
    }
    return RQ_OK;
}

/* A checkpoint pairs neighbours in a byte, and MXFP4 values that are 16 apart. Returns false if a
 * scale is NaN. */
RQ_VECTORISED static bool repack_fp4(uint8_t *restrict out, const uint8_t *restrict codes,
                                     const uint8_t *restrict scales, size_t blocks)
{
    for (size_t b = 0; b < blocks; b++, out += MXFP4_BYTES, codes += FP4_BYTES) {
        const uint64_t low_nibbles = 0x0F0F0F0F0F0F0F0FU;
        const uint64_t front = rq_entry8(codes);
        const uint64_t back = rq_entry8(codes + 8);
        const uint64_t even = (front & low_nibbles) | (back & low_nibbles) << 4;
        const uint64_t odd = (front >> 4 & low_nibbles) | (back & ~low_nibbles);
        typedef uint8_t bytes __attribute__((vector_size(16)));
        typedef uint64_t words __attribute__((vector_size(16)));
        const bytes apart = (bytes)(words){even, odd};
        const bytes woven = {apart[0], apart[8],  apart[1], apart[9],  apart[2], apart[10],
                             apart[3], apart[11], apart[4], apart[12], apart[5], apart[13],
                             apart[6], apart[14], apart[7], apart[15]};
        out[0] = scales[b];
        memcpy(out + 1, &woven, sizeof woven);
    }
    return !memchr(scales, E8M0_NAN, blocks);
}

static rq_status encode_slice(uint8_t *out, float *values, const rq_weight *weight, int matrix,
                              int first, const rq_tensor *stored, rq_guidance guidance,
                              rq_error *err)
{
    const rq_tensor *source = rq_weight_matrix(weight, matrix);
    const int cols = source->cols;
    const uint8_t *codes = source->data + first * rq_tensor_row_bytes(source);
    if (stored->type == RQ_I32) {
        for (int i = 0; i < stored->rows * cols; i++) {
            const int32_t entry = (int32_t)rq_tensor_integer(source, first + i / cols, i % cols);
            memcpy(out + i * sizeof entry, &entry, sizeof entry);
        }
        return RQ_OK;
    }
    if (source->type == RQ_FP4 && !source->float_scales && stored->type == RQ_MXFP4 &&
        repack_fp4(out, codes, rq_tensor_rows(source, first, stored->rows).scales,
                   (size_t)stored->rows * cols / RQ_FP4_BLOCK))
        return RQ_OK;
    RQ_TRY(rq_read_rows(values, weight, matrix, first, stored->rows, stored->type, err));
    if (source->type == stored->type)
        memcpy(out, codes, rq_tensor_bytes(stored));
    else
        rq_encode_rows(out, stored->type, values, stored->rows, cols, guidance);
    return RQ_OK;
}

void rq_release_rows(const rq_catalog *files, const rq_tensor *source, int first, int rows)
{
    const size_t row_bytes = rq_tensor_row_bytes(source);
    const rq_tensor scaled = source->row_scales ? rq_tensor_rows(source, first, rows) : *source;
    const rq_catalog_file *file = NULL;
    for (size_t i = 0; (file = rq_catalog_file_at(files, i)); i++) {
        rq_file_release(file->mapping, source->data + first * row_bytes, rows * row_bytes);
        rq_file_release(file->mapping, scaled.scales, rq_tensor_scale_bytes(&scaled));
    }
}

static rq_status write_rows(const rq_writer *writer, int worker, int index, int matrix, int first,
                            int rows, rq_guidance guidance, rq_error *err)
{
    const rq_weight *weight = &writer->weights->items[index];
    float *values = writer->scratch + 2 * writer->slice_values * worker;
    uint8_t *bytes = (uint8_t *)(values + writer->slice_values);
    rq_tensor stored = {.type = writer->types[index], .cols = weight->tensor->cols};
    for (int row = first; row < first + rows; row += RQ_SLICE_ROWS) {
        stored.rows = RQ_MIN(RQ_SLICE_ROWS, first + rows - row);
        RQ_TRY(encode_slice(bytes, values, weight, matrix, row, &stored, guidance, err));
        const uint64_t before = (uint64_t)matrix * weight->tensor->rows + row;
        RQ_TRY(rq_target_write(writer->target, index, before * rq_tensor_row_bytes(&stored), bytes,
                               rq_tensor_bytes(&stored), err));
    }
    rq_release_rows(writer->files, rq_weight_matrix(weight, matrix), first, rows);
    return RQ_OK;
}

rq_status rq_writer_matrix(const rq_writer *writer, int worker, int weight, int matrix,
                           rq_guidance guidance, rq_error *err)
{
    const int rows = writer->weights->items[weight].tensor->rows;
    return write_rows(writer, worker, weight, matrix, 0, rows, guidance, err);
}

typedef struct {
    const rq_writer *writer;
    int weight, item_rows;
    const rq_guidance *guidance;
    int parts;
} weight_job;

static uint64_t value_count(const rq_weight *weight)
{
    return (uint64_t)weight->count * weight->tensor->rows * weight->tensor->cols;
}

static rq_status write_item(void *context, size_t item, int worker, rq_error *err)
{
    const weight_job *job = context;
    const rq_weight *weight = &job->writer->weights->items[job->weight];
    const int rows = weight->tensor->rows;
    const size_t items_a_matrix = (size_t)RQ_CEIL_DIV(rows, job->item_rows);
    const int matrix = (int)(item / items_a_matrix);
    const int first = (int)(item % items_a_matrix) * job->item_rows;
    const int part = (matrix * rows + first) / (weight->count * rows / job->parts);
    return write_rows(job->writer, worker, job->weight, matrix, first,
                      RQ_MIN(job->item_rows, rows - first), job->guidance[part], err);
}

static void report_item(void *user, uint64_t done, uint64_t total)
{
    const weight_job *job = user;
    const rq_writer *writer = job->writer;
    const uint64_t values = value_count(&writer->weights->items[job->weight]);
    if (writer->progress.report)
        writer->progress.report(writer->progress.user, writer->values_done + values / total * done,
                                writer->values_total);
}

bool rq_is_guided(const rq_writer *writer, int weight)
{
    const rq_weight *w = &writer->weights->items[weight];
    return rq_takes_guidance(writer->types[weight]) && writer->types[weight] != w->tensor->type &&
           rq_roles[w->role].input != RQ_SITE_NONE;
}

rq_status rq_writer_weight(rq_writer *writer, int weight, const rq_guidance *guidance, int parts,
                           rq_error *err)
{
    const rq_weight *w = &writer->weights->items[weight];
    /* With experts enough for every thread, each takes whole ones, and makes fewer system calls. */
    const bool whole = w->count >= 4 * rq_pool_threads(writer->pool);
    const int rows = rq_roles[w->role].use == RQ_USE_ON_DISK ? TABLE_ITEM_ROWS : RQ_SLICE_ROWS;
    weight_job job = {writer, weight, whole ? w->tensor->rows : rows, guidance, parts};
    const size_t items = (size_t)w->count * RQ_CEIL_DIV(w->tensor->rows, job.item_rows);
    return rq_parallel_for(writer->pool, items, write_item, &job, (rq_progress){report_item, &job},
                           err);
}

static void count_done(rq_writer *writer, int done)
{
    for (; writer->done < done; writer->done++)
        writer->values_done += value_count(&writer->weights->items[writer->done]);
}

rq_status rq_writer_advance(rq_writer *writer, int done, rq_error *err)
{
    count_done(writer, done);
    const double start = rq_seconds();
    if (start < writer->next_mark || done == writer->weights->count)
        return RQ_OK;
    RQ_TRY(rq_target_mark(writer->target, writer->done, err));
    writer->next_mark = rq_next_save(start);
    return RQ_OK;
}

rq_status rq_writer_start(rq_writer *writer, rq_error *err)
{
    int widest = 0;
    for (int i = 0; i < writer->weights->count; i++) {
        widest = RQ_MAX(widest, writer->weights->items[i].tensor->cols);
        writer->values_total += value_count(&writer->weights->items[i]);
    }
    writer->slice_values = (size_t)RQ_SLICE_ROWS * (widest + RQ_FEEDBACK_SPAN);
    writer->scratch =
        malloc(2 * writer->slice_values * rq_pool_threads(writer->pool) * sizeof(float));
    if (!writer->scratch)
        return rq_fail_memory(err);
    int done = 0;
    RQ_TRY(rq_target_start(&done, writer->target, err));
    count_done(writer, done);
    return RQ_OK;
}

void rq_writer_free(rq_writer *writer)
{
    free(writer->scratch);
}
