/* Guesses which of a layer's experts on disk will be picked, and has them read early. No result
 * depends on a guess. */
#ifndef RQ_BACKEND_OFFLOAD_READ_AHEAD_H
#define RQ_BACKEND_OFFLOAD_READ_AHEAD_H

#include "backend/offload/host_state.h"

/* Learns from the layer's real picks: picked[id]. */
void rq_judge_guesses(rq_layer_guesses *guesses, const bool *picked, int experts);
/* For a few rows: what the router of `layer` would pick for the input of the layer before. */
void rq_guess_by_router(struct rq_host_experts *host, int layer, const float *input,
                        const rq_routing *before);
/* For many: all that so many rows will more likely pick than not, by the counts. */
void rq_guess_by_counts(struct rq_host_experts *host, int layer, int rows);

#endif
