/* IQ2_XXS with no loads from the code book: at two bits a value, it fits eight registers. */
#ifndef RQ_BACKEND_CPU_AVX512_IQ2_XXS_H
#define RQ_BACKEND_CPU_AVX512_IQ2_XXS_H

#include "backend/cpu/vector/fields.h"
#include "backend/cpu/vector/iq2_xxs_levels.h"

#define IQ2_XXS_ORDER STRIDED

INLINE __m512i look_up_levels(int half, __m512i index)
{
    const __m512i *table = (const __m512i *)iq2_xxs_levels[half];
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(index),
                                  _mm512_permutex2var_epi8(table[0], index, table[1]),
                                  _mm512_permutex2var_epi8(table[2], index, table[3]));
}

/* Of seven stored signs, puts the first two of one half in bits 4 and 5, and its last two in bits 2
 * and 3. Byte 7 - i of the matrix lists the bits whose parity is bit i of the result. */
INLINE __m512i place_signs(int half, __m512i sevens)
{
    return _mm512_gf2p8affine_epi64_epi8(
        sevens, _mm512_set1_epi64(half ? 0x0000407F10200000 : 0x0000040801020000), 0);
}

/* Codes from bytes that have a level at bit `level_at` and a sign at bit `sign_at`, below bit 6. */
INLINE words signed_levels(words fields, int level_at, int sign_at)
{
    const words index = EVERY_BYTE(4) * LANE_NUMBERS + 0x03020100;
    const words level = index >> level_at & EVERY_BYTE(3);
    const bytes magnitude = (bytes)(EVERY_BYTE(8) + 17 * level + (level >> 1 & EVERY_BYTE(1)));
    const bytes negative = -(bytes)(index >> sign_at & EVERY_BYTE(1));
    const bytes table = (magnitude ^ negative) - negative + CENTRE;
    return (words)_mm512_permutexvar_epi8((__m512i)fields, (__m512i)table);
}

/* The low nibbles of `low` under the high nibbles of `high`. */
INLINE words join_nibbles(__m512i low, __m512i high)
{
    return (words)_mm512_ternarylogic_epi32(low, high, _mm512_set1_epi8(15), 0xE4);
}

/* Throughout, byte j of a lane belongs to group j of its run. */
INLINE void unpack_iq2_xxs(slab *out, source s)
{
    const __m512i first = _mm512_loadu_si512(s.block + 2);
    const __m512i second = _mm512_loadu_si512(s.block + s.between + 2);
    const __m512i index = _mm512_permutex2var_epi32(first, (__m512i)(2 * LANE_NUMBERS), second);
    const __m512i word = _mm512_permutex2var_epi32(first, (__m512i)(2 * LANE_NUMBERS + 1), second);
    const __m512i sevens =
        _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x352E2720150E0700), word);
    UNROLLED (half, 2) {
        const __m512i levels = look_up_levels(half, index);
        const __m512i signs = place_signs(half, sevens);
        const words early = join_nibbles(levels, signs);
        const words late = join_nibbles(signs, levels) >> 2;
        UNROLLED (i, 2) {
            out->codes[4 * half + i] = signed_levels(early, 2 * i, 4 + i);
            out->codes[4 * half + 2 + i] = signed_levels(late, 2 + 2 * i, i);
        }
    }
    out->scale[0] = block_factor(s, 0) *
                    fused(to_floats((ints)((words)word >> 28)), splat(0.25F), splat(0.125F));
}

#endif
