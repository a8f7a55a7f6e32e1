/* Choosing between one device and several ranks, and the memory plan for either. */
#ifndef RQ_RANKS_PLANNING_H
#define RQ_RANKS_PLANNING_H

#include "model/memory/plan.h"
#include "model/model.h"

/* Refuses what is wrong with the options themselves, so that it can be told before any work. */
rq_status rq_ranks_check(const rq_plan_request *request, rq_error *err);

/* As rq_device_find(), for the device that the request gives this process. */
rq_status rq_ranks_find_device(const rq_device **out, rq_device_info *info,
                               const rq_plan_request *request, rq_error *err);

/* As rq_plan_make(), for the model's `network` with or without its drafter. The plan has several
 * ranks if the request names them, or if one card is too small and the machine has more.
 * rq_ranks_open() takes it. This asks other machines what they have, and reads no weights. */
rq_status rq_ranks_plan(rq_plan *out, const rq_model *model, const rq_network *network,
                        const rq_plan_request *request, rq_error *err);
/* For another network of the same model, on the device or the ranks of `plan`. */
rq_status rq_ranks_plan_again(rq_plan *out, const rq_plan *plan, const rq_network *network,
                              const rq_plan_request *request, rq_error *err);

#endif
