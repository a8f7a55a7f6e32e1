/* One layer as a network of its own, and what must be carried from each such layer to the next.
 *
 * V4's layers hand on only their streams. V4.1's also hand on the controls of the next blend, and
 * most read the compressed rows and the selections of an earlier layer. So a lone layer borrows the
 * compressor and the indexer of those sources. What these compute from the wrong input is then
 * replaced by what they computed in their own layer, and the rows and selections come out the same.
 */
#ifndef RQ_CONVERT_CALIBRATE_LONE_LAYER_H
#define RQ_CONVERT_CALIBRATE_LONE_LAYER_H

#include "backend/operations.h"

/* Its one layer is `copy`. */
rq_network rq_lone_layer(rq_layer *copy, const rq_network *network, int layer);

/* Whether the layer computes that shared activation itself, and does not take it over. */
bool rq_is_source_of(const rq_layer_plan *plan, rq_activation which);

/* All that is carried, for some tokens: for each activation in turn, a row for each token. */
typedef struct {
    const rq_network *network;
    float *values;
    int tokens;
} rq_carried;

size_t rq_carried_bytes(const rq_network *network, int tokens);
/* The rows from that of `token` on, as wide as a lone layer with that plan has them. NULL if the
 * network carries no such activation. */
float *rq_carried_rows(const rq_carried *carried, const rq_layer_plan *lone, rq_activation which,
                       int token);

#endif
