/* Blocks multiplied by AVX-512's BF16 dot product: twice the rate of float32 on Zen 4 and 5, and
 * half that of 8-bit integers. So it takes only attention and the types that BF16 holds exactly. */
#include "backend/cpu/bf16/blocks.h"

enum { LINES = 8, COLUMNS = 3 }; /* of sums, in registers together */

INLINE void multiply_lines(const band_product *p, int row, int n, int columns)
{
    floats sums[COLUMNS][LINES];
    UNROLLED (c, columns)
        UNROLLED (i, LINES)
            sums[c][i] = p->fresh ? splat(0) : p->sums[n + c][row / SIDE].line[row % SIDE + i];
    for (size_t k = 0; k < (size_t)p->depth; k++) {
        const words *left = p->left[k][row / SIDE].line + row % SIDE;
        const block *right = p->right + (size_t)n * p->right_stride + k;
        for (size_t pair = 0; pair < SIDE; pair++)
            UNROLLED (i, LINES)
                UNROLLED (c, columns)
                    sums[c][i] =
                        _mm512_dpbf16_ps(sums[c][i], (__m512bh)splat_word(left[i][pair]),
                                         (__m512bh)right[(size_t)c * p->right_stride].line[pair]);
    }
    UNROLLED (c, columns)
        UNROLLED (i, LINES)
            p->sums[n + c][row / SIDE].line[row % SIDE + i] = sums[c][i];
}

/* Four columns are taken as two and two: one alone would leave the multipliers waiting. */
static void multiply_band(const band_product *p)
{
    for (int n = 0, columns; n < p->columns; n += columns) {
        columns = p->columns - n == COLUMNS + 1 ? 2 : RQ_MIN(COLUMNS, p->columns - n);
        for (int row = 0; row < BAND; row += LINES)
            UNROLLED (fewer, COLUMNS)
                if (columns == COLUMNS - fewer)
                    multiply_lines(p, row, n, COLUMNS - fewer);
    }
}

static void multiply(const rq_tile *tile)
{
    rq_multiply_in_blocks(tile, multiply_band);
}

static void attend(const rq_attention *args)
{
    rq_attend_in_blocks(args, multiply_band);
}

void rq_install_bf16(rq_kernels *kernels, bool exact)
{
    rq_install_avx512(kernels, exact);
    if (exact)
        return;
    kernels->prefill_products[RQ_FP8] = rq_block_product(RQ_FP8, multiply);
    kernels->prefill_products[RQ_BF16] = rq_block_product(RQ_BF16, multiply);
    kernels->prefill_attend = attend;
}
