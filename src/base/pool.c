/* A loop is over when its items are, not when every thread has reported in. So a thread that has
 * lost its core to another process delays nothing but the one item that it may hold. */
#include "base/pool.h"

#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/host.h"
#include "base/os.h"

enum {
    MAX_THREADS = 1024,
    LINE_PAIR = 128, /* processors fetch cache lines in pairs */
    SPINS_PER_CLOCK = 64,
};

typedef struct {
    /* The items left of this thread's run: the first in the low half, the end in the high. */
    alignas(LINE_PAIR) _Atomic uint64_t run;
    rq_pool *pool;
    pthread_t thread;
} worker;

/* A counter that threads can wait on. */
typedef struct {
    alignas(LINE_PAIR) atomic_uint count;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t raised;
} event;

struct rq_pool {
    event started, finished;
    alignas(LINE_PAIR) atomic_size_t unfinished;
    alignas(LINE_PAIR) rq_task task; /* read only by a thread that holds an item */
    void *context;
    atomic_bool closing;
    int threads, running;
    worker workers[]; /* the first is the caller */
};

static void event_raise(event *e)
{
    e->count++;
    if (e->sleepers > 0) {
        pthread_mutex_lock(&e->lock);
        pthread_cond_broadcast(&e->raised);
        pthread_mutex_unlock(&e->lock);
    }
}

/* Returns once the count is no longer `seen`. A `polite` thread offers its core while it spins. */
static void event_wait(event *e, unsigned seen, bool polite)
{
    for (const double start = rq_seconds(); rq_seconds() - start < RQ_POOL_SPIN_SECONDS;) {
        for (int i = 0; i < SPINS_PER_CLOCK; i++) {
            if (e->count != seen)
                return;
            rq_relax();
        }
        if (polite)
            sched_yield();
    }
    pthread_mutex_lock(&e->lock);
    e->sleepers++;
    while (e->count == seen)
        pthread_cond_wait(&e->raised, &e->lock);
    e->sleepers--;
    pthread_mutex_unlock(&e->lock);
}

/* The owner takes from the front, so that it reads memory in order; others take from the back. */
static bool take(size_t *item, worker *from, bool owner)
{
    uint64_t run = from->run;
    for (;;) {
        const uint32_t first = (uint32_t)run;
        const uint32_t end = (uint32_t)(run >> 32);
        if (first == end)
            return false;
        *item = owner ? first : end - 1;
        if (atomic_compare_exchange_weak(&from->run, &run, owner ? run + 1 : run - (1ULL << 32)))
            return true;
    }
}

static void work(rq_pool *pool, int self)
{
    size_t done = 0;
    for (int i = 0; i < pool->threads; i++) {
        worker *from = &pool->workers[(self + i) % pool->threads];
        for (size_t item; take(&item, from, i == 0); done++)
            pool->task(pool->context, item, self);
    }
    if (done > 0 && atomic_fetch_sub(&pool->unfinished, done) == done)
        event_raise(&pool->finished);
}

static void *serve(void *argument)
{
    worker *self = argument;
    rq_pool *pool = self->pool;
    for (;;) {
        const unsigned seen = pool->started.count;
        if (pool->closing)
            return NULL;
        work(pool, (int)(self - pool->workers));
        event_wait(&pool->started, seen, true);
    }
}

void rq_pool_for(rq_pool *pool, size_t items, rq_task task, void *context)
{
    if (items <= 1 || pool->threads == 1) {
        for (size_t item = 0; item < items; item++)
            task(context, item, 0);
        return;
    }
    assert(items <= UINT32_MAX);
    const unsigned seen = pool->finished.count;
    pool->task = task;
    pool->context = context;
    pool->unfinished = items;
    for (int i = 0; i < pool->threads; i++) {
        const uint64_t first = items * i / pool->threads;
        const uint64_t end = items * (i + 1) / pool->threads;
        atomic_store_explicit(&pool->workers[i].run, end << 32 | first, memory_order_release);
    }
    event_raise(&pool->started);
    work(pool, 0);
    event_wait(&pool->finished, seen, false);
}

void rq_pool_rouse(rq_pool *pool)
{
    event_raise(&pool->started);
}

/* A thread is tied to a node, never to a core: the system may still move it off a busy one. */
static int start_worker(rq_pool *pool, int index, const rq_host *host)
{
    worker *w = &pool->workers[index];
    w->pool = pool;
    const int failure = pthread_create(&w->thread, NULL, serve, w);
    if (!failure && host->node_count > 1)
        rq_thread_bind(w->thread, &host->nodes[index * host->node_count / pool->threads]);
    return failure;
}

rq_status rq_pool_open(rq_pool **out, int threads, rq_error *err)
{
    *out = NULL;
    if (threads < 0 || threads > MAX_THREADS)
        return rq_fail(err, RQ_ERR_ARGUMENT, "cannot run %d threads; choose from 1 to %d", threads,
                       MAX_THREADS);
    rq_host host;
    rq_host_describe(&host, "");
    if (threads == 0)
        threads = host.threads;

    const size_t bytes = sizeof(rq_pool) + threads * sizeof(worker);
    rq_pool *pool = aligned_alloc(LINE_PAIR, bytes);
    if (!pool)
        return rq_fail_memory(err);
    memset(pool, 0, bytes);
    pool->started = pool->finished =
        (event){.lock = PTHREAD_MUTEX_INITIALIZER, .raised = PTHREAD_COND_INITIALIZER};
    pool->threads = threads;
    for (pool->running = 1; pool->running < threads; pool->running++) {
        const int failure = start_worker(pool, pool->running, &host);
        if (failure) {
            rq_pool_close(pool);
            return rq_fail(err, RQ_ERR_MEMORY, "cannot start %d threads: %s; ask for fewer",
                           threads, strerror(failure));
        }
    }
    *out = pool;
    return RQ_OK;
}

void rq_pool_close(rq_pool *pool)
{
    if (!pool)
        return;
    pool->closing = true;
    event_raise(&pool->started);
    for (int i = 1; i < pool->running; i++)
        pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

int rq_pool_threads(const rq_pool *pool)
{
    return pool->threads;
}
