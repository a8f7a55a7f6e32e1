/* Sharing a network out among ranks whose devices are known, and a memory plan that suits them all.
 */
#ifndef RQ_RANKS_DIVISION_H
#define RQ_RANKS_DIVISION_H

#include "model/memory/plan.h"

/* `roster` is as rq_roster_survey() leaves it, or from an earlier plan. Shares follow the ranks'
 * proportions, if they have any. Otherwise they follow the devices' speeds, but the experts' follow
 * their memory if fewer then go to a slower tier. */
rq_status rq_ranks_divide(rq_plan *out, const rq_device *device, const rq_rank_plans *roster,
                          const rq_network *network, const rq_plan_request *request, rq_error *err);

/* Whether some two ranks have the same card. */
bool rq_ranks_share_cards(const rq_rank_plans *ranks);

#endif
