/* Attention with a running softmax. Cache rows are unpacked a tile at a time, once for all heads
 * and for both their uses, as keys and as values. */
#include <assert.h>

#include "backend/cpu/vector/vector.h"

enum {
    TILE_ROWS = 64,
    HEAD_VECTORS = RQ_HEAD_DIM / LANES,
    HEADS = 4, /* whose outputs are in registers together */
};

typedef struct {
    /* Padded, so that one strip of all the panels spreads over the sets of the cache. */
    floats panels[TILE_ROWS / ROWS][HEAD_VECTORS + STRIP_VECTORS][ROWS];
    floats totals[RQ_ATTENTION_HEADS];            /* of the weights so far, in parts */
    float weights[RQ_ATTENTION_HEADS][TILE_ROWS]; /* logits at first */
    float largest[RQ_ATTENTION_HEADS];            /* logit so far, to which weights are relative */
    float fading[RQ_ATTENTION_HEADS];             /* what its latest rise leaves of earlier sums */
} workspace;

static_assert(sizeof(workspace) <= RQ_KERNEL_SCRATCH, "the workspace must fit the scratch");

/* Unpacks `rows` rows from `first`, and leaves every head's logits for them. */
static void score_tile(workspace *w, const rq_attention *args, int first, int rows)
{
    const void *queries[RQ_ATTENTION_HEADS];
    float *logits[RQ_ATTENTION_HEADS];
    for (int h = 0; h < args->heads; h++) {
        queries[h] = args->queries + h * RQ_HEAD_DIM;
        logits[h] = w->weights[h];
    }
    for (int row = 0; row < rows; row += ROWS) {
        const segment s = {row, RQ_MIN(ROWS, rows - row), 0, RQ_HEAD_DIM};
        for (int r = 0; r < ROWS; r++) {
            fetch_cache_row(args, first + row + ROWS + r);
            load_cache_row(&w->panels[row / ROWS][0][r], ROWS, args, first + segment_row(s, r));
        }
        TARGETED(rq_multiply_panel)
        (logits, w->panels[row / ROWS][0], queries, args->heads, s);
    }
}

static void weigh_tile(workspace *w, int head, int rows)
{
    float *weights = w->weights[head];
    for (int j = rows; j < TILE_ROWS; j++)
        weights[j] = -INFINITY;
    floats most = splat(w->largest[head]);
    for (int j = 0; j < TILE_ROWS; j += LANES)
        most = larger(most, load(weights + j));
    float largest = most[0];
    UNROLLED (lane, LANES)
        largest = RQ_MAX(largest, most[lane]);

    const floats fading = exponential(splat(w->largest[head] - largest));
    floats total = w->totals[head] * fading;
    for (int j = 0; j < TILE_ROWS; j += LANES) {
        const floats weight = exponential(load(weights + j) - largest);
        store(weights + j, weight);
        total += weight;
    }
    w->totals[head] = total;
    w->largest[head] = largest;
    w->fading[head] = fading[0];
}

/* Adds the weighted rows to STRIP_VECTORS vectors of HEADS outputs. A missing head repeats the
 * last. */
static void blend_strip(const workspace *w, const rq_attention *args, int first_head, int strip,
                        int rows)
{
    const float *weights[HEADS];
    float *out[HEADS];
    floats sums[HEADS][STRIP_VECTORS];
    UNROLLED (h, HEADS) {
        const int head = RQ_MIN(first_head + h, args->heads - 1);
        weights[h] = w->weights[head];
        out[h] = args->out + head * RQ_HEAD_DIM + strip * LANES;
        UNROLLED (v, STRIP_VECTORS)
            sums[h][v] = load(out[h] + v * LANES) * w->fading[head];
    }
    for (size_t panel = 0; panel * ROWS < (size_t)rows; panel++) {
        const floats(*values)[ROWS] = w->panels[panel] + strip;
        UNROLLED (r, ROWS)
            UNROLLED (h, HEADS)
                UNROLLED (v, STRIP_VECTORS)
                    sums[h][v] =
                        fused(values[v][r], splat(weights[h][panel * ROWS + r]), sums[h][v]);
    }
    UNROLLED (h, HEADS)
        UNROLLED (v, STRIP_VECTORS)
            store(out[h] + v * LANES, sums[h][v]);
}

void TARGETED(rq_attend)(const rq_attention *args)
{
    workspace *w = args->scratch;
    memset(args->out, 0, sizeof(float) * args->heads * RQ_HEAD_DIM);
    for (int h = 0; h < args->heads; h++) {
        w->largest[h] = args->sinks[h];
        w->totals[h] = (floats){1}; /* the sink's own weight */
    }
    for (int first = 0; first < args->row_count; first += TILE_ROWS) {
        const int rows = RQ_MIN(TILE_ROWS, args->row_count - first);
        score_tile(w, args, first, rows);
        for (int h = 0; h < args->heads; h++)
            weigh_tile(w, h, rows);
        for (int strip = 0; strip < HEAD_VECTORS; strip += STRIP_VECTORS)
            for (int h = 0; h < args->heads; h += HEADS)
                blend_strip(w, args, h, strip, rows);
    }
    for (int h = 0; h < args->heads; h++) {
        const float inverse = 1 / sum_of(w->totals[h]);
        for (int i = h * RQ_HEAD_DIM; i < (h + 1) * RQ_HEAD_DIM; i += LANES)
            store(args->out + i, load(args->out + i) * inverse);
    }
}
