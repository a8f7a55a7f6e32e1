#include "base/copy.h"

#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

void rq_copy_past_caches(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t at = 0;
#if defined(__x86_64__)
    enum { LINE = 64, AHEAD = 4096 }; /* the processor's own prefetching stops at each page */
    for (; at + LINE <= size; at += LINE) {
        __builtin_prefetch(from + RQ_MIN(at + AHEAD, size));
        for (size_t i = at; i < at + LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
    }
    _mm_sfence();
#endif
    memcpy(to + at, from + at, size - at);
}
