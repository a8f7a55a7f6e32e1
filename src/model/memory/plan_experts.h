/* The part of a plan that shares out the host's memory, and the experts among their tiers. */
#ifndef RQ_MODEL_MEMORY_PLAN_EXPERTS_H
#define RQ_MODEL_MEMORY_PLAN_EXPERTS_H

#include "model/memory/plan.h"

/* From the request's `placement` and `counts_folder`. */
rq_status rq_plan_placement(rq_expert_options *experts, const rq_network *network,
                            const rq_plan_request *request, rq_error *err);
/* Before the device is filled: keeps what it and Engram may take within `host_memory`. */
rq_status rq_plan_cap_host(rq_plan *plan, const rq_network *network, const rq_plan_request *request,
                           rq_error *err);
/* After it: which of the host's experts are copied, and where the others are read from. */
rq_status rq_plan_host_memory(rq_plan *plan, const rq_network *network,
                              const rq_plan_request *request, rq_error *err);

#endif
