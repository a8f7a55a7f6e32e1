/* Several ranks behind one back end.
 *
 * The first rank, the *leader*, alone has the scheduler, the head and sampling. Its back end is an
 * ordinary one for its shard, with some operations replaced: passes and changes to the cache also
 * go to each *worker*, and a call that waits also waits for those. `get` gives the leader's own
 * part of an activation, and `put` is refused. */
#ifndef RQ_RANKS_LEADER_H
#define RQ_RANKS_LEADER_H

#include "model/memory/plan.h"
#include "ranks/link.h"

/* Opens the plan's device for the whole `network`: on all its ranks, if it has several. */
rq_status rq_ranks_open(rq_backend **out, const rq_network *network, const rq_plan *plan,
                        rq_error *err);

/* These two take any back end. */

/* Fails for good once a rank has, even between steps. Any thread may call. */
rq_status rq_ranks_failure(const rq_backend *be, rq_error *err);
/* The leader's, so far. */
rq_sum_counts rq_ranks_counts(const rq_backend *be, bool prefill);

#endif
