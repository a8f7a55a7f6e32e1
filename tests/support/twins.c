#include "support/twins.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/rows.h"
#include "backend/devices.h"
#include "measure/random_cache.h"

#define fault(t, ...) ((t)->faults++, print_error(__VA_ARGS__))

static void finish(rq_backend *be)
{
    rq_error err;
    assert_ok(be->ops->finish(be, &err), err);
}

static void poison(const twins *t, rq_backend *be)
{
    const rq_cache_sizes sizes = rq_cache_layout(NULL, t->network, t->options.exact);
    const size_t size = RQ_MAX(sizes.tail_bytes, sizes.page_bytes);
    void *bytes = test_malloc(size);
    memset(bytes, 0xFF, size);
    for (int i = 0; i < t->options.tails; i++)
        be->ops->cache_write(be, bytes, (rq_cache_range){RQ_TAILS, i, 0, sizes.tail_bytes});
    for (int i = 0; i < t->options.pages; i++)
        be->ops->cache_write(be, bytes, (rq_cache_range){RQ_PAGES, i, 0, sizes.page_bytes});
    finish(be);
    test_free(bytes);
}

void twins_open(twins *out, const rq_device *device, const rq_network *network,
                rq_backend_options options)
{
    rq_error err;
    *out = (twins){.device = device, .network = network, .options = options};
    assert_ok(device->open(&out->tested, network, &options, &err), err);
    options.plain = true;
    assert_ok(rq_cpu_device.open(&out->twin, network, &options, &err), err);
    poison(out, out->twin);
    poison(out, out->tested);
}

void twins_close(twins *t)
{
    t->twin->ops->close(t->twin);
    t->tested->ops->close(t->tested);
}

void twins_fill_cache(twins *t, int pages)
{
    rq_error err;
    const rq_random_cache shape = {t->options.tails, pages, pages, t->options.exact, false};
    assert_ok(rq_random_cache_fill(t->twin, t->network, &shape, &err), err);
    assert_ok(rq_random_cache_fill(t->tested, t->network, &shape, &err), err);
}

static size_t width_of(const twins *t, int layer, rq_activation which)
{
    return rq_activation_width(&t->network->shape, rq_plan_of_layer(t->network, layer), which);
}

static void *fetch(const twins *t, rq_backend *be, int layer, rq_activation which)
{
    rq_error err;
    void *values = test_malloc(t->batch->rows * width_of(t, layer, which) * sizeof(float));
    assert_ok(be->ops->get(be, values, layer, which, &err), err);
    return values;
}

static void compare_rows(twins *t, const float *got, const float *want, int rows, size_t width,
                         int layer, int what)
{
    for (int row = 0; row < rows; row++) {
        double error = 0, size = 0;
        for (size_t i = row * width; i < (row + 1) * width; i++) {
            error += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
            size += (double)want[i] * want[i];
        }
        const double relative = error == 0 ? 0 : sqrt(error / size);
        if (!(relative <= t->tolerance)) { /* so that a NaN fails */
            fault(t, "layer %d, activation %d, row %d of %d: relative error %g, over %g\n", layer,
                  what, row, rows, relative, t->tolerance);
            return;
        }
        t->worst = fmax(t->worst, relative);
    }
}

/* The tested side may round what it is given, so the twin takes its values from there. */
void twins_put(twins *t, int layer, rq_activation which, const float *values)
{
    rq_error err;
    assert_ok(t->tested->ops->put(t->tested, values, layer, which, &err), err);
    float *held = fetch(t, t->tested, layer, which);
    assert_ok(t->twin->ops->put(t->twin, held, layer, which, &err), err);
    test_free(held);
}

void twins_compare(twins *t, int layer, rq_activation which)
{
    const size_t width = width_of(t, layer, which);
    if (!width)
        return;
    float *want = fetch(t, t->twin, layer, which), *got = fetch(t, t->tested, layer, which);
    compare_rows(t, got, want, t->batch->rows, width, layer, which);
    if (which != RQ_ACT_PICK_WEIGHTS)
        twins_put(t, layer, which, want);
    test_free(want);
    test_free(got);
}

void twins_compare_picks(twins *t, int layer)
{
    int32_t *want = fetch(t, t->twin, layer, RQ_ACT_PICKS);
    int32_t *got = fetch(t, t->tested, layer, RQ_ACT_PICKS);
    assert_memory_equal(got, want, t->batch->rows * width_of(t, layer, RQ_ACT_PICKS) * sizeof *got);
    test_free(want);
    test_free(got);
}

/* How many of `count` rising values are not among `others`. */
static int missing(const int32_t *got, int count, const int32_t *want, int others)
{
    int absent = 0;
    for (int i = 0, j = 0; i < count; i++) {
        while (j < others && want[j] < got[i])
            j++;
        absent += j == others || want[j] != got[i] || (i && got[i] <= got[i - 1]);
    }
    return absent;
}

/* The twin's best `count` for each row. Afterwards it has the whole selection again. */
static int32_t *fetch_best(twins *t, const rq_select_args *args, int count)
{
    rq_layer_plan plan = *args->plan;
    plan.top_k = count;
    rq_select_args fewer = *args;
    fewer.plan = &plan;
    t->twin->ops->select(t->twin, &fewer);
    int32_t *best = fetch(t, t->twin, plan.layer, RQ_ACT_SELECTION);
    t->twin->ops->select(t->twin, args);
    return best;
}

/* Near the cut, one block in 64 may be another. The newest is always among them. */
static void compare_candidates(twins *t, const rq_layer_plan *plan, bool near_ties)
{
    const int blocks = plan->candidate_blocks;
    int32_t *want = fetch(t, t->twin, plan->layer, RQ_ACT_CANDIDATES);
    int32_t *got = fetch(t, t->tested, plan->layer, RQ_ACT_CANDIDATES);
    size_t at = 0;
    for (const rq_span *s = t->batch->spans; s < t->batch->spans + t->batch->span_count; s++)
        for (int position = s->position; position < s->position + s->rows;
             position++, at += blocks) {
            if (!rq_must_prune(plan, position))
                continue;
            const int absent = missing(got + at, blocks, want + at, blocks);
            if (absent > (near_ties ? RQ_CEIL_DIV(blocks, 64) : 0) ||
                got[at + blocks - 1] != want[at + blocks - 1])
                fault(t, "layer %d, position %d: %d candidates differ\n", plan->layer, position,
                      absent);
        }
    rq_error err;
    assert_ok(t->tested->ops->put(t->tested, want, plan->layer, RQ_ACT_CANDIDATES, &err), err);
    test_free(want);
    test_free(got);
}

/* One value of a query that rounds the other way in FP4 moves the scores by about 3e-3 of their
 * spread. Among thousands of rows that reorders several near the cut, but none far above it. */
void twins_compare_selection(twins *t, const rq_select_args *args, bool near_ties)
{
    const int layer = args->plan->layer, top_k = args->plan->top_k;
    const int above_the_cut = top_k - RQ_CEIL_DIV(top_k, 64);
    int32_t *best = fetch_best(t, args, above_the_cut);
    int32_t *want = fetch(t, t->twin, layer, RQ_ACT_SELECTION);
    int32_t *got = fetch(t, t->tested, layer, RQ_ACT_SELECTION);
    size_t row = 0;
    for (const rq_span *s = t->batch->spans; s < t->batch->spans + t->batch->span_count; s++)
        for (int position = s->position; position < s->position + s->rows; position++, row++) {
            if (!rq_must_select(rq_plan_of_layer(t->network, layer), position))
                continue;
            const int32_t *chosen = got + row * top_k;
            const int absent = missing(chosen, top_k, want + row * top_k, top_k);
            const bool at_the_cut =
                absent == 1 || !missing(best + row * above_the_cut, above_the_cut, chosen, top_k);
            if (absent && !(near_ties && at_the_cut))
                fault(t, "layer %d, position %d: %d selected rows differ\n", layer, position,
                      absent);
        }
    rq_error err;
    assert_ok(t->tested->ops->put(t->tested, want, layer, RQ_ACT_SELECTION, &err), err);
    test_free(best);
    test_free(want);
    test_free(got);
    if (args->plan->picks_candidates)
        compare_candidates(t, args->plan, near_ties);
}

/* Rounding is exact on both sides, but its inputs come from sums in different orders, so now and
 * then a value lands on the other side of a tie. */
typedef struct {
    size_t values, different;
} flips;

/* Afterwards both have the twin's bytes. */
static void read_both(const twins *t, uint8_t *got, uint8_t *want, rq_cache_range range)
{
    t->tested->ops->cache_read(t->tested, got, range);
    t->twin->ops->cache_read(t->twin, want, range);
    finish(t->twin);
    t->tested->ops->cache_write(t->tested, want, range);
    finish(t->tested);
}

static void count_flips(flips *f, const uint8_t *got, const uint8_t *want, size_t count)
{
    f->values += count;
    for (size_t i = 0; i < count; i++)
        f->different += got[i] != want[i];
}

static void compare_packed_row(const twins *t, flips *f, rq_row_format format, rq_cache_part part,
                               int index, size_t at)
{
    uint8_t got[RQ_MAX_ROW_BYTES], want[sizeof got];
    read_both(t, got, want, (rq_cache_range){part, index, at, rq_stored_row_bytes(format)});
    if (format == RQ_ROW_FP8 || format == RQ_ROW_FP4) {
        count_flips(f, got, want, rq_stored_row_bytes(format));
        return;
    }
    count_flips(f, got, want, RQ_ROW_ROPE_AT);
    float got_values[RQ_HEAD_DIM], want_values[RQ_HEAD_DIM];
    rq_row_decode(got_values, got, format);
    rq_row_decode(want_values, want, format);
    for (int i = RQ_ROW_CODES; i < RQ_HEAD_DIM; i++, f->values++)
        f->different += !(fabsf(got_values[i] - want_values[i]) <= 1e-5F);
}

static void compare_index_row(const twins *t, flips *f, int page, size_t at, size_t slot)
{
    uint8_t got[RQ_INDEX_PAGE_BYTES], want[sizeof got];
    read_both(t, got, want, (rq_cache_range){RQ_PAGES, page, at, sizeof got});
    const size_t codes = slot * RQ_INDEX_CODE_BYTES;
    const size_t scales = RQ_INDEX_SCALES_AT + slot * RQ_INDEX_SCALE_BYTES;
    count_flips(f, got + codes, want + codes, RQ_INDEX_CODE_BYTES);
    count_flips(f, got + scales, want + scales, RQ_INDEX_SCALE_BYTES);
}

bool twins_compare_cache(twins *t, int layer)
{
    rq_layer_cache *layout = test_calloc(rq_layers_and_stages(t->network), sizeof *layout);
    rq_cache_layout(layout, t->network, t->options.exact);
    const rq_layer_cache at = layout[layer];
    test_free(layout);
    const rq_layer_plan *plan = rq_plan_of_layer(t->network, layer);
    const int ratio = plan->ratio;
    const size_t row_bytes = rq_stored_row_bytes(at.format);
    flips f = {0};
    for (const rq_span *s = t->batch->spans; s < t->batch->spans + t->batch->span_count; s++)
        for (int position = s->position; position < s->position + s->rows; position++) {
            if (position + RQ_WINDOW_SLOTS >= s->position + s->rows)
                compare_packed_row(t, &f, at.format, RQ_TAILS, s->tail,
                                   at.window + position % RQ_WINDOW_SLOTS * row_bytes);
            if (!rq_compresses(plan) || (position + 1) % ratio)
                continue;
            const int page = s->pages[position / RQ_PAGE_TOKENS];
            const int row = position / ratio;
            compare_packed_row(t, &f, at.compressed_format, RQ_PAGES, page,
                               rq_compressed_row_at(&at, ratio, row));
            if (rq_makes_index_rows(plan))
                compare_index_row(t, &f, page, rq_index_sheet_at(&at, ratio, row),
                                  row % RQ_INDEX_PAGE_ROWS);
        }
    /* Inputs differ by 1e-7 and BF16's steps are 4e-3, so about one value in 10,000 flips. */
    if (f.different > 2 + f.values / 2000)
        fault(t, "layer %d: %zu of %zu cached values differ\n", layer, f.different, f.values);
    return f.different == 0;
}

void twins_compare_logits(twins *t, int count)
{
    rq_error err;
    const size_t vocab = t->network->shape.vocab;
    float *want = test_malloc(count * vocab * sizeof *want);
    float *got = test_malloc(count * vocab * sizeof *got);
    assert_ok(t->twin->ops->logits(t->twin, want, 0, count, &err), err);
    assert_ok(t->tested->ops->logits(t->tested, got, 0, count, &err), err);
    compare_rows(t, got, want, count, vocab, t->network->layer_count, RQ_ACT_COUNT);
    test_free(want);
    test_free(got);
}
