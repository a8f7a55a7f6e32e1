/* Unpacking the block types whose codes each stand for one value. format/blocks.h gives every
 * layout. */
#ifndef RQ_BACKEND_CPU_VECTOR_SCALAR_TYPES_H
#define RQ_BACKEND_CPU_VECTOR_SCALAR_TYPES_H

#include "backend/cpu/vector/fields.h"
#include "format/codebooks.h"

#define LOW_NIBBLES EVERY_BYTE(15)

INLINE void unpack_q8_0(slab *out, source s)
{
    columns(out->codes, s, 2, 34);
    columns(out->codes + 4, s, 18, 34);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] ^= EVERY_BYTE(FULL_BIAS);
    out->scale[0] = low_f16(spaced_word(s, 0, 34));
}

INLINE void unpack_q4_0(slab *out, source s)
{
    nibbles(out->codes, s, 2, 18);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] = (out->codes[m] & LOW_NIBBLES) + EVERY_BYTE(CENTRE - 8);
    out->scale[0] = low_f16(spaced_word(s, 0, 18));
}

INLINE void scale_and_offset(slab *out, words pair)
{
    out->scale[0] = low_f16(pair);
    out->offset[0] = out->offset[1] = low_f16(pair >> 16);
}

INLINE void unpack_q4_1(slab *out, source s)
{
    nibbles(out->codes, s, 4, 20);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] &= LOW_NIBBLES;
    scale_and_offset(out, spaced_word(s, 0, 20));
}

/* A word of fifth bits at `offset`, then nibbles. */
INLINE void five_bits(words out[CODE_VECTORS], source s, size_t offset, size_t step, int plus)
{
    const words fifth = spaced_word(s, offset, step);
    nibbles(out, s, offset + 4, step);
    UNROLLED (m, CODE_VECTORS)
        out[m] =
            ((out[m] & LOW_NIBBLES) | (bit_masks(fifth, m) & EVERY_BYTE(16))) + EVERY_BYTE(plus);
}

INLINE void unpack_q5_0(slab *out, source s)
{
    five_bits(out->codes, s, 2, 22, CENTRE - 16);
    out->scale[0] = low_f16(spaced_word(s, 0, 22));
}

INLINE void unpack_q5_1(slab *out, source s)
{
    five_bits(out->codes, s, 4, 24, 0);
    scale_and_offset(out, spaced_word(s, 0, 24));
}

INLINE void translate_nibbles(slab *out, source s, size_t offset, size_t step, words table)
{
    nibbles(out->codes, s, offset, step);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] = look_up(table, out->codes[m]);
}

INLINE words iq4_table(void)
{
    return load_quads((const uint8_t *)rq_codebook_tables.iq4_nl, 0, 0) ^ EVERY_BYTE(FULL_BIAS);
}

INLINE void unpack_iq4_nl(slab *out, source s)
{
    translate_nibbles(out, s, 2, 18, iq4_table());
    out->scale[0] = low_f16(spaced_word(s, 0, 18));
}

INLINE void unpack_iq4_xs(slab *out, source s)
{
    translate_nibbles(out, s, 8, 16, iq4_table());
    const words run = run_numbers(s);
    const words head = window(s, 0);
    const words low = byte_of(head, 4 + run / 2) >> 4 * (run & 1) & 15;
    const words high = short_of(head, splat_word(2)) >> 2 * run & 3;
    out->scale[0] = block_factor(s, 0) * to_floats((ints)(low | high << 4) - 32);
}

INLINE void unpack_mxfp4(slab *out, source s)
{
    translate_nibbles(out, s, 1, 17, e2m1_table(CENTRE));
    out->scale[0] = 0.5F * low_e8m0(spaced_word(s, 0, 17));
}

/* Only the codes, in ALTERNATING order: the scales lie apart. */
INLINE void unpack_fp4(slab *out, source s)
{
    words pairs[4];
    columns(pairs, s, 0, 16);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] = look_up(e2m1_table(CENTRE), pairs[m / 2] >> 4 * (m % 2));
}

/* A code times its half's scale is at most 45, so the run needs only one float scale. */
INLINE void unpack_q2_k(slab *out, source s)
{
    const words pairs = window(s, 0);
    out->scale[0] = block_factor(s, 80);
    UNROLLED (half, 2) {
        const words at = 2 * run_numbers(s) + half;
        const shorts scale = byte_twice(pairs & LOW_NIBBLES, at);
        UNROLLED (k, 4)
            out->codes[4 * half + k] = (words)((shorts)bit_pairs(s, 16, 4 * half + k) * scale);
        out->offset[half] = -block_factor(s, 82) * to_floats((ints)(byte_of(pairs, at) >> 4));
    }
}

/* A code times its half's scale lies between -124 and 128, so its negative fits a byte. Each byte
 * of 128 - (code - 4) scale is in range, so two can be computed as one short. */
INLINE void unpack_q3_k(slab *out, source s)
{
    const words scales = window(s, 94);
    out->scale[0] = -block_factor(s, 108);
    UNROLLED (half, 2) {
        const words u = 2 * run_numbers(s) + half;
        const words low = (words)byte_twice(scales, 2 + u % 8) >> 4 * (u / 8) & 0x000F000F;
        const words high = (words)byte_twice(scales, 10 + u % 4) >> 2 * (u / 4) & 0x00030003;
        const shorts scale = (shorts)(low | high << 4) - 32;
        const shorts base = 0x8080 + 0x0404 * scale;
        UNROLLED (k, 4) {
            const int m = 4 * half + k;
            const shorts codes = (shorts)(bit_pairs(s, 32, m) | single_bits(s, 0, m) << 2);
            out->codes[m] = (words)(base - codes * scale) ^ EVERY_BYTE(128 - FULL_BIAS);
        }
    }
}

/* What Q4_K and Q5_K share: the scales, and nibbles of which each 32 bytes hold two runs. */
INLINE void unpack_k_nibbles(slab *out, source s, size_t offset)
{
    UNROLLED (half, 2) {
        const words first = quads(s, offset + 16 * half, 64);
        const words second = quads(s, offset + 16 * half + 32, 64);
        transpose(out->codes + 4 * half, first, first >> 4, second, second >> 4);
    }
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] &= LOW_NIBBLES;

    const words head = window(s, 0);
    const words late = (words)(run_numbers(s) >= 4);
    words sixes[2]; /* the scale, then the minimum */
    UNROLLED (i, 2) {
        const words own = byte_of(head, 4 + 4 * i + LANE_NUMBERS % 4);
        const words nibble = byte_of(head, 12 + LANE_NUMBERS % 4) >> 4 * i & 15;
        sixes[i] = (own & 63 & ~late) | ((nibble | own >> 6 << 4) & late);
    }
    out->scale[0] = block_factor(s, 0) * to_floats((ints)sixes[0]);
    out->offset[0] = out->offset[1] = -block_factor(s, 2) * to_floats((ints)sixes[1]);
}

INLINE void unpack_q4_k(slab *out, source s)
{
    unpack_k_nibbles(out, s, 16);
}

INLINE void unpack_q5_k(slab *out, source s)
{
    unpack_k_nibbles(out, s, 48);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] |= single_bits(s, 16, m) << 4;
}

INLINE void unpack_q6_k(slab *out, source s)
{
    const floats factor = block_factor(s, 208);
    UNROLLED (half, 2) {
        const words first = quads(s, 16 * half, 64);
        const words second = quads(s, 16 * half + 32, 64);
        transpose(out->codes + 4 * half, first, second, first >> 4, second >> 4);
        const ints scale = (ints)(byte_of(window(s, 192), 2 * run_numbers(s) + half) << 24) >> 24;
        out->scale[half] = factor * to_floats(scale);
        out->offset[half] = -32 * out->scale[half];
    }
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] = (out->codes[m] & LOW_NIBBLES) | bit_pairs(s, 128, m) << 4;
}

#endif
