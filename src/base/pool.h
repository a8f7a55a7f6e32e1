/* Long-lived threads that share out the items of one loop at a time. */
#ifndef RQ_BASE_POOL_H
#define RQ_BASE_POOL_H

#include "base/common.h"
#include "base/error.h"

/* How long an idle thread spins before it sleeps: longer than the gaps within a decode step. */
#define RQ_POOL_SPIN_SECONDS 300e-6

typedef struct rq_pool rq_pool;

/* `worker` is below rq_pool_threads(), and no two running tasks have the same. */
typedef void (*rq_task)(void *context, size_t item, int worker);

/* `threads` counts the caller's. 0 takes what this process may use. */
rq_status rq_pool_open(rq_pool **out, int threads, rq_error *err);
void rq_pool_close(rq_pool *pool);
int rq_pool_threads(const rq_pool *pool);

/* Runs task(context, i, worker) for every i below `items`, and returns when all are done. Each
 * thread starts on its own equal run of the items, in order, then takes from the others' ends. The
 * threads are spread over the NUMA nodes in order too. One thread at a time may call, and not from
 * within a task. */
void rq_pool_for(rq_pool *pool, size_t items, rq_task task, void *context);

/* Keeps the threads awake for a loop that may come within RQ_POOL_SPIN_SECONDS. */
void rq_pool_rouse(rq_pool *pool);

/* For a thread that spins. */
static inline void rq_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
