/* What happens to one vector on its way into the cache, or to meet it: rotation and rounding. */
#ifndef RQ_BACKEND_CPU_ROWS_H
#define RQ_BACKEND_CPU_ROWS_H

#include "backend/cache.h"
#include "format/numbers.h"

enum {
    RQ_INDEX_BLOCKS = RQ_INDEX_DIM / RQ_INDEX_BLOCK,
    RQ_INDEX_CENTRE = 12, /* a kernel adds this to a row's doubled values to make them unsigned */
};

typedef struct {
    float cos[RQ_ROPE_PAIRS], sin[RQ_ROPE_PAIRS];
} rq_rotation;

/* A negative position gives the inverse rotation. */
rq_rotation rq_rotation_at(const rq_layer_plan *plan, int position);
/* Turns the last RQ_ROPE_DIM of `count` values, in adjacent pairs. */
void rq_rotate(float *values, int count, const rq_rotation *rotation);

/* NaN if any value is. */
float rq_largest_magnitude(const float *values, int count);

/* An attention row of RQ_HEAD_DIM values, to and from its rq_stored_row_bytes(format). */
void rq_row_encode(uint8_t *out, const float *values, rq_row_format format);
void rq_row_decode(float *out, const uint8_t *row, rq_row_format format);

/* Twice an E2M1 value is a small integer. */
static inline int8_t rq_doubled_e2m1(uint32_t code)
{
    return (int8_t)(2 * rq_e2m1_to_float(code));
}

/* One head of the indexer's query, rounded as the index rows are. */
typedef struct {
    int8_t doubled[RQ_INDEX_DIM];
    int32_t uncentring[RQ_INDEX_BLOCKS]; /* -RQ_INDEX_CENTRE times the sum of `doubled` */
    float scales[RQ_INDEX_BLOCKS];       /* a quarter of each, which undoes both sides' doubling */
    float weight;
} rq_index_query;

/* These three take RQ_INDEX_DIM `values`. */
void rq_hadamard(float *values);
void rq_index_row_encode(uint8_t *index_rows, int slot, const float *values);
void rq_index_query_encode(rq_index_query *out, const float *values, float weight);

#endif
