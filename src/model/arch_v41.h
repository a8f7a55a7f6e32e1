/* DeepSeek-V4.1's layers, as plans. */
#ifndef RQ_MODEL_ARCH_V41_H
#define RQ_MODEL_ARCH_V41_H

#include "model/load/config.h"
#include "model/load/problems.h"

enum { RQ_V41_FP8_TILE = 32 };

/* Names each way in which the layers of `config`, whose settings are each in range, do not fit
 * together. */
void rq_v41_check_plan(rq_problems *problems, const rq_config *config);

/* As rq_v4_plan_layer(), for a `config` that passes that check. */
rq_layer_plan rq_v41_plan_layer(const rq_config *config, int index, int layer);

/* As rq_v4_plan_dspark(). */
rq_draft_network rq_v41_plan_dspark(const rq_draft_network *stated, int markov_rank);

#endif
