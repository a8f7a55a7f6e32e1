/* What the files behind host_experts.h share. */
#ifndef RQ_BACKEND_OFFLOAD_HOST_STATE_H
#define RQ_BACKEND_OFFLOAD_HOST_STATE_H

#include <pthread.h>

#include "backend/cpu/experts.h"
#include "backend/offload/expert_cache.h"
#include "backend/offload/placement.h"

/* Which of a layer's experts on disk were guessed for this step, and how such guesses fare. A
 * guess's *rank* is its best place among any row's picks. */
typedef struct {
    uint8_t ranks[RQ_MAX_EXPERTS];     /* by id, from 1; 0 if it was not guessed */
    float misses[RQ_MAX_EXPERTS_USED]; /* the recent share of each rank's that were not picked */
} rq_layer_guesses;

typedef struct {
    rq_expert *experts; /* by id; only those in the host's slots may be read */
    uint8_t *copies;    /* one after another, in the order of their slots */
    rq_layer_guesses guesses;
} rq_host_layer;

struct rq_host_experts {
    const rq_network *network;
    rq_placement *placement;
    rq_team team;
    int max_rows;
    rq_arena copies, scratch;
    rq_host_layer *layers;
    int *copied; /* the slots of each layer that hold copies */
    rq_expert_scratch expert_scratch;
    float *hidden;
    float *logits; /* [RQ_DECODE_ROWS][experts] of the next layer's router */

    /* Both NULL unless there is a tier on disk. */
    rq_expert_files *files;
    rq_expert_cache *cache;

    uint64_t moves; /* swaps between its own tiers */

    pthread_mutex_t lock; /* over the failure */
    rq_error failure;
};

static inline bool rq_is_on_disk(const struct rq_host_experts *host, int layer, int expert)
{
    const rq_slot_map *map = &host->placement->layers[layer];
    return host->cache && map->slot_of[expert] >= map->resident + host->copied[layer];
}

/* Keeps `failure` unless it is NULL or there was one before, and returns the one that is kept. */
static inline rq_status rq_host_outcome(struct rq_host_experts *host, const rq_error *failure,
                                        rq_error *err)
{
    pthread_mutex_lock(&host->lock);
    if (failure && host->failure.status == RQ_OK)
        host->failure = *failure;
    const rq_status status = host->failure.status;
    if (status != RQ_OK && err)
        *err = host->failure;
    pthread_mutex_unlock(&host->lock);
    return status;
}

#endif
