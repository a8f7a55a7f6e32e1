/* What a synthetic DeepSeek-V4.1 has that a V4 has not: shared rows, and Engram. */
#ifndef RQ_SYNTH_V41_H
#define RQ_SYNTH_V41_H

#include "model/contents.h"

/* Gives the `layers` of `config` their ratios and sources, and marks those that have Engram. With
 * 40 they are V4.1-Flash's. Fewer are a choice of those: nine hold every kind. */
void rq_synthetic_v41_layers(rq_config *config, int candidate_blocks);

/* Sizes the tables so that, in `type`, they take about `bytes` together. The token classes must be
 * counted already. */
rq_status rq_synthetic_v41_tables(rq_config *config, rq_type type, uint64_t bytes, rq_error *err);

/* Takes the config.json that V4 would have with the model's settings, and gives V4.1's, or NULL. */
json_object *rq_synthetic_v41_json(json_object *flat, const rq_model *model);

#endif
