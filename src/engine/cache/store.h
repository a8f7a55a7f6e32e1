/* Where the tree's pages and tails are kept: slots on the device, slots in RAM, and files. When
 * the device is full a piece moves to RAM; when that is full, one is let go, and with it whatever
 * can no longer be resumed. */
#ifndef RQ_ENGINE_CACHE_STORE_H
#define RQ_ENGINE_CACHE_STORE_H

#include "engine/cache/files.h"
#include "engine/cache/tree.h"

enum { RQ_NO_SLOT = -1 };

/* The slots of one part in one tier. */
typedef struct {
    int capacity;
    int *free_slots, free_count;
    TAILQ_HEAD(, rq_piece) line; /* the pieces that may be moved out, least recently used first */
    int line_count;
    uint8_t *bytes; /* in RAM */
} rq_shelf;

typedef struct {
    rq_backend *be;
    rq_cache_sizes sizes;
    rq_prefix_tree tree;
    rq_shelf shelves[2][RQ_TIER_COUNT]; /* by part, then tier */
    const rq_prefix *guarded;           /* a snapshot whose tail must stay where it is */
    rq_error failure;                   /* the back end's first, in a copy to or from the host */

    rq_cache_files *files; /* NULL without a disk cache */
    size_t disk_bytes;
    rq_prefix *archiving; /* the snapshot on its way to disk, or NULL */
} rq_store;

/* `store` starts zeroed, and is to be closed even if this fails. */
rq_status rq_store_open(rq_store *store, rq_backend *be, rq_cache_sizes sizes, int pages, int tails,
                        size_t ram_bytes, rq_error *err);
/* Leaves the files as they are. */
void rq_store_close(rq_store *store);
size_t rq_store_ram_bytes(const rq_store *store);

/* A device slot, for which other pieces may have to go; RQ_NO_SLOT if all are in use. */
int rq_store_take(rq_store *store, rq_cache_part part);
void rq_store_give_back(rq_store *store, rq_cache_part part, int slot);
/* Makes a slot from rq_store_take() the piece's own. */
void rq_store_adopt(rq_store *store, rq_piece *piece, int slot);

/* Copies a piece, from wherever it is, into a device slot. False if its file has failed. */
bool rq_store_load(rq_store *store, int slot, const rq_piece *piece);
/* Copies a piece that is in memory to the host. */
void rq_store_read(rq_store *store, void *out, const rq_piece *piece);

/* Keep the pages from the root to `node` from being moved out, and allow it again. */
void rq_store_pin(rq_store *store, rq_prefix *node);
void rq_store_unpin(rq_store *store, rq_prefix *node);
/* Sends a snapshot and its page to the back of the line. */
void rq_store_touch(rq_store *store, rq_prefix *snapshot);

/* Counts a snapshot among those whose pages are kept on disk. */
void rq_store_archive(rq_prefix *snapshot);
/* Deletes its file, and those of the pages that only it needed. It may cease to exist. */
void rq_store_unarchive(rq_store *store, rq_prefix *snapshot);
/* Deletes a file that has failed. What rested on it goes once it is unpinned, or tidied. */
void rq_store_delete_file(rq_store *store, rq_piece *piece);
/* Drops whatever, on the way from the root to `node`, is lost or serves no snapshot. */
void rq_store_tidy(rq_store *store, rq_prefix *node);

#endif
