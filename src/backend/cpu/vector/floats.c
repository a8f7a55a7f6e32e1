/* Products with F32, F16, BF16 and FP8 matrices, in float32. Several inputs share a panel of
 * converted weights; a single one converts them on the way. Both add in the same order. */
#include "backend/cpu/vector/vector.h"
#include "format/blocks.h"

enum {
    SEGMENT_COLS = 1024,
    STEP = 2 * LANES, /* values converted at once */
    CACHED_INPUTS = 48,
};

INLINE size_t value_bytes(rq_type type)
{
    return type == RQ_F32 ? 4 : type == RQ_FP8 ? 1 : 2;
}

INLINE void convert(floats out[2], rq_type type, const uint8_t *at, float scale)
{
    if (type == RQ_FP8) {
        load_e4m3(out, at, scale);
        return;
    }
    UNROLLED (i, 2) {
        const uint8_t *from = at + i * LANES * value_bytes(type);
        out[i] = type == RQ_F32 ? load(from) : type == RQ_F16 ? load_f16(from) : load_bf16(from);
    }
}

INLINE uintptr_t next_rows(const rq_tensor *matrix, rq_type type, segment s)
{
    return (uintptr_t)matrix->data +
           ((size_t)(s.row + ROWS) * matrix->cols + (size_t)ROWS * s.col) * value_bytes(type);
}

/* Converts a segment. With an input, multiplies it into `out`, the ROWS sums; without, `out` is the
 * panel. Four rows are read side by side, but the next four are fetched as one stream. The four
 * always lie within one tile of FP8 scales. */
INLINE void sweep(floats *out, const rq_tensor *matrix, rq_type type, segment s, bool multiplying,
                  const float *in)
{
    const uint8_t *rows[ROWS];
    UNROLLED (r, ROWS)
        rows[r] =
            matrix->data + ((size_t)segment_row(s, r) * matrix->cols + s.col) * value_bytes(type);
    const uintptr_t ahead = next_rows(matrix, type, s);
    for (int tile = 0; tile < s.cols; tile += RQ_FP8_TILE) {
        const float scale = type == RQ_FP8 ? rq_tensor_scale(matrix, s.row, s.col + tile) : 1;
        for (size_t col = tile; col < (size_t)tile + RQ_FP8_TILE; col += STEP) {
            UNROLLED (line, RQ_CEIL_DIV(ROWS * STEP * value_bytes(type), RQ_LINE))
                fetch_far(ahead + ROWS * col * value_bytes(type) + line * RQ_LINE);
            UNROLLED (r, ROWS) {
                floats weights[2];
                convert(weights, type, rows[r] + col * value_bytes(type), scale);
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
                            int count, segment s, uintptr_t ahead)
{
    floats sums[FLOAT_INPUTS][ROWS];
    UNROLLED (i, count)
        UNROLLED (r, ROWS)
            sums[i][r] = splat(0);
    for (size_t col = s.col; col < (size_t)s.col + s.cols; col += LANES, panel += ROWS) {
        fetch_far(ahead + col);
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
                                 int count, segment s, uintptr_t ahead)
{
    int i = 0;
    for (; i + FLOAT_INPUTS <= count; i += FLOAT_INPUTS, ahead += s.cols)
        multiply_inputs(out + i, panel, in + i, FLOAT_INPUTS, s, ahead);
    UNROLLED (rest, FLOAT_INPUTS)
        if (rest > 0 && count - i == rest)
            multiply_inputs(out + i, panel, in + i, rest, s, ahead);
}

INLINE void multiply(const rq_tile *tile, rq_type type)
{
    const rq_tensor *matrix = tile->matrix;
    const int end = tile->first + tile->rows;
    if (tile->count == 1) {
        for (int row = tile->first; row < end; row += ROWS) {
            for (int col = 0; col < matrix->cols; col += SEGMENT_COLS) {
                const segment s = segment_at(tile, row, col, SEGMENT_COLS);
                floats sums[ROWS] = {{0}};
                sweep(sums, matrix, type, s, true, (const float *)tile->in[0] + col);
                add_segment(tile->out[0], s, sums);
            }
        }
        return;
    }
    for (int row = tile->first; row < end; row += ROWS) {
        for (int col = 0; col < matrix->cols; col += SEGMENT_COLS) {
            const segment s = segment_at(tile, row, col, SEGMENT_COLS);
            sweep(tile->scratch, matrix, type, s, false, NULL);
            TARGETED(rq_multiply_panel)
            (tile->out, tile->scratch, tile->in, tile->count, s, next_rows(matrix, type, s));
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
    kernels->products[RQ_F32] = (rq_product_kernel){NULL, multiply_f32, CACHED_INPUTS};
    kernels->products[RQ_F16] = (rq_product_kernel){NULL, multiply_f16, CACHED_INPUTS};
    kernels->products[RQ_BF16] = (rq_product_kernel){NULL, multiply_bf16, CACHED_INPUTS};
    kernels->products[RQ_FP8] = (rq_product_kernel){NULL, multiply_fp8, CACHED_INPUTS};
}
