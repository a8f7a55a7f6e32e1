/* Unpacking the block types whose codes index a code book of 8 or 4 values. format/blocks.h gives
 * every layout. A *group* is 8 values. Indices and signs are first brought to a byte for each
 * group, so that one operation serves all four groups of all the runs. */
#ifndef RQ_BACKEND_CPU_VECTOR_GRID_TYPES_H
#define RQ_BACKEND_CPU_VECTOR_GRID_TYPES_H

#include "backend/cpu/vector/fields.h"

#if LANES == 16
#include "backend/cpu/avx512/look_up.h"
#elif LANES == 8
#include "backend/cpu/avx2/look_up.h"
#else
#include "backend/cpu/neon/look_up.h"
#endif
#include "format/codebooks.h"

#define ENTRIES(book) ((int)RQ_COUNT(rq_codebook_tables.book))

/* Of four fields that start `bits` apart, the low `kept` bits, each in a byte. */
INLINE words spread_fields(words word, int bits, int kept)
{
    const words pairs = join_shorts(word, word << (16 - 2 * bits));
    const uint32_t mask = 0x00010001U * ((1 << kept) - 1);
    return (pairs & mask) | (pairs << (8 - bits) & mask << 8);
}

/* What a half of a run has in two vectors of a byte for each group, laid out as look_up_halves()
 * does. */
INLINE words half_of(words first, words second, int half)
{
    return half ? join_shorts(first >> 16, second) : join_shorts(first, second << 16);
}

/* `unit` times 2 n + 1, which is exact. */
INLINE floats odd_multiple(words n, float unit)
{
    return fused(to_floats((ints)n), splat(2 * unit), splat(unit));
}

INLINE void unpack_iq2_xxs(slab *out, source s)
{
    words fields[2];
    words levels[2];
    split_runs(fields, s, 2, false);
    look_up_planes(levels, &rq_cpu_books.iq2_xxs, ENTRIES(iq2_xxs), fields[0], splat_word(0));
    const words sevens = spread_sevens(fields[1]);
    UNROLLED (plane, 2)
        sign_levels(out->codes + 4 * plane, levels[plane], place_signs(sevens, true, plane));
    out->scale[0] = block_factor(s, 0) * odd_multiple(fields[1] >> 28, 0.125F);
}

/* What IQ2_XS and IQ2_S do with their entries. `scales` has a nibble for each half. */
INLINE void finish_halves(slab *out, source s, const words levels[2], words signs, bool seven,
                          words scales)
{
    UNROLLED (half, 2) {
        sign_levels(out->codes + 4 * half, levels[half],
                    half_of(place_signs(signs, seven, 0), place_signs(signs, seven, 1), half));
        out->scale[half] =
            block_factor(s, 0) * odd_multiple(half ? scales >> 4 : scales & 15, 0.125F);
        out->offset[half] = -(float)CENTRE * out->scale[half];
    }
}

INLINE void unpack_iq2_xs(slab *out, source s)
{
    words fields[2];
    words levels[2];
    split_runs(fields, s, 2, true);
    look_up_halves(levels, &rq_cpu_books.iq2_xs, ENTRIES(iq2_xs), fields[0],
                   fields[1] & EVERY_BYTE(1));
    finish_halves(out, s, levels, fields[1] >> 1 & EVERY_BYTE(127), true,
                  byte_of(window(s, 58), 8 + run_numbers(s)));
}

INLINE void unpack_iq2_s(slab *out, source s)
{
    words levels[2];
    look_up_halves(levels, &rq_cpu_books.iq2_s, ENTRIES(iq2_s), run_word(s, 2),
                   spread_fields(byte_of(window(s, 66), run_numbers(s)), 2, 2));
    finish_halves(out, s, levels, run_word(s, 34), false,
                  byte_of(window(s, 66), 8 + run_numbers(s)));
}

/* An IQ3 group has two entries. A level and its sign make a nibble, which indexes `values`. */
INLINE void sign_entry(slab *out, int entry, const words levels[2], words signs, bool seven,
                       const int8_t values[16])
{
    const words codes = (words)((bytes)load_quads((const uint8_t *)values, 0, 0) + CENTRE);
    UNROLLED (plane, 2) {
        const int first = 4 * entry + plane;
        const words both =
            levels[plane] | (place_two_signs(signs, seven, first) & EVERY_BYTE(0x88));
        out->codes[first] = look_up(codes, both);
        out->codes[first + 2] = look_up(codes, both >> 4);
    }
}

INLINE void unpack_iq3_xxs(slab *out, source s)
{
    static const int8_t values[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                      -4, -12, -20, -28, -36, -44, -52, -62};
    const words word = run_word(s, 66);
    words indices[2];
    split_runs(indices, s, 2, true);
    UNROLLED (entry, 2) {
        words levels[2];
        look_up_planes(levels, &rq_cpu_books.iq3_xxs, ENTRIES(iq3_xxs), indices[entry],
                       splat_word(0));
        sign_entry(out, entry, levels, spread_sevens(word), true, values);
    }
    out->scale[0] = block_factor(s, 0) * odd_multiple(word >> 28, 0.25F);
}

INLINE void unpack_iq3_s(slab *out, source s)
{
    static const int8_t values[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
    const words run = run_numbers(s);
    const words ninth = spread_fields(byte_of(window(s, 66), run), 2, 2);
    words low[2];
    split_runs(low, s, 2, true);
    UNROLLED (entry, 2) {
        words levels[2];
        look_up_planes(levels, &rq_cpu_books.iq3_s, ENTRIES(iq3_s), low[entry],
                       ninth >> entry & EVERY_BYTE(1));
        sign_entry(out, entry, levels, run_word(s, 74), false, values);
    }
    const words scale = byte_of(window(s, 94), 12 + run / 2) >> 4 * (run & 1) & 15;
    out->scale[0] = block_factor(s, 0) * odd_multiple(scale, 1);
}

/* An IQ1 value is -1, 0 or 1, shifted up or down by an eighth. Its code counts eighths, and `least`
 * is that of -1. */
INLINE void shift_levels(words out[4], words levels, words least)
{
    UNROLLED (i, 4)
        out[i] = ((i < 2 ? levels << (3 - 2 * i) : levels >> (2 * i - 3)) & EVERY_BYTE(24)) + least;
}

INLINE void unpack_iq1_s(slab *out, source s)
{
    const words word = short_of(window(s, 34), 2 * run_numbers(s));
    words levels[2];
    look_up_halves(levels, &rq_cpu_books.iq1, ENTRIES(iq1_s), run_word(s, 2),
                   spread_fields(word, 3, 3));
    const words down = (words)((ints)(word << 16) >> 31);
    UNROLLED (half, 2)
        shift_levels(out->codes + 4 * half, levels[half],
                     EVERY_BYTE(CENTRE - 7) - (down & EVERY_BYTE(2)));
    out->scale[0] = block_factor(s, 0) * odd_multiple(word >> 12 & 7, 0.125F);
}

/* The F16 factor has a nibble at the top of each of the four shorts that end the block. One
 * multiplication brings them together. */
INLINE floats iq1_m_factor(source s)
{
    uint16_t factors[2];
    UNROLLED (i, 2) {
        uint64_t tail;
        memcpy(&tail, s.block + i * s.between + 48, sizeof tail);
        factors[i] = (tail & 0xF000F000F000F000U) * 0x1001001001U >> 48;
    }
    return splat_f16((const uint8_t *)factors, sizeof *factors);
}

INLINE void unpack_iq1_m(slab *out, source s)
{
    enum { IQ1_CENTRE = 9 };
    const words run = run_numbers(s);
    const words nibbles = spread_fields(short_of(window(s, 32), 2 * run), 4, 4);
    words levels[2];
    look_up_halves(levels, &rq_cpu_books.iq1, ENTRIES(iq1_s), run_word(s, 0),
                   nibbles & EVERY_BYTE(7));
    const words least = ~nibbles >> 2 & EVERY_BYTE(2);
    const words scales = short_of(window(s, 40), 8 + (run & 6)) >> 6 * (run & 1);
    UNROLLED (half, 2) {
        const words own = EVERY_BYTE(4) * (LANE_NUMBERS & 3) + 0x01000100 + EVERY_BYTE(2 * half);
        shift_levels(out->codes + 4 * half, levels[half], shuffle(least, own));
        out->scale[half] = iq1_m_factor(s) * odd_multiple(scales >> 3 * half & 7, 0.125F);
        out->offset[half] = -(float)IQ1_CENTRE * out->scale[half];
    }
}

#endif
