/* A loop on all threads whose items can fail. */
#ifndef RQ_BASE_PARALLEL_H
#define RQ_BASE_PARALLEL_H

#include "base/pool.h"

typedef rq_status (*rq_parallel_task)(void *context, size_t item, int worker, rq_error *err);

/* After the first failure, which it returns, no further item starts. `progress` counts items, and
 * is called by one thread. */
rq_status rq_parallel_for(rq_pool *pool, size_t items, rq_parallel_task step, void *context,
                          rq_progress progress, rq_error *err);

#endif
