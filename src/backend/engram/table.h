/* One layer's Engram table: which of its rows a token names, and the bytes and values of a row. */
#ifndef RQ_BACKEND_ENGRAM_TABLE_H
#define RQ_BACKEND_ENGRAM_TABLE_H

#include "backend/backend.h"
#include "base/watch.h"

/* A *stored row* is a row's codes, then its scales if the file keeps those apart. */
enum { RQ_MAX_STORED_ROW_BYTES = RQ_ENGRAM_DIM * sizeof(float) };

/* The classes of a token, of the one before, and so on. */
typedef struct {
    uint32_t classes[RQ_NGRAM];
} rq_ngram;

/* Of the span's token number `index`. `tokens` are the span's own. */
rq_ngram rq_ngram_at(const rq_network *network, const rq_span *span, const int32_t *tokens,
                     int index);

typedef struct {
    const rq_layer_plan *plan;
    const rq_tensor *tensor;
    int heads;
    int part_starts[RQ_MAX_ENGRAM_LOOKUPS];
    size_t code_bytes, scale_bytes; /* of one row */
    rq_file_place codes, scales;
} rq_engram_table;

rq_engram_table rq_table_of_layer(const rq_network *network, int layer);

int rq_table_row_named(const rq_engram_table *table, const rq_ngram *ngram, int lookup);

/* Brings all of it into memory. */
void rq_table_load(const rq_engram_table *table);
/* Reads a stored row from the file, and not through its mapping, where a fault would bring far more
 * than a row. Returns 0, or an errno. */
int rq_table_read(uint8_t *stored, const rq_engram_table *table, int row);
/* Fails if its file has changed, or if `failure`, from rq_table_read(), is not 0. */
rq_status rq_table_check(const rq_engram_table *table, int failure, rq_error *err);

/* Both write a row's values as RQ_F32 or RQ_BF16. */
void rq_table_decode(void *out, rq_type type, const rq_engram_table *table, const uint8_t *stored);
void rq_table_decode_in_place(void *out, rq_type type, const rq_engram_table *table, int row);

#endif
