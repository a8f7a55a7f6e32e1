/* Reads the rows of Engram's tables for a back end, on the host.
 *
 * The tables are far larger than memory and a token's rows lie anywhere in them, so speed is a
 * matter of having many reads in flight, and early. Which rows a token needs follows from its last
 * few ids alone. Threads read them into a bounded cache as soon as those are known. Tables that are
 * no larger than that bound, or are in no file, are read where they are.
 *
 * Of a batch, only the tokens and the spans' `position`, `rows` and `earlier` are read, and none of
 * it after the call. One thread may expect while another gathers.
 */
#ifndef RQ_BACKEND_ENGRAM_READER_H
#define RQ_BACKEND_ENGRAM_READER_H

#include "backend/backend.h"

enum { RQ_USUAL_ENGRAM_CACHE = 1 << 30 }; /* bytes: about four million rows */

typedef struct rq_engram_reader rq_engram_reader;

/* Takes `threads`, `max_rows` and `engram_cache` from the options. *out is NULL if the network,
 * which must outlive it, has no table. */
rq_status rq_engram_open(rq_engram_reader **out, const rq_network *network,
                         const rq_backend_options *options, rq_error *err);
void rq_engram_close(rq_engram_reader *reader);

/* Starts to read the batch's rows of every table, and returns at once. It is only a hint, and does
 * nothing if `reader` is NULL. */
void rq_engram_expect(rq_engram_reader *reader, const rq_batch *batch);

/* Writes the batch's rows of that layer's table as RQ_F32 or RQ_BF16: [rows][lookups][256]. Fails
 * if the file cannot be read or has changed, and `out` then means nothing. */
rq_status rq_engram_gather(void *out, rq_type type, rq_engram_reader *reader, int layer,
                           const rq_batch *batch, rq_error *err);

#endif
