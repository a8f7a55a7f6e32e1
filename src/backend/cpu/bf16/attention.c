/* Attention in BF16, which holds cache rows exactly; queries and softmax weights are rounded to it.
 * Logits come out with a head in each lane, so the running softmax needs no sums across lanes. */
#include <assert.h>

#include "backend/cpu/bf16/blocks.h"

enum {
    TILE_BANDS = 8, /* of cache rows */
    HEAD_BLOCKS = RQ_ATTENTION_HEADS / SIDE,
    KEY_BLOCKS = RQ_HEAD_DIM / DEPTH,
    VALUE_BLOCKS = RQ_HEAD_DIM / SIDE,
};

typedef struct {
    block queries[HEAD_BLOCKS][KEY_BLOCKS];
    block keys[KEY_BLOCKS][2]; /* of one band */
    sum_block logits[TILE_BANDS][HEAD_BLOCKS][2];
    block weights[HEAD_BLOCKS / 2][TILE_BANDS][2];
    block values[VALUE_BLOCKS][TILE_BANDS + 1]; /* padded, to spread over the cache's sets */
    sum_block outputs[HEAD_BLOCKS / 2][VALUE_BLOCKS][2];
    floats largest[HEAD_BLOCKS], totals[HEAD_BLOCKS];
} band_workspace;

static_assert(sizeof(band_workspace) <= RQ_KERNEL_SCRATCH, "the workspace must fit the scratch");

static floats *output_at(band_workspace *w, int head, int v)
{
    return &w->outputs[head / BAND][v][head / SIDE % 2].line[head % SIDE];
}

/* A missing head repeats the last one. */
static void start_heads(band_workspace *w, const rq_attention *args, int n)
{
    for (int k = 0; k < KEY_BLOCKS; k++) {
        words lines[SIDE];
        UNROLLED (i, SIDE) {
            const float *query =
                args->queries + RQ_MIN(n * SIDE + i, args->heads - 1) * RQ_HEAD_DIM + k * DEPTH;
            lines[i] = pair_up(load(query), load(query + LANES));
        }
        transpose_lines(w->queries[n][k].line, lines);
    }
    for (int i = 0; i < SIDE; i++)
        w->largest[n][i] = args->sinks[RQ_MIN(n * SIDE + i, args->heads - 1)];
    w->totals[n] = splat(1); /* the sink's own weight */
}

/* Lays out BAND rows from `first` as keys, and as band `band` of the values. A missing row repeats
 * the last one, and will get no weight. */
static void unpack_band(band_workspace *w, const rq_attention *args, int first, int band)
{
    for (int row = 0; row < BAND; row += 2) {
        floats values[2][VALUE_BLOCKS];
        for (int i = 0; i < 2; i++) {
            fetch_cache_row(args, first + row + i + ROWS);
            load_cache_row(values[i], 1, args, RQ_MIN(first + row + i, args->row_count - 1));
            for (int k = 0; k < KEY_BLOCKS; k++)
                w->keys[k][row / SIDE].line[row % SIDE + i] =
                    pair_up(values[i][2 * k], values[i][2 * k + 1]);
        }
        for (int v = 0; v < VALUE_BLOCKS; v++)
            w->values[v][band].line[row / 2] = pair_up(values[0][v], values[1][v]);
    }
}

static floats logits_at(const band_workspace *w, int n, int row)
{
    return w->logits[row / BAND][n][row / SIDE % 2].line[row % SIDE];
}

/* Turns one block of heads' logits into weights. Returns what remains of their earlier sums. */
static floats weigh_tile(band_workspace *w, int n, int rows)
{
    floats largest = w->largest[n];
    for (int row = 0; row < rows; row++)
        largest = larger(largest, logits_at(w, n, row));
    const floats fading = exponential(w->largest[n] - largest);
    floats total = w->totals[n] * fading;
    for (int first = 0; first < rows; first += BAND) {
        words *lines = w->weights[n / 2][first / BAND][n % 2].line;
        for (int row = first; row < first + BAND; row += 2) {
            floats pair[2];
            UNROLLED (i, 2)
                pair[i] =
                    row + i < rows ? exponential(logits_at(w, n, row + i) - largest) : splat(0);
            lines[(row - first) / 2] = pair_up(pair[0], pair[1]);
            total += pair[0] + pair[1];
        }
        transpose_lines(lines, lines);
    }
    w->largest[n] = largest;
    w->totals[n] = total;
    return fading;
}

static void attend_tile(band_workspace *w, const rq_attention *args, int first,
                        band_kernel *multiply_band)
{
    const int columns = RQ_CEIL_DIV(args->heads, SIDE);
    const int rows = RQ_MIN(TILE_BANDS * BAND, args->row_count - first);
    const int bands = RQ_CEIL_DIV(rows, BAND);
    for (int band = 0; band < bands; band++) {
        unpack_band(w, args, first + band * BAND, band);
        multiply_band(&(band_product){w->logits[band], w->keys, w->queries[0], columns, KEY_BLOCKS,
                                      KEY_BLOCKS, true});
    }
    for (int n = 0; n < columns; n++) {
        const floats fading = weigh_tile(w, n, rows);
        for (int v = 0; first > 0 && v < VALUE_BLOCKS; v++)
            for (int i = 0; i < SIDE; i++)
                *output_at(w, n * SIDE + i, v) *= fading[i];
    }
    for (int half = 0; half * BAND < args->heads; half++)
        multiply_band(&(band_product){w->outputs[half], w->weights[half], w->values[0],
                                      VALUE_BLOCKS, bands, TILE_BANDS + 1, first == 0});
}

void rq_attend_in_blocks(const rq_attention *args, band_kernel *multiply_band)
{
    band_workspace *w = args->scratch;
    for (int n = 0; n * SIDE < args->heads; n++)
        start_heads(w, args, n);
    for (int first = 0; first < args->row_count; first += TILE_BANDS * BAND)
        attend_tile(w, args, first, multiply_band);
    for (int head = 0; head < args->heads; head++) {
        const float inverse = 1 / w->totals[head / SIDE][head % SIDE];
        for (int v = 0; v < VALUE_BLOCKS; v++)
            store(args->out + head * RQ_HEAD_DIM + v * LANES, *output_at(w, head, v) * inverse);
    }
}
