/* The indexer's scores, with an index row in each lane. The products are of small integers and
 * powers of two, and the sums go in the twin's order, so the bits are the twin's. */
#include "backend/cpu/vector/vector.h"

enum {
    BLOCK_WORDS = RQ_INDEX_BLOCK / 4,
    SETS = LANES == 16 ? 2 : 1, /* of LANES rows, scored together */
    HEADS = 4,
};

typedef struct {
    words codes[RQ_INDEX_BLOCKS][BLOCK_WORDS]; /* doubled, plus RQ_INDEX_CENTRE */
    floats scales[RQ_INDEX_BLOCKS];
} row_set;

static void unpack_set(row_set *out, const uint8_t *index_rows, int first)
{
    enum { STEP = RQ_INDEX_CODE_BYTES };
    const words scales =
        (words)load(index_rows + RQ_INDEX_SCALES_AT + first * RQ_INDEX_SCALE_BYTES);
    const words own_word = EVERY_BYTE(4 * (LANE_NUMBERS & 3));
    for (int b = 0; b < RQ_INDEX_BLOCKS; b++) {
        const uint8_t *at = index_rows + first * STEP + b * RQ_INDEX_BLOCK / 2;
        words rows[4];
        words pairs[4];
        UNROLLED (k, 4)
            rows[k] = load_quads(at + k * STEP, 4 * STEP, 8 * STEP);
        transpose(pairs, rows[0], rows[1], rows[2], rows[3]);
        UNROLLED (m, BLOCK_WORDS) {
            const words twice = shuffle(pairs[m / 2], own_word + (m % 2 ? 0x03030202 : 0x01010000));
            out->codes[b][m] = look_up(e2m1_table(RQ_INDEX_CENTRE),
                                       (twice & 0x000F000F) | (twice >> 4 & 0x0F000F00));
        }
        out->scales[b] = low_e8m0(scales >> 8 * b);
    }
}

INLINE void add_heads(floats scores[SETS], const row_set sets[SETS], const rq_index_query *queries,
                      int heads)
{
    floats products[HEADS][SETS] = {{{0}}};
    for (size_t b = 0; b < RQ_INDEX_BLOCKS; b++) {
        ints dots[HEADS][SETS];
        UNROLLED (h, heads)
            UNROLLED (s, SETS)
                dots[h][s] = (ints)splat_word(queries[h].uncentring[b]);
        UNROLLED (m, BLOCK_WORDS) {
            UNROLLED (h, heads) {
                uint32_t four;
                memcpy(&four, queries[h].doubled + b * RQ_INDEX_BLOCK + 4 * m, sizeof four);
                UNROLLED (s, SETS)
                    dots[h][s] = dot_small(dots[h][s], sets[s].codes[b][m], splat_word(four));
            }
        }
        UNROLLED (h, heads)
            UNROLLED (s, SETS)
                products[h][s] = fused(to_floats(dots[h][s]),
                                       queries[h].scales[b] * sets[s].scales[b], products[h][s]);
    }
    UNROLLED (h, heads)
        UNROLLED (s, SETS)
            scores[s] += queries[h].weight * larger(products[h][s], splat(0));
}

void TARGETED(rq_score)(float *out, const uint8_t *index_rows, const rq_index_query *queries,
                        int heads)
{
    for (int first = 0; first < RQ_INDEX_PAGE_ROWS; first += SETS * LANES) {
        row_set sets[SETS];
        for (int s = 0; s < SETS; s++)
            unpack_set(&sets[s], index_rows, first + s * LANES);
        floats scores[SETS] = {{0}};
        int h = 0;
        for (; h + HEADS <= heads; h += HEADS)
            add_heads(scores, sets, queries + h, HEADS);
        for (; h < heads; h++)
            add_heads(scores, sets, queries + h, 1);
        memcpy(out + first, scores, sizeof scores);
    }
}
