/* A bounded cache of rows of one size, for any number of threads. The row that came first leaves
 * first: a common one is then read again once for every cacheful of others, which costs less than
 * keeping track of use. Its memory is touched only as it fills. */
#ifndef RQ_BACKEND_ENGRAM_ROW_CACHE_H
#define RQ_BACKEND_ENGRAM_ROW_CACHE_H

#include "base/error.h"

typedef struct rq_row_cache rq_row_cache;

/* It takes at most `bytes`, its index included, but never holds less than a few hundred rows. */
rq_status rq_row_cache_open(rq_row_cache **out, size_t bytes, size_t row_bytes, rq_error *err);
void rq_row_cache_close(rq_row_cache *cache);

/* Whether it has the row, which it then copies to `out` unless that is NULL. */
bool rq_row_cache_get(uint8_t *out, rq_row_cache *cache, uint64_t key);
void rq_row_cache_put(rq_row_cache *cache, uint64_t key, const uint8_t *row);

#endif
