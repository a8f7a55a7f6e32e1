/* Matrix products in BF16. The weights are the left operand, so unpacking need not transpose them;
 * the inputs and the sums, which are fewer, are transposed instead. */
#include <assert.h>

#include "backend/cpu/bf16/blocks.h"
#include "backend/cpu/vector/slab.h"
#include "format/blocks.h"

enum {
    TILE_ROWS = 512,
    PART_COLS = 1024, /* multiplied at a time */
    PART_BLOCKS = PART_COLS / DEPTH,
    INPUT_BLOCKS = RQ_TILE_INPUTS / SIDE,
};

typedef struct {
    block weights[PART_BLOCKS][2];
    slab slabs[PART_COLS / SLAB][ROWS];
    block inputs[INPUT_BLOCKS * PART_BLOCKS];
    sum_block sums[TILE_ROWS / BAND * INPUT_BLOCKS][2];
} product_workspace;

static_assert(sizeof(product_workspace) <= RQ_KERNEL_SCRATCH, "the workspace must fit the scratch");

extern const block_format rq_block_formats_avx512[RQ_TYPE_LIMIT];

static void pack_values(void *out, const float *in, int cols)
{
    for (int col = 0; col < cols; col += DEPTH)
        ((words *)out)[col / DEPTH] = pair_up(load(in + col), load(in + col + LANES));
}

/* Pairs the values as convert_slab() pairs the codes. */
static void pack_runs(words *out, const float *in, int cols, slab_order order)
{
    for (int col = 0; col < cols; col += SLAB) {
        floats values[RUN];
        read_runs(values, in, col, cols);
        for (int m = 0; m < CODE_VECTORS; m++)
            for (int j = 0; j < 4; j += 2)
                *out++ = pair_up(values[place_in_run(order, m, j)],
                                 values[place_in_run(order, m, j + 1)]);
    }
}

static void pack_in_order(void *out, const float *in, int cols)
{
    pack_runs(out, in, cols, IN_ORDER);
}

static void pack_alternating(void *out, const float *in, int cols)
{
    pack_runs(out, in, cols, ALTERNATING);
}

static void pack_strided(void *out, const float *in, int cols)
{
    pack_runs(out, in, cols, STRIDED);
}

static void pack_half_strided(void *out, const float *in, int cols)
{
    pack_runs(out, in, cols, HALF_STRIDED);
}

/* A code becomes the float 2^15 + code when it is shuffled into the second byte of 2^15. Rounding
 * is free too: the scales are raised by what cutting a value short takes from it on average, which
 * is too little to change a value that BF16 holds. */
static void convert_slab(block (*out)[2], int row, const slab *in, slab_kind kind)
{
    const float anchor = 0x1p15F;
    const float nudge = 1 + 0x3p-10F;
    const float centre = kind == CENTRED ? CENTRE : kind == FULL ? FULL_BIAS : 0;
    UNROLLED (half, 2) {
        const floats scale = nudge * in->scale[kind == HALVED ? half : 0];
        const floats offset = fused(splat(-anchor - centre), scale,
                                    kind >= OFFSET ? nudge * in->offset[half] : splat(0));
        UNROLLED (k, 4) {
            const int m = 4 * half + k;
            floats values[4];
            UNROLLED (j, 4) {
                const __m512i code = _mm512_mask_shuffle_epi8(
                    (__m512i)splat(anchor), 0x2222222222222222, (__m512i)in->codes[m],
                    (__m512i)EVERY_BYTE(4 * (LANE_NUMBERS & 3) + j));
                values[j] = fused((floats)code, scale, offset);
            }
            UNROLLED (j, 2)
                out[2 * m + j][row / SIDE].line[row % SIDE] =
                    pair_exactly(values[2 * j], values[2 * j + 1]);
        }
    }
}

INLINE void convert_values(block (*out)[2], int first, const rq_tensor *matrix, rq_type type,
                           segment s)
{
    const size_t row_bytes = matrix->cols * value_bytes(type);
    const size_t ahead = fetch_distance(row_bytes, s.cols * value_bytes(type));
    for (int r = 0, row = first; r < ROWS; r++, row++) {
        const uint8_t *at =
            matrix->data + segment_row(s, r) * row_bytes + s.col * value_bytes(type);
        for (int col = 0; col < s.cols; col += RQ_FP8_TILE) {
            float scale = 1;
            UNROLLED (k, RQ_FP8_TILE / DEPTH) {
                if (type == RQ_FP8 && (k == 0 || matrix->scale_tile))
                    scale = rq_tensor_scale(matrix, s.row, s.col + col + k * DEPTH);
                floats values[2];
                fetch_near((uintptr_t)at + ahead);
                load_values(values, type, at, scale);
                out[col / DEPTH + k][row / SIDE].line[row % SIDE] =
                    type == RQ_BF16 ? pair_exactly(values[0], values[1])
                                    : pair_up(values[0], values[1]);
                at += DEPTH * value_bytes(type);
            }
        }
    }
}

/* Fills the band's rows from `first` with a segment. */
static void convert_weights(product_workspace *w, int first, const rq_tensor *matrix, segment s)
{
    const block_format *format = &rq_block_formats_avx512[matrix->type];
    if (format->unpack) {
        format->unpack(w->slabs[0], matrix, s);
        for (int i = 0; i * SLAB < s.cols; i++)
            for (int r = 0; r < ROWS; r++)
                convert_slab(w->weights + i * SLAB / DEPTH, first + r, &w->slabs[i][r],
                             format->kind);
    } else if (matrix->type == RQ_FP8) {
        convert_values(w->weights, first, matrix, RQ_FP8, s);
    } else if (matrix->type == RQ_F16) {
        convert_values(w->weights, first, matrix, RQ_F16, s);
    } else {
        convert_values(w->weights, first, matrix, RQ_BF16, s);
    }
}

/* A missing input repeats the last one. */
static void transpose_inputs(block *out, const rq_tile *tile, int col, int depth)
{
    for (int first = 0; first < tile->count; first += SIDE) {
        for (int k = col / DEPTH; k < col / DEPTH + depth; k++) {
            words lines[SIDE];
            UNROLLED (i, SIDE) {
                lines[i] = ((const words *)tile->in[RQ_MIN(first + i, tile->count - 1)])[k];
                fetch_far((uintptr_t)tile->in[RQ_MIN(first + SIDE + i, tile->count - 1)] +
                          k * sizeof(words));
            }
            transpose_lines(out++->line, lines);
        }
    }
}

/* Whole lines go past the caches, which spares reading what they replace. */
static void write_sums(const rq_tile *tile, const product_workspace *w, int columns)
{
    for (int n = 0; n < columns; n++) {
        for (int row = 0; row < tile->rows; row += SIDE) {
            words lines[SIDE];
            transpose_lines(lines,
                            (const words *)w->sums[row / BAND * columns + n][row / SIDE % 2].line);
            const __mmask16 present = (1U << RQ_MIN(SIDE, tile->rows - row)) - 1;
            for (int i = 0; i < RQ_MIN(SIDE, tile->count - n * SIDE); i++) {
                float *to = tile->out[n * SIDE + i] + tile->first + row;
                if (present == UINT16_MAX && (uintptr_t)to % RQ_LINE == 0)
                    _mm512_stream_ps(to, (floats)lines[i]);
                else
                    _mm512_mask_storeu_ps(to, present, (floats)lines[i]);
            }
        }
    }
    _mm_sfence();
}

/* The lines of a band past the tile's last row hold anything, and spoil only their own sums. */
void rq_multiply_in_blocks(const rq_tile *tile, band_kernel *multiply_band)
{
    product_workspace *w = tile->scratch;
    const rq_tensor *matrix = tile->matrix;
    const int columns = RQ_CEIL_DIV(tile->count, SIDE);
    const int step = rq_block_formats_avx512[matrix->type].unpack ? SLAB : DEPTH;
    for (int col = 0; col < matrix->cols; col += PART_COLS) {
        const int depth = RQ_ROUND_UP(RQ_MIN(PART_COLS, matrix->cols - col), step) / DEPTH;
        transpose_inputs(w->inputs, tile, col, depth);
        for (int band = 0; band < tile->rows; band += BAND) {
            for (int row = band; row < RQ_MIN(band + BAND, tile->rows); row += ROWS)
                convert_weights(w, row - band, matrix,
                                segment_at(tile, tile->first + row, col, PART_COLS));
            multiply_band(&(band_product){w->sums + band / BAND * columns, w->weights, w->inputs,
                                          columns, depth, depth, col == 0});
        }
    }
    write_sums(tile, w, columns);
}

rq_product_kernel rq_block_product(rq_type type, void (*multiply)(const rq_tile *tile))
{
    void (*const packs[ORDERS])(void *, const float *, int) = {pack_in_order, pack_alternating,
                                                               pack_strided, pack_half_strided};
    const block_format *format = &rq_block_formats_avx512[type];
    return (rq_product_kernel){format->unpack ? packs[format->order] : pack_values, multiply,
                               RQ_TILE_INPUTS, TILE_ROWS};
}
