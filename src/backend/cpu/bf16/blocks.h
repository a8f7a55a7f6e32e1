/* Prefill on processors that multiply BF16, with AVX-512 or with AMX.
 *
 * Both operands of a product are rearranged into *blocks*, the shape of an AMX register: 16 lines
 * of 16 pairs of BF16 values. A left block's line is 16 pairs of one row. A right block's line is
 * one pair of each of 16 columns. Which values pair up is free, so long as both sides agree. */
#ifndef RQ_BACKEND_CPU_BF16_BLOCKS_H
#define RQ_BACKEND_CPU_BF16_BLOCKS_H

#include "backend/cpu/vector/vector.h"

enum {
    SIDE = LANES,
    DEPTH = 2 * SIDE, /* the terms that one pair of blocks adds to a sum */
    BAND = 2 * SIDE,  /* rows of the left operand that are multiplied together */
};

typedef struct {
    words line[SIDE];
} block;

typedef struct {
    floats line[SIDE];
} sum_block;

/* sums[n][i] gains the sum over k of left[k][i] times right[n][k]. */
typedef struct {
    sum_block (*sums)[2];
    const block (*left)[2];
    const block *right;               /* [columns][right_stride] */
    int columns, depth, right_stride; /* in blocks */
    bool fresh;                       /* the sums start from zero */
} band_product;

typedef void band_kernel(const band_product *product);

/* For values that BF16 holds; it cuts others short. */
INLINE words pair_exactly(floats first, floats second)
{
    const words high_halves = EVERY_BYTE(4 * (LANE_NUMBERS & 3)) + 0x0302;
    return (words)_mm512_mask_shuffle_epi8((__m512i)second, 0x3333333333333333, (__m512i)first,
                                           (__m512i)high_halves);
}

/* Rounds to the nearest BF16, a tie away from zero. */
INLINE words pair_up(floats first, floats second)
{
    return pair_exactly((floats)((words)first + 0x8000), (floats)((words)second + 0x8000));
}

/* `out` may be `lines`. */
INLINE void transpose_lines(words out[SIDE], const words lines[SIDE])
{
    words turned[4][4];
    UNROLLED (i, 4)
        transpose(turned[i], lines[4 * i], lines[4 * i + 1], lines[4 * i + 2], lines[4 * i + 3]);
    UNROLLED (j, 4) {
        __m512i even[2];
        __m512i odd[2];
        UNROLLED (i, 2) {
            even[i] = _mm512_shuffle_i32x4((__m512i)turned[2 * i][j], (__m512i)turned[2 * i + 1][j],
                                           0x88);
            odd[i] = _mm512_shuffle_i32x4((__m512i)turned[2 * i][j], (__m512i)turned[2 * i + 1][j],
                                          0xDD);
        }
        out[j] = (words)_mm512_shuffle_i32x4(even[0], even[1], 0x88);
        out[4 + j] = (words)_mm512_shuffle_i32x4(odd[0], odd[1], 0x88);
        out[8 + j] = (words)_mm512_shuffle_i32x4(even[0], even[1], 0xDD);
        out[12 + j] = (words)_mm512_shuffle_i32x4(odd[0], odd[1], 0xDD);
    }
}

/* The kernel for prefill that `multiply`, a wrapper of rq_multiply_in_blocks(), makes for `type`.
 */
rq_product_kernel rq_block_product(rq_type type, void (*multiply)(const rq_tile *tile));
void rq_multiply_in_blocks(const rq_tile *tile, band_kernel *multiply_band);
void rq_attend_in_blocks(const rq_attention *args, band_kernel *multiply_band);

#endif
