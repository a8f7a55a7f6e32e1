/* The part of a plan that concerns the experts which a GPU leaves on the host. */
#ifndef RQ_MODEL_MEMORY_PLAN_EXPERTS_H
#define RQ_MODEL_MEMORY_PLAN_EXPERTS_H

#include "model/memory/plan.h"

/* Settles whether they move, and which counts they start from. */
rq_status rq_plan_placement(rq_expert_options *experts, const rq_network *network,
                            const rq_plan_request *request, rq_error *err);

/* For a plan that has some there: settles whether they are copied, and gives notice if not. */
rq_status rq_plan_host_memory(rq_plan *plan, const rq_plan_request *request, rq_error *err);

#endif
