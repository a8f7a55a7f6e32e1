/* Work is counted in *items*, each one lookup of one token in one table. There are two kinds: the
 * items of the gather in hand, which come first, and those that are expected, which only fill the
 * cache. A gather reads whatever the cache lacks, so no result depends on what was expected.
 *
 * Threads that wait in pread() are the one way to a deep queue of reads that every sandbox allows:
 * containers commonly refuse io_uring, and gVisor ignores advice to read ahead. But to wake one
 * costs more than several reads from the system's file cache, so many are woken only while reads
 * are seen to be slow. */
#include "backend/engram/reader.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "backend/engram/row_cache.h"
#include "backend/engram/table.h"
#include "base/clock.h"
#include "base/os.h"

enum {
    READS = 64,             /* in flight at once */
    FREE_MEMORY_SHARE = 16, /* the usual cache takes at most one part in this many of it */
    EXPECTED_BATCHES = 4,
    FEW_TOKENS = RQ_DECODE_SPAN, /* whose rows in RAM take less time than to wake threads */
    LONGEST_PIECE = 96,          /* items */
    WOKEN_BY_EACH = 3,
};

/* A read that takes this long has been to the disk, or its thread lost the core. Each such read
 * raises a score and each other lowers it by one, so it is high while over 6% or so are slow. */
static const double SLOW_READ_SECONDS = 25e-6;
enum { SLOW_READ_SCORE = 16, HIGH_SCORE = 2 * SLOW_READ_SCORE, TOP_SCORE = 8 * SLOW_READ_SCORE };

typedef struct {
    const rq_engram_table *table;
    uint8_t *out;
    rq_type type;
    int next, end, piece, unfinished; /* items: [tokens][lookups] */
    int failure;                      /* as from rq_table_read() */
} gathering;

struct rq_engram_reader {
    const rq_network *network;
    int lookups, max_rows;
    rq_engram_table *tables;
    int table_count;
    rq_row_cache *cache; /* NULL if the tables are read in place */
    rq_ngram *in_gather; /* [max_rows] */
    pthread_t threads[READS];
    int thread_count, spare_cores;
    atomic_int slowness;
    rq_semaphore called, gathered;

    pthread_mutex_t lock; /* over all below */
    gathering gather;
    rq_ngram *expected;                   /* a ring of [EXPECTED_BATCHES max_rows] */
    uint64_t expected_next, expected_end; /* items since the start: [tokens][tables][lookups] */
    int asleep, waking;
    bool closing;
};

/* ---- One item ---- */

static uint64_t key_of(const rq_engram_table *table, int row)
{
    return (uint64_t)table->plan->layer << 32 | (uint32_t)row;
}

/* An update that is lost does no harm. */
static void score_read(rq_engram_reader *r, double seconds)
{
    const int old = r->slowness;
    const int score =
        seconds > SLOW_READ_SECONDS ? RQ_MIN(old + SLOW_READ_SCORE, TOP_SCORE) : old - 1;
    if (score != old && score >= 0)
        r->slowness = score;
}

static int read_and_keep(uint8_t *stored, rq_engram_reader *r, const rq_engram_table *table,
                         int row)
{
    const double start = rq_seconds();
    const int failure = rq_table_read(stored, table, row);
    score_read(r, rq_seconds() - start);
    if (!failure)
        rq_row_cache_put(r->cache, key_of(table, row), stored);
    return failure;
}

static bool reads_are_slow(const rq_engram_reader *r)
{
    return r->slowness > HIGH_SCORE;
}

enum { NOT_CACHED = -1 };

/* Returns 0, an errno, or NOT_CACHED if it would have to read and may not. */
static int gather_item(rq_engram_reader *r, const gathering *g, int item, bool may_read)
{
    const int row =
        rq_table_row_named(g->table, &r->in_gather[item / r->lookups], item % r->lookups);
    uint8_t *out = g->out + (size_t)item * RQ_ENGRAM_DIM * rq_type_describe(g->type)->block_bytes;
    if (!r->cache) {
        rq_table_decode_in_place(out, g->type, g->table, row);
        return 0;
    }
    uint8_t stored[RQ_MAX_STORED_ROW_BYTES];
    int failure = 0;
    if (!rq_row_cache_get(stored, r->cache, key_of(g->table, row)))
        failure = may_read ? read_and_keep(stored, r, g->table, row) : NOT_CACHED;
    if (!failure)
        rq_table_decode(out, g->type, g->table, stored);
    return failure;
}

/* ---- The threads ---- */

static int items_a_token(const rq_engram_reader *r)
{
    return r->table_count * r->lookups;
}

static size_t ring_slot(const rq_engram_reader *r, uint64_t item)
{
    return item / items_a_token(r) % ((size_t)EXPECTED_BATCHES * r->max_rows);
}

/* Few items go one to a thread, so that all their reads overlap. */
static int piece_of(const rq_engram_reader *r, uint64_t items)
{
    return (int)RQ_MIN(items / (4 * (r->thread_count + 1)) + 1, LONGEST_PIECE);
}

static bool needs_another_thread(const rq_engram_reader *r)
{
    const uint64_t items = r->gather.end - r->gather.next + r->expected_end - r->expected_next;
    if (!r->asleep || items <= (uint64_t)r->waking)
        return false;
    const uint64_t awake = r->thread_count - r->asleep;
    return reads_are_slow(r) ||
           awake < RQ_MIN(RQ_CEIL_DIV(items, LONGEST_PIECE), (uint64_t)RQ_MAX(r->spare_cores, 1));
}

/* Whoever finds more work than there are threads on their way wakes a few, and those wake more. So
 * no caller pays for waking them all, and work that is soon done wakes few. */
static void unlock_and_wake(rq_engram_reader *r)
{
    int woken = 0;
    for (; woken < WOKEN_BY_EACH && needs_another_thread(r); woken++) {
        r->asleep--;
        r->waking++;
    }
    pthread_mutex_unlock(&r->lock);
    while (woken--)
        rq_semaphore_post(&r->called);
}

/* These two hold the lock on entry and on return. They do one piece, if any is left. */

static bool help_gather(rq_engram_reader *r)
{
    const gathering g = r->gather;
    const int count = RQ_MIN(g.piece, g.end - g.next);
    if (!count)
        return false;
    r->gather.next += count;
    unlock_and_wake(r);
    int failure = g.failure;
    for (int i = 0; i < count && !failure; i++)
        failure = gather_item(r, &g, g.next + i, true);
    pthread_mutex_lock(&r->lock);
    if (failure)
        r->gather.failure = failure;
    r->gather.unfinished -= count;
    if (!r->gather.unfinished)
        rq_semaphore_post(&r->gathered);
    return true;
}

/* A read that fails here is tried again by the gather that needs it. */
static bool read_ahead(rq_engram_reader *r)
{
    const uint64_t item = r->expected_next;
    if (item == r->expected_end)
        return false;
    const rq_ngram ngram = r->expected[ring_slot(r, item)];
    const rq_engram_table *table = &r->tables[item / r->lookups % r->table_count];
    const int first = (int)(item % r->lookups);
    const int end = RQ_MIN(first + piece_of(r, r->expected_end - item), r->lookups);
    r->expected_next += end - first;
    unlock_and_wake(r);
    uint8_t stored[RQ_MAX_STORED_ROW_BYTES];
    for (int lookup = first; lookup < end; lookup++) {
        const int row = rq_table_row_named(table, &ngram, lookup);
        if (!rq_row_cache_get(NULL, r->cache, key_of(table, row)))
            read_and_keep(stored, r, table, row);
    }
    pthread_mutex_lock(&r->lock);
    return true;
}

static void take_post(rq_semaphore *semaphore)
{
    while (!rq_semaphore_wait(semaphore))
        continue;
}

static void *serve(void *argument)
{
    rq_engram_reader *r = argument;
    pthread_mutex_lock(&r->lock);
    while (!r->closing) {
        if (help_gather(r) || read_ahead(r))
            continue;
        r->asleep++;
        pthread_mutex_unlock(&r->lock);
        take_post(&r->called);
        pthread_mutex_lock(&r->lock);
        r->waking--;
    }
    pthread_mutex_unlock(&r->lock);
    return NULL;
}

/* ---- What callers ask for ---- */

static bool is_cached(rq_engram_reader *r, const rq_ngram *ngram)
{
    for (const rq_engram_table *table = r->tables; table < r->tables + r->table_count; table++)
        for (int i = 0; i < r->lookups; i++)
            if (!rq_row_cache_get(NULL, r->cache,
                                  key_of(table, rq_table_row_named(table, ngram, i))))
                return false;
    return true;
}

/* When the ring is full, the oldest are forgotten. */
void rq_engram_expect(rq_engram_reader *reader, const rq_batch *batch)
{
    rq_engram_reader *r = reader;
    if (!r || !r->cache || (batch->rows <= FEW_TOKENS && !reads_are_slow(r)))
        return;
    const uint64_t room = (uint64_t)EXPECTED_BATCHES * r->max_rows * items_a_token(r);
    const int32_t *tokens = batch->tokens;
    pthread_mutex_lock(&r->lock);
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        for (int i = 0; i < span->rows; i++) {
            const rq_ngram ngram = rq_ngram_at(r->network, span, tokens, i);
            if (batch->rows <= FEW_TOKENS && is_cached(r, &ngram))
                continue;
            r->expected[ring_slot(r, r->expected_end)] = ngram;
            r->expected_end += items_a_token(r);
        }
        tokens += span->rows;
    }
    if (r->expected_end - r->expected_next > room)
        r->expected_next = r->expected_end - room;
    unlock_and_wake(r);
}

static int gather_together(rq_engram_reader *r, gathering g)
{
    g.unfinished = g.end - g.next;
    g.piece = piece_of(r, g.unfinished);
    pthread_mutex_lock(&r->lock);
    r->gather = g;
    while (help_gather(r))
        continue;
    pthread_mutex_unlock(&r->lock);
    take_post(&r->gathered);
    return r->gather.failure;
}

rq_status rq_engram_gather(void *out, rq_type type, rq_engram_reader *reader, int layer,
                           const rq_batch *batch, rq_error *err)
{
    rq_engram_reader *r = reader;
    assert(batch->rows <= r->max_rows && (type == RQ_F32 || type == RQ_BF16));
    assert(rq_plan_of_layer(r->network, layer)->engram.rows);
    gathering g = {r->tables, out, type, .end = batch->rows * r->lookups};
    while (g.table->plan->layer != layer)
        g.table++;
    for (int s = 0, row = 0; s < batch->span_count; row += batch->spans[s++].rows)
        for (int i = 0; i < batch->spans[s].rows; i++)
            r->in_gather[row + i] =
                rq_ngram_at(r->network, &batch->spans[s], batch->tokens + row, i);

    while (batch->rows <= FEW_TOKENS && g.next < g.end &&
           gather_item(r, &g, g.next, r->cache && !reads_are_slow(r)) == 0)
        g.next++;
    return rq_table_check(g.table, g.next < g.end ? gather_together(r, g) : 0, err);
}

/* ---- Opening ---- */

/* Makes the cache, or else loads the tables. */
static rq_status prepare_tables(rq_engram_reader *r, size_t bound, rq_error *err)
{
    size_t bytes = 0, row_bytes = 0;
    bool in_files = true;
    for (const rq_engram_table *t = r->tables; t < r->tables + r->table_count; t++) {
        bytes += rq_tensor_bytes(t->tensor);
        row_bytes = RQ_MAX(row_bytes, t->code_bytes + t->scale_bytes);
        in_files &= t->codes.path && (t->scales.path || !t->scale_bytes);
    }
    for (const rq_engram_table *t = r->tables; in_files && t < r->tables + r->table_count; t++) {
        if (bytes <= bound)
            rq_table_load(t);
        else
            rq_fd_read_at_random(t->codes.fd);
    }
    return in_files && bytes > bound ? rq_row_cache_open(&r->cache, bound, row_bytes, err) : RQ_OK;
}

static rq_status start(rq_engram_reader *r, const rq_backend_options *options, rq_error *err)
{
    r->tables = calloc(r->network->layer_count, sizeof *r->tables);
    r->in_gather = calloc(r->max_rows, sizeof *r->in_gather);
    r->expected = calloc((size_t)EXPECTED_BATCHES * r->max_rows, sizeof *r->expected);
    if (!r->tables || !r->in_gather || !r->expected)
        return rq_fail_memory(err);
    for (int layer = 0; layer < r->network->layer_count; layer++)
        if (rq_plan_of_layer(r->network, layer)->engram.rows)
            r->tables[r->table_count++] = rq_table_of_layer(r->network, layer);

    rq_host host;
    rq_host_describe(&host, "");
    const size_t usual = RQ_MIN(host.free_bytes / FREE_MEMORY_SHARE, RQ_USUAL_ENGRAM_CACHE);
    RQ_TRY(prepare_tables(r, options->engram_cache ? options->engram_cache : usual, err));

    r->spare_cores = (options->threads > 0 ? options->threads : host.threads) - 1;
    const int wanted = r->cache ? READS : RQ_MIN(r->spare_cores, READS);
    for (; r->thread_count < wanted; r->thread_count++) {
        const int failure = pthread_create(&r->threads[r->thread_count], NULL, serve, r);
        if (failure)
            return rq_fail(err, RQ_ERR_MEMORY,
                           "cannot start %d threads to read Engram's tables: %s", wanted,
                           strerror(failure));
    }
    return RQ_OK;
}

rq_status rq_engram_open(rq_engram_reader **out, const rq_network *network,
                         const rq_backend_options *options, rq_error *err)
{
    *out = NULL;
    if (!rq_widest_activation(network, RQ_ACT_NGRAMS))
        return RQ_OK;
    rq_engram_reader *r = malloc(sizeof *r);
    if (!r)
        return rq_fail_memory(err);
    *r = (rq_engram_reader){.network = network,
                            .lookups = rq_engram_lookups(&network->shape),
                            .max_rows = options->max_rows,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    rq_semaphore_init(&r->called);
    rq_semaphore_init(&r->gathered);
    const rq_status status = start(r, options, err);
    if (status == RQ_OK)
        *out = r;
    else
        rq_engram_close(r);
    return status;
}

void rq_engram_close(rq_engram_reader *reader)
{
    if (!reader)
        return;
    pthread_mutex_lock(&reader->lock);
    reader->closing = true;
    pthread_mutex_unlock(&reader->lock);
    for (int i = 0; i < reader->thread_count; i++)
        rq_semaphore_post(&reader->called);
    for (int i = 0; i < reader->thread_count; i++)
        pthread_join(reader->threads[i], NULL);
    rq_semaphore_destroy(&reader->called);
    rq_semaphore_destroy(&reader->gathered);
    rq_row_cache_close(reader->cache);
    free(reader->expected);
    free(reader->in_gather);
    free(reader->tables);
    free(reader);
}
