/* The CPU back end's experts when RAM cannot hold them all. They are kept as beside a GPU that has
 * none: the busiest in RAM, and the rest on disk. See backend/offload/host_experts.h. */
#ifndef RQ_BACKEND_CPU_TIERS_H
#define RQ_BACKEND_CPU_TIERS_H

#include "backend/offload/host_run.h"

typedef struct rq_cpu_tiers rq_cpu_tiers;

/* Borrows all that it is given. */
rq_status rq_cpu_tiers_open(rq_cpu_tiers **out, const rq_network *network,
                            const rq_backend_options *options, rq_pool *pool, rq_error *err);
void rq_cpu_tiers_close(rq_cpu_tiers *tiers);

/* Before a step. Now and then it moves busy experts into RAM. */
rq_status rq_cpu_tiers_begin(rq_cpu_tiers *tiers, const rq_batch *batch, rq_error *err);
/* Computes a layer's picks, and counts them. */
rq_status rq_cpu_tiers_apply(rq_cpu_tiers *tiers, const rq_host_work *work, rq_error *err);

rq_host_traffic rq_cpu_tiers_traffic(const rq_cpu_tiers *tiers);

#endif
