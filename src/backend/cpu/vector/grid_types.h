/* Unpacking the block types whose codes index a code book of 8 or 4 values. format/blocks.h gives
 * every layout. A *group* is 8 values: two code vectors. */
#ifndef RQ_BACKEND_CPU_VECTOR_GRID_TYPES_H
#define RQ_BACKEND_CPU_VECTOR_GRID_TYPES_H

#include "backend/cpu/vector/fields.h"
#include "format/codebooks.h"

enum { GROUPS = 4 }; /* in a run */

INLINE words byte_field(words word, int byte)
{
    return word >> 8 * byte & 255;
}

INLINE void look_up_group(slab *out, int group, const void *book, words index)
{
    gather_pairs(out->codes + 2 * group, book, index);
}

/* `signs` has a bit for each value of the run. */
INLINE void centre_with_signs(slab *out, words signs)
{
    UNROLLED (m, CODE_VECTORS) {
        const bytes negative = (bytes)bit_masks(signs, m);
        out->codes[m] = (words)(((bytes)out->codes[m] ^ negative) - negative + CENTRE);
    }
}

/* Each byte has seven signs, and gains the eighth that makes their number even. */
INLINE words even_signs(words sevens)
{
    static const uint8_t odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | look_up(load_quads(odd, 0, 0), sevens ^ sevens >> 4);
}

/* The word of IQ2_XXS and IQ3_XXS: four times seven signs, then a scale. */
INLINE void apply_sign_word(slab *out, source s, words word, float unit)
{
    words sevens = {0};
    UNROLLED (group, GROUPS)
        sevens |= word << group & 0x7FU << 8 * group;
    centre_with_signs(out, even_signs(sevens));
    out->scale[0] = block_factor(s, 0) * (odd_number(word >> 28) * unit);
}

/* The scales of IQ2_XS and IQ2_S: a nibble for each half. */
INLINE void apply_scale_nibbles(slab *out, source s, words pair)
{
    UNROLLED (half, 2) {
        out->scale[half] = block_factor(s, 0) * (odd_number(pair >> 4 * half & 15) / 8);
        out->offset[half] = -(float)CENTRE * out->scale[half];
    }
}

#if LANES == 16
#include "backend/cpu/avx512/iq2_xxs.h"
#elif LANES == 8
#include "backend/cpu/avx2/iq2_xxs.h"
#else
#define IQ2_XXS_ORDER IN_ORDER

INLINE void unpack_iq2_xxs(slab *out, source s)
{
    words fields[2];
    run_word_pair(fields, s, 2);
    UNROLLED (group, GROUPS)
        look_up_group(out, group, rq_codebook_tables.iq2_xxs, byte_field(fields[0], group));
    apply_sign_word(out, s, fields[1], 0.125F);
}
#endif

INLINE void unpack_iq2_xs(slab *out, source s)
{
    words fields[2];
    run_word_pair(fields, s, 2);
    words sevens = {0};
    UNROLLED (group, GROUPS) {
        const words field = fields[group / 2] >> 16 * (group % 2);
        look_up_group(out, group, rq_codebook_tables.iq2_xs, field & 511);
        sevens |= (field >> 9 & 127) << 8 * group;
    }
    centre_with_signs(out, even_signs(sevens));
    apply_scale_nibbles(out, s, byte_of(window(s, 58), 8 + run_numbers(s)));
}

INLINE void unpack_iq2_s(slab *out, source s)
{
    const words low = run_word(s, 2);
    const words high = byte_of(window(s, 66), run_numbers(s));
    UNROLLED (group, GROUPS)
        look_up_group(out, group, rq_codebook_tables.iq2_s,
                      byte_field(low, group) | (high >> 2 * group & 3) << 8);
    centre_with_signs(out, run_word(s, 34));
    apply_scale_nibbles(out, s, byte_of(window(s, 66), 8 + run_numbers(s)));
}

INLINE void unpack_iq3_xxs(slab *out, source s)
{
    words indices[2];
    run_word_pair(indices, s, 2);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] = gather(rq_codebook_tables.iq3_xxs, byte_field(indices[m / 4], m % 4));
    apply_sign_word(out, s, run_word(s, 66), 0.25F);
}

INLINE void unpack_iq3_s(slab *out, source s)
{
    const words run = run_numbers(s);
    const words ninth = byte_of(window(s, 66), run);
    words low[2];
    run_word_pair(low, s, 2);
    UNROLLED (m, CODE_VECTORS)
        out->codes[m] =
            gather(rq_codebook_tables.iq3_s, byte_field(low[m / 4], m % 4) | (ninth >> m & 1) << 8);
    centre_with_signs(out, run_word(s, 74));
    const words scale = byte_of(window(s, 94), 12 + run / 2) >> 4 * (run & 1) & 15;
    out->scale[0] = block_factor(s, 0) * odd_number(scale);
}

/* An IQ1 value is -1, 0 or 1, shifted up or `down` by an eighth. Its code counts eighths from
 * `centre`. */
INLINE void look_up_iq1(slab *out, int group, words index, words down, int centre)
{
    look_up_group(out, group, rq_codebook_tables.iq1_s, index);
    const words base = EVERY_BYTE(centre - 7) - (-down & EVERY_BYTE(2));
    UNROLLED (i, 2)
        out->codes[2 * group + i] = ((words)((bytes)out->codes[2 * group + i] + 1) << 3) + base;
}

INLINE void unpack_iq1_s(slab *out, source s)
{
    const words low = run_word(s, 2);
    const words word = short_of(window(s, 34), 2 * run_numbers(s));
    UNROLLED (group, GROUPS)
        look_up_iq1(out, group, byte_field(low, group) | (word >> 3 * group & 7) << 8, word >> 15,
                    CENTRE);
    out->scale[0] = block_factor(s, 0) * (odd_number(word >> 12 & 7) / 8);
}

INLINE void unpack_iq1_m(slab *out, source s)
{
    enum { IQ1_CENTRE = 9 };
    const words run = run_numbers(s);
    const words low = run_word(s, 0);
    const words high = short_of(window(s, 32), 2 * run);
    UNROLLED (group, GROUPS) {
        const words nibble = high >> 4 * group;
        look_up_iq1(out, group, byte_field(low, group) | (nibble & 7) << 8, nibble >> 3 & 1,
                    IQ1_CENTRE);
    }

    const words tail = window(s, 40);
    words factor = {0};
    UNROLLED (k, 4)
        factor |= byte_of(tail, splat_word(9 + 2 * k)) >> 4 << 4 * k;
    const words scales = short_of(tail, 8 + (run & 6)) >> 6 * (run & 1);
    UNROLLED (half, 2) {
        out->scale[half] = low_f16(factor) * (odd_number(scales >> 3 * half & 7) / 8);
        out->offset[half] = -(float)IQ1_CENTRE * out->scale[half];
    }
}

#endif
