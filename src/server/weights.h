/* Where a loaded model's weights are. */
#ifndef RQ_SERVER_WEIGHTS_H
#define RQ_SERVER_WEIGHTS_H

#include "model/memory/plan.h"

/* In bytes, but for the share. */
typedef struct {
    uint64_t gpu;
    uint64_t host;   /* copied into its memory */
    uint64_t mapped; /* read from the files, through the system's page cache */
    uint64_t disk;   /* experts that RAM has no room for, and Engram's tables */
    double host_expert_share;
} server_weights;

server_weights server_weights_of(const rq_plan *plan, const rq_network *network);

#endif
