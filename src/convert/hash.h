/* A quick hash, for seeds and for telling whether two runs had the same inputs. */
#ifndef RQ_CONVERT_HASH_H
#define RQ_CONVERT_HASH_H

#include <string.h>

#include "base/common.h"

/* Adds `size` bytes to `hash`. */
static inline uint64_t rq_hash(uint64_t hash, const void *data, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, RQ_MIN(sizeof word, size - at));
        hash = rq_mix64(hash ^ word);
    }
    return rq_mix64(hash ^ size);
}

#endif
