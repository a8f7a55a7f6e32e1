/* AVX-512 with VNNI, VBMI and GFNI: Ice Lake and Zen 4 onwards. avx2/target.h describes each
 * operation. */
#ifndef RQ_BACKEND_CPU_AVX512_TARGET_H
#define RQ_BACKEND_CPU_AVX512_TARGET_H

#include <immintrin.h>

#define LANES 16
#include "backend/cpu/vector/types.h"
#include "format/numbers.h"

#define LANE_NUMBERS ((words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

enum { INTEGER_INPUTS = 3, FLOAT_INPUTS = 6, STRIP_VECTORS = 4, FULL_BIAS = 128 };

INLINE words held(words v)
{
    __asm__("" : "+v"(v));
    return v;
}

INLINE floats fused(floats a, floats b, floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE floats larger(floats a, floats b)
{
    return _mm512_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b)
{
    return _mm512_min_ps(a, b);
}

INLINE ints larger_ints(ints a, ints b)
{
    return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE four_floats add_quads(floats v)
{
    const __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

INLINE __m128i load_quad(const uint8_t *at)
{
    return _mm_loadu_si128((const __m128i *)at);
}

INLINE words load_quads(const uint8_t *at, size_t within, size_t between)
{
    if (within == 0)
        return (words)_mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(load_quad(at)), 0xFF00,
                                                  load_quad(at + between));
    if (within == 16)
        return (words)_mm512_inserti64x4(
            _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)at)),
            _mm256_loadu_si256((const __m256i *)(at + between)), 1);
    __m512i v = _mm512_castsi128_si512(load_quad(at));
    v = _mm512_inserti32x4(v, load_quad(at + within), 1);
    v = _mm512_inserti32x4(v, load_quad(at + between), 2);
    return (words)_mm512_inserti32x4(v, load_quad(at + between + within), 3);
}

INLINE words load_bytes(const uint8_t *at, size_t between)
{
    return (words)_mm512_cvtepu8_epi32(
        _mm_unpacklo_epi64(_mm_loadu_si64(at), _mm_loadu_si64(at + between)));
}

INLINE floats load_f16(const uint8_t *at)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at));
}

INLINE floats splat_f16(const uint8_t *at, size_t between)
{
    const __m256i first = _mm256_broadcastw_epi16(_mm_loadu_si16(at));
    const __m256i second = _mm256_broadcastw_epi16(_mm_loadu_si16(at + between));
    return _mm512_cvtph_ps(_mm256_blend_epi32(first, second, 0xF0));
}

INLINE floats load_bf16(const uint8_t *at)
{
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)at)) << 16);
}

INLINE shorts load_signed_bytes(const uint8_t *at)
{
    return (shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)at));
}

INLINE void widen_f16(floats out[2], shorts codes)
{
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)codes));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)codes, 1));
}

INLINE floats low_f16(words codes)
{
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)codes));
}

INLINE words shuffle(words table, words index)
{
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

/* Bits 4 and 5 only choose among the equal quads, so nothing needs masking. */
INLINE words look_up(words table, words index)
{
    return (words)_mm512_permutexvar_epi8((__m512i)index, (__m512i)table);
}

INLINE void zip_words(words out[2], words a, words b)
{
    out[0] = (words)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b);
    out[1] = (words)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b);
}

INLINE ints dot_small(ints sums, words codes, words in)
{
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)in);
}

INLINE ints dot_full(ints sums, words codes, words in)
{
    return dot_small(sums, codes, in);
}

#endif
