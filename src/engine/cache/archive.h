/* Which snapshots go to disk, and how they come back after a restart. */
#ifndef RQ_ENGINE_CACHE_ARCHIVE_H
#define RQ_ENGINE_CACHE_ARCHIVE_H

#include "engine/cache/store.h"

typedef struct {
    rq_store *store;
    size_t limit;
    bool due; /* a snapshot may be waiting */
    uint64_t next_id;
    uint64_t written_bytes, failures;
    rq_notices notices;
    int told_error; /* the errno last told of, until a snapshot is written whole; or 0 */
} rq_archive;

/* Opens the store's files, and builds its tree, which must be empty, from those that are sound. */
rq_status rq_archive_open(rq_archive *archive, rq_store *store, const char *directory, uint64_t key,
                          size_t limit, rq_notices notices, rq_error *err);

/* Hands the writer at most one piece, and returns whether there may be more to do. With `wait`, it
 * waits for the piece before. */
bool rq_archive_work(rq_archive *archive, bool wait);
/* Writes every snapshot that is worth its room. */
void rq_archive_flush(rq_archive *archive);

#endif
