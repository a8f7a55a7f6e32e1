/* IQ2_XXS by shuffles, which serve 32 indices at once and beat a load for each. Throughout, byte j
 * of a lane belongs to group j of its run. */
#ifndef RQ_BACKEND_CPU_AVX2_IQ2_XXS_H
#define RQ_BACKEND_CPU_AVX2_IQ2_XXS_H

#include "backend/cpu/vector/fields.h"
#include "backend/cpu/vector/iq2_xxs_levels.h"

#define IQ2_XXS_ORDER STRIDED

enum { QUAD_BYTES = 16, BOOK_STEPS = 128 / QUAD_BYTES };

/* The bits in which a step's entries differ from the last step's. It folds to a constant. */
INLINE words step_changes(const uint8_t *book, int step)
{
    const __m128i *steps = (const __m128i *)book;
    __m128i changes = steps[step];
    if (step > 0)
        changes ^= steps[step - 1];
    return (words)(__m256i){changes[0], changes[1], changes[0], changes[1]};
}

/* A shuffle gives zero once the index has gone negative, so an index collects the changes up to its
 * own step. Its top bit then chooses between the lower and the upper 128 entries. */
INLINE void look_up_levels(words out[2], words index)
{
    words found[2][2] = {{{0}}};
    words rest = index & EVERY_BYTE(127);
    UNROLLED (step, BOOK_STEPS) {
        UNROLLED (half, 2)
            UNROLLED (upper, 2)
                found[half][upper] =
                    held(found[half][upper] ^
                         shuffle(step_changes(iq2_xxs_levels[half] + 128 * upper, step), rest));
        rest = held((words)((bytes)rest - QUAD_BYTES));
    }
    UNROLLED (half, 2)
        out[half] = (words)_mm256_blendv_epi8((__m256i)found[half][0], (__m256i)found[half][1],
                                              (__m256i)index);
}

/* Spreads a word's four fields of seven signs over its bytes, and adds the eighth that makes their
 * number even. Values 0 to 3 get bits 2, 0, 6 and 4; values 4 to 7 the bits above those. */
INLINE words place_signs(words word)
{
    static const uint8_t low[16] = {0x00, 0x24, 0x21, 0x05, 0x60, 0x44, 0x41, 0x65,
                                    0x30, 0x14, 0x11, 0x35, 0x50, 0x74, 0x71, 0x55};
    static const uint8_t high[16] = {0x00, 0x28, 0x22, 0x0A, 0xA0, 0x88, 0x82, 0xAA};
    const words pairs = (words)_mm256_blend_epi16((__m256i)word, (__m256i)(word << 2), 0xAA);
    const words sevens = (pairs & 0x3FFF3FFF) + (pairs & 0x3F803F80);
    return shuffle(load_quads(low, 0, 0), sevens) ^ look_up(load_quads(high, 0, 0), sevens >> 4);
}

/* A level and its sign are joined in the low three bits of a nibble. The fourth stays clear, so a
 * shuffle needs no mask for either nibble of a byte. */
INLINE void unpack_iq2_xxs(slab *out, source s)
{
    static const uint8_t sign_above[16] = {CENTRE + 8, CENTRE + 25, CENTRE + 43, 0,
                                           CENTRE - 8, CENTRE - 25, CENTRE - 43};
    static const uint8_t sign_below[16] = {CENTRE + 8,  CENTRE - 8,  CENTRE + 25,
                                           CENTRE - 25, CENTRE + 43, CENTRE - 43};
    const floats early = (floats)quads(s, 2, 32);
    const floats late = (floats)quads(s, 18, 32);
    const words word = (words)_mm256_shuffle_ps(early, late, 0xDD);
    words levels[2];
    look_up_levels(levels, (words)_mm256_shuffle_ps(early, late, 0x88));
    const words signs = place_signs(word);
    UNROLLED (half, 2) {
        const words even = (levels[half] & EVERY_BYTE(0x33)) | (signs >> half & EVERY_BYTE(0x44));
        const words odd =
            (levels[half] >> 1 & EVERY_BYTE(0x66)) | (signs >> half & EVERY_BYTE(0x11));
        UNROLLED (nibble, 2) {
            words *codes = out->codes + 4 * half + 2 * nibble;
            codes[0] = shuffle(load_quads(sign_above, 0, 0), even >> 4 * nibble);
            codes[1] = shuffle(load_quads(sign_below, 0, 0), odd >> 4 * nibble);
        }
    }
    out->scale[0] =
        block_factor(s, 0) * fused(to_floats((ints)(word >> 28)), splat(0.25F), splat(0.125F));
}

#endif
