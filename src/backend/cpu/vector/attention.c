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

static void unpack_row(floats panel[][ROWS], int r, const uint8_t *row, bool exact)
{
    for (int block = 0; block < RQ_ROW_CODES / RQ_ROW_BLOCK; block++) {
        const float scale = rq_e8m0_to_float(row[RQ_ROW_SCALES_AT + block]);
        UNROLLED (i, RQ_ROW_BLOCK / LANES / 2) {
            const int v = block * RQ_ROW_BLOCK / LANES + 2 * i;
            floats pair[2];
            load_e4m3(pair, row + v * LANES, scale);
            panel[v][r] = pair[0];
            panel[v + 1][r] = pair[1];
        }
    }
    const uint8_t *rotary = row + RQ_ROW_ROPE_AT;
    for (int i = 0; i < RQ_ROPE_DIM; i += LANES)
        panel[(RQ_ROW_CODES + i) / LANES][r] =
            exact ? load(rotary + 4 * i) : load_bf16(rotary + 2 * i);
}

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
            const uint8_t *later = args->rows[RQ_MIN(first + row + ROWS + r, args->row_count - 1)];
            for (int at = 0; at < rq_row_bytes(args->exact) + RQ_LINE; at += RQ_LINE)
                fetch_far((uintptr_t)later + at);
            unpack_row(w->panels[row / ROWS], r, args->rows[first + segment_row(s, r)],
                       args->exact);
        }
        TARGETED(rq_multiply_panel)
        (logits, w->panels[row / ROWS][0], queries, args->heads, s, (uintptr_t)w);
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
