/* Choosing each tensor's type for the best model within a size. */
#ifndef RQ_CONVERT_QUANTISE_FIT_H
#define RQ_CONVERT_QUANTISE_FIT_H

#include "base/pool.h"
#include "convert/calibrate/importance.h"

/* In `types`: this one is to be chosen. */
#define RQ_UNDECIDED ((rq_type)(RQ_TYPE_LIMIT + 1))

/* Decides the undecided `types`, so that all the weights and `overhead` more bytes fit in `size`.
 * Those that stay on disk do not count, and must be decided. `importance` may have no entries. */
rq_status rq_fit_types(rq_type *types, const rq_catalog *files, const rq_importance *importance,
                       uint64_t size, uint64_t overhead, rq_pool *pool, rq_progress progress,
                       rq_error *err);

#endif
