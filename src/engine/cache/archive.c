#include "engine/cache/archive.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "engine/request.h"

/* While running, a snapshot is written only this far past one that is on disk: a tail is as
 * large as thousands of tokens' pages. */
enum { RUNNING_STRIDE = 512 };

static const rq_prefix *archived_fallback(const rq_prefix *snapshot)
{
    const rq_prefix *fallback = snapshot->fallback;
    while (fallback && !fallback->archived)
        fallback = fallback->fallback;
    return fallback;
}

static double disk_worth(const rq_store *store, const rq_prefix *snapshot)
{
    return rq_tree_worth(&store->tree, snapshot, archived_fallback(snapshot));
}

static rq_prefix *least_worthy(const rq_store *store)
{
    rq_prefix *least = NULL, *node;
    LIST_FOREACH (node, &store->tree.snapshots, in_snapshots)
        if (node->archived && node != store->archiving &&
            (!least || disk_worth(store, node) < disk_worth(store, least)))
            least = node;
    return least;
}

static rq_prefix *best_candidate(const rq_store *store, int stride)
{
    rq_prefix *best = NULL, *node;
    LIST_FOREACH (node, &store->tree.snapshots, in_snapshots) {
        const int least_gain = node->uses >= RQ_SHARED_USES ? 1 : stride;
        if (!node->archived && !node->declined &&
            rq_tree_gain(node, archived_fallback(node)) >= least_gain &&
            (!best || disk_worth(store, node) > disk_worth(store, best)))
            best = node;
    }
    return best;
}

/* The bytes of a snapshot's files: all of them, or only those not yet written. */
static size_t file_bytes(const rq_store *store, const rq_prefix *snapshot, bool all)
{
    size_t bytes = rq_cache_files_bytes(store->files, RQ_TAILS);
    for (const rq_prefix *node = snapshot; node->parent; node = node->parent)
        bytes += all || !node->page.on_disk ? rq_cache_files_bytes(store->files, RQ_PAGES) : 0;
    return bytes;
}

static void give_up(rq_store *store)
{
    if (!store->archiving)
        return;
    store->archiving->declined = true;
    rq_store_unarchive(store, store->archiving);
}

/* Starts on a snapshot, if only less worthy ones must leave the disk for it. */
static void begin(rq_archive *archive, rq_prefix *snapshot)
{
    rq_store *store = archive->store;
    const double worth = disk_worth(store, snapshot);
    const size_t needed = file_bytes(store, snapshot, false);
    snapshot->declined = file_bytes(store, snapshot, true) > archive->limit;
    if (snapshot->declined)
        return;
    rq_store_archive(snapshot);
    store->archiving = snapshot;
    while (store->archiving && store->disk_bytes + needed > archive->limit) {
        rq_prefix *least = least_worthy(store);
        if (!least || disk_worth(store, least) >= worth) {
            give_up(store);
            return;
        }
        least->declined = true;
        rq_store_unarchive(store, least);
    }
}

/* Pages go from the root down and the tail goes last, so a crash leaves no tail without them. */
static rq_piece *next_piece(rq_prefix *snapshot)
{
    rq_piece *piece = snapshot->tail.on_disk ? NULL : &snapshot->tail;
    for (rq_prefix *node = snapshot; node->parent && !node->page.on_disk; node = node->parent)
        piece = &node->page;
    return piece;
}

static void write_piece(rq_archive *archive, rq_piece *piece)
{
    rq_store *store = archive->store;
    rq_prefix *node = piece->owner;
    if (!node->id)
        node->id = rq_mix64(archive->next_id++) | 1;
    rq_cache_record record = {
        .id = node->id,
        .parent = node->start ? node->parent->id : node->salt,
        .used_at = node->used_at,
        .part = piece->part,
        .start = node->start,
        .count = node->count,
        .lowest = node->lowest,
        .uses = node->uses,
        .since_stop = node->since_stop,
    };
    memcpy(record.tokens, node->tokens, sizeof record.tokens);
    rq_store_read(store, rq_cache_files_outbox(store->files), piece);
    if (store->failure.status != RQ_OK)
        return;
    rq_cache_files_write(store->files, &record);
    piece->on_disk = true;
    store->disk_bytes += rq_cache_files_bytes(store->files, piece->part);
    archive->written_bytes += rq_cache_files_bytes(store->files, piece->part);
}

/* A full disk fails every write, and is told of once. */
static void note_failed_write(rq_archive *archive)
{
    rq_error cause;
    const int error = rq_cache_files_failure(archive->store->files, &cause);
    if (error != archive->told_error)
        rq_notify(archive->notices, "%s", cause.message);
    archive->told_error = error;
    archive->failures++;
    give_up(archive->store);
}

static bool work(rq_archive *archive, int stride, bool wait)
{
    rq_store *store = archive->store;
    if (!store->files || !archive->due || store->failure.status != RQ_OK)
        return false;
    const rq_writer_state writer = rq_cache_files_poll(store->files, wait);
    if (writer == RQ_WRITER_BUSY)
        return true;
    if (writer == RQ_WRITER_FAILED)
        note_failed_write(archive);

    rq_piece *piece = store->archiving ? next_piece(store->archiving) : NULL;
    if (piece && piece->tier != RQ_NOT_IN_MEMORY) {
        write_piece(archive, piece);
        return true;
    }
    if (piece)
        give_up(store);
    else if (store->archiving)
        archive->told_error = 0;
    store->archiving = NULL;
    rq_prefix *candidate = best_candidate(store, stride);
    archive->due = candidate != NULL;
    if (candidate)
        begin(archive, candidate);
    return archive->due;
}

bool rq_archive_work(rq_archive *archive, bool wait)
{
    return work(archive, RUNNING_STRIDE, wait);
}

void rq_archive_flush(rq_archive *archive)
{
    for (archive->due = true; work(archive, 1, true);)
        continue;
}

/* The files found at start, in the order of compare_records(). */
typedef struct {
    rq_store *store;
    rq_cache_record *records;
    size_t count;
    rq_prefix **nodes; /* for each page's record that found its place */
    int32_t *tokens;   /* [RQ_MAX_CONTEXT] */
} listing;

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Pages before tails, and each before those that continue it. */
static int compare_records(const void *left, const void *right)
{
    const rq_cache_record *a = left, *b = right;
    if (a->part != b->part)
        return a->part == RQ_PAGES ? -1 : 1;
    const int order = COMPARE(a->start + a->count, b->start + b->count);
    return order ? order : COMPARE(a->id, b->id);
}

static rq_prefix *listed_page(const listing *l, uint64_t id, int end)
{
    const rq_cache_record key = {.id = id, .part = RQ_PAGES, .start = end};
    const rq_cache_record *found = bsearch(&key, l->records, l->count, sizeof key, compare_records);
    return found ? l->nodes[found - l->records] : NULL;
}

static rq_prefix *adopt_page(const listing *l, const rq_cache_record *record)
{
    rq_prefix *parent =
        record->start ? listed_page(l, record->parent, record->start) : &l->store->tree.root;
    if (!parent || record->start % RQ_PAGE_TOKENS || record->start >= RQ_MAX_CONTEXT ||
        record->count < 1 || record->count > RQ_PAGE_TOKENS)
        return NULL;
    const uint64_t salt = record->start ? parent->salt : record->parent;
    rq_prefix *node = rq_tree_add(parent, salt, record->tokens, record->count);
    if (node) {
        node->id = record->id;
        node->page.on_disk = true;
    }
    return node;
}

static rq_prefix *adopt_tail(const listing *l, const rq_cache_record *record)
{
    rq_prefix_tree *tree = &l->store->tree;
    rq_prefix *node = listed_page(l, record->id, record->start + record->count);
    if (!node)
        return NULL;
    for (const rq_prefix *above = node; above->parent; above = above->parent)
        memcpy(l->tokens + above->start, above->tokens, above->count * sizeof *l->tokens);
    rq_prefix *fallback = rq_tree_find(tree, node->salt, l->tokens, rq_prefix_end(node)).snapshot;
    rq_tree_mark(tree, node, record->lowest, fallback);
    rq_store_archive(node);
    node->tail.on_disk = true;
    node->uses = record->uses;
    node->since_stop = record->since_stop;
    node->used_at = record->used_at;
    tree->clock = RQ_MAX(tree->clock, record->used_at);
    return node;
}

static void rebuild_tree(const listing *l)
{
    rq_store *store = l->store;
    qsort(l->records, l->count, sizeof *l->records, compare_records);
    for (size_t i = 0; i < l->count; i++) {
        const rq_cache_record *record = &l->records[i];
        if (record->part == RQ_PAGES)
            l->nodes[i] = adopt_page(l, record);
        if (record->part == RQ_PAGES ? l->nodes[i] : adopt_tail(l, record))
            store->disk_bytes += rq_cache_files_bytes(store->files, record->part);
        else
            rq_cache_files_remove(store->files, record->id, record->part);
    }
    /* A file does not tell of later uses, so a shared snapshot is taken to be in use still. */
    rq_prefix *snapshot;
    LIST_FOREACH (snapshot, &store->tree.snapshots, in_snapshots)
        if (snapshot->uses >= RQ_SHARED_USES)
            snapshot->used_at = store->tree.clock;
    /* Pages whose tail never arrived, from the leaves up. */
    for (size_t i = l->count; i-- > 0;)
        if (l->nodes[i] && !l->nodes[i]->archived_below) {
            rq_store_delete_file(store, &l->nodes[i]->page);
            rq_tree_remove(l->nodes[i]);
        }
}

rq_status rq_archive_open(rq_archive *archive, rq_store *store, const char *directory, uint64_t key,
                          size_t limit, rq_notices notices, rq_error *err)
{
    *archive = (rq_archive){
        .store = store, .limit = limit, .next_id = rq_random_seed(), .notices = notices};
    if (!directory)
        return RQ_OK;
    listing l = {.store = store};
    RQ_TRY(rq_cache_files_open(&store->files, directory, key, store->sizes, err));
    RQ_TRY(rq_cache_files_list(&l.records, &l.count, store->files, err));
    l.nodes = calloc(l.count + 1, sizeof(rq_prefix *));
    l.tokens = calloc(RQ_MAX_CONTEXT, sizeof *l.tokens);
    const bool ready = l.nodes && l.tokens;
    if (ready)
        rebuild_tree(&l);
    while (store->disk_bytes > limit)
        rq_store_unarchive(store, least_worthy(store));
    free(l.tokens);
    free(l.nodes);
    free(l.records);
    return ready ? RQ_OK : rq_fail_memory(err);
}
