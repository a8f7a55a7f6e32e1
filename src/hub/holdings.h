/* What a repository's folder in the cache holds now. hub/cache.h describes the folder. */
#ifndef RQ_HUB_HOLDINGS_H
#define RQ_HUB_HOLDINGS_H

#include "hub/repository.h"

/* A file, a link or a folder inside it. */
typedef struct {
    char path[HUB_MAX_PATH + 64];     /* from the repository's folder */
    char blob[HUB_SHA256_DIGITS + 1]; /* the name of the blob that a snapshot's link leads to */
    uint64_t bytes;                   /* of what it leads to */
    bool is_folder, is_link;
    bool marked; /* for the caller */
} hub_holding;

typedef struct {
    rq_path folder;
    hub_holding *items; /* by name; a folder comes after what it holds */
    size_t count;
} hub_holdings;

/* Follows no link inside the folder. Free `out->items` even if this fails. */
rq_status hub_holdings_read(hub_holdings *out, const char *folder, rq_error *err);
rq_path hub_holding_path(const hub_holdings *held, const hub_holding *item);

/* If `item` is a note or a ref, the path that it names from the repository's folder, such as
 * snapshots/COMMIT/model.gguf. Otherwise it is empty. */
rq_path hub_noted_path(const hub_holdings *held, const hub_holding *item);
rq_path hub_ref_path(const hub_holdings *held, const hub_holding *item);

/* These take a model's path as a note has it. */

/* Its start: snapshots/COMMIT. */
rq_path hub_snapshot_of(const char *model);
/* Whether `item` is one of the model's own files. */
bool hub_is_file_of(const hub_holding *item, const char *model);
/* Whether it is a drafter that lies in the same snapshot as the model, which is a GGUF. */
bool hub_is_drafter_of(const hub_holding *item, const char *model);

/* Marks each blob that a marked link leads to; with `alone`, only if no other link does. */
void hub_mark_blobs(hub_holdings *held, bool alone);

#endif
