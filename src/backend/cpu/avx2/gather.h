/* Loading eight entries of a table. Broadcasts and blends beat the gather instructions, which are
 * slow on AMD's processors and, since a microcode update, on many of Intel's. */
#ifndef RQ_BACKEND_CPU_AVX2_GATHER_H
#define RQ_BACKEND_CPU_AVX2_GATHER_H

#include <immintrin.h>

#include "backend/cpu/vector/types.h"

/* Loading a lane costs less than extracting it, which is what a compiler would choose. */
INLINE void spill(uint32_t out[LANES], words index)
{
    memcpy(out, &index, sizeof index);
    __asm__("" : "+m"(*(uint32_t(*)[LANES])out));
}

INLINE __m256 gather_eight(const void *table, const uint32_t *index)
{
    __m256 v[8];
    UNROLLED (i, 8)
        v[i] = _mm256_broadcast_ss((const float *)table + index[i]);
    UNROLLED (i, 4)
        v[i] = _mm256_blend_ps(v[2 * i], v[2 * i + 1], 0xAA);
    UNROLLED (i, 2)
        v[i] = _mm256_blend_ps(v[2 * i], v[2 * i + 1], 0xCC);
    return _mm256_blend_ps(v[0], v[1], 0xF0);
}

#endif
