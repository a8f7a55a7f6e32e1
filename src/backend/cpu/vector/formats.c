/* The block types, each as the loops around its unpacking. */
#include "backend/cpu/vector/grid_types.h"
#include "backend/cpu/vector/scalar_types.h"

/* All constants, once the functions below are inlined. */
typedef struct {
    rq_type type;
    int block_bytes;
    slab_kind kind;
} layout;

typedef void unpacker(slab *out, source s);

INLINE floats fp4_scales(const rq_tensor *matrix, size_t row, size_t col, source s)
{
    const size_t at = (row * matrix->cols + col) / RUN;
    const size_t between = s.between ? BLOCK / RUN : 0;
    if (matrix->float_scales)
        return (floats)load_quads(matrix->scales + 4 * at, 16, 4 * between);
    fetch_near((uintptr_t)matrix->scales + at + FETCH_AHEAD / 8);
    return low_e8m0(load_bytes(matrix->scales + at, between));
}

INLINE void read_slab(slab *out, const rq_tensor *matrix, layout l, unpacker unpack, size_t row,
                      size_t col, size_t ahead)
{
    const size_t cols = matrix->cols;
    const source s =
        source_at(matrix->data + row * (cols / BLOCK) * l.block_bytes, l.block_bytes, col, cols);
    UNROLLED (line, RQ_CEIL_DIV(l.block_bytes * SLAB / BLOCK, RQ_LINE))
        fetch_near((uintptr_t)s.block + s.half * l.block_bytes / 2 + ahead + line * RQ_LINE);
    unpack(out, s);
    if (l.type == RQ_FP4)
        out->scale[0] = 0.5F * fp4_scales(matrix, row, col, s);
}

/* The matrix is copied, and a slab is built apart, because a store of bytes might change anything
 * else as far as a compiler knows. */
INLINE void fill_panel(slab *panel, const rq_tensor *shared, segment s, layout l, unpacker unpack)
{
    const rq_tensor matrix = *shared;
    const size_t ahead = fetch_distance(matrix.cols / BLOCK * (size_t)l.block_bytes,
                                        s.cols / BLOCK * (size_t)l.block_bytes);
    for (int r = 0; r < ROWS; r++) {
        slab *out = panel + r;
        for (int col = s.col; col < s.col + s.cols; col += SLAB, out += ROWS) {
            slab read;
            read_slab(&read, &matrix, l, unpack, segment_row(s, r), col, ahead);
            UNROLLED (m, CODE_VECTORS)
                out->codes[m] = read.codes[m];
            UNROLLED (half, l.kind == HALVED ? 2 : 1)
                out->scale[half] = read.scale[half];
            UNROLLED (half, l.kind >= OFFSET ? 2 : 0)
                out->offset[half] = read.offset[half];
        }
    }
}

/* Reads the rows one after another, so that memory is a single stream. */
INLINE void multiply_one(const rq_tile *tile, layout l, unpacker unpack)
{
    const rq_tensor matrix = *tile->matrix;
    const input_slab *in = tile->in[0];
    const input_sums *in_sums = sums_of(in, matrix.cols);
    floats(*parts)[ROWS] = tile->scratch; /* for each segment */
    for (int row = tile->first; row < tile->first + tile->rows; row += ROWS) {
        for (int r = 0; r < ROWS; r++) {
            for (int first = 0; first < matrix.cols; first += SEGMENT_COLS) {
                const segment s = segment_at(tile, row, first, SEGMENT_COLS);
                floats sum[1][ROWS] = {{{0}}};
                for (size_t col = first; col < (size_t)first + s.cols; col += SLAB) {
                    slab weights;
                    read_slab(&weights, &matrix, l, unpack, segment_row(s, r), col, FETCH_AHEAD);
                    multiply_slabs(sum, l.kind, &weights, 1, &in, &in_sums, 1, col / SLAB);
                }
                parts[first / SEGMENT_COLS][r] = sum[0][0];
            }
        }
        for (int first = 0; first < matrix.cols; first += SEGMENT_COLS)
            add_segment(tile->out[0], segment_at(tile, row, first, SEGMENT_COLS),
                        parts[first / SEGMENT_COLS]);
    }
}

/* X(type, name, bytes for BLOCK values, kind, order) */
#define BLOCK_TYPES(X)                                                                             \
    X(RQ_Q8_0, q8_0, 8 * 34, FULL, IN_ORDER)                                                       \
    X(RQ_MXFP4, mxfp4, 8 * 17, CENTRED, IN_ORDER)                                                  \
    X(RQ_FP4, fp4, 8 * 16, CENTRED, ALTERNATING)                                                   \
    X(RQ_IQ1_S, iq1_s, 50, CENTRED, HALF_STRIDED)                                                  \
    X(RQ_IQ1_M, iq1_m, 56, HALVED, HALF_STRIDED)                                                   \
    X(RQ_IQ2_XXS, iq2_xxs, 66, CENTRED, STRIDED)                                                   \
    X(RQ_IQ2_XS, iq2_xs, 74, HALVED, HALF_STRIDED)                                                 \
    X(RQ_IQ2_S, iq2_s, 82, HALVED, HALF_STRIDED)                                                   \
    X(RQ_IQ3_XXS, iq3_xxs, 98, CENTRED, STRIDED)                                                   \
    X(RQ_IQ3_S, iq3_s, 110, CENTRED, STRIDED)                                                      \
    X(RQ_Q2_K, q2_k, 84, OFFSET, IN_ORDER)                                                         \
    X(RQ_Q3_K, q3_k, 110, FULL, IN_ORDER)                                                          \
    X(RQ_Q4_K, q4_k, 144, OFFSET, IN_ORDER)                                                        \
    X(RQ_Q5_K, q5_k, 176, OFFSET, IN_ORDER)                                                        \
    X(RQ_Q6_K, q6_k, 210, HALVED, IN_ORDER)                                                        \
    X(RQ_IQ4_XS, iq4_xs, 136, FULL, IN_ORDER)                                                      \
    X(RQ_Q4_0, q4_0, 8 * 18, CENTRED, IN_ORDER)                                                    \
    X(RQ_Q4_1, q4_1, 8 * 20, OFFSET, IN_ORDER)                                                     \
    X(RQ_Q5_0, q5_0, 8 * 22, CENTRED, IN_ORDER)                                                    \
    X(RQ_Q5_1, q5_1, 8 * 24, OFFSET, IN_ORDER)                                                     \
    X(RQ_IQ4_NL, iq4_nl, 8 * 18, FULL, IN_ORDER)

#define DEFINE_FILL(type, name, bytes, kind, order)                                                \
    static void fill_##name(slab *panel, const rq_tensor *matrix, segment s)                       \
    {                                                                                              \
        fill_panel(panel, matrix, s, (layout){type, bytes, kind}, unpack_##name);                  \
    }
#define DEFINE_MULTIPLY(type, name, bytes, kind, order)                                            \
    static void multiply_##name(const rq_tile *tile)                                               \
    {                                                                                              \
        multiply_one(tile, (layout){type, bytes, kind}, unpack_##name);                            \
    }
BLOCK_TYPES(DEFINE_FILL)
BLOCK_TYPES(DEFINE_MULTIPLY)

#define LIST_FORMAT(type, name, bytes, kind, order)                                                \
    [type] = {kind, order, fill_##name, multiply_##name},
const block_format TARGETED(rq_block_formats)[RQ_TYPE_LIMIT] = {BLOCK_TYPES(LIST_FORMAT)};
