#include "base/copy.h"

#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#include <unistd.h>

enum { LINE = 64, AHEAD = 4096 }; /* the processor's own prefetching stops at each page */

void rq_copy_past_caches(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t at = 0;
    for (; at + LINE <= size; at += LINE) {
        __builtin_prefetch(from + RQ_MIN(at + AHEAD, size));
        for (size_t i = at; i < at + LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
    }
    _mm_sfence();
    memcpy(to + at, from + at, size - at);
}

__attribute__((target("prfchw"))) static void copy_through_caches(uint8_t *to, const uint8_t *from,
                                                                  size_t size)
{
    enum { OWNED_AHEAD = 1024 };
    size_t at = 0;
    for (; at + LINE <= size; at += LINE) {
        __builtin_prefetch(from + RQ_MIN(at + AHEAD, size), 0, 2);
        __builtin_prefetch(to + RQ_MIN(at + OWNED_AHEAD, size), 1);
        memcpy(to + at, from + at, LINE);
    }
    memcpy(to + at, from + at, size - at);
}

/* AMD's large caches are several small ones, each for a few cores. */
void rq_copy_to_ring(uint8_t *to, const uint8_t *from, size_t size)
{
    enum { LARGE_CACHE = 96 << 20 };
    if (__builtin_cpu_is("intel") && sysconf(_SC_LEVEL3_CACHE_SIZE) >= LARGE_CACHE)
        copy_through_caches(to, from, size);
    else
        rq_copy_past_caches(to, from, size);
}

#else

void rq_copy_past_caches(uint8_t *to, const uint8_t *from, size_t size)
{
    memcpy(to, from, size);
}

void rq_copy_to_ring(uint8_t *to, const uint8_t *from, size_t size)
{
    memcpy(to, from, size);
}

#endif
