/* AVX2 with FMA and F16C, and optionally AVX-VNNI: Haswell and Zen onwards. */
#ifndef RQ_BACKEND_CPU_AVX2_TARGET_H
#define RQ_BACKEND_CPU_AVX2_TARGET_H

#include <immintrin.h>

#define LANES 8
#include "backend/cpu/vector/types.h"
#include "format/numbers.h"

#define LANE_NUMBERS ((words){0, 1, 2, 3, 4, 5, 6, 7})

/* What the registers hold: inputs beside four rows of a matrix; vectors of four heads' outputs. */
enum { INTEGER_INPUTS = 2, FLOAT_INPUTS = 3, STRIP_VECTORS = 2 };

/* Keeps a value in a register, where a compiler would load it again for each use. */
INLINE words held(words v)
{
    __asm__("" : "+x"(v));
    return v;
}

/* a b + c, rounded once. */
INLINE floats fused(floats a, floats b, floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

/* These two give NaN if `b` is NaN. */
INLINE floats larger(floats a, floats b)
{
    return _mm256_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b)
{
    return _mm256_min_ps(a, b);
}

INLINE ints larger_ints(ints a, ints b)
{
    return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE four_floats add_quads(floats v)
{
    return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
}

/* Quad q comes from at + (q % 2) within + (q / 2) between. */
INLINE words load_quads(const uint8_t *at, size_t within, size_t between)
{
    (void)between;
    if (within == 0)
        return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)at));
    return (words)_mm256_loadu2_m128i((const __m128i *)(at + within), (const __m128i *)at);
}

/* A byte a lane. Lanes from the ninth on come from at + between. */
INLINE words load_bytes(const uint8_t *at, size_t between)
{
    (void)between;
    return (words)_mm256_cvtepu8_epi32(_mm_loadu_si64(at));
}

INLINE floats load_f16(const uint8_t *at)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at));
}

/* One F16 in the first eight lanes, and the one `between` later in the rest. */
INLINE floats splat_f16(const uint8_t *at, size_t between)
{
    (void)between;
    return _mm256_cvtph_ps(_mm_set1_epi16((short)rq_load16(at)));
}

INLINE floats load_bf16(const uint8_t *at)
{
    return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)) << 16);
}

/* 2 LANES bytes, each extended by its sign. */
INLINE shorts load_signed_bytes(const uint8_t *at)
{
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)at));
}

/* Converts 2 LANES F16 values. */
INLINE void widen_f16(floats out[2], shorts codes)
{
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)codes));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)codes, 1));
}

/* The F16 in the low half of each lane. */
INLINE floats low_f16(words codes)
{
    const __m256i low = (__m256i)(codes & 0xFFFF);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

/* Each byte of `index` takes that byte of the same quad of `table`, or zero if it is 0x80. */
INLINE words shuffle(words table, words index)
{
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

/* The same by the low nibbles of `index`, for a table whose quads are all alike. */
INLINE words look_up(words table, words index)
{
    return shuffle(table, index & 0x0F0F0F0F);
}

/* In each quad: {a0 b0 a1 b1} and {a2 b2 a3 b3}. */
INLINE void zip_words(words out[2], words a, words b)
{
    out[0] = (words)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
    out[1] = (words)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
}

/* sums + the products of each lane's four bytes: `codes` from 0 to 127, `in` from -127 to 127. */
INLINE ints dot_small(ints sums, words codes, words in)
{
#ifdef __AVXVNNI__
    return (ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)in);
#else
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)in);
    return sums + (ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
}

/* The same for codes that are any signed byte plus FULL_BIAS. */
#ifdef __AVXVNNI__
enum { FULL_BIAS = 128 };
#else
enum { FULL_BIAS = 0 };
#endif
INLINE ints dot_full(ints sums, words codes, words in)
{
    if (FULL_BIAS)
        return dot_small(sums, codes, in);
    return dot_small(sums, (words)_mm256_abs_epi8((__m256i)codes),
                     (words)_mm256_sign_epi8((__m256i)in, (__m256i)codes));
}

#endif
