#include "engine/cache/prefix_cache.h"

#include <assert.h>
#include <stdlib.h>

#include "engine/cache/archive.h"

enum {
    /* Beginning holds the snapshot's own last page, and the one before, while it copies. */
    PAGES_HELD_TO_BEGIN = 2,
    RESTORED_AT_ONCE = 64,
};

struct rq_prefix_cache {
    rq_store store;
    rq_archive archive;
    int reserved; /* the sum over running sequences */
};

rq_status rq_prefix_cache_open(rq_prefix_cache **out, rq_backend *be,
                               const rq_prefix_cache_options *options, rq_error *err)
{
    const rq_spill_options *spill = &options->spill;
    rq_prefix_cache *cache = calloc(1, sizeof *cache);
    *out = NULL;
    if (!cache)
        return rq_fail_memory(err);
    rq_status status = rq_store_open(&cache->store, be, options->sizes, options->pages,
                                     options->tails, spill->ram_bytes, err);
    if (status == RQ_OK)
        status = rq_archive_open(&cache->archive, &cache->store, spill->directory, options->key,
                                 spill->disk_bytes, options->notices, err);
    if (status == RQ_OK) {
        *out = cache;
        return RQ_OK;
    }
    rq_store_close(&cache->store);
    free(cache);
    return status;
}

void rq_prefix_cache_close(rq_prefix_cache *cache)
{
    if (!cache)
        return;
    rq_archive_flush(&cache->archive);
    rq_store_close(&cache->store);
    free(cache);
}

static bool ends_at(rq_match match, int length)
{
    return match.length == length && rq_prefix_end(match.snapshot) == length;
}

rq_match rq_prefix_cache_find(const rq_prefix_cache *cache, uint64_t salt, const int32_t *tokens,
                              int count, int limit)
{
    const rq_match own = rq_tree_find(&cache->store.tree, salt, tokens, count);
    if (ends_at(own, count) && limit >= RQ_MAX(own.snapshot->lowest, 1))
        return (rq_match){own.snapshot, limit, limit};
    return rq_tree_find(&cache->store.tree, salt, tokens, limit);
}

static int pages_for(int tokens)
{
    return RQ_CEIL_DIV(tokens, RQ_PAGE_TOKENS);
}

static int available_pages(const rq_prefix_cache *cache)
{
    const rq_shelf *device = &cache->store.shelves[RQ_PAGES][RQ_ON_DEVICE];
    return device->free_count + device->line_count - cache->reserved;
}

/* The node, at or above `node`, whose page holds `position`; the root for -1. */
static rq_prefix *holder_of(rq_prefix *node, int position)
{
    while (node->parent && node->start > position)
        node = node->parent;
    return node;
}

/* The last page that a sequence shares when it resumes: a part-filled one is copied instead. */
static rq_prefix *last_shared(rq_match match)
{
    return holder_of(match.snapshot, match.length / RQ_PAGE_TOKENS * RQ_PAGE_TOKENS - 1);
}

bool rq_prefix_cache_has_room(const rq_prefix_cache *cache, rq_match match, int length, int spare)
{
    int needed = pages_for(length) + PAGES_HELD_TO_BEGIN + spare;
    if (match.snapshot)
        for (const rq_prefix *node = last_shared(match); node->parent; node = node->parent)
            needed -= node->users > 0;
    return needed <= available_pages(cache);
}

static int take_page(rq_sequence *sequence, rq_prefix_cache *cache)
{
    if (sequence->reserved) {
        sequence->reserved--;
        cache->reserved--;
    } else if (available_pages(cache) <= 0) {
        return RQ_NO_SLOT;
    }
    const int slot = rq_store_take(&cache->store, RQ_PAGES);
    assert(slot != RQ_NO_SLOT);
    return slot;
}

bool rq_sequence_extend(rq_sequence *sequence, rq_prefix_cache *cache, int length)
{
    while (sequence->page_count < pages_for(length)) {
        const int slot = take_page(sequence, cache);
        if (slot == RQ_NO_SLOT)
            return false;
        sequence->pages[sequence->page_count++] = slot;
    }
    return true;
}

/* Copies a piece into `slot`. One that cannot be read is forgotten. */
static bool load(rq_prefix_cache *cache, int slot, rq_piece *piece)
{
    if (rq_store_load(&cache->store, slot, piece))
        return true;
    rq_store_delete_file(&cache->store, piece);
    cache->archive.failures++;
    return false;
}

static void count_use(rq_prefix_cache *cache, rq_prefix *snapshot)
{
    snapshot->uses = RQ_MIN(snapshot->uses + 1, RQ_SHARED_USES);
    cache->archive.due = true;
    /* The opening that many conversations share stays fresh while any of them goes on. */
    for (rq_prefix *node = snapshot; node; node = node->fallback)
        if (node == snapshot || node->uses >= RQ_SHARED_USES)
            rq_store_touch(&cache->store, node);
}

/* Takes on the snapshot's shared pages, and copies its tail and its part-filled page. */
static bool resume(rq_sequence *sequence, rq_prefix_cache *cache, rq_match match)
{
    sequence->shared = last_shared(match);
    sequence->restoring = sequence->shared->parent ? sequence->shared : NULL;
    sequence->page_count = match.length / RQ_PAGE_TOKENS;
    sequence->length = sequence->saved = match.length;
    sequence->written = match.snapshot->lowest + RQ_SPARE_SLOTS;
    rq_store_pin(&cache->store, sequence->shared);
    for (const rq_prefix *node = sequence->shared; node->parent; node = node->parent)
        if (node->page.tier == RQ_ON_DEVICE) {
            sequence->reserved--;
            cache->reserved--;
        }
    count_use(cache, match.snapshot);

    if (!load(cache, sequence->tail, &match.snapshot->tail))
        return false;
    if (match.length % RQ_PAGE_TOKENS == 0)
        return true;
    rq_sequence_extend(sequence, cache, match.length);
    return load(cache, sequence->pages[sequence->page_count - 1],
                &holder_of(match.snapshot, match.length - 1)->page);
}

bool rq_sequence_begin(rq_sequence *sequence, rq_prefix_cache *cache, rq_match match, int length)
{
    rq_store *store = &cache->store;
    *sequence = (rq_sequence){.pages = sequence->pages,
                              .salt = sequence->salt,
                              .reserved = pages_for(length),
                              .shared = &store->tree.root};
    cache->reserved += sequence->reserved;
    store->tree.clock++;

    if (match.snapshot)
        rq_store_pin(store, match.snapshot);
    store->guarded = match.snapshot;
    sequence->tail = rq_store_take(store, RQ_TAILS);
    assert(sequence->tail != RQ_NO_SLOT);
    const bool sound = !match.snapshot || resume(sequence, cache, match);
    store->guarded = NULL;
    if (match.snapshot)
        rq_store_unpin(store, match.snapshot);
    if (!sound)
        rq_sequence_end(sequence, cache, NULL);
    return sound;
}

/* A disk is faster with many reads in flight. */
static void read_ahead(const rq_store *store, const rq_prefix *node)
{
    for (int asked = 0; node->parent && asked < RESTORED_AT_ONCE; node = node->parent)
        if (node->page.tier == RQ_NOT_IN_MEMORY && node->page.on_disk) {
            rq_cache_files_read_ahead(store->files, node->id, RQ_PAGES);
            asked++;
        }
}

bool rq_sequence_restore(rq_sequence *sequence, rq_prefix_cache *cache)
{
    rq_prefix *node = sequence->restoring;
    read_ahead(&cache->store, node);
    for (int moved = 0; node->parent && moved < RESTORED_AT_ONCE; node = node->parent) {
        if (node->page.tier != RQ_ON_DEVICE) {
            const int slot = take_page(sequence, cache);
            if (!load(cache, slot, &node->page)) {
                rq_store_give_back(&cache->store, RQ_PAGES, slot);
                rq_sequence_end(sequence, cache, NULL);
                return false;
            }
            rq_store_adopt(&cache->store, &node->page, slot);
            moved++;
        }
        sequence->pages[node->start / RQ_PAGE_TOKENS] = node->page.slot;
    }
    sequence->restoring = node->parent ? node : NULL;
    return true;
}

static int shared_pages(const rq_sequence *sequence)
{
    return rq_prefix_end(sequence->shared) / RQ_PAGE_TOKENS;
}

/* Hands the sequence's full pages to the tree. It goes on reading them there. */
static bool share_full_pages(rq_sequence *sequence, rq_store *store, const int32_t *tokens)
{
    for (int i = shared_pages(sequence); i < sequence->length / RQ_PAGE_TOKENS; i++) {
        rq_prefix *node = rq_tree_add(sequence->shared, sequence->salt, tokens + i * RQ_PAGE_TOKENS,
                                      RQ_PAGE_TOKENS);
        if (!node)
            return false;
        node->users = 1;
        rq_store_adopt(store, &node->page, sequence->pages[i]);
        sequence->shared = node;
    }
    return true;
}

/* Makes a snapshot at the sequence's length, which takes over the slots `tail` and, if the last
 * page is part-filled, `page`. Returns NULL, having taken neither, if memory ran out. */
static rq_prefix *add_snapshot(rq_sequence *sequence, rq_prefix_cache *cache, const int32_t *tokens,
                               int tail, int page)
{
    rq_store *store = &cache->store;
    rq_prefix *fallback =
        rq_tree_find(&store->tree, sequence->salt, tokens, sequence->length).snapshot;
    if (!share_full_pages(sequence, store, tokens))
        return NULL;
    rq_prefix *node = sequence->shared;
    const int full = rq_prefix_end(node);
    if (sequence->length > full) {
        node = rq_tree_add(node, sequence->salt, tokens + full, sequence->length - full);
        if (!node)
            return NULL;
        rq_store_adopt(store, &node->page, page);
    }
    rq_store_adopt(store, &node->tail, tail);
    const int lowest = RQ_MAX(sequence->written - RQ_SPARE_SLOTS, sequence->sound_from);
    rq_tree_mark(&store->tree, node, lowest, fallback);
    cache->archive.due = true;
    return node;
}

/* A snapshot that already holds just this state, or NULL. */
static rq_prefix *twin(const rq_sequence *sequence, rq_prefix_cache *cache, const int32_t *tokens)
{
    const rq_match match =
        rq_tree_find(&cache->store.tree, sequence->salt, tokens, sequence->length);
    if (!ends_at(match, sequence->length))
        return NULL;
    match.snapshot->used_at = cache->store.tree.clock;
    return match.snapshot;
}

static rq_prefix *save_copy(rq_sequence *sequence, rq_prefix_cache *cache, const int32_t *tokens)
{
    rq_store *store = &cache->store;
    const bool part_filled = sequence->length % RQ_PAGE_TOKENS != 0;
    if (part_filled && available_pages(cache) <= 0)
        return NULL;
    const int page = part_filled ? rq_store_take(store, RQ_PAGES) : RQ_NO_SLOT;
    const int tail = rq_store_take(store, RQ_TAILS);
    assert(tail != RQ_NO_SLOT);
    store->be->ops->cache_copy(store->be, RQ_TAILS, tail, sequence->tail);
    if (part_filled)
        store->be->ops->cache_copy(store->be, RQ_PAGES, page,
                                   sequence->pages[sequence->length / RQ_PAGE_TOKENS]);

    rq_prefix *snapshot = add_snapshot(sequence, cache, tokens, tail, page);
    if (!snapshot)
        rq_store_give_back(store, RQ_TAILS, tail);
    if (!snapshot && part_filled)
        rq_store_give_back(store, RQ_PAGES, page);
    return snapshot;
}

void rq_sequence_save(rq_sequence *sequence, rq_prefix_cache *cache, const int32_t *tokens,
                      rq_save_point point)
{
    if (!rq_sequence_is_sound(sequence))
        return;
    rq_prefix *snapshot = twin(sequence, cache, tokens);
    if (!snapshot)
        snapshot = save_copy(sequence, cache, tokens);
    sequence->saved = sequence->length;
    if (!snapshot)
        return;
    if (point.widely_shared)
        snapshot->uses = RQ_SHARED_USES;
    snapshot->ends_prompt |= point.ends_prompt;
    snapshot->since_stop = point.since_stop;
}

void rq_sequence_end(rq_sequence *sequence, rq_prefix_cache *cache, const int32_t *tokens)
{
    rq_store *store = &cache->store;
    const bool part_filled = sequence->length % RQ_PAGE_TOKENS != 0;
    const bool worth_saving = tokens && sequence->length > 0 && rq_sequence_is_sound(sequence) &&
                              !sequence->restoring && !twin(sequence, cache, tokens);
    const bool saved =
        worth_saving &&
        add_snapshot(sequence, cache, tokens, sequence->tail,
                     part_filled ? sequence->pages[sequence->length / RQ_PAGE_TOKENS] : RQ_NO_SLOT);
    if (!saved)
        rq_store_give_back(store, RQ_TAILS, sequence->tail);
    for (int i = shared_pages(sequence) + (saved && part_filled); i < sequence->page_count; i++)
        rq_store_give_back(store, RQ_PAGES, sequence->pages[i]);
    cache->reserved -= sequence->reserved;
    rq_store_unpin(store, sequence->shared);
    *sequence = (rq_sequence){.pages = sequence->pages, .salt = sequence->salt};
}

bool rq_prefix_cache_work(rq_prefix_cache *cache, bool idle)
{
    return rq_archive_work(&cache->archive, idle);
}

rq_error *rq_prefix_cache_failure(rq_prefix_cache *cache)
{
    return &cache->store.failure;
}

void rq_prefix_cache_count(rq_statistics *out, const rq_prefix_cache *cache)
{
    const rq_shelf *device = &cache->store.shelves[RQ_PAGES][RQ_ON_DEVICE];
    out->free_pages = device->free_count;
    out->cached_pages = device->line_count;
    out->used_pages = device->capacity - device->free_count - device->line_count;
    out->ram_bytes = rq_store_ram_bytes(&cache->store);
    out->disk_bytes = cache->store.disk_bytes;
    out->disk_written_bytes = cache->archive.written_bytes;
    out->disk_failures = cache->archive.failures;
}
