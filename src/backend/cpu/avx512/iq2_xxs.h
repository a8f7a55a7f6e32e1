/* IQ2_XXS with no loads from the code book: at two bits a value, it fits eight registers. */
#ifndef RQ_BACKEND_CPU_AVX512_IQ2_XXS_H
#define RQ_BACKEND_CPU_AVX512_IQ2_XXS_H

#include "backend/cpu/vector/fields.h"

#define IQ2_XXS_ORDER STRIDED

/* Values 0-3, then 4-7, of each entry of rq_codebook_tables.iq2_xxs, from the low bits up. The
 * levels 0, 1 and 2 stand for 8, 25 and 43. */
static const uint8_t iq2_xxs_levels[2][256] __attribute__((aligned(RQ_LINE))) = {
    {0,   2,   5,   8,   10,  17,  20,  32,  34,  40,  42,  65,  68,  80,  88,  97,  100, 128, 130,
     138, 162, 1,   4,   16,  21,  64,  132, 152, 0,   2,   34,  130, 1,   4,   16,  33,  36,  64,
     66,  72,  96,  129, 132, 144, 164, 0,   2,   8,   32,  70,  105, 128, 145, 9,   16,  64,  132,
     164, 0,   5,   8,   20,  40,  65,  68,  80,  82,  136, 4,   64,  2,   20,  1,   4,   16,  33,
     64,  96,  132, 144, 149, 0,   8,   32,  80,  90,  128, 36,  69,  0,   8,   32,  37,  73,  128,
     24,  98,  0,   22,  1,   4,   16,  64,  129, 0,   5,   160, 81,  0,   2,   10,  68,  97,  128,
     130, 41,  72,  0,   2,   1,   4,   16,  64,  86,  0,   65,  100, 144, 8,   32,  148, 68,  1,
     4,   16,  24,  33,  36,  64,  72,  86,  96,  129, 132, 144, 0,   32,  97,  128, 133, 1,   16,
     72,  86,  104, 0,   8,   32,  128, 153, 18,  36,  0,   1,   4,   16,  64,  69,  0,   88,  97,
     130, 69,  144, 0,   8,   17,  25,  32,  128, 136, 4,   66,  164, 145, 144, 146, 10,  1,   84,
     0,   17,  25,  100, 64,  8,   4,   16,  64,  104, 0,   85,  24,  96,  0,   5,   16,  18,  132,
     66,  0,   2,   10,  65,  130, 4,   24,  64,  17,  1,   4,   16,  21,  64,  96,  0,   70,  148,
     9,   64,  96,  2,   4,   17,  4,   16,  36,  64,  161, 22,  128, 69,  0,   34,  68,  81,  129,
     32,  2,   80,  133, 9,   0,   24,  80,  4},
    {0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,
     0,   0,   1,   1,   1,   1,   1,   1,   1,   2,   2,   2,   2,   4,   4,   4,   4,   4,   4,
     4,   4,   4,   4,   4,   4,   4,   5,   5,   5,   5,   5,   5,   5,   5,   6,   6,   6,   6,
     6,   8,   8,   8,   8,   8,   8,   8,   8,   8,   8,   9,   9,   10,  10,  16,  16,  16,  16,
     16,  16,  16,  16,  16,  17,  17,  17,  17,  17,  17,  18,  18,  20,  20,  20,  20,  20,  20,
     21,  21,  22,  22,  24,  24,  24,  24,  24,  25,  25,  25,  26,  32,  32,  32,  32,  32,  32,
     32,  33,  33,  34,  34,  36,  36,  36,  36,  36,  37,  37,  37,  38,  40,  40,  40,  42,  64,
     64,  64,  64,  64,  64,  64,  64,  64,  64,  64,  64,  64,  65,  65,  65,  65,  65,  66,  66,
     66,  66,  66,  68,  68,  68,  68,  68,  69,  69,  70,  72,  72,  72,  72,  72,  73,  73,  73,
     73,  74,  74,  80,  80,  80,  80,  80,  80,  80,  81,  81,  81,  82,  84,  84,  85,  86,  86,
     88,  88,  88,  88,  89,  90,  96,  96,  96,  96,  97,  97,  98,  98,  100, 100, 101, 101, 101,
     104, 128, 128, 128, 128, 128, 129, 129, 129, 130, 132, 132, 132, 132, 132, 132, 133, 133, 133,
     134, 134, 134, 136, 137, 138, 144, 144, 144, 144, 144, 145, 145, 146, 148, 148, 148, 149, 152,
     153, 160, 160, 160, 161, 162, 164, 168, 169},
};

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
