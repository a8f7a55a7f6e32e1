/* The disk cache's files: one for each page and each tail, in a private folder for one model.
 * docs/cache.md gives the format. One thread may call; another, inside, does the writing. */
#ifndef RQ_ENGINE_CACHE_FILES_H
#define RQ_ENGINE_CACHE_FILES_H

#include "backend/backend.h"

typedef struct rq_cache_files rq_cache_files;

/* What a file says of itself. It is stored as it is, so it has no padding. */
typedef struct {
    uint64_t id;     /* of the node */
    uint64_t parent; /* the id of the page before; for a first page, its salt */
    uint64_t used_at;
    int32_t part; /* an rq_cache_part */
    int32_t start, count;
    int32_t lowest, uses, since_stop;
    int32_t tokens[RQ_PAGE_TOKENS];
} rq_cache_record;

/* Makes `directory` if it is missing, and checks that it can be written to. */
rq_status rq_cache_directory_make(const char *directory, rq_error *err);

/* Makes and locks the folder for `key` under `directory`. */
rq_status rq_cache_files_open(rq_cache_files **out, const char *directory, uint64_t key,
                              rq_cache_sizes sizes, rq_error *err);
void rq_cache_files_close(rq_cache_files *files);

/* The records of all files, which the caller frees. Deletes those that are cut short or whose
 * header is damaged or foreign. */
rq_status rq_cache_files_list(rq_cache_record **out, size_t *count, rq_cache_files *files,
                              rq_error *err);
/* The size of one file. */
size_t rq_cache_files_bytes(const rq_cache_files *files, rq_cache_part part);

/* Returns a piece's bytes, valid until the next read, or NULL if the file is missing or damaged. */
const void *rq_cache_files_read(rq_cache_files *files, uint64_t id, rq_cache_part part);
/* Has the system start on a file that will soon be read. */
void rq_cache_files_read_ahead(const rq_cache_files *files, uint64_t id, rq_cache_part part);
void rq_cache_files_remove(rq_cache_files *files, uint64_t id, rq_cache_part part);

typedef enum { RQ_WRITER_IDLE, RQ_WRITER_BUSY, RQ_WRITER_FAILED } rq_writer_state;

/* A failure is reported once, and leaves the writer idle. */
rq_writer_state rq_cache_files_poll(rq_cache_files *files, bool wait);
/* Words the failure that was just reported, and returns its errno. */
int rq_cache_files_failure(const rq_cache_files *files, rq_error *err);
/* While the writer is idle: where to put a piece's bytes, and the call that writes them. */
void *rq_cache_files_outbox(rq_cache_files *files);
void rq_cache_files_write(rq_cache_files *files, const rq_cache_record *record);

#endif
