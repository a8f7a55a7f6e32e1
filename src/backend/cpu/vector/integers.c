/* Products with the block types: packing the inputs, and multiplying them with panels of slabs. */
#include "backend/cpu/books.h"
#include "backend/cpu/vector/slab.h"

enum {
    LARGEST_CODE = 127,
    TILE_INPUTS = 96,
    TILE_ROWS = 128,
    MOST_LINES = LANES / 2, /* to fetch in one step: more would wait for the memory */
};

/* A NaN or an infinity spoils its run's scale, and so the product. */
static void round_runs(input_slab *out, input_sums *sums, const floats values[RUN],
                       slab_order order)
{
    ints largest = (ints)splat(1e-30F);
    for (int i = 0; i < RUN; i++)
        largest = larger_ints(largest, (ints)values[i] & INT32_MAX);
    const floats inverse = (float)LARGEST_CODE / (floats)largest;
    out->scale = (floats)largest / (float)LARGEST_CODE;

    ints totals[2] = {{0}};
    for (int m = 0; m < CODE_VECTORS; m++) {
        words codes = {0};
        UNROLLED (j, 4) {
            const floats anchored =
                fused(values[place_in_run(order, m, j)], inverse, splat(ROUNDING_ANCHOR));
            codes |= ((words)anchored & 255) << 8 * j;
        }
        out->codes[m] = codes;
        totals[m / 4] = dot_small(totals[m / 4], splat_word(EVERY_BYTE(1)), codes);
    }
    out->uncentring = -CENTRE * (totals[0] + totals[1]);
    for (int half = 0; half < 2; half++)
        sums->half[half] = to_floats(totals[half]) * out->scale;
}

static void pack_codes(input_slab *out, const float *in, int cols, slab_order order)
{
    input_sums *sums = (input_sums *)sums_of(out, cols);
    for (int col = 0; col < cols; col += SLAB) {
        floats values[RUN];
        read_runs(values, in, col, cols);
        round_runs(out++, sums++, values, order);
    }
}

static void pack_in_order(void *out, const float *in, int cols)
{
    pack_codes(out, in, cols, IN_ORDER);
}

static void pack_alternating(void *out, const float *in, int cols)
{
    pack_codes(out, in, cols, ALTERNATING);
}

static void pack_strided(void *out, const float *in, int cols)
{
    pack_codes(out, in, cols, STRIDED);
}

static void pack_half_strided(void *out, const float *in, int cols)
{
    pack_codes(out, in, cols, HALF_STRIDED);
}

/* The exact mode's input: floats, a lane for each run. */
static void pack_floats(void *out, const float *in, int cols)
{
    for (int col = 0; col < cols; col += SLAB)
        read_runs((floats *)out + col / LANES, in, col, cols);
}

/* The next rows of the matrix are fetched evenly over the time that a panel is in use. */
typedef struct {
    uintptr_t next;
    int lines; /* for each slab of each set of inputs */
} fetching;

INLINE void multiply_inputs(const rq_tile *tile, int first, int count, slab_kind kind, segment s,
                            fetching *f)
{
    const input_slab *in[INTEGER_INPUTS];
    const input_sums *in_sums[INTEGER_INPUTS];
    floats sums[INTEGER_INPUTS][ROWS];
    UNROLLED (i, count) {
        in[i] = tile->in[first + i];
        in_sums[i] = sums_of(in[i], tile->matrix->cols);
        UNROLLED (r, ROWS)
            sums[i][r] = splat(0);
    }
    const slab *panel = tile->scratch;
    const size_t end = RQ_CEIL_DIV(s.col + s.cols, SLAB);
    for (size_t at = s.col / SLAB; at < end; at++, panel += ROWS) {
        for (int line = 0; line < f->lines; line++, f->next += RQ_LINE)
            fetch_far(f->next);
        multiply_slabs(sums, kind, panel, ROWS, in, in_sums, count, at);
    }
    UNROLLED (i, count)
        add_segment(tile->out[first + i], s, sums[i]);
}

INLINE void multiply_panel(const rq_tile *tile, slab_kind kind, segment s, fetching *f)
{
    int i = 0;
    for (; i + INTEGER_INPUTS <= tile->count; i += INTEGER_INPUTS)
        multiply_inputs(tile, i, INTEGER_INPUTS, kind, s, f);
    UNROLLED (rest, INTEGER_INPUTS)
        if (rest > 0 && tile->count - i == rest)
            multiply_inputs(tile, i, rest, kind, s, f);
}

static void multiply(const rq_tile *tile)
{
    const rq_tensor *matrix = tile->matrix;
    const block_format *format = &TARGETED(rq_block_formats)[matrix->type];
    if (tile->count == 1) {
        format->multiply_one(tile);
        return;
    }
    const size_t row_bytes = rq_tensor_row_bytes(matrix);
    const int steps = RQ_CEIL_DIV(matrix->cols, SLAB) * RQ_CEIL_DIV(tile->count, INTEGER_INPUTS);
    const int lines = RQ_MIN(RQ_CEIL_DIV((int)row_bytes * ROWS / RQ_LINE, steps), MOST_LINES);
    for (int row = tile->first; row < tile->first + tile->rows; row += ROWS) {
        fetching f = {(uintptr_t)matrix->data + (row + ROWS) * row_bytes + FETCH_AHEAD, lines};
        for (int col = 0; col < matrix->cols; col += SEGMENT_COLS) {
            const segment s = segment_at(tile, row, col, SEGMENT_COLS);
            format->unpack(tile->scratch, matrix, s);
            UNROLLED (kind, HALVED + 1)
                if (format->kind == (slab_kind)kind)
                    multiply_panel(tile, kind, s, &f);
        }
    }
}

/* Weights in the order of pack_floats(), as row 0 of a panel of floats. */
static void expand_slab(floats *out, const slab *in, const block_format *format)
{
    const slab_kind kind = format->kind;
    const uint32_t flip = kind == FULL ? EVERY_BYTE(FULL_BIAS) : 0;
    for (int m = 0; m < CODE_VECTORS; m++) {
        const floats scale = in->scale[kind == HALVED ? m / 4 : 0];
        const floats offset = kind >= OFFSET ? in->offset[m / 4] : splat(0);
        const words codes =
            (words)((bytes)(in->codes[m] ^ flip) - (uint8_t)(kind == CENTRED ? CENTRE : 0));
        UNROLLED (j, 4)
            out[ROWS * place_in_run(format->order, m, j)] =
                fused(to_floats((ints)(codes << (24 - 8 * j)) >> 24), scale, offset);
    }
}

static void multiply_exactly(const rq_tile *tile)
{
    enum { EXPANDED_COLS = 1024 };
    const block_format *format = &TARGETED(rq_block_formats)[tile->matrix->type];
    slab *slabs = tile->scratch;
    floats *panel = (floats *)(slabs + EXPANDED_COLS / SLAB * ROWS);
    for (int row = tile->first; row < tile->first + tile->rows; row += ROWS) {
        for (int col = 0; col < tile->matrix->cols; col += EXPANDED_COLS) {
            segment s = segment_at(tile, row, col, EXPANDED_COLS);
            format->unpack(slabs, tile->matrix, s);
            s.cols = RQ_ROUND_UP(s.cols, SLAB);
            for (int i = 0; i < s.cols / SLAB * ROWS; i++)
                expand_slab(panel + i / ROWS * RUN * ROWS + i % ROWS, &slabs[i], format);
            TARGETED(rq_multiply_panel)
            (tile->out, panel, tile->in, tile->count, s);
        }
    }
}

void TARGETED(rq_install_integers)(rq_kernels *kernels, bool exact)
{
    void (*const packs[ORDERS])(void *, const float *, int) = {pack_in_order, pack_alternating,
                                                               pack_strided, pack_half_strided};
    rq_make_books();
    for (int type = 0; type < RQ_TYPE_LIMIT; type++) {
        const block_format *format = &TARGETED(rq_block_formats)[type];
        if (format->unpack)
            kernels->products[type] =
                exact
                    ? (rq_product_kernel){pack_floats, multiply_exactly, TILE_INPUTS / 4, TILE_ROWS}
                    : (rq_product_kernel){packs[format->order], multiply, TILE_INPUTS, TILE_ROWS};
    }
}
