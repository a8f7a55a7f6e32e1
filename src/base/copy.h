/* Copying many bytes that this processor will not soon read. */
#ifndef RQ_BASE_COPY_H
#define RQ_BASE_COPY_H

#include "base/common.h"

/* memcpy to the start of a cache line, past the caches where the processor can. That spares it
 * reading each line that it is about to overwrite. */
void rq_copy_past_caches(uint8_t *to, const uint8_t *from, size_t size);

#endif
