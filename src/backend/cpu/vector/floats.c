/* Products with F32, F16, BF16 and FP8 matrices, in float32. Several inputs share a panel of
 * converted weights; a single one converts them on the way. Both add in the same order. */
#include "backend/cpu/vector/vector.h"
#include "format/blocks.h"

enum {
    SEGMENT_COLS = 1024,
    STEP = 2 * LANES, /* values converted at once */
    TILE_INPUTS = 48,
    TILE_ROWS = 128,
};

/* Converts the segment's columns of four rows, fetching `ahead` bytes on. With an input, multiplies
 * them into `out`, the ROWS sums; without, `out` is the panel. */
INLINE void sweep(floats *out, const rq_tensor *matrix, rq_type type, const int rows[ROWS],
                  segment s, size_t ahead, bool multiplying, const float *in)
{
    const uint8_t *starts[ROWS];
    UNROLLED (r, ROWS)
        starts[r] = matrix->data + ((size_t)rows[r] * matrix->cols + s.col) * value_bytes(type);
    const size_t side = type == RQ_FP8 ? rq_fp8_tile(matrix) : RQ_FP8_TILE;
    for (size_t tile = 0; tile < (size_t)s.cols; tile += side) {
        float scales[ROWS];
        UNROLLED (r, ROWS)
            scales[r] = type == RQ_FP8 ? rq_tensor_scale(matrix, rows[r], s.col + (int)tile) : 1;
        for (size_t col = tile; col < tile + side; col += STEP) {
            UNROLLED (r, ROWS) {
                const uint8_t *at = starts[r] + col * value_bytes(type);
                UNROLLED (line, RQ_CEIL_DIV(STEP * value_bytes(type), RQ_LINE))
                    fetch_near((uintptr_t)at + ahead + line * RQ_LINE);
                floats weights[2];
                load_values(weights, type, at, scales[r]);
                UNROLLED (i, 2) {
                    if (multiplying)
                        out[r] = fused(weights[i], load(in + col + i * LANES), out[r]);
                    else
                        out[(col / LANES + i) * ROWS + r] = weights[i];
                }
            }
        }
    }
}

INLINE void multiply_inputs(float *const *out, const floats *panel, const void *const *in,
                            int count, segment s)
{
    floats sums[FLOAT_INPUTS][ROWS];
    UNROLLED (i, count)
        UNROLLED (r, ROWS)
            sums[i][r] = splat(0);
    for (size_t col = s.col; col < (size_t)s.col + s.cols; col += LANES, panel += ROWS) {

        UNROLLED (i, count) {
            const floats values = (floats)held((words)load((const float *)in[i] + col));
            UNROLLED (r, ROWS)
                sums[i][r] = fused(panel[r], values, sums[i][r]);
        }
    }
    UNROLLED (i, count)
        add_segment(out[i], s, sums[i]);
}

void TARGETED(rq_multiply_panel)(float *const *out, const floats *panel, const void *const *in,
                                 int count, segment s)
{
    int i = 0;
    for (; i + FLOAT_INPUTS <= count; i += FLOAT_INPUTS)
        multiply_inputs(out + i, panel, in + i, FLOAT_INPUTS, s);
    UNROLLED (rest, FLOAT_INPUTS)
        if (rest > 0 && count - i == rest)
            multiply_inputs(out + i, panel, in + i, rest, s);
}

/* One sum would wait on itself, so it takes a row from each quarter of the tile. Four neighbouring
 * rows would be four short streams, which memory serves more slowly than four long ones. */
INLINE void multiply_one(const rq_tile *tile, rq_type type)
{
    rq_tensor matrix = *tile->matrix;
    matrix.type = type;
    const int quarter = RQ_CEIL_DIV(tile->rows, ROWS);
    for (int i = 0; i < quarter; i++) {
        int rows[ROWS];
        UNROLLED (r, ROWS)
            rows[r] = tile->first + RQ_MIN(r * quarter + i, tile->rows - 1);
        four_floats totals = {0};
        for (int col = 0; col < matrix.cols; col += SEGMENT_COLS) {
            floats sums[ROWS] = {{0}};
            sweep(sums, &matrix, type, rows, segment_at(tile, tile->first, col, SEGMENT_COLS),
                  FETCH_AHEAD / 2, true, (const float *)tile->in[0] + col);
            totals = col ? add_lanes(sums) + totals : add_lanes(sums);
        }
        UNROLLED (r, ROWS)
            tile->out[0][rows[r]] = totals[r];
    }
}

/* Many inputs stay in the cache only if the tile is finished a segment at a time. With few, the
 * matrix is better read in order. */
INLINE void multiply(const rq_tile *tile, rq_type type)
{
    if (tile->count == 1) {
        multiply_one(tile, type);
        return;
    }
    const int cols = tile->matrix->cols;
    const int band = tile->count > 2 * FLOAT_INPUTS ? SEGMENT_COLS : cols;
    for (int first = 0; first < cols; first += band) {
        for (int row = tile->first; row < tile->first + tile->rows; row += ROWS) {
            for (int col = first; col < first + band; col += SEGMENT_COLS) {
                const segment s = segment_at(tile, row, col, SEGMENT_COLS);
                const int rows[ROWS] = {row, segment_row(s, 1), segment_row(s, 2),
                                        segment_row(s, 3)};
                sweep(tile->scratch, tile->matrix, type, rows, s, value_bytes(type) * cols * ROWS,
                      false, NULL);
                TARGETED(rq_multiply_panel)(tile->out, tile->scratch, tile->in, tile->count, s);
            }
        }
    }
}

static void multiply_f32(const rq_tile *tile)
{
    multiply(tile, RQ_F32);
}

static void multiply_f16(const rq_tile *tile)
{
    multiply(tile, RQ_F16);
}

static void multiply_bf16(const rq_tile *tile)
{
    multiply(tile, RQ_BF16);
}

static void multiply_fp8(const rq_tile *tile)
{
    multiply(tile, RQ_FP8);
}

void TARGETED(rq_install_floats)(rq_kernels *kernels)
{
    kernels->products[RQ_F32] = (rq_product_kernel){NULL, multiply_f32, TILE_INPUTS, TILE_ROWS};
    kernels->products[RQ_F16] = (rq_product_kernel){NULL, multiply_f16, TILE_INPUTS, TILE_ROWS};
    kernels->products[RQ_BF16] = (rq_product_kernel){NULL, multiply_bf16, TILE_INPUTS, TILE_ROWS};
    kernels->products[RQ_FP8] = (rq_product_kernel){NULL, multiply_fp8, TILE_INPUTS, TILE_ROWS};
}
