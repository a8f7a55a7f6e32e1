/* Copying many bytes that this processor will not soon read. Both copy to the start of a cache
 * line. */
#ifndef RQ_BASE_COPY_H
#define RQ_BASE_COPY_H

#include "base/common.h"

/* memcpy past the caches, where the processor can. That spares it reading each line that it is
 * about to overwrite. */
void rq_copy_past_caches(uint8_t *to, const uint8_t *from, size_t size);

/* Into a ring of a few dozen MB that a device reads at once. Where the last cache holds all of it,
 * the copies never reach memory. */
void rq_copy_to_ring(uint8_t *to, const uint8_t *from, size_t size);

#endif
