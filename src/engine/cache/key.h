/* What tells one model's cached state from another's. */
#ifndef RQ_ENGINE_CACHE_KEY_H
#define RQ_ENGINE_CACHE_KEY_H

#include "backend/backend.h"

/* A hash of the dimensions, the cache's precision and every byte of the weights: two models may
 * have equal headers. Reports its progress in bytes. */
rq_status rq_cache_key(uint64_t *out, const rq_network *network, const rq_backend_options *options,
                       rq_error *err);

#endif
