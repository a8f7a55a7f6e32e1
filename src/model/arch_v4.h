/* DeepSeek-V4's layers and drafters, as plans. */
#ifndef RQ_MODEL_ARCH_V4_H
#define RQ_MODEL_ARCH_V4_H

#include "model/load/config.h"

/* A configuration tells its kinds of layer apart by their compression ratio. */
enum {
    RQ_V4_WINDOW_ONLY = 0,
    RQ_V4_SPARSE_RATIO = 4,  /* "compressed sparse attention" */
    RQ_V4_DENSE_RATIO = 128, /* "heavily compressed attention" */
};

bool rq_v4_has_ratio(int ratio);

/* The plan of layer `index` of `config`, which is layer `layer` of its network. The two differ only
 * for a drafter's stage. */
rq_layer_plan rq_v4_plan_layer(const rq_config *config, int index, int layer);

/* MTP after a model of that many layers. It has no weights yet. */
rq_draft_network rq_v4_plan_mtp(int layers);
/* DSpark, given the sizes that its file states. */
rq_draft_network rq_v4_plan_dspark(const rq_draft_network *stated, int markov_rank);

#endif
