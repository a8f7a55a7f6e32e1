/* The search for a good block of 256 values, in the steps that every such type shares.
 *
 * A block has one or two F16 factors, and is cut into runs, each with an integer scale. Within a
 * run, a K type rounds single values to a uniform grid, and an IQ type rounds groups of eight to a
 * code book. Every step lowers the sum of weights[i] (x[i] - decoded[i])^2.
 */
#ifndef RQ_CONVERT_QUANTISE_SEARCH_H
#define RQ_CONVERT_QUANTISE_SEARCH_H

#include "format/blocks.h"

enum { RQ_BLOCK = 256, RQ_MAX_RUNS = 16, RQ_BOOK_FLOATS = 4096 };

/* A block before it is packed. Value i, in run r, is
 *     factor scales[r] levels[i] - offset_factor offsets[r]. */
typedef struct {
    float factor, offset_factor; /* exact in F16 */
    int scales[RQ_MAX_RUNS], offsets[RQ_MAX_RUNS];
    float levels[RQ_BLOCK];
    uint16_t entries[RQ_BLOCK / 4];                              /* of the code book */
    float ideal_scales[RQ_MAX_RUNS], ideal_offsets[RQ_MAX_RUNS]; /* were they not integers */
} rq_unpacked_block;

typedef struct rq_search rq_search;

/* `x` and `weights` are always the whole block's. */
struct rq_search {
    rq_type type;
    int run, unit; /* values in a run, and values that are rounded together */
    float step;    /* of a scale, as a multiple of the factor */
    /* Least squares leaves coarse codes smaller than the values, and that loss compounds through
     * the layers. The final factor is multiplied by this, which gives about half of it back. */
    float gain;
    /* Sets a run's ideal scale and offset. */
    void (*survey)(rq_unpacked_block *draft, const rq_search *s, const float *x,
                   const float *weights, int run);
    /* Sets the factors from every run's ideals. */
    void (*choose_factors)(rq_unpacked_block *draft, const rq_search *s);
    /* Sets a run's scale, offset and levels. */
    void (*choose_run)(rq_unpacked_block *draft, const rq_search *s, const float *x,
                       const float *weights, int run);
    /* Sets the levels of the unit that starts at `at`, keeping its run's scale. */
    void (*round_unit)(rq_unpacked_block *draft, const rq_search *s, const float *x,
                       const float *weights, int at);
    void (*pack)(uint8_t *block, const rq_unpacked_block *draft);

    int lowest, highest;             /* K types: the range of the levels */
    int lowest_scale, highest_scale; /* offsets, if there are any, go as high as scales */
    bool has_offset;

    int entry_count, entry_size; /* IQ types */
    float book_size;             /* a run's root mean square, over its usual scale */
    _Alignas(64) float book[RQ_BOOK_FLOATS],
        squares[RQ_BOOK_FLOATS]; /* [entry_size][entry_count] */
};

/* Each returns false if the type is not of its family. */
bool rq_search_grid(rq_search *out, rq_type type);
bool rq_search_codebook(rq_search *out, rq_type type);

/* The nearest F16, but never less for a subnormal, whose steps could cut a run's range short. */
static inline float rq_storable_factor(float value)
{
    const uint16_t code = rq_float_to_f16(value);
    const float stored = rq_f16_to_float(code);
    const bool short_of_it = fabsf(stored) < fabsf(value) && fabsf(stored) < 0x1p-14F;
    return short_of_it ? rq_f16_to_float(code + 1) : stored;
}

static inline void rq_store_f16(uint8_t *at, float value)
{
    memcpy(at, &(uint16_t){rq_float_to_f16(value)}, sizeof(uint16_t));
}

#endif
