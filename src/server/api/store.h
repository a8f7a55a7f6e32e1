/* The responses that later requests may go on from. They are kept in memory, apart for each caller,
 * and hold only the items that they add to the response before. Any thread may call. */
#ifndef RQ_SERVER_API_STORE_H
#define RQ_SERVER_API_STORE_H

#include "text/span.h"

typedef struct api_store api_store;

/* What one request may recall, in bytes once parsed. A longer conversation is not kept. */
#define API_MAX_RECALLED_BYTES ((size_t)128 << 20)

/* For callers numbered from 0 to `last_caller`. When it is full, the caller who has the most loses
 * the response that has gone unused the longest. NULL if memory ran out. */
api_store *api_store_open(size_t capacity, int last_caller);
void api_store_close(api_store *store);
size_t api_store_capacity(const api_store *store);

/* Items are JSON texts, each followed by a comma. */
typedef struct {
    rq_string id;
    rq_string previous; /* the id of the response that it goes on from; NULL data for none */
    rq_string items;    /* its input, then its output */
    /* Where each item of the output starts in `items`. One that is empty cannot be recalled. */
    const size_t *outputs;
    size_t output_count;
} api_record;

/* Copies `record`. Returns false if it is too large, or the one before it has gone. */
bool api_store_add(api_store *store, int caller, const api_record *record);

/* These append items to `out`, and return false if the caller has no such thing. */

/* The whole conversation that ends with that response. */
bool api_store_recall(rq_buffer *out, api_store *store, int caller, rq_string id);
/* One item of its output. */
bool api_store_recall_item(rq_buffer *out, api_store *store, int caller, rq_string id,
                           size_t index);

#endif
