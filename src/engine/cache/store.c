#include "engine/cache/store.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* On a GPU, moving a tail to RAM and back takes about as long as computing this many tokens. */
enum { TAIL_MOVE_TOKENS = 256 };

static size_t part_bytes(const rq_store *store, rq_cache_part part)
{
    return part == RQ_PAGES ? store->sizes.page_bytes : store->sizes.tail_bytes;
}

static rq_shelf *shelf_of(rq_store *store, const rq_piece *piece)
{
    return &store->shelves[piece->part][piece->tier];
}

static uint8_t *ram_slot(rq_store *store, rq_cache_part part, int slot)
{
    return store->shelves[part][RQ_IN_RAM].bytes + slot * part_bytes(store, part);
}

static bool stands_in_line(const rq_piece *piece)
{
    return piece->tier != RQ_NOT_IN_MEMORY && (piece->part == RQ_TAILS || !piece->owner->users);
}

static void join_line(rq_store *store, rq_piece *piece)
{
    if (!stands_in_line(piece))
        return;
    TAILQ_INSERT_TAIL(&shelf_of(store, piece)->line, piece, in_line);
    shelf_of(store, piece)->line_count++;
}

static void leave_line(rq_store *store, rq_piece *piece)
{
    if (!stands_in_line(piece))
        return;
    TAILQ_REMOVE(&shelf_of(store, piece)->line, piece, in_line);
    shelf_of(store, piece)->line_count--;
}

/* Frees the slot that the piece has, if any, and gives it another or none. */
static void place(rq_store *store, rq_piece *piece, rq_tier tier, int slot)
{
    rq_shelf *shelf = shelf_of(store, piece);
    leave_line(store, piece);
    if (piece->tier != RQ_NOT_IN_MEMORY)
        shelf->free_slots[shelf->free_count++] = piece->slot;
    piece->tier = tier;
    piece->slot = slot;
    join_line(store, piece);
}

void rq_store_adopt(rq_store *store, rq_piece *piece, int slot)
{
    place(store, piece, RQ_ON_DEVICE, slot);
}

void rq_store_give_back(rq_store *store, rq_cache_part part, int slot)
{
    rq_shelf *shelf = &store->shelves[part][RQ_ON_DEVICE];
    shelf->free_slots[shelf->free_count++] = slot;
}

static void wait_for_copies(rq_store *store)
{
    rq_error err;
    if (store->be->ops->finish(store->be, &err) != RQ_OK && store->failure.status == RQ_OK)
        store->failure = err;
}

void rq_store_read(rq_store *store, void *out, const rq_piece *piece)
{
    const size_t size = part_bytes(store, piece->part);
    if (piece->tier == RQ_IN_RAM) {
        memcpy(out, ram_slot(store, piece->part, piece->slot), size);
        return;
    }
    store->be->ops->cache_read(store->be, out, (rq_cache_range){piece->part, piece->slot, 0, size});
    wait_for_copies(store);
}

bool rq_store_load(rq_store *store, int slot, const rq_piece *piece)
{
    rq_backend *be = store->be;
    const rq_cache_part part = piece->part;
    const void *bytes = NULL;
    if (piece->tier == RQ_ON_DEVICE) {
        be->ops->cache_copy(be, part, slot, piece->slot);
        return true;
    }
    if (piece->tier == RQ_IN_RAM)
        bytes = ram_slot(store, part, piece->slot);
    else if (piece->on_disk)
        bytes = rq_cache_files_read(store->files, piece->owner->id, part);
    if (!bytes)
        return false;
    be->ops->cache_write(be, bytes, (rq_cache_range){part, slot, 0, part_bytes(store, part)});
    wait_for_copies(store);
    return true;
}

void rq_store_delete_file(rq_store *store, rq_piece *piece)
{
    if (!piece->on_disk)
        return;
    rq_cache_files_remove(store->files, piece->owner->id, piece->part);
    store->disk_bytes -= rq_cache_files_bytes(store->files, piece->part);
    piece->on_disk = false;
}

void rq_store_archive(rq_prefix *snapshot)
{
    snapshot->archived = true;
    for (rq_prefix *node = snapshot; node->parent; node = node->parent)
        node->archived_below++;
}

static void leave_archive(rq_store *store, rq_prefix *snapshot)
{
    if (!snapshot->archived)
        return;
    snapshot->archived = false;
    if (store->archiving == snapshot)
        store->archiving = NULL;
    rq_store_delete_file(store, &snapshot->tail);
    for (rq_prefix *node = snapshot; node->parent; node = node->parent)
        if (--node->archived_below == 0)
            rq_store_delete_file(store, &node->page);
}

void rq_store_unarchive(rq_store *store, rq_prefix *snapshot)
{
    leave_archive(store, snapshot);
    rq_store_tidy(store, snapshot);
}

static bool is_lost(const rq_piece *piece)
{
    return piece->tier == RQ_NOT_IN_MEMORY && !piece->on_disk;
}

static void drop_tail(rq_store *store, rq_prefix *node)
{
    if (!node->is_snapshot)
        return;
    leave_archive(store, node);
    place(store, &node->tail, RQ_NOT_IN_MEMORY, RQ_NO_SLOT);
    rq_tree_unmark(&store->tree, node);
}

/* Returns its parent. */
static rq_prefix *drop_leaf(rq_store *store, rq_prefix *node)
{
    rq_prefix *parent = node->parent;
    drop_tail(store, node);
    rq_store_delete_file(store, &node->page);
    place(store, &node->page, RQ_NOT_IN_MEMORY, RQ_NO_SLOT);
    rq_tree_remove(node);
    return parent;
}

/* Visits a subtree from its leaves up. `drop` removes a leaf and returns its parent. */
static void drop_below(rq_store *store, rq_prefix *top, rq_prefix *(*drop)(rq_store *, rq_prefix *))
{
    for (rq_prefix *node = top; node != top || !LIST_EMPTY(&top->children);)
        node = LIST_EMPTY(&node->children) ? drop(store, node) : LIST_FIRST(&node->children);
}

static rq_prefix *highest_lost(rq_prefix *node)
{
    rq_prefix *lost = NULL;
    for (; node->parent && !node->users; node = node->parent)
        if (is_lost(&node->page))
            lost = node;
    return lost;
}

void rq_store_tidy(rq_store *store, rq_prefix *node)
{
    if (is_lost(&node->tail))
        drop_tail(store, node);
    /* Dropping an archived snapshot deletes files above it, which may lose more. */
    for (rq_prefix *lost; (lost = highest_lost(node));) {
        drop_below(store, lost, drop_leaf);
        node = drop_leaf(store, lost);
    }
    while (node->parent && !node->users && !node->is_snapshot && LIST_EMPTY(&node->children))
        node = drop_leaf(store, node);
}

/* The latest prompt's own state goes last, however long its reply: it may be sent again. */
static double tail_worth(const rq_store *store, const rq_piece *tail)
{
    const rq_prefix *snapshot = tail->owner;
    if (snapshot->ends_prompt && snapshot->used_at == store->tree.clock)
        return INFINITY;
    return rq_tree_worth(&store->tree, snapshot, snapshot->fallback);
}

/* Pages leave in the order of their last use, which puts leaves first; tails, by their worth. */
static rq_piece *next_to_leave(rq_store *store, rq_cache_part part, rq_tier tier)
{
    rq_shelf *shelf = &store->shelves[part][tier];
    if (part == RQ_PAGES)
        return TAILQ_FIRST(&shelf->line);
    rq_piece *least = NULL, *tail;
    TAILQ_FOREACH (tail, &shelf->line, in_line)
        if (tail->owner != store->guarded &&
            (!least || tail_worth(store, tail) < tail_worth(store, least)))
            least = tail;
    return least;
}

/* A snapshot that spares little, and whose sequence has gone on to a later one. A prompt's own
 * state is never minor: computed again from another, it would round differently. */
static bool is_minor(const rq_store *store, const rq_prefix *snapshot)
{
    if (snapshot->uses >= RQ_SHARED_USES || snapshot->ends_prompt ||
        rq_tree_gain(snapshot, snapshot->fallback) >= TAIL_MOVE_TOKENS)
        return false;
    const rq_prefix *later;
    LIST_FOREACH (later, &store->tree.snapshots, in_snapshots)
        if (later->fallback == snapshot)
            return true;
    return false;
}

static void let_go(rq_store *store, rq_piece *piece)
{
    place(store, piece, RQ_NOT_IN_MEMORY, RQ_NO_SLOT);
    if (is_lost(piece))
        rq_store_tidy(store, piece->owner);
}

/* Moves `piece` from the device to RAM or, if that is full, lets one piece go. */
static void make_room(rq_store *store, rq_piece *piece)
{
    const rq_cache_part part = piece->part;
    rq_shelf *ram = &store->shelves[part][RQ_IN_RAM];
    if (part == RQ_TAILS && is_minor(store, piece->owner)) {
        let_go(store, piece);
    } else if (ram->free_count) {
        const int slot = ram->free_slots[--ram->free_count];
        rq_store_read(store, ram_slot(store, part, slot), piece);
        place(store, piece, RQ_IN_RAM, slot);
    } else {
        rq_piece *older = next_to_leave(store, part, RQ_IN_RAM);
        const bool displaces =
            older && (part == RQ_PAGES || tail_worth(store, older) <= tail_worth(store, piece));
        let_go(store, displaces ? older : piece);
    }
}

int rq_store_take(rq_store *store, rq_cache_part part)
{
    rq_shelf *device = &store->shelves[part][RQ_ON_DEVICE];
    while (!device->free_count) {
        rq_piece *piece = next_to_leave(store, part, RQ_ON_DEVICE);
        if (!piece)
            return RQ_NO_SLOT;
        make_room(store, piece);
    }
    return device->free_slots[--device->free_count];
}

void rq_store_pin(rq_store *store, rq_prefix *node)
{
    for (; node->parent; node = node->parent) {
        leave_line(store, &node->page);
        node->users++;
    }
}

void rq_store_unpin(rq_store *store, rq_prefix *node)
{
    for (rq_prefix *above = node; above->parent; above = above->parent) {
        above->users--;
        join_line(store, &above->page);
    }
    rq_store_tidy(store, node);
}

void rq_store_touch(rq_store *store, rq_prefix *snapshot)
{
    snapshot->used_at = store->tree.clock;
    leave_line(store, &snapshot->page);
    join_line(store, &snapshot->page);
}

static bool open_shelf(rq_shelf *shelf, size_t capacity, size_t slot_bytes)
{
    shelf->capacity = shelf->free_count = (int)RQ_MIN(capacity, INT_MAX);
    TAILQ_INIT(&shelf->line);
    shelf->free_slots = calloc(shelf->capacity + 1U, sizeof(int));
    shelf->bytes = malloc(shelf->capacity * slot_bytes + 1);
    for (int i = 0; shelf->free_slots && i < shelf->capacity; i++)
        shelf->free_slots[i] = shelf->capacity - 1 - i;
    return shelf->free_slots && shelf->bytes;
}

rq_status rq_store_open(rq_store *store, rq_backend *be, rq_cache_sizes sizes, int pages, int tails,
                        size_t ram_bytes, rq_error *err)
{
    enum { TAIL_SHARE = 3 }; /* of the RAM, one part in this many */
    const size_t ram_tails = RQ_CEIL_DIV(ram_bytes / sizes.tail_bytes, TAIL_SHARE);
    const size_t ram_left = ram_bytes - ram_tails * sizes.tail_bytes;
    const size_t ram_pages = sizes.page_bytes ? ram_left / sizes.page_bytes : 0;
    store->be = be;
    store->sizes = sizes;
    if (!open_shelf(&store->shelves[RQ_PAGES][RQ_ON_DEVICE], pages, 0) ||
        !open_shelf(&store->shelves[RQ_TAILS][RQ_ON_DEVICE], tails, 0) ||
        !open_shelf(&store->shelves[RQ_PAGES][RQ_IN_RAM], ram_pages, sizes.page_bytes) ||
        !open_shelf(&store->shelves[RQ_TAILS][RQ_IN_RAM], ram_tails, sizes.tail_bytes))
        return rq_fail(err, RQ_ERR_MEMORY, "no memory for the prefix cache; lower --cache-ram");
    return RQ_OK;
}

size_t rq_store_ram_bytes(const rq_store *store)
{
    size_t bytes = 0;
    for (rq_cache_part part = RQ_TAILS; part <= RQ_PAGES; part++) {
        const rq_shelf *ram = &store->shelves[part][RQ_IN_RAM];
        bytes += (ram->capacity - ram->free_count) * part_bytes(store, part);
    }
    return bytes;
}

static rq_prefix *forget_leaf(rq_store *store, rq_prefix *node)
{
    (void)store;
    rq_prefix *parent = node->parent;
    node->is_snapshot = false;
    rq_tree_remove(node);
    return parent;
}

void rq_store_close(rq_store *store)
{
    rq_cache_files_close(store->files);
    drop_below(store, &store->tree.root, forget_leaf);
    for (rq_cache_part part = RQ_TAILS; part <= RQ_PAGES; part++)
        for (rq_tier tier = RQ_ON_DEVICE; tier < RQ_TIER_COUNT; tier++) {
            free(store->shelves[part][tier].free_slots);
            free(store->shelves[part][tier].bytes);
        }
}
