/* Looking up the code books of cpu/books.h, and the few other operations that vector/grid_types.h
 * needs of a target. Unless it is said otherwise, byte j of a lane belongs to group j of its run.
 */
#ifndef RQ_BACKEND_CPU_AVX2_LOOK_UP_H
#define RQ_BACKEND_CPU_AVX2_LOOK_UP_H

#include "backend/cpu/books.h"
#include "backend/cpu/vector/fields.h"

/* In each lane, the low short of `low` under the high short of `high`. */
INLINE words join_shorts(words low, words high)
{
    return (words)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xAA);
}

/* Each run has eight bytes, straight after the last one's. These are its two words or, with
 * `by_bytes`, its even bytes and its odd ones. */
INLINE void split_runs(words out[2], source s, size_t offset, bool by_bytes)
{
    static const uint8_t sorted[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    words runs[2];
    UNROLLED (i, 2) {
        runs[i] = quads(s, offset + 16 * i, 32);
        runs[i] = by_bytes ? shuffle(runs[i], load_quads(sorted, 0, 0)) : runs[i];
    }
    out[0] = (words)_mm256_shuffle_ps((floats)runs[0], (floats)runs[1], 0x88);
    out[1] = (words)_mm256_shuffle_ps((floats)runs[0], (floats)runs[1], 0xDD);
}

/* As look_up(), where no byte of `index` has its top bit set. */
INLINE words look_up_low(words table, words index)
{
    return shuffle(table, index);
}

/* Both planes of a small book. Shuffles serve 32 indices at once, and beat a load for each.
 *
 * A shuffle gives zero once the index has gone negative, so an index collects the changes up to its
 * own step. Its top bit then chooses between the lower and the upper 128 entries. */
INLINE void look_up_planes(words out[2], const rq_book *book, words index)
{
    enum { HALF = RQ_SMALL_BOOK / 2 };
    words found[2][2] = {{{0}}};
    words rest = index & EVERY_BYTE(HALF - 1);
    UNROLLED (step, HALF / RQ_BOOK_STEP) {
        UNROLLED (plane, 2)
            UNROLLED (upper, 2) {
                const uint8_t *changes = book->changes[plane] + HALF * upper + RQ_BOOK_STEP * step;
                found[plane][upper] =
                    held(found[plane][upper] ^ shuffle(load_quads(changes, 0, 0), rest));
            }
        rest = held((words)((bytes)rest - RQ_BOOK_STEP));
    }
    UNROLLED (plane, 2)
        out[plane] = (words)_mm256_blendv_epi8((__m256i)found[plane][0], (__m256i)found[plane][1],
                                               (__m256i)index);
}

/* The entries of a larger book, whose indices are `low` + 256 `high`. Each half of a run gets plane
 * 0 of its two groups, and then their plane 1. */
INLINE void look_up_halves(words out[2], const rq_book *book, int size, words low, words high)
{
    (void)size;
    uint16_t zipped[2][2][8]; /* [a quad's first two lanes, or its last][quad][lane and group] */
    const __m256i both[2] = {_mm256_unpacklo_epi8((__m256i)low, (__m256i)high),
                             _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)};
    memcpy(zipped, both, sizeof zipped);
    __asm__("" : "+m"(zipped)); /* as in spill() */
    words entries[4];
    UNROLLED (group, 4) {
        uint32_t index[LANES];
        UNROLLED (lane, LANES)
            index[lane] = zipped[lane / 2 % 2][lane / 4][lane % 2 * 4 + group];
        entries[group] = held((words)gather_eight(book->words, index));
    }
    UNROLLED (half, 2)
        out[half] = entries[2 * half] | entries[2 * half + 1] << 8;
}

#include "backend/cpu/vector/signs.h"

#endif
