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

/* Converts a segment. With an input, multiplies it into `out`, the ROWS sums; without, `out` is the
 * panel. Its rows always lie within one tile of FP8 scales. */
INLINE void sweep(floats *out, const rq_tensor *matrix, rq_type type, segment s, bool multiplying,
                  const float *in)
{
    const uint8_t *rows[ROWS];
    UNROLLED (r, ROWS)
        rows[r] =
            matrix->data + ((size_t)segment_row(s, r) * matrix->cols + s.col) * value_bytes(type);
    const size_t ahead = ROWS * (size_t)matrix->cols * value_bytes(type);
    for (int tile = 0; tile < s.cols; tile += RQ_FP8_TILE) {
        const float scale = type == RQ_FP8 ? rq_tensor_scale(matrix, s.row, s.col + tile) : 1;
        for (size_t col = tile; col < (size_t)tile + RQ_FP8_TILE; col += STEP) {
            UNROLLED (r, ROWS) {
                const uint8_t *at = rows[r] + col * value_bytes(type);
                UNROLLED (line, RQ_CEIL_DIV(STEP * value_bytes(type), RQ_LINE))
                    fetch_far((uintptr_t)at + ahead + line * RQ_LINE);
                floats weights[2];
                load_values(weights, type, at, scale);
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
            const floats values = load((const float *)in[i] + col);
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

INLINE void multiply_one(const rq_tile *tile, rq_type type)
{
    for (int row = tile->first; row < tile->first + tile->rows; row += ROWS) {
        for (int col = 0; col < tile->matrix->cols; col += SEGMENT_COLS) {
            const segment s = segment_at(tile, row, col, SEGMENT_COLS);
            floats sums[ROWS] = {{0}};
            sweep(sums, tile->matrix, type, s, true, (const float *)tile->in[0] + col);
            add_segment(tile->out[0], s, sums);
        }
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
                sweep(tile->scratch, tile->matrix, type, s, false, NULL);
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
