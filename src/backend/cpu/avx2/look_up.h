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

INLINE words by_top_bits(words choice, words clear, words set)
{
    return (words)_mm256_blendv_epi8((__m256i)clear, (__m256i)set, (__m256i)choice);
}

/* Both planes of a small book of `size` entries, whose indices are `low` + 256 `high`. Shuffles
 * serve 32 indices at once, and beat a load for each.
 *
 * A shuffle gives zero once the index has gone negative, so an index collects the changes up to its
 * own step. Its top bits then choose among the parts. */
INLINE void look_up_planes(words out[2], const rq_book *book, int size, words low, words high)
{
    words found[2][RQ_SMALL_BOOK / RQ_BOOK_PART] = {{{0}}};
    words rest = low & EVERY_BYTE(RQ_BOOK_PART - 1);
    UNROLLED (step, RQ_BOOK_PART / RQ_BOOK_STEP) {
        UNROLLED (plane, 2)
            UNROLLED (part, size / RQ_BOOK_PART) {
                const uint8_t *changes =
                    book->changes[plane] + RQ_BOOK_PART * part + RQ_BOOK_STEP * step;
                found[plane][part] =
                    held(found[plane][part] ^ shuffle(load_quads(changes, 0, 0), rest));
            }
        rest = held((words)((bytes)rest - RQ_BOOK_STEP));
    }
    UNROLLED (plane, 2) {
        out[plane] = by_top_bits(low, found[plane][0], found[plane][1]);
        if (size == RQ_SMALL_BOOK)
            out[plane] = by_top_bits(high << 7, out[plane],
                                     by_top_bits(low, found[plane][2], found[plane][3]));
    }
}

/* Each lane's entry of a table. Broadcasts and blends beat the gather instructions, which are slow
 * on AMD's processors and, since a microcode update, on many of Intel's. */
INLINE words gather(const uint32_t *table, const uint32_t index[LANES])
{
    __m256 v[LANES];
    UNROLLED (i, LANES)
        v[i] = _mm256_broadcast_ss((const float *)table + index[i]);
    UNROLLED (i, 4)
        v[i] = _mm256_blend_ps(v[2 * i], v[2 * i + 1], 0xAA);
    UNROLLED (i, 2)
        v[i] = _mm256_blend_ps(v[2 * i], v[2 * i + 1], 0xCC);
    return (words)_mm256_blend_ps(v[0], v[1], 0xF0);
}

/* The same for a book of any size, in another order: each half of a run gets plane 0 of its two
 * groups, and then their plane 1. */
INLINE void look_up_halves(words out[2], const rq_book *book, int size, words low, words high)
{
    (void)size;
    uint16_t zipped[2][2][8]; /* [a quad's first two lanes, or its last][quad][lane and group] */
    const __m256i both[2] = {_mm256_unpacklo_epi8((__m256i)low, (__m256i)high),
                             _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)};
    memcpy(zipped, both, sizeof zipped);
    __asm__("" : "+m"(zipped)); /* loading an index costs less than extracting it */
    words entries[4];
    UNROLLED (group, 4) {
        uint32_t index[LANES];
        UNROLLED (lane, LANES)
            index[lane] = zipped[lane / 2 % 2][lane / 4][lane % 2 * 4 + group];
        entries[group] = held(gather(book->words, index));
    }
    UNROLLED (half, 2)
        out[half] = entries[2 * half] | entries[2 * half + 1] << 8;
}

#include "backend/cpu/vector/signs.h"

#endif
