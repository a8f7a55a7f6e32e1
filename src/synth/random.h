/* Random weights, made directly in their stored form. */
#ifndef RQ_SYNTH_RANDOM_H
#define RQ_SYNTH_RANDOM_H

#include "format/tensor.h"

/* `tensor` states a type other than the integers, a size and `float_scales`. Fills `storage`, of
 * rq_tensor_bytes(tensor), with finite values of mean about 0 and about that deviation, using every
 * field of the type's blocks, and points the tensor at it. */
void rq_random_fill(rq_tensor *tensor, void *storage, float deviation, uint64_t seed);

enum { RQ_RANDOM_LEVELS = 256 };

/* An endless run of units: blocks of a type, single values or scales. Each depends on nothing but
 * its index, so threads can make any parts of the run in any order. */
typedef struct {
    enum { RQ_RANDOM_NOISE, RQ_RANDOM_SCALARS, RQ_RANDOM_BLOCKS, RQ_RANDOM_ROUTES } kind;
    rq_type type;
    int unit_bytes;
    int experts; /* for routes */
    uint64_t seed;
    uint32_t levels[RQ_RANDOM_LEVELS]; /* stored values, or blocks' factors, to draw from */
} rq_random_run;

/* The runs for a tensor's codes and, if its type has them apart, its scales. Only F32, F16 and BF16
 * can have a `mean`. */
void rq_random_runs(rq_random_run *codes, rq_random_run *scales, const rq_tensor *tensor,
                    float mean, float deviation, uint64_t seed);
/* The run for a hash table: each unit is a row of different integers below `experts`. */
void rq_random_routes(rq_random_run *out, const rq_tensor *table, int experts, uint64_t seed);
void rq_random_units(uint8_t *out, const rq_random_run *run, uint64_t first, size_t count);

#endif
