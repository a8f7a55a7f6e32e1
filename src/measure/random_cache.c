#include "measure/random_cache.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* These make any byte an E4M3 code of either sign, from 1/8 to 15/8. */
    CODE_MASK = 0x9F,
    CODE_BITS = 0x20,
    SCALE_ONE = 127,  /* E8M0 */
    FP4_SCALE = 0x20, /* E4M3 1/8; each 8 more doubles it */
};

typedef struct {
    const rq_network *network;
    bool lifelike;
    rq_layer_cache *layers;
    rq_cache_sizes sizes;
    uint8_t *bytes; /* of a tail, then of each page */
    uint64_t counter;
} filler;

static uint64_t next(filler *f)
{
    return rq_mix64(f->counter++);
}

/* Values between -1 and 1, as F32 or as its upper half, BF16, which holds them exactly. */
static void fill_floats(filler *f, uint8_t *out, size_t count, size_t value_bytes)
{
    for (size_t i = 0; i < count; i++) {
        const float value = (float)(int8_t)next(f) * 0x1p-7F;
        memcpy(out + i * value_bytes, (const uint8_t *)(&value + 1) - value_bytes, value_bytes);
    }
}

static void fill_codes(filler *f, uint8_t *out, int count)
{
    for (int i = 0; i < count; i++)
        out[i] = (next(f) & CODE_MASK) | CODE_BITS;
}

static void fill_row(filler *f, uint8_t *row, rq_row_format format)
{
    const int row_bytes = rq_stored_row_bytes(format);
    if (format == RQ_ROW_FP4) {
        for (int i = 0; i < row_bytes; i++)
            row[i] =
                i < RQ_FP4_ROW_SCALES_AT ? next(f) : FP4_SCALE + 8 * f->lifelike + next(f) % 16;
    } else if (format == RQ_ROW_FP8) {
        memset(row, SCALE_ONE + f->lifelike, row_bytes);
        fill_codes(f, row, RQ_HEAD_DIM);
    } else {
        memset(row, 0, row_bytes);
        fill_codes(f, row, RQ_ROW_CODES);
        memset(row + RQ_ROW_SCALES_AT, SCALE_ONE + f->lifelike, RQ_ROW_CODES / RQ_ROW_BLOCK);
        fill_floats(f, row + RQ_ROW_ROPE_AT, RQ_ROPE_DIM,
                    (row_bytes - RQ_ROW_ROPE_AT) / RQ_ROPE_DIM);
    }
}

static void fill_rows(filler *f, uint8_t *rows, int count, rq_row_format format)
{
    for (int i = 0; i < count; i++)
        fill_row(f, rows + i * rq_stored_row_bytes(format), format);
}

static void fill_index_rows(filler *f, uint8_t *out)
{
    for (size_t at = 0; at < RQ_INDEX_SCALES_AT; at += sizeof(uint64_t)) {
        const uint64_t codes = next(f);
        memcpy(out + at, &codes, sizeof codes);
    }
    memset(out + RQ_INDEX_SCALES_AT, SCALE_ONE, RQ_INDEX_PAGE_BYTES - RQ_INDEX_SCALES_AT);
}

/* Sends the filler's bytes to one tail or page of the first sequence, and copies it to the others.
 */
static rq_status spread(const filler *f, rq_backend *be, rq_cache_range range, int sequences,
                        int stride, rq_error *err)
{
    be->ops->cache_write(be, f->bytes, range);
    for (int s = 1; s < sequences; s++)
        be->ops->cache_copy(be, range.part, range.index + s * stride, range.index);
    return be->ops->finish(be, err);
}

/* All that lies between one layer's window and the next one's is F32. */
static void fill_tail(filler *f)
{
    const int count = rq_layers_and_stages(f->network);
    for (int i = 0; i < count; i++) {
        const size_t start = f->layers[i].window +
                             (size_t)RQ_WINDOW_SLOTS * rq_stored_row_bytes(f->layers[i].format);
        const size_t end = i + 1 < count ? f->layers[i + 1].window : f->sizes.tail_bytes;
        fill_rows(f, f->bytes + f->layers[i].window, RQ_WINDOW_SLOTS, f->layers[i].format);
        fill_floats(f, f->bytes + start, (end - start) / sizeof(float), sizeof(float));
    }
}

static rq_status fill(filler *f, rq_backend *be, const rq_random_cache *shape, rq_error *err)
{
    const int layer_count = f->network->layer_count;

    fill_tail(f);
    const rq_cache_range tail = {RQ_TAILS, 0, 0, f->sizes.tail_bytes};
    RQ_TRY(spread(f, be, tail, shape->sequences, 1, err));

    /* Pages may repeat their attention rows. Index rows all differ, or scores would tie. */
    for (int page = 0; page < shape->pages; page++) {
        for (int i = 0; i < layer_count; i++) {
            const rq_layer_plan *plan = rq_plan_of_layer(f->network, i);
            const rq_layer_cache *at = &f->layers[i];
            const int rows = rq_visible_rows(plan, RQ_PAGE_TOKENS - 1);
            if (rq_compresses(plan) && (page == 0 || f->lifelike))
                fill_rows(f, f->bytes + at->rows, rows, at->compressed_format);
            for (int row = 0; rq_makes_index_rows(plan) && row < rows; row += RQ_INDEX_PAGE_ROWS)
                fill_index_rows(f, f->bytes + rq_index_sheet_at(at, plan->ratio, row));
        }
        const rq_cache_range range = {RQ_PAGES, page, 0, f->sizes.page_bytes};
        RQ_TRY(spread(f, be, range, shape->sequences, shape->page_stride, err));
    }
    return RQ_OK;
}

rq_status rq_random_cache_fill(rq_backend *be, const rq_network *network,
                               const rq_random_cache *shape, rq_error *err)
{
    filler f = {.network = network, .lifelike = shape->lifelike};
    f.layers = calloc(rq_layers_and_stages(network), sizeof *f.layers);
    f.sizes = rq_cache_layout(f.layers, network, shape->exact);
    f.bytes = malloc(RQ_MAX(f.sizes.tail_bytes, f.sizes.page_bytes));
    const rq_status status = f.layers && f.bytes ? fill(&f, be, shape, err) : rq_fail_memory(err);
    free(f.bytes);
    free(f.layers);
    return status;
}
