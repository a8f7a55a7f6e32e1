/* The one form that every block type is unpacked to.
 *
 * A *run* is 32 values of a row, and a *slab* is LANES runs, one in each lane. Eight vectors hold
 * the runs' codes, four to a lane. So eight dot products leave each run's whole sum in its own
 * lane, and one multiplication applies the scales of all runs. Inputs are packed the same way, as
 * 8-bit codes with a scale for each run. */
#ifndef RQ_BACKEND_CPU_VECTOR_SLAB_H
#define RQ_BACKEND_CPU_VECTOR_SLAB_H

#include "backend/cpu/vector/vector.h"

enum {
    RUN = 32,
    SLAB = RUN * LANES,
    CODE_VECTORS = RUN / 4,
    BLOCK = RQ_WIDTH_STEP, /* eight runs: one block of the K and IQ types, eight of the others */
    CENTRE = 64,
    SEGMENT_COLS = 4096,
};

/* How a weight follows from its code. Code vectors 0-3 are a run's first half, 4-7 its second. */
typedef enum {
    CENTRED, /* scale[0] (code - CENTRE), for codes below 128 */
    FULL,    /* scale[0] (code - FULL_BIAS), for any byte */
    OFFSET,  /* scale[0] code + offset[half], for codes below 128 */
    HALVED,  /* scale[half] code + offset[half], for codes below 128 */
} slab_kind;

/* Which value of its run byte j of code vector m is. A type takes the order that it unpacks to most
 * cheaply, and its inputs are packed to match. */
typedef enum {
    IN_ORDER,     /* 4m + j */
    ALTERNATING,  /* 8 (m / 2) + 2j + m % 2 */
    STRIDED,      /* 8j + m */
    HALF_STRIDED, /* 16 (m / 4) + 8 (j % 2) + 4 (j / 2) + m % 4 */
    ORDERS
} slab_order;

INLINE int place_in_run(slab_order order, int m, int j)
{
    if (order == HALF_STRIDED)
        return m / 4 * 16 + j % 2 * 8 + j / 2 * 4 + m % 4;
    return order == IN_ORDER ? 4 * m + j : order == STRIDED ? 8 * j + m : m / 2 * 8 + 2 * j + m % 2;
}

typedef struct {
    words codes[CODE_VECTORS];
    floats scale[2], offset[2];
} slab;

/* A packed input is a row of these, then an input_sums for each. */
typedef struct {
    words codes[CODE_VECTORS];
    floats scale;
    ints uncentring; /* -CENTRE times the sum of the codes */
} input_slab;

typedef struct {
    floats half[2]; /* of the rounded values */
} input_sums;

INLINE const input_sums *sums_of(const input_slab *in, int cols)
{
    return (const input_sums *)(in + RQ_CEIL_DIV(cols, SLAB));
}

/* Where a slab's bytes lie. With 16 lanes it spans two blocks, and with 4 lanes half of one. */
typedef struct {
    const uint8_t *block;
    size_t between; /* to the second block. 0 if the row has none: its inputs are zero then */
    int half;
} source;

INLINE source source_at(const uint8_t *row, size_t block_bytes, size_t col, size_t cols)
{
    return (source){row + col / BLOCK * block_bytes,
                    SLAB > BLOCK && col + BLOCK < cols ? block_bytes : 0,
                    SLAB < BLOCK ? (int)(col / SLAB % 2) : 0};
}

/* Each lane's run within its block. */
INLINE words run_numbers(source s)
{
    return (LANE_NUMBERS & 7) + 4 * s.half;
}

/* For a block's first four runs, the 16 bytes at `offset`; for the others, those `within` later. */
INLINE words quads(source s, size_t offset, size_t within)
{
    return load_quads(s.block + offset + s.half * within, within, s.between);
}

/* Each run has its own 16 bytes, `step` after the last one's. out[j] receives their j-th words. */
INLINE void columns(words out[4], source s, size_t offset, size_t step)
{
    transpose(out, quads(s, offset, 4 * step), quads(s, offset + step, 4 * step),
              quads(s, offset + 2 * step, 4 * step), quads(s, offset + 3 * step, 4 * step));
}

/* out[i] receives value i of each run; zero for runs past the end of the row. */
INLINE void read_runs(floats out[RUN], const float *in, int col, int cols)
{
    const source s = source_at((const uint8_t *)in, BLOCK * sizeof(float), col, cols);
    const words present = (words)((ints)LANE_NUMBERS < (cols - col) / RUN);
    for (int i = 0; i < RUN; i += 4) {
        words four[4];
        columns(four, s, i * sizeof(float), RUN * sizeof(float));
        UNROLLED (j, 4)
            out[i + j] = (floats)(four[j] & present);
    }
}

/* Held, or a compiler would put off the additions and run out of registers. */
INLINE ints add_products(ints dots, slab_kind kind, words codes, words in)
{
    return (ints)held(
        (words)(kind == FULL ? dot_full(dots, codes, in) : dot_small(dots, codes, in)));
}

/* sums[i][r] gains the product of weights[r] with in[i], lane by lane. Every integer product goes
 * through here, whatever the size of its tile, and so gets the same bits. */
INLINE void multiply_slabs(floats sums[][ROWS], slab_kind kind, const slab *weights, int rows,
                           const input_slab *const *in, const input_sums *const *in_sums, int count,
                           size_t at)
{
    const int parts = kind == HALVED ? 2 : 1;
    UNROLLED (part, parts) {
        ints dots[INTEGER_INPUTS][ROWS];
        UNROLLED (i, count)
            UNROLLED (r, rows)
                dots[i][r] = in[i][at].uncentring * (kind == CENTRED ? 1
                                                     : kind == FULL  ? FULL_BIAS / CENTRE
                                                                     : 0);
        UNROLLED (k, CODE_VECTORS / parts) {
            const int m = part * CODE_VECTORS / 2 + k;
            words values[INTEGER_INPUTS];
            UNROLLED (i, count)
                values[i] = rows > 1 ? held(in[i][at].codes[m]) : in[i][at].codes[m];
            UNROLLED (r, rows) {
                const words codes = held(weights[r].codes[m]);
                UNROLLED (i, count)
                    dots[i][r] = add_products(dots[i][r], kind, codes, values[i]);
            }
        }
        UNROLLED (i, count)
            UNROLLED (r, rows)
                sums[i][r] = fused(to_floats(dots[i][r]), weights[r].scale[part] * in[i][at].scale,
                                   sums[i][r]);
    }
    UNROLLED (half, kind >= OFFSET ? 2 : 0)
        UNROLLED (i, count)
            UNROLLED (r, rows)
                sums[i][r] = fused(weights[r].offset[half], in_sums[i][at].half[half], sums[i][r]);
}

typedef struct {
    slab_kind kind;
    slab_order order;
    /* Fills a panel, [slabs of the segment][ROWS]. */
    void (*unpack)(slab *panel, const rq_tensor *matrix, segment s);
    /* For one input, with no panel between. */
    void (*multiply_one)(const rq_tile *tile);
} block_format;

extern const block_format TARGETED(rq_block_formats)[RQ_TYPE_LIMIT];

#endif
