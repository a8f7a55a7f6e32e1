#include "base/parallel.h"

#include <stdatomic.h>

typedef struct {
    rq_parallel_task step;
    void *context;
    size_t items;
    rq_progress progress;
    atomic_size_t next;
    _Atomic rq_status status;
    rq_error *err;
} job;

/* Items start in order, one at a time, so files are read and written front to back. */
static void work(void *context, size_t lane, int worker)
{
    (void)lane;
    job *j = context;
    for (size_t item = j->next++; item < j->items && j->status == RQ_OK; item = j->next++) {
        rq_error failure;
        rq_status none = RQ_OK;
        const rq_status status = j->step(j->context, item, worker, &failure);
        if (status != RQ_OK && atomic_compare_exchange_strong(&j->status, &none, status) && j->err)
            *j->err = failure;
        if (worker == 0 && j->progress.report)
            j->progress.report(j->progress.user, item + 1, j->items);
    }
}

rq_status rq_parallel_for(rq_pool *pool, size_t items, rq_parallel_task step, void *context,
                          rq_progress progress, rq_error *err)
{
    job j = {.step = step, .context = context, .items = items, .progress = progress, .err = err};
    rq_pool_for(pool, RQ_MIN(items, (size_t)rq_pool_threads(pool)), work, &j);
    return j.status;
}
