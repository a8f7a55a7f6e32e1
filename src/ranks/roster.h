/* Which ranks there are: reading the options that name them, and asking their machines what they
 * have. This fills in the first part of each rank's plan. */
#ifndef RQ_RANKS_ROSTER_H
#define RQ_RANKS_ROSTER_H

#include "model/memory/plan.h"

/* The ranks that the options name: at least this process. One that --gpus names has its card's
 * number, and the others RQ_ANY_CARD. */
rq_status rq_roster_read(rq_rank_plans *out, const rq_plan_request *request, rq_error *err);

/* Gives each rank its device, which for the first is `own`. Unless the ranks have proportions, a
 * machine that has one rank, of any card, gets one for each of its cards. */
rq_status rq_roster_survey(rq_rank_plans *ranks, const rq_device *device, const rq_device_info *own,
                           rq_error *err);

#endif
