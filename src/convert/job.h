/* A loop on all threads whose items can fail. */
#ifndef RQ_CONVERT_JOB_H
#define RQ_CONVERT_JOB_H

#include "base/pool.h"

typedef rq_status (*rq_job_step)(void *context, size_t item, int worker, rq_error *err);

/* After the first failure, which it returns, no further item starts. `progress` counts items, and
 * is called by one thread. */
rq_status rq_job_run(rq_pool *pool, size_t items, rq_job_step step, void *context,
                     rq_progress progress, rq_error *err);

#endif
