/* Sharing a model out among ranks, and a memory plan that suits them all. */
#ifndef RQ_RANKS_PLANNING_H
#define RQ_RANKS_PLANNING_H

#include "model/memory/plan.h"
#include "model/model.h"

/* Refuses what is wrong with the options themselves, so that it can be told before any work. */
rq_status rq_ranks_check(const rq_plan_request *request, rq_error *err);

/* `plan` is for the whole `network`, which is the model's with or without its drafter. If the
 * request names hosts, this makes it one for all the ranks, which rq_ranks_open() takes. It asks
 * other machines what they have, and reads no weights. */
rq_status rq_ranks_plan(rq_plan *plan, const rq_model *model, const rq_network *network,
                        const rq_plan_request *request, rq_error *err);

#endif
