/* A repository's folder in the cache holds each file once, as blobs/DIGEST; snapshots/COMMIT/PATH
 * links to it, and refs/BRANCH holds the commit. We add .rorqual/, where a note for each finished
 * pull, named QUANT@REVISION, holds its model's path. */
#ifndef RQ_HUB_CACHE_H
#define RQ_HUB_CACHE_H

#include "hub/repository.h"

rq_path hub_blob_path(const hub_repository *repo, const hub_file *file);
/* Where the cache has a file of the right size; empty if it has none. */
rq_path hub_held_path(const hub_repository *repo, const hub_file *file);
/* What is left to download of the wanted files. */
uint64_t hub_missing_bytes(const hub_repository *repo);
/* Fails unless the cache's disk has room for that. */
rq_status hub_check_room(const hub_repository *repo, rq_error *err);

/* Takes the cache's copy away, with a notice, if its checksum is wrong. */
rq_status hub_discard_damaged(const hub_repository *repo, const hub_file *file, rq_error *err);
/* Gives a file that is held its place in the snapshot. */
rq_status hub_link(const hub_repository *repo, const hub_file *file, rq_error *err);
/* Records that the pull is whole, and gives its model's path. */
rq_status hub_note_pulled(rq_path *out, const hub_repository *repo, rq_error *err);

#endif
