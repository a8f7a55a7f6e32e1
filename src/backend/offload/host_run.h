/* The host's experts for the CPU back end, which has its own threads and buffers. */
#ifndef RQ_BACKEND_OFFLOAD_HOST_RUN_H
#define RQ_BACKEND_OFFLOAD_HOST_RUN_H

#include "backend/cpu/experts.h"
#include "backend/offload/host_experts.h"

typedef struct {
    rq_team *team;
    const rq_expert_scratch *scratch;
    float *out, *hidden; /* by pick, as in backend/cpu/experts.h */
    const float *input;
    const int32_t *picks;
    int rows, layer;
} rq_host_work;

/* As rq_host_experts_run(), for as many rows as the buffers hold. */
rq_status rq_host_experts_apply(rq_host_experts *host, const rq_host_work *work, rq_error *err);
/* The swaps that rq_host_experts_rebalance() has made. */
uint64_t rq_host_moves(const rq_host_experts *host);

#endif
