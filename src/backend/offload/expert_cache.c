/* The reads are by threads that wait in pread(), as Engram's are, since containers commonly refuse
 * io_uring. Each is megabytes long, so a few fill the disk's queue, and cost next to no CPU time.
 */
#include "backend/offload/expert_cache.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "backend/cpu/arena.h"

typedef TAILQ_HEAD(entry_list, rq_cached_expert) entry_list;

struct rq_cached_expert {
    TAILQ_ENTRY(rq_cached_expert) link;
    entry_list *list;        /* that it is in, or NULL */
    rq_cached_expert **home; /* its place in the index; NULL if it is empty */
    int layer, expert;
    int holders;
    int begun, unread; /* matrices */
    bool failed;
    uint8_t *bytes;
    rq_tensor matrices[RQ_EXPERT_MATRICES];
};

struct rq_expert_cache {
    const rq_network *network;
    rq_expert_files *files;
    rq_arena memory;
    rq_cached_expert *entries;
    pthread_t threads[RQ_EXPERT_READS];
    int thread_count;

    pthread_mutex_t lock; /* over all below, and the entries */
    pthread_cond_t queued, changed;
    rq_cached_expert **index;  /* [layers and stages][shape.experts] */
    entry_list held, expected; /* that have reads yet to begin */
    entry_list idle;           /* not held nor being read; the next to make way is the first */
    rq_error failure;          /* of the last read that failed */
    bool closing;
};

static void move_to(rq_cached_expert *entry, entry_list *list, bool first)
{
    if (entry->list)
        TAILQ_REMOVE(entry->list, entry, link);
    entry->list = list;
    if (list && first)
        TAILQ_INSERT_HEAD(list, entry, link);
    else if (list)
        TAILQ_INSERT_TAIL(list, entry, link);
}

static void make_empty(rq_cached_expert *entry)
{
    if (entry->home)
        *entry->home = NULL;
    entry->home = NULL;
}

/* For an entry whose reads have ended, or that has lost a holder. A failure is not cached, so a
 * read that was only expected is tried again by whoever needs it. */
static void settle(rq_expert_cache *cache, rq_cached_expert *entry, bool wanted_again)
{
    if (entry->unread)
        return;
    if (entry->failed)
        make_empty(entry);
    if (!entry->holders)
        move_to(entry, &cache->idle, !entry->home || !wanted_again);
    pthread_cond_broadcast(&cache->changed);
}

/* ---- The threads ---- */

static size_t bytes_before(const rq_expert *expert, int matrix)
{
    size_t bytes = 0;
    for (int i = 0; i < matrix; i++)
        bytes += rq_read_bytes(rq_expert_matrix(expert, i));
    return bytes;
}

/* Holds the lock on entry and on return. */
static void read_matrix(rq_expert_cache *cache, rq_cached_expert *entry)
{
    const rq_expert *filed = &rq_network_experts(cache->network, entry->layer)[entry->expert];
    const int matrix = entry->begun++;
    if (entry->begun == RQ_EXPERT_MATRICES)
        move_to(entry, NULL, false);
    pthread_mutex_unlock(&cache->lock);
    rq_error err;
    const rq_status status =
        rq_expert_files_read(&entry->matrices[matrix], entry->bytes + bytes_before(filed, matrix),
                             cache->files, rq_expert_matrix(filed, matrix), &err);
    pthread_mutex_lock(&cache->lock);
    if (status != RQ_OK) {
        entry->failed = true;
        cache->failure = err;
    }
    entry->unread--;
    settle(cache, entry, true);
}

static void *serve(void *argument)
{
    rq_expert_cache *cache = argument;
    pthread_mutex_lock(&cache->lock);
    while (!cache->closing) {
        rq_cached_expert *next =
            TAILQ_FIRST(TAILQ_EMPTY(&cache->held) ? &cache->expected : &cache->held);
        if (next)
            read_matrix(cache, next);
        else
            pthread_cond_wait(&cache->queued, &cache->lock);
    }
    pthread_mutex_unlock(&cache->lock);
    return NULL;
}

/* ---- What callers ask for ---- */

static rq_cached_expert **home_of(const rq_expert_cache *cache, int layer, int expert)
{
    return &cache->index[layer * cache->network->shape.experts + expert];
}

static void enqueue(rq_expert_cache *cache, rq_cached_expert *entry, int layer, int expert,
                    entry_list *queue)
{
    make_empty(entry);
    entry->home = home_of(cache, layer, expert);
    *entry->home = entry;
    entry->layer = layer;
    entry->expert = expert;
    entry->begun = 0;
    entry->unread = RQ_EXPERT_MATRICES;
    entry->failed = false;
    move_to(entry, queue, false);
    for (int i = 0; i < RQ_EXPERT_MATRICES; i++)
        pthread_cond_signal(&cache->queued);
}

void rq_expert_cache_expect(rq_expert_cache *cache, int layer, int expert)
{
    pthread_mutex_lock(&cache->lock);
    rq_cached_expert *entry = *home_of(cache, layer, expert);
    if (entry && entry->list == &cache->idle)
        move_to(entry, &cache->idle, false);
    else if (!entry && !TAILQ_EMPTY(&cache->idle))
        enqueue(cache, TAILQ_FIRST(&cache->idle), layer, expert, &cache->expected);
    pthread_mutex_unlock(&cache->lock);
}

void rq_expert_cache_pass(rq_expert_cache *cache, int layer)
{
    pthread_mutex_lock(&cache->lock);
    for (rq_cached_expert *entry = TAILQ_FIRST(&cache->expected), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        if (entry->layer == layer && !entry->begun) {
            make_empty(entry);
            entry->unread = 0;
            settle(cache, entry, false);
        }
    }
    pthread_mutex_unlock(&cache->lock);
}

/* An idle entry, or else the last that is only expected. */
static rq_cached_expert *find_room(rq_expert_cache *cache)
{
    if (!TAILQ_EMPTY(&cache->idle))
        return TAILQ_FIRST(&cache->idle);
    rq_cached_expert *last = TAILQ_LAST(&cache->expected, entry_list);
    return last && !last->begun ? last : NULL;
}

rq_cached_expert *rq_expert_cache_hold(rq_expert_cache *cache, int layer, int expert,
                                       rq_hold_when when)
{
    rq_cached_expert *const *home = home_of(cache, layer, expert);
    pthread_mutex_lock(&cache->lock);
    while (!*home && when == RQ_HOLD_ALWAYS && !find_room(cache))
        pthread_cond_wait(&cache->changed, &cache->lock);
    if (!*home && when != RQ_HOLD_IF_THERE && find_room(cache))
        enqueue(cache, find_room(cache), layer, expert, &cache->held);
    rq_cached_expert *entry = *home;
    if (entry && entry->list != &cache->held)
        move_to(entry, entry->list == &cache->expected ? &cache->held : NULL, false);
    if (entry)
        entry->holders++;
    pthread_mutex_unlock(&cache->lock);
    return entry;
}

bool rq_expert_cache_is_ready(rq_expert_cache *cache, const rq_cached_expert *held)
{
    pthread_mutex_lock(&cache->lock);
    const bool ready = !held->unread;
    pthread_mutex_unlock(&cache->lock);
    return ready;
}

rq_status rq_expert_cache_wait(rq_expert *out, rq_expert_cache *cache, const rq_cached_expert *held,
                               rq_error *err)
{
    pthread_mutex_lock(&cache->lock);
    while (held->unread)
        pthread_cond_wait(&cache->changed, &cache->lock);
    *out = rq_expert_of(held->matrices);
    const rq_status status =
        held->failed ? rq_fail(err, cache->failure.status, "%s", cache->failure.message) : RQ_OK;
    pthread_mutex_unlock(&cache->lock);
    return status;
}

void rq_expert_cache_release(rq_expert_cache *cache, rq_cached_expert *held, bool wanted_again)
{
    pthread_mutex_lock(&cache->lock);
    held->holders--;
    settle(cache, held, wanted_again);
    pthread_mutex_unlock(&cache->lock);
}

/* ---- Opening ---- */

static rq_status start(rq_expert_cache *cache, size_t bytes, rq_error *err)
{
    const rq_network *network = cache->network;
    const int layers = rq_layers_and_stages(network);
    size_t each = 1;
    for (int i = 0; i < layers; i++)
        each = RQ_MAX(each, bytes_before(rq_network_experts(network, i), RQ_EXPERT_MATRICES));
    const size_t count = RQ_MAX(RQ_MIN(bytes / each, (size_t)rq_all_experts(network)), 1);
    cache->entries = calloc(count, sizeof *cache->entries);
    cache->index = calloc((size_t)layers * network->shape.experts, sizeof(rq_cached_expert *));
    if (!cache->entries || !cache->index)
        return rq_fail_memory(err);
    cache->memory.used = count * each;
    RQ_TRY(rq_arena_reserve(&cache->memory, true, err));
    for (size_t i = 0; i < count; i++) {
        cache->entries[i].bytes = cache->memory.base + i * each;
        move_to(&cache->entries[i], &cache->idle, false);
    }
    for (; cache->thread_count < RQ_EXPERT_READS; cache->thread_count++) {
        const int failure =
            pthread_create(&cache->threads[cache->thread_count], NULL, serve, cache);
        if (failure)
            return rq_fail(err, RQ_ERR_MEMORY, "cannot start %d threads to read experts: %s",
                           RQ_EXPERT_READS, strerror(failure));
    }
    return RQ_OK;
}

rq_status rq_expert_cache_open(rq_expert_cache **out, const rq_network *network,
                               rq_expert_files *files, size_t bytes, rq_error *err)
{
    rq_expert_cache *cache = *out = malloc(sizeof *cache);
    if (!cache)
        return rq_fail_memory(err);
    *cache =
        (rq_expert_cache){network, files, .lock = PTHREAD_MUTEX_INITIALIZER,
                          .queued = PTHREAD_COND_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&cache->held);
    TAILQ_INIT(&cache->expected);
    TAILQ_INIT(&cache->idle);
    const rq_status status = start(cache, bytes, err);
    if (status != RQ_OK) {
        rq_expert_cache_close(cache);
        *out = NULL;
    }
    return status;
}

void rq_expert_cache_close(rq_expert_cache *cache)
{
    if (!cache)
        return;
    pthread_mutex_lock(&cache->lock);
    cache->closing = true;
    pthread_cond_broadcast(&cache->queued);
    pthread_mutex_unlock(&cache->lock);
    for (int i = 0; i < cache->thread_count; i++)
        pthread_join(cache->threads[i], NULL);
    rq_arena_release(&cache->memory);
    free(cache->index);
    free(cache->entries);
    free(cache);
}
